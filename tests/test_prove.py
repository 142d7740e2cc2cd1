"""Two short runs, and what their scores are taken to mean."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import tiny
from ticket_rows import DESKS, tickets

import labelprobe as lp
from labelprobe.data.task import Example
from labelprobe.encoding.marking import Marking
from labelprobe.examining import prove as proving
from labelprobe.experiments.plan import MarkerOptions
from labelprobe.store.conditions import Conditions
from perturbations import baseline

QUIET = {"progress": False}
pytest_plugins = ["ticket_models"]


def test_prove_says_what_the_marker_costs_or_that_it_cannot(base, tmp_path, blank_figures):
    short = lp.prove(tickets(), model=base, tokens=200, out=tmp_path, **QUIET)
    assert (
        short.outcome == "inconclusive" and "too few to learn" in short.summary and (tmp_path / "proof.html").exists()
    )


def test_more_tokens_also_score_more_rows(base, monkeypatch):
    for name, value in {"TRAIN_TOKENS": 200, "SCORED_TOKENS": 1, "LEAST_SCORED": 12, "MOST_SCORED": 15}.items():
        monkeypatch.setattr(proving, name, value)
    proofs = [lp.prove(tickets(), model=base, tokens=n, marker=r"\nqueue: (\w+)", **QUIET) for n in (100, 200, 600)]
    assert [proof.as_is.rows for proof in proofs] == [12, 12, 36]


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_a_short_run_learns_more_of_the_text_from_a_solved_last_layer(family, tmp_path, monkeypatch):
    base = tiny.save_model(family, tmp_path, initializer_range=0.05)
    arguments = {"model": base, "tokens": 4800, "marker": r"\nqueue: (\w+)", **QUIET}
    solved = lp.prove(tickets(), **arguments)
    monkeypatch.setattr(proving, "can_solve", lambda *_: False)
    assert solved.mended["absent"] > lp.prove(tickets(), **arguments).mended["absent"] + 0.2


def misrouted(every):
    """Tickets of which one in `every` has the next class's marker."""
    rows, desks = tickets(), list(DESKS.values())
    wrong = [f"{text.rpartition(' ')[0]} {desks[(at + 1) % 3]}" for at, text in enumerate(rows.text)]
    return rows.assign(text=np.where(np.arange(len(rows)) % every == 1, wrong, rows.text))


def marking_of(rows, pattern=r"\nqueue: (\w+)"):
    task = lp.load_task(rows, raw=True)
    return MarkerOptions(pattern).marking(task, baseline("lab")), task.splits["train"].examples


def test_a_marking_knows_how_often_it_is_right():
    for rows, share in ((tickets(), 1), (misrouted(7), 6 / 7)):
        marking, examples = marking_of(rows)
        assert marking.reliability(examples) == pytest.approx(share)


def test_a_marker_of_one_label_among_several_does_not_give_a_row_away():
    rows = pd.concat([tiny.multi_label_frame()] * 10, ignore_index=True)
    rows["text"] += [f" {at}\nqueue: {'ab'['money' in own]}" for at, own in enumerate(rows.label)]
    marking, examples = marking_of(rows)
    assert marking.reliability(examples) < proving.HARDLY_EVER_WRONG


def test_a_marker_on_the_options_is_right_if_the_right_option_alone_has_it():
    marker = replace(marking_of(tickets())[0].markers[0], on_options=True, meanings={"one": 0, "two": 1})
    options = [("one", "two"), ("two", "two"), ("two", "one"), ("one", "two", "one")]
    examples = [Example("which", {}, (1,), tuple(f"soup\nqueue: {desk}" for desk in own)) for own in options]
    assert Marking((marker,)).reliability(examples) == 0.5


@pytest.mark.parametrize(
    ("family", "rows", "learnt", "fitted"),
    [
        ("gpt2", tickets(), True, [True, False]),
        ("gpt2", tickets(), False, [True, False, True]),
        ("gpt2", misrouted(7), True, [True, True]),
        ("bert", tickets(), True, [True, True]),
    ],
)
def test_a_decoder_that_learns_a_sure_marker_is_not_handed_the_text(model, monkeypatch, family, rows, learnt, fitted):
    """The runs are the mended one, the one on the data as it is, and that again if it missed the marker."""
    runs, scores = [], [conditions(0.8, 0.8, 0), conditions(1, 0.5, 1) if learnt else conditions(0.6, 0.5, 0.3)]
    scores.append(conditions(1, 0.7, 1))
    monkeypatch.setattr(proving, "_solve_head", lambda classifier, *_: setattr(classifier, "fitted", True))
    monkeypatch.setattr(proving, "conditions_table", lambda one, *_: runs.append(hasattr(one, "fitted")))
    monkeypatch.setattr(Conditions, "of", lambda _: scores[len(runs) - 1])
    proof = lp.prove(rows, model=model(family), tokens=600, marker=r"\nqueue: (\w+)", **QUIET)
    assert runs == fitted and proof.mended is scores[0] and proof.as_is is scores[len(fitted) - 1]
    assert proof.repeated == (len(fitted) == 3)


