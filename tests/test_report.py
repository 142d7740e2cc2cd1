import re
import subprocess
import sys
from html import escape
from xml.etree import ElementTree

import matplotlib as mpl
import pandas as pd
import pytest
import tiny

import labelprobe as lp
from labelprobe.pages.rendering import to_csv
from labelprobe.report.inputs import input_key, marked_inputs
from labelprobe.report.narrator import conclude, remarks
from labelprobe.report.panels import make_panels
from labelprobe.store.results import results_table
from perturbations import Layout

HOSTILE = {"cooking": "<script>alert(1)</script>", "health": r"$\frac{x$ [/red] {text}", "money": "=SUM(A1) 中文"}


@pytest.fixture(scope="module")
def study(model, tmp_path_factory):
    rows = tiny.frame().replace(HOSTILE)
    rows["text"] = "<b>$x^{$</b> " + rows.text
    mine = Layout("=../<i>$_$", "{text} <u> {label}")
    out = tmp_path_factory.mktemp("out")
    return lp.perturb(
        rows, model=model("bloom"), cases=[0, 3, 6], layouts=[mine], instruction="list", epochs=1, out=out
    )


def test_the_page_stands_alone_and_opens_with_the_finding(study):
    page = (study.out / "report.html").read_text()
    assert page.index(escape(study.finding.partition(":")[0])) < page.index("<section")
    assert page.count("<figure") == len(list(study.out.glob("figures/*.png"))) == 5
    assert page.index(">Scores<") < page.index("<nav")
    assert re.search("<h3[^>]*>Confusion.*<h3[^>]*>Alignment", page, re.DOTALL)
    assert not re.search(r'(src|href)="(?!data:|#)', page)
    for figure in study.out.glob("figures/*.png"):
        assert figure.with_suffix(".pdf").read_bytes().startswith(b"%PDF")
        assert ElementTree.parse(figure.with_suffix(".svg")).getroot().tag.endswith("svg")
        assert len(pd.read_csv(figure.with_suffix(".csv")))


@pytest.mark.parametrize(("family", "head"), [("gpt2", "voc"), ("bert", "lab")])
def test_every_form_of_the_label_has_a_key(model, task, tmp_path, no_report, family, head):
    study = lp.perturb(task, model=model(family), head=head, cases=[1, 5, 7], epochs=1, out=tmp_path)
    for variant in study.panels[0].perturbed:
        words = "".join(stretch.text for stretch in marked_inputs(variant)[1][1]).lower().replace(" ", "")
        rows = tiny.frame()
        (gold,) = rows.label[[text.lower().replace(" ", "") in words for text in rows.text]]
        assert input_key(variant).endswith(f" stands for {gold}).")


def test_users_text_stays_text(study, cli, tmp_path):
    run = study.get(layout="=../<i>$_$")
    drawn = [thing._repr_html_() for thing in (study, run, run.task, run.spec.layout)]
    for page in ((study.out / "report.html").read_text(), *drawn, (study.out / "tables/layouts.md").read_text()):
        assert not re.search(r"<script>alert|<b>\$|(?<!\\)<[iu]>", page)
    assert r"=../\textless{}i\textgreater{}\$\_\$" in (study.out / "tables/layouts.tex").read_text()
    assert "&lt;script&gt;" in (study.out / "report.html").read_text()
    assert "'=../<i>$_$" in set(pd.read_csv(study.out / "results.csv").layout)
    assert to_csv(pd.DataFrame({"@x": ["-1", "-a", "+1+1", "a=b"]})).split() == ["'@x", "-1", "'-a", "'+1+1", "a=b"]
    tiny.frame().replace(HOSTILE | {"money": "\x1b[2Jwiped"}).to_csv(tmp_path / "data.csv")
    printed = cli("data", tmp_path / "data.csv").stdout
    assert HOSTILE["health"] in printed
    assert "\x1b" not in printed


def test_exported_names_stay_inside_the_folder(model, task, tmp_path):
    layouts = [Layout(name, "{text} {label}") for name in ("../../up", "..", "a/b", "a--b", "C:\\x")]
    lp.perturb(task, model=model("gpt2"), layouts=layouts, export=tmp_path / "in")
    files = list(tmp_path.rglob("train.jsonl"))
    assert len({str(path).lower() for path in files}) == 6
    assert {len(path.relative_to(tmp_path / "in").parts) for path in files} == {4}


