"""Studies whose data gives the label away, or may: verdicts, measures, outcomes and advice."""

import json
import shlex

import numpy as np
import pandas as pd
import pytest
from forged import Forge
from ticket_rows import DESKS, tickets

import labelprobe as lp
from labelprobe.encoding.marking import run_marking
from labelprobe.models.training import Fit
from labelprobe.report.narrator import conclude
from perturbations import Layout

LEARNING = {"head": "lab", "method": "full", "lr": 3e-3, "epochs": 4, "probe_rows": 8, "progress": False}
NOTED = Layout("noted", "{text} {note}")


def noted_rows():
    """Each note has one of many words of its class. No one word is a marker, yet the note alone gives the class."""
    rows, random = tickets("", 600), np.random.RandomState(1)
    pools = {
        label: [f"{start}{vowel}{end}" for vowel in "aeiou" for end in "dgnt"]
        for label, start in zip(DESKS, "bmp", strict=True)
    }
    filler = [f"s{vowel}{end}" for vowel in "aeiou" for end in "dgnt"]
    notes = [random.permutation([random.choice(pools[label]), *random.choice(filler, 3)]) for label in rows.label]
    return rows.assign(text=random.permutation(rows.text), note=list(map(" ".join, notes)))


@pytest.fixture(scope="module")
def routed(model, tmp_path_factory, without_report):
    """The marker is a column that the template adds."""
    rows = tickets("").assign(note=lambda rows: "queue: " + rows.label.map(DESKS))
    with without_report():
        return lp.perturb(rows, model=model("bert"), layouts=[NOTED], out=tmp_path_factory.mktemp("out"), **LEARNING)


def test_a_leak_in_a_field_is_measured_as_a_marker(routed):
    row = routed.results.query("layout == 'noted' and split == 'test'").iloc[0]
    assert row.verdict == "leak" and row.outcome in ("collapsed", "degraded")
    assert row.macro_f1 > 0.95 and row.retained < 0.9 and row.swap_follow > 0.8 and row.label_attention > 0
    conditions = routed.get(layout="noted").conditions()
    assert conditions.leaning == "leans"
    assert (conditions["present"], conditions["absent"]) == (row.macro_f1, row.macro_f1_without_marker)
    assert "no label" not in routed.panels[0].variants[1].description
    assert routed.get(layout="excl").record.marking is None


def test_the_conditions_are_what_predict_gives_on_edited_rows(routed):
    run = routed.get(layout="noted")
    rows = tickets("").query("split == 'test'")
    wrong = run.table("conditions", "test").query("condition == 'reversed'").sort_values("row")
    predicted = lp.predict(run, rows.assign(note=["queue: " + DESKS[name] for name in wrong.shown])).prediction
    assert predicted.tolist() == [run.classes[at] for (at,) in wrong.predicted]


def test_the_deeper_probes_swap_the_marker(routed):
    table = lp.probes.knockout(routed.get(layout="noted"), texts=6).table.query("measure == 'swap_follow'")
    assert table.value.iloc[-1] > 0.5 > table.value.iloc[0]


def test_a_marker_in_the_text_is_measured_and_its_advice_can_be_pasted(cli, model, tmp_path, monkeypatch, no_report):
    monkeypatch.chdir(tmp_path)
    tickets().rename(columns={"text": "the body", "label": "desk"}).assign(other="x y z").to_csv(
        "my rows.csv", index=False
    )
    options = {"text_column": "the body", "label_column": "desk", "model": model("bert"), "cases": [], **LEARNING}
    study = lp.perturb("my rows.csv", **options)
    row = study.results.query("split == 'test'").iloc[0]
    assert row.outcome != "held" and row.swap_follow > 0.5 and row.macro_f1_without_marker < row.macro_f1
    cli(*shlex.split(conclude(study.panels).command)[1:], status=1)
    mended = pd.read_csv("mended-my rows.csv")
    assert len(mended) == 420 and not mended["the body"].str.contains("queue").any()


