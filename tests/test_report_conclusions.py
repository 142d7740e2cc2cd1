"""What a study concludes from its numbers."""

from dataclasses import replace
from importlib.resources import files

import numpy as np
import pytest
from forged import Forge

import labelprobe as lp
from labelprobe.report.curves import reliability_table, repair_table, scale_table
from labelprobe.report.narrator import remarks
from labelprobe.report.tables import study_tables
from labelprobe.store.record import About
from perturbations import CASES, Layout


@pytest.fixture
def forge(tmp_path):
    return Forge(tmp_path / "out")


def unreliable(reliability, case=8):
    return replace(CASES[case], name=f"case-{case}-r{reliability}", reliability=reliability)


@pytest.mark.parametrize(
    ("reliability", "own_layout", "swap_follow", "outcome"),
    [
        (0.7, 0.76, 1.0, "collapsed"),  # 0.7 + 0.3 / 5 is all that copying can score.
        (0.7, 0.65, 1.0, "collapsed"),  # The draw was unlucky.
        (0.7, 0.78, 0.6, "collapsed"),
        (0.3, 0.50, 0.0, "undertrained"),  # Above a copier's cap, but it ignores the label.
        (0.9, 0.50, 0.6, "undertrained"),
        (0.0, 0.20, 1.0, "undertrained"),  # A random label gives nothing to learn.
    ],
)
def test_a_copier_of_an_unreliable_label_has_collapsed(forge, reliability, own_layout, swap_follow, outcome):
    forge.add()
    forge.add(unreliable(reliability), 0.3, measures={"training_layout_f1": own_layout, "swap_follow": swap_follow})
    assert set(forge.study().results.query("layout != 'excl'").outcome) == {outcome}


def test_runs_of_other_wording_are_not_seeds(forge):
    for cue, clean in ((0, 0.9), (1, 0.6)):
        forge.seeds(None, [clean] * 2, cue=cue)
        forge.seeds(8, [clean / 3] * 2, cue=cue)
    panels = forge.study().panels
    assert len({panel.title for panel in panels}) == 2
    scores = sorted([variant.rows.macro_f1.tolist() for variant in panel.variants] for panel in panels)
    np.testing.assert_allclose(scores, [[[0.6, 0.6], [0.2, 0.2]], [[0.9, 0.9], [0.3, 0.3]]])
    assert len(forge.study().tables["efficiency"]) == 2
    assert scale_table(panels).empty


@pytest.mark.parametrize("other", [{"sample": "0" * 16}, {"cue": 1}])
@pytest.mark.parametrize("seed", [1, 2])
def test_runs_that_read_other_tokens_or_fields_are_not_seeds(forge, other, seed):
    forge.add(seed=1)
    forge.add(8, 0.2, seed=1)
    forge.add(8, 0.7, seed=seed, **other)
    (panel,) = forge.study().panels
    assert {variant.name: len(variant.runs) for variant in panel.perturbed} == {"case-8 #1": 1, "case-8 #2": 1}
    assert any("not pooled" in remark for remark in remarks(panel))


def test_a_series_of_reliabilities_is_found_by_its_run_however_it_is_read(forge):
    forge.add()
    runs = {at: lp.load_run(forge.add(1, 0.1, read_at=at)) for at in ("last", "label")}
    forge.add(unreliable(0.5, 1), 0.8, read_at="last")
    forge.add(unreliable(0.5, 1), 0.6, read_at="label")
    (panel,) = forge.study().panels
    assert reliability_table(panel, runs["label"]).value.tolist() == [0.6, 0.1]
    assert reliability_table(panel, runs["last"]).value.tolist() == [0.8, 0.1]


def test_a_repair_is_held_against_the_run_that_was_asked_for(forge):
    runs = [lp.load_run(forge.add(1, score, read_at=at)) for at, score in (("last", 0.1), ("label", 0.3))]
    forge.add(Layout("case-1-repaired", CASES[1].eval), 0.9, read_at="label", verdict={"verdict": "safe"})
    (panel,) = forge.study().panels
    assert [repair_table(panel, run).value.tolist() for run in runs] == [[0.1, 0.9], [0.3, 0.9]]


def test_failing_to_reject_is_not_being_as_good(forge):
    forge.seeds(None, [0.86, 0.85, 0.86])
    forge.seeds(1, [0.566, 0.082, 0.468])
    forge.seeds(3, [0.8590, 0.8492, 0.8591])
    forge.seeds(8, [0.07, 0.07, 0.06])
    study = forge.study()
    tables = study_tables(study.panels, About(), study.tuning)
    rows = tables["differences"].data.set_index("member")
    assert rows.as_good_as_best.to_dict() == {"case-1": False, "case-3": True, "case-8": False}
    assert rows.low["case-1"] < 0 < rows.high["case-1"]
    assert rows.reading.to_dict() == {"case-1": "undecided", "case-3": "equivalent", "case-8": "differs"}
    assert rows.seeds_below["case-1"] == 3
    latex = tables["layouts"].latex()
    assert r"\textbf{85.6" in latex and "37.2" in latex and r"\textbf{37.2" not in latex


@pytest.mark.parametrize("alpha", [0.005, 0.05, 0.3])
def test_the_mark_the_word_the_interval_and_the_p_value_agree(forge, alpha):
    random = np.random.RandomState(0)
    clean = 0.9 + random.normal(0, 0.01, 4)
    forge.seeds(None, clean)
    for case in range(9):
        forge.seeds(case, clean - 0.001 * 2**case + random.normal(0, 0.001 * (1 + case % 3 * case), 4))
    study = forge.study()
    rows = study_tables(study.panels, About(alpha=alpha), study.tuning)["differences"].data
    assert rows.differs.nunique() == rows.equivalent.nunique() == 2
    assert rows.differs.equals((rows.high < 0) | (rows.low > 0))
    assert rows.differs.equals(rows.p_holm <= alpha)
    assert rows.as_good_as_best.equals((rows.low > -0.02) & (rows.high < 0.02))
    assert (rows.reading == "undecided").equals(~rows.differs & ~rows.as_good_as_best)


def test_fixed_text_claims_no_mechanism():
    for template in (files("labelprobe.pages") / "templates").iterdir():
        text = template.read_text(encoding="utf-8")
        for claim in ("through the residual stream", "marks a shortcut", "A blank map means"):
            assert claim not in text, template.name