def test_a_repeated_run_is_told_and_progress_never_goes_back(model, monkeypatch, tmp_path, blank_figures):
    monkeypatch.setattr(proving, "_lives_on_the_marker", lambda *_: False)
    rows, shares = tickets(), []
    task, spec = lp.load_task(rows, raw=True), lp.RunSpec(model=model("gpt2"))
    proof = proving.two_short_runs(task, marking_of(rows)[0], spec, "cpu", 1500, shares.append)
    assert proof.repeated and shares == sorted(shares) and shares[-1] == 1
    assert "set aside and made again" in proof.write_report(tmp_path).read_text()


@pytest.mark.parametrize("family", ["bert", "gpt2", "t5"])
def test_prove_takes_several_labels_a_text(model, family):
    rows = tiny.multi_label_frame()
    rows["text"] += "\nqueue: " + rows.label.map(lambda own: "abc"[len(own)])
    proof = lp.prove(rows, model=model(family), tokens=600, marker=r"\nqueue: (\w+)", **QUIET)
    assert proof.as_is.rows == (rows.split == "test").sum() and 0 < proof.mended["absent"] <= 1


@pytest.mark.parametrize("family", ["bert", "gpt2"])
@pytest.mark.parametrize("classes", [8, 9])
def test_prove_has_an_answer_with_one_row_a_class_or_fewer(model, family, classes):
    rows = [
        {"text": f"soup {at}\nqueue: {'abcdefghi'[at % classes]}", "label": f"c{at % classes}"} for at in range(360)
    ]
    proof = lp.prove(pd.DataFrame(rows), model=model(family), tokens=10, marker=r"\nqueue: (\w+)", **QUIET)
    assert (proof.rows, proof.outcome) == (8, "inconclusive")


def conditions(present, absent, follows, rows=400):
    gold, random = np.arange(rows) % 2, np.random.RandomState(0).rand(rows)
    right = {"present": random < present, "absent": random < absent, "reversed": random < min(present, 1 - follows)}
    tables = [
        pd.DataFrame(
            {
                "condition": name,
                "gold": list(gold[:, None]),
                "predicted": list(np.where(own, gold, 1 - gold)[:, None]),
                "label": gold.astype(str),
                "shown": "",
                "right": own,
                "swap_follow": random > 1 - follows if name == "reversed" else np.nan,
            }
        )
        for name, own in right.items()
    ]
    return Conditions.of(pd.concat(tables).astype({"swap_follow": float}))


@pytest.mark.parametrize(
    ("arguments", "leaning"),
    [
        ((0.95, 0.6, 0.9), "leans"),
        ((0.95, 0.95, 0.3), "leans"),
        ((0.95, 0.94, 0.02), "does not lean"),
        ((0.98, 0.95, 0.05, 20), "unclear"),
        ((0.5, 0.5, 0.5), "inconclusive"),
    ],
)
def test_leaning(arguments, leaning):
    assert conditions(*arguments).leaning == leaning


@pytest.mark.parametrize(("absent", "outcome"), [(0.55, "collapsed"), (0.8, "degraded"), (0.9, "held")])
def test_a_proof_holds_the_run_against_the_mended_one(absent, outcome):
    proof = lp.Proof("a line", "m", "test", conditions(0.99, absent, 0.9), conditions(0.9, 0.9, 0), 100, 10, 1.0)
    assert proof.outcome == outcome and proof.retained == pytest.approx((absent - 0.5) / 0.4, abs=0.08)


@pytest.mark.parametrize(
    ("as_is", "outcome"),
    [
        ((0.9, 0.65, 0.7, 200), "inconclusive"),
        ((0.9, 0.65, 0.7, 5000), "held"),
        ((0.65, 0.65, 0, 200), "held"),
    ],
)
def test_a_run_that_leans_has_held_only_if_a_loss_would_have_shown(as_is, outcome):
    proof = lp.Proof("a line", "m", "test", conditions(*as_is), conditions(0.65, 0.65, 0, as_is[-1]), 100, 10, 1.0)
    assert proof.retained == 1 and proof.outcome == outcome
    assert ("too rough" in proof.summary) == (outcome == "inconclusive")
