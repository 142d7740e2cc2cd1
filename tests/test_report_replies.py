"""What the report says of replies, sweeps, frozen runs, two stacks and virtual tokens."""

import json
import re
from html import escape
from shutil import copytree

import pytest
import tiny
from boxes import text_faults
from setups import load
from test_report_markers import LEANING
from ticket_rows import tickets

import labelprobe as lp
from labelprobe.report.charts import find_chart
from labelprobe.report.inputs import marked_inputs
from labelprobe.report.narrator import remarks
from labelprobe.report.tables import summary_table
from perturbations import Layout

REASONS = Layout("reasons", reply="Because {why} Answer: {label}")
EXPLAINS = Layout("explains", reply="{label}, because {why}")
QUICK = {"epochs": 1, "probe_rows": 2, "progress": False}
MARKUP = "<b>$x^{$</b>"


@pytest.fixture(scope="module")
def train(model, tmp_path_factory, without_report):
    """A new folder, with the runs of each of several commands."""
    rows = tiny.frame()
    rows = rows.assign(why=[f"it is {MARKUP} {name}" for name in rows.label])

    def folder(family, *commands):
        out = tmp_path_factory.mktemp("out")
        with without_report():
            for settings in commands:
                lp.perturb(rows, model=model(family), out=out, **QUICK | settings)
        return out

    return folder


def scored(out, measures, **changes):
    """The study, with these measures for the runs of each variant, on a test set on which chance is 0.3."""
    for variant in (variant for panel in lp.load_study(out).panels for variant in panel.variants):
        for run in variant.runs:
            record = json.loads((run.folder / "run.json").read_text())
            new = measures(run) if callable(measures) else measures.get(variant.name, {})
            record["measures"]["test"] |= {"chance": 0.3, "chance_sd": 0.01, **new}
            (run.folder / "run.json").write_text(json.dumps(record | changes))
    return lp.load_study(out)


def f1(used, trained=None, **more):
    return {"macro_f1": used, "training_layout_f1": used if trained is None else trained, **more}


@pytest.fixture(scope="module")
def replies(train):
    return train("gpt2", {"layouts": [REASONS, EXPLAINS], "max_new_tokens": 4})


FLATTERED = {
    "excl": f1(0.9),
    "reasons": f1(0.77, 1.0, swap_follow=0.98, unparsed_share=0.03, label_loss_share=0.004),
    "explains": f1(0.89, unparsed_share=0.0),
}


def test_a_reply_is_no_leak_and_its_score_is_the_generated_one(replies):
    study = scored(replies, FLATTERED)
    for words in ("no leak", "scores 77.0", "flatters it by 23.0 points", "98% of texts", "3.0% name no label", "89.0"):
        assert words in study.finding
    assert "take the label out" not in study.finding and "Train on the input" not in study.finding
    assert "1 run that reasons before the label, 1 lost some" in study.finding and "foretold 1 of 1" in study.finding
    assert not any("finds no leak, yet" in remark for remark in remarks(study.panels[0]))
    row = study.table("replies").frame.set_index("layout").loc["reasons"]
    assert row[["generated", "gold reply", "flattered by", "label loss"]].tolist() == ["77.0", "100.0", "23.0", "0.4"]


def test_a_score_that_replies_without_a_label_ruin_is_put_down_to_them(replies):
    study = scored(replies, FLATTERED | {"explains": f1(0.1, 0.9, unparsed_share=0.8)}).select(
        layout=["excl", "explains"]
    )
    assert "80.0% name no label" in study.finding and "max_new_tokens" in study.finding
    assert "Train on the input" not in study.finding


def test_the_page_has_replies_as_text(replies, monkeypatch):
    monkeypatch.setattr("labelprobe.plots.style.Figure.file", lambda *_: b"")
    study = lp.load_study(replies)
    for page in (study.write_report().read_text(encoding="utf-8"), study._repr_html_()):
        assert f"Because it is {escape(MARKUP)}" in page and MARKUP not in page
    confusion = find_chart(study.panels, "confusion").draw()
    assert confusion.axes[0].collections[0].get_array().shape == (3, 4)
    trained, used = (stretches for _, stretches in marked_inputs(study.panels[0].variants[-1]))
    assert MARKUP in "".join(stretch.text for stretch in trained if stretch.marked)
    assert used[-1].text == "[its own reply]"


@pytest.mark.parametrize("style", ["report", "paper"])
def test_the_alignment_has_the_loss_of_every_token_of_a_reply(replies, style):
    chart = find_chart(lp.load_study(replies).select(layout="reasons").panels, "alignment")
    figure, tokens = chart.draw(style=style), chart.data.dropna(subset="loss")
    texts = [text.get_text() for text in figure.axes[0].texts]
    assert [text for text in texts if re.fullmatch(r"\d+\.\d", text)] == [f"{loss:.1f}" for loss in tokens.loss]
    share = tokens.loss[tokens.role == "label"].sum() / tokens.loss.sum()
    assert f"{share:.1%}" in texts[0] and text_faults(figure) == []


def test_a_model_from_elsewhere_that_reasons_is_not_sent_to_a_repair(replies, tmp_path):
    finding = scored(copytree(replies, tmp_path / "out"), FLATTERED, fitting=None).select(layout="reasons").finding
    assert "needs no repair" in finding and "labelprobe.repair" not in finding and "Trained with" not in finding


@pytest.fixture(scope="module")
def marked():
    rows = tickets(rows=120)
    return rows.assign(why=[f"it is {name}" for name in rows.label])