def test_a_run_stored_without_its_marker_is_not_trained_again(model, tmp_path, monkeypatch, no_report):
    options = {"model": model("gpt2"), "cases": [], "epochs": 1, "probe_rows": 2, "progress": False, "out": tmp_path}
    with monkeypatch.context() as earlier:
        earlier.setattr("labelprobe.experiments.plan.found_marking", lambda *_: None)
        run = lp.perturb(tickets(), **options).get()
    path = run.folder / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"fit": "0" * 16}))
    monkeypatch.setattr(Fit, "run", None)
    study = lp.perturb(tickets(), also_eval={"more": tickets().tail(9).drop(columns="split")}, **options)
    assert (study.get().key, study.failures, list(study.get().further)) == (run.key, [], ["more"])


def test_a_good_score_with_an_unmeasured_leak_is_not_held(tmp_path):
    forge, leak = Forge(tmp_path), {"verdict": "leak", "route": None, "marker": "a length", "marker_field": "text"}
    forge.add(None, 0.7)
    forge.add(0, 0.99, verdict=leak)
    row = forge.study().results.query("case == 0").iloc[0]
    assert row.outcome == "inconclusive" and pd.isna(row.retained)


def test_a_suspect_field_gets_no_all_clear(cli, model, tmp_path, blank_figures):
    noted_rows().to_csv(tmp_path / "rows.csv", index=False)
    options = {"model": model("bert"), "head": "lab", "layouts": [NOTED], "out": tmp_path / "out"}
    preview = lp.perturb(tmp_path / "rows.csv", dry_run=True, **options)
    assert preview.verdicts.verdict.tolist() == ["safe", "suspect"]
    bits = preview.verdicts.leak_bits.iloc[-1]
    headline = f'The label may leak through the field "note": {bits:.2f} bits'
    assert bits > 0.5 and preview.finding.startswith(headline)

    study = lp.perturb(tmp_path / "rows.csv", epochs=1, probe_rows=2, progress=False, **options)
    assert study.finding.startswith(headline)
    assert f"{bits:.2f} bits of it" in (tmp_path / "out/report.html").read_text()
    found = json.loads(cli(*shlex.split(conclude(study.panels).command)[1:], "--json").stdout)["findings"]
    assert (found[0]["column"], found[0]["level"]) == ("note", "suspect")


def test_a_length_that_hints_at_the_class_is_in_the_headline_and_leaves_the_verdict(model):
    preview = lp.perturb(tickets("", 600), model=model("gpt2"), cases=[0], dry_run=True)
    assert preview.verdicts.verdict.tolist() == ["safe", "safe"] and "may leak" in preview.finding


def test_running_text_shows_another_class_by_borrowing_from_a_row_of_it(planned):
    plan, task, _ = planned("bert", data=lp.load_task(noted_rows()), head="lab", layout=NOTED)
    marking, lenders = run_marking(plan.marking, task), task.splits["validation"].examples
    borrowed = set()
    for example in task.splits["test"].examples:
        other = (example.target[0] + 1) % 3
        assert marking.showing(example, example.target).fields == example.fields
        assert marking.absent(example).fields == {"note": ""}
        swapped = marking.showing(example, [other])
        assert swapped.text == example.text
        assert swapped.fields in [row.fields for row in lenders if row.target == (other,)]
        borrowed.add(swapped.fields["note"])
    assert len(borrowed) > 30


def test_what_a_study_prints_is_in_its_page(model, tmp_path, blank_figures):
    options = {"model": model("gpt2"), "cases": [], "epochs": 1, "probe_rows": 2, "progress": False, "out": tmp_path}
    lp.perturb(tickets("", 60), **options)
    lp.perturb(tickets("", 60), seeds=[1], **options)
    assert "also cover the 1 other runs" in (tmp_path / "report.html").read_text()