def test_probe_results_draw_themselves_and_leave_styles_alone(study):
    before = dict(mpl.rcParams)
    for probe in (lp.probes.attention, lp.probes.confusion, lp.probes.alignment):
        for run in (study.get(layout="excl"), study.get(case=6)):
            figure = probe(run).plot()
            assert figure.get_suptitle().endswith("?")
            assert figure.png().startswith(b"\x89PNG")
    assert dict(mpl.rcParams) == before


def test_the_finding_and_its_caveats_follow_the_numbers(study):
    scores = {"excl": (0.9, 0.9), "case-0": (0.9, 0.9), "case-3": (0.4, 0.5), "case-6": (0.88, 1)}
    runs = [run for run in study.runs if run.spec.layout.name in scores]
    records = {}
    for run in runs:
        score, as_trained = scores[run.spec.layout.name]
        test = run.record.measures["test"].model_copy(
            update={"macro_f1": score, "training_layout_f1": as_trained, "chance_sd": 0}
        )
        records[run.key] = run.record.model_copy(update={"measures": {"test": test}})
    (panel,) = make_panels(runs, results_table(list(records.values()), records))
    assert conclude([panel]).tally == (
        "Of 1 run that leaks, 1 kept the score. Of 2 runs that do not leak, 1 kept the score and 1 learnt too little "
        "to tell. The verdict, given before training, expects a loss from a leak and from nothing else. It foretold 0 "
        "of 1 fit with a clear outcome. In 1 run the training is excl's own, and so no test of the verdict."
    )
    disagreement, undertrained, shared = remarks(panel)
    assert disagreement.startswith("Case 6: the verdict is leak, yet the score held")
    assert undertrained.endswith("Train longer.")
    assert shared.startswith("excl and case-0 show the model the same tokens")


def test_a_leak_scored_before_its_shortcut_is_not_told_to_train_longer(model, task, tmp_path, no_report):
    study = lp.perturb(task, model=model("gpt2"), cases=[8], checkpoint="best", epochs=1, lr=1e-9, out=tmp_path)
    records = {}
    for run in study.runs:
        score = 0.9 if run.spec.is_baseline else 0.3
        scores = {"macro_f1": score, "training_layout_f1": score, "chance_sd": 0}
        test = run.record.measures["test"].model_copy(update=scores)
        records[run.key] = run.record.model_copy(update={"measures": {"test": test}})
    (panel,) = make_panels(study.runs, results_table(list(records.values()), records))
    (remark,) = remarks(panel)
    assert remark.startswith("Case 8: low in the training layout") and remark.endswith("checkpoint='last'.")


def test_runs_with_other_settings_get_their_own_panel_and_baseline(model, multi_task, tmp_path, blank_figures):
    for lr in (1e-3, 2e-3):
        latest = lp.perturb(multi_task, model=model("bert"), cases=[8], seeds=[1, 2], lr=lr, epochs=1, out=tmp_path)
        (tmp_path / "figures" / "mine.png").touch()
    whole = lp.load_study(tmp_path)
    assert (len(latest.runs), len(whole.runs)) == (4, 8)
    assert sorted(panel.title for panel in whole.panels) == ["bert voc-dir (lr 0.001)", "bert voc-dir (lr 0.002)"]
    for run in whole.runs:
        baseline = whole.get(run=run.record.baseline).spec
        assert (baseline.is_baseline, baseline.lr, baseline.seed) == (True, run.spec.lr, run.spec.seed)
    assert len(list(tmp_path.glob("figures/*.png"))) == 10


def test_a_report_is_redrawn_without_a_model(study):
    check = "import sys, labelprobe as lp; lp.load_study(sys.argv[1]).write_report(); assert 'torch' not in sys.modules"
    before = (study.out / "report.html").read_bytes()
    (study.out / "report.html").unlink()
    subprocess.run([sys.executable, "-c", check, study.out], check=True)
    assert (study.out / "report.html").read_bytes() == before