def test_what_a_marker_adds_is_not_put_down_to_the_gold_reasoning(marked, model, tmp_path, no_report, monkeypatch):
    layout = Layout("reasons", "{text}", reply=" Because {why} Answer: {label}")
    options = {"marker": r"\nqueue: (\w+)", "max_new_tokens": 4, "probes": [], "probe_rows": 2, "progress": False}
    lp.examine(*load(model("gpt2")), marked, layout, out=tmp_path, **options)
    monkeypatch.setattr("labelprobe.store.run.Run.conditions", lambda *_: LEANING)
    study = scored(tmp_path, lambda run: f1(0.55, 1.0, unparsed_share=0.0))
    for words in ("leans on", "99.0 with the marker and 55.0 without it", "flatters it by 1.0 points", "mended copy"):
        assert words in study.finding
    assert "labelprobe.repair" not in study.finding and "needs no repair" not in study.finding
    assert study.table("replies").frame["flattered by"].tolist() == ["1.0"]


def test_a_reply_that_is_trained_on_marked_data_gets_no_all_clear(marked, model, tmp_path, no_report):
    lp.perturb(marked, model=model("gpt2"), layouts=[REASONS], max_new_tokens=4, out=tmp_path, **QUICK)
    finding = scored(tmp_path, lambda run: f1(0.98, 1.0, macro_f1_without_marker=0.4, unparsed_share=0.0)).finding
    assert finding.startswith("The label leaks through the data itself") and "mended copy" in finding
    assert "own reply, gpt2 scores 98.0 with the marker and 40.0 without it" in finding


def test_a_suspect_in_the_data_leaves_the_advice_on_replies_standing(replies, tmp_path):
    verdict = {"verdict": "suspect", "leak_bits": 0.1, "route": "reply", "suspect": "a word", "suspect_field": "text"}
    study = scored(copytree(replies, tmp_path / "out"), {"excl": f1(0.9), "reasons": f1(0.9, 0.91)}, verdict=verdict)
    finding = study.select(layout=["excl", "reasons"]).finding
    assert all(words in finding for words in ("may leak through", "Report the score by generation", "Scan the data"))


@pytest.fixture(scope="module")
def swept(train):
    frozen = {"method": "frozen", "seeds": [1, 2]}
    sweep = {"sweep": {"offset": [0, 2, 10]}, "seeds": [1, 2]}
    out = train("gpt2", sweep, frozen, frozen | {"shots": 3}, frozen | {"shots": 3, "shot_labels": "flipped"})

    def measures(run):
        if run.spec.method == "frozen":
            return f1(0.4 + run.spec.shots / (10 if run.spec.shot_labels == "true" else -10))
        return f1({2: 0.2, 10: 0.5}.get(run.spec.layout.offset, 0.9) + run.spec.seed / 100, 1.0)

    return scored(out, measures)


def test_a_sweep_is_a_curve_of_means_with_each_seed(swept):
    assert "scores 91.5 at 0, 21.5 at 2 and 51.5 at 10" in swept.finding
    assert swept.table("sweep").frame["macro-F1"].tolist() == ["91.5 ± 0.7", "21.5 ± 0.7", "51.5 ± 0.7"]
    figure = find_chart(swept.panels, "sweep").draw(style="paper")
    lines = [line.get_xydata().round(1).tolist() for line in figure.axes[0].lines]
    assert [[0, 91.5], [2, 21.5], [10, 51.5]] in lines
    assert [[0, 91], [0, 92], [2, 21], [2, 22], [10, 51], [10, 52]] in lines
    assert text_faults(figure) == []


def test_frozen_runs_stand_beside_the_trained_ones_and_are_not_judged(swept):
    trained, frozen = swept.panels
    names = ["frozen-0-shot", "frozen-3-shot", "frozen-3-shot-flipped"]
    assert [(variant.name, len(variant.runs)) for variant in frozen.variants] == [(name, 2) for name in names]
    assert summary_table(trained).frame.set_index("layout").outcome[names].tolist() == ["not trained"] * 3
    assert list(swept.table("layouts").header[-3:]) == names
    assert "40.0 with no demonstrations, 70.0 with 3 demonstrations and 10.0 with 3 flipped-label" in swept.finding
    assert "2 of the 3 training inputs" in swept.finding and len(swept.tables["efficiency"]) == 1
    assert swept.compare("excl", "frozen-3-shot").difference.item() == pytest.approx(0.215)
    assert swept.select(method="frozen").finding.startswith("Nothing was trained.")


def test_two_stacks_are_told_apart(train):
    out = train("t5", {"cases": [0, 8]}, {"cases": [0, 8], "label_in": "target"})

    def measures(run):
        return f1(0.3, 1.0) if run.spec.case == 8 else f1(0.9)

    study = scored(out, measures)
    assert "1 of 2 with the label in the source and 1 of 1 with the label in the target" in study.finding
    assert not study.table().frame.duplicated(["set-up", "layout"]).any()
    for stack, kind, can_move in (("source", "cross-attention", False), ("target", "self-attention", True)):
        runs = study.select(label_in=stack)
        assert ("answer before the label" in runs.finding) is can_move
        assert kind in find_chart(runs.panels, "attention").draw().axes[0].get_title()
        figure = find_chart(runs.panels, "alignment").draw()
        assert {"source", "target"} < {text.get_text() for text in figure.axes[0].texts} and text_faults(figure) == []


def test_virtual_tokens_have_a_share_and_a_box(train):
    panels = lp.load_study(train("gpt2", {"cases": [8], "method": "prompt", "virtual_tokens": 5})).panels
    shares = find_chart(panels, "fields").data.query("layout == 'excl'").set_index("field").attention
    assert shares["(virtual tokens)"] > 0 and shares.sum() == pytest.approx(1, abs=1e-4)
    assert find_chart(panels, "alignment").data.iloc[0][["token", "role"]].tolist() == ["5 virtual", "virtual"]
