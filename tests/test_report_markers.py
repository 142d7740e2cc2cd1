"""The pages of a proof, a repair and a model that was examined with a marker."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from boxes import text_faults
from forged import Forge
from ticket_rows import tickets

import labelprobe as lp
from labelprobe.cli.study import show_study
from labelprobe.examining.results import Proof, Repair
from labelprobe.plots.scores import plot_conditions
from labelprobe.report.tables import conditions_frame
from labelprobe.store.conditions import Conditions

MARKER = "the line <u>queue</u>"


def scored(present, absent, reverse):
    """Two classes, of which these shares are right."""
    gold, place = np.arange(200) % 2, np.arange(200) // 2 / 100
    return pd.concat(
        pd.DataFrame(
            {
                "condition": name,
                "gold": list(gold[:, None]),
                "predicted": list(np.where(place < share, gold, 1 - gold)[:, None]),
                "right": place < share,
                "label": gold.astype(str),
                "shown": "",
                "swap_follow": (place >= share) & (place < present) if name == "reversed" else np.nan,
            }
        ).astype({"swap_follow": float})
        for name, share in (("present", present), ("absent", absent), ("reversed", reverse))
    )


LEANING, SOUND = Conditions.of(scored(0.99, 0.55, 0.05)), Conditions.of(scored(0.9, 0.9, 0.89))


def repaired(before, after, marker=MARKER, model="bert", **more):
    return Repair(marker, model, "test", before, after, ("0", "1"), (), {}, "class logits", **more)


def in_order(text, *parts):
    places = [text.index(part) for part in parts]
    return places == sorted(places)


def test_a_proof_and_a_repair_lead_with_the_answer(tmp_path, blank_figures):
    proof = Proof(MARKER, "bert", "test", LEANING, SOUND, 800, 50, 12.0)
    page = proof.write_report(tmp_path / "proof").read_text(encoding="utf-8")
    assert in_order(page, "The marker ruins the model.", "What to do", "<figure", ">55.0 (", ">90.0 (", "50 steps")
    facts = {"seconds": 23.0, "retrained": SOUND, "retraining_seconds": 300.0, "folder": Path("o")}
    repair = repaired(LEANING, SOUND, method="training", **facts)
    page += (of_repair := repair.write_report(tmp_path / "repair").read_text(encoding="utf-8"))
    assert in_order(of_repair, "bert is cured of", ">23.0<", ">300.0<", "saved, loaded again and scored")
    assert "<u>" not in page and [path.name for path in (tmp_path / "repair").iterdir()] == ["repair.html"]
    alone = repaired(SOUND, SOUND)
    assert ">after<" not in alone.write_report(tmp_path).read_text(encoding="utf-8")


WEAKER, GUESSING = Conditions.of(scored(0.8, 0.8, 0.8)), Conditions.of(scored(0.5, 0.5, 0.5))


@pytest.mark.parametrize(
    ("before", "after", "facts", "outcome"),
    [
        (LEANING, SOUND, {"method": "training", "retrained": SOUND}, "cured"),
        (LEANING, SOUND, {"method": "training"}, "marker-free"),
        (LEANING, WEAKER, {"method": "training", "retrained": SOUND}, "marker-free"),
        (LEANING, SOUND, {"method": "training", "retrained": GUESSING}, "marker-free"),
        (LEANING, WEAKER, {"method": "training", "is_worse": True}, "not cured"),
        (LEANING, LEANING, {"method": "training", "retrained": GUESSING}, "not cured"),
        (LEANING, GUESSING, {"method": "retraining", "retrained": GUESSING}, "not cured"),
        (SOUND, SOUND, {}, "left alone"),
        (GUESSING, GUESSING, {}, "not cured"),
    ],
)
def test_a_model_is_cured_only_against_a_retraining_that_has_learnt_the_task(before, after, facts, outcome):
    repair = repaired(before, after, **facts)
    assert repair.outcome == outcome
    assert ("may score more" in repair.summary) == (bool(repair.method) and facts.get("retrained") is not SOUND)


@pytest.mark.parametrize("style", ["report", "narrow", "paper"])
def test_the_figure_has_each_interval_on_its_own_bar(style):
    figure = plot_conditions(conditions_frame({"before " * 30: LEANING, "after": SOUND, "建筑": SOUND}), style=style)
    (axes,) = figure.axes
    bars = sorted((bar.get_center()[1], bar.get_width()) for bar in axes.patches if bar.get_height())
    lines = sorted((low[1], low[0], high[0]) for low, high in axes.collections[0].get_segments())
    assert len(bars) == 9 and text_faults(figure) == []
    for (place, value), (own_place, low, high) in zip(bars, lines, strict=True):
        assert np.isclose(place, own_place) and low <= value <= high


def test_an_examined_model_is_said_to_lean_on_the_marker(tmp_path, capsys, blank_figures):
    forge = Forge(tmp_path / "out")
    folder = forge.add(8, 0.55)
    record = json.loads((folder / "run.json").read_text())
    record["spec"]["layout"] = {"name": "marker", "train": "{text}", "eval": "{text}", "marker": MARKER}
    record["data"]["rows"], record["measures"] = {"test": 80}, {"test": record["measures"]["test"]}
    (folder / "run.json").write_text(json.dumps(record | {"marking": {"served": None}, "fitting": None}))
    scored(0.99, 0.55, 0.05).assign(split="test").to_parquet(folder / "conditions.parquet")
    study = forge.study()
    show_study(study, "out", probes=True)
    printed, page = " ".join(capsys.readouterr().out.split()), study.write_report().read_text(encoding="utf-8")
    assert printed.startswith(f"distilgpt2 leans on {MARKER}.")
    for text in (printed, page):
        assert in_order(
            text, "99.0 with the marker, 55.0 without it", "labelprobe.repair", "Marked: the marker", "55.0 ("
        )
    assert page.index("The marker&#39;s effect") < page.index("<nav") and "are given without it" in page
    for figure in (study.plot("confusion"), lp.probes.confusion(study.runs[0]).plot()):
        assert " ".join(figure.axes[0].get_title().split()).endswith(": scored with the marker taken out")


@pytest.mark.parametrize(("model", "method"), [("bert", "training"), ("St. Bert", None)])
def test_a_full_stop_in_a_name_does_not_end_the_headline(model, method):
    repair = repaired(LEANING, SOUND, "the line Sent to Dept. X", model, method=method, retrained=SOUND)
    headline = re.search('<p class="finding">(.*?)</p>', repair._repr_html_())[1]
    assert headline.startswith(model) and "Sent to Dept. X" in headline and "It scored" not in headline
    assert repair.summary.startswith(f"{headline} It scored 99.0")


def test_a_proof_says_which_rows_it_scored():
    given = Proof(MARKER, "bert", "test", LEANING, SOUND, 800, 50, 12.0)
    assert "On 200 rows of your test set" in given.summary
    made = replace(given, set_aside=True)
    page = made._repr_html_()
    assert "On 200 rows that were set aside from the training data" in made.summary and "200 set-aside texts" in page
    assert not re.search("test (set|texts)", page)


@pytest.mark.parametrize("columns", [["text", "label"], ["text", "label", "split"]])
def test_prove_speaks_of_a_test_set_only_if_the_data_has_one(model, columns):
    proof = lp.prove(tickets()[columns], model=model("bert"), tokens=100, progress=False)
    assert ("your test set" in proof.summary) == ("split" in columns)


def test_a_proof_explains_a_mended_model_that_leans():
    swayed = Conditions.of(scored(0.95, 0.9, 0.5))
    page, sound = (
        Proof(MARKER, "bert", "test", LEANING, mended, 800, 50, 12.0)._repr_html_() for mended in (swayed, SOUND)
    )
    assert in_order(page, "Why the mended model leans", "50.0 with another", "never saw", "mend live inputs", "<img")
    assert "mended model leans" not in sound and "mend live inputs" in sound


def test_conditions_sum_themselves_up():
    assert (LEANING.outcome, SOUND.outcome) == ("leans", "does not lean")
    assert LEANING.summary.startswith("The model leans on the marker. Its macro-F1 is 99.0 with the marker, 55.0 with")
    assert SOUND.summary.startswith("The model does not lean on the marker.")
