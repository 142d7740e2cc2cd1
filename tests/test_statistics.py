from copy import copy

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest
from sklearn.metrics import f1_score

import labelprobe as lp
from labelprobe.data.metrics import percentile_interval, resampled_macro_f1, score_interval
from labelprobe.probing import PROBES
from labelprobe.report.panels import make_panels
from labelprobe.report.statistics import holm, make_comparisons, t_test
from labelprobe.report.tables import study_tables
from labelprobe.store.record import About
from labelprobe.store.results import results_table

# Student's sleep data (1908): the extra hours that one drug gave each of ten patients over the other.
SLEEP = [1.2, 2.4, 1.3, 1.3, 0.0, 1.0, 1.8, 0.8, 4.6, 1.4]
SEEDS = [1, 2, 3]


def test_the_paired_t_test_on_students_data():
    found = t_test(SLEEP, margin=3)
    assert found[:4] == pytest.approx((1.58, 0.7001142, 2.4598858, 0.002833), abs=1e-6)
    # A margin at the end of the 95% interval leaves 2.5% beyond it.
    assert t_test(SLEEP, margin=2.4598858).p_equivalence == pytest.approx(0.025, abs=1e-6)
    assert t_test([0.01] * 5, 0.02) is t_test([0.01], 0.02) is None


def test_holm_by_hand_and_a_shared_fit_counts_once():
    assert holm([0.01, 0.04, 0.03, 0.005], "abcd") == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert holm([0.01, 0.01, None, 0.04], "aabc") == [0.02, 0.02, None, 0.04]


def test_the_bootstrap_agrees_with_a_plain_one():
    random = np.random.RandomState(1)
    gold = random.randint(4, size=120)
    predicted = np.where(random.rand(120) < 0.7, gold, 0)
    plain = [f1_score(gold[rows], predicted[rows], average="macro") for rows in random.randint(120, size=(400, 120))]
    ours = percentile_interval(resampled_macro_f1(gold[:, None], predicted[:, None]))
    assert ours == pytest.approx(percentile_interval(plain), abs=0.015)


@pytest.fixture(scope="module")
def study(model, task, tmp_path_factory, without_report):
    with without_report():
        out = tmp_path_factory.mktemp("out")
        return lp.matrix(task, model=model("gpt2"), seeds=SEEDS, epochs=1, probe_rows=1, out=out, progress=False)


def panels(study, score, seeds=SEEDS):
    """The study with `score(head is voc, has an instruction, has a label, seed)` as each macro-F1."""
    runs = [copy(run) for run in study.runs if run.spec.seed in seeds]
    for run in runs:
        spec = run.spec
        value = score(spec.head == "voc", spec.instruction != "none", not spec.is_baseline, spec.seed)
        measures = {
            split: measured.model_copy(update={"macro_f1": value}) for split, measured in run.record.measures.items()
        }
        run.record = run.record.model_copy(update={"measures": measures})
    records = {run.key: run.record for run in runs}
    return make_panels(runs, results_table(list(records.values()), records))


def worked(voc, instructed, label, seed):
    return 0.8 + 0.04 * voc + (0.003 + 0.001 * seed) * instructed - (0.5 + 0.01 * seed) * label * (not voc)


def test_effects_and_differences_of_a_worked_design(study):
    (comparison,) = make_comparisons(panels(study, worked), 0.005, 0.02)
    assert comparison.effects.difference.tolist() == pytest.approx([0.30, 0.005, -0.26, 0, 0.26, 0])
    rows = comparison.differences.query("split == 'test' and metric == 'macro_f1'").set_index("member")
    assert set(rows.best) == {"voc-inst-excl"}
    assert rows.basis["voc-inst-incl"] == "same fit" and rows.as_good_as_best["voc-inst-incl"]
    # Differences of 0.4, 0.5 and 0.6 points: t = 5 * sqrt(3) on two degrees of freedom, so p = 1 - t / sqrt(2 + t^2).
    near = rows.loc["voc-dir-excl"]
    assert (near.p, near.as_good_as_best, near.equivalent) == (pytest.approx(1 - (75 / 77) ** 0.5), True, True)
    assert -0.02 < near.low < 0 < near.high
    assert rows.differs["lab-dir-incl"] and not rows.as_good_as_best["lab-dir-incl"]
    assert rows.sd["lab-dir-incl"] == pytest.approx(0.01)
    # The same difference at every seed gives no t, and so no star.
    assert (rows.basis["lab-inst-excl"], rows.differs["lab-inst-excl"]) == ("texts", False)


@pytest.mark.parametrize("seeds", [[1], SEEDS])
def test_no_variance_gives_no_p_value_and_no_nan(study, seeds):
    tables = study_tables(panels(study, lambda voc, *_: 0.5 + 0.1 * voc, seeds), About(), study.tuning)
    tested = tables["differences"].data
    assert tested.p.isna().all() and not tested.differs.any() and tested.low.notna().all()
    assert not any("nan" in table.markdown() for table in tables.values())
    assert r"\textbf{\underline{60.0" in tables["strategies"].latex()


@pytest.mark.parametrize("followed", [0.0, 1.0])
def test_ablation_gives_a_share_wilsons_interval(followed):
    keys = {"measure": "swap_follow", "chosen": "random", "count": 1, "heads": ""}
    summed = PROBES["ablation"].summarize(pd.DataFrame({"row": range(10), **keys, "value": followed})).iloc[0]
    assert (summed.low, summed.high) == pytest.approx(binomtest(int(10 * followed), 10).proportion_ci(0.95, "wilson"))


def test_a_perfect_score_has_an_interval_that_narrows_with_the_texts():
    def interval(texts):
        gold = np.arange(texts)[:, None] % 3
        return score_interval(resampled_macro_f1(gold, gold), texts)

    assert interval(30) == pytest.approx(binomtest(30, 30).proportion_ci(0.95, "wilson"))
    assert interval(30)[0] < interval(300)[0] < 1
