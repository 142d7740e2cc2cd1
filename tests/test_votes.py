"""The cure that writes each token's vote into its embedding."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from ticket_rows import WORDS, tickets
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

import labelprobe as lp
from labelprobe.analysis.repair import Attempt, Yardstick
from labelprobe.api import repairing
from labelprobe.repairing.choosing import _is_enough, _readout_rows
from labelprobe.repairing.counting import WordCount
from labelprobe.repairing.cures import refit_readout, uninformative
from labelprobe.repairing.votes import Votes, can_vote
from labelprobe.store.conditions import Conditions, Group, Score

SETTINGS = {"epochs": 1, "probe_rows": 2, "eval_rows": None, "lr": 1e-2, "progress": False}


def stored(model, out, rows, head="lab", case=1, **settings):
    return lp.perturb(rows, model=model, head=head, cases=[case], out=out, **SETTINGS | settings).get(case=case)


def patient_of(run):
    return repairing._of_run(run, repairing.MarkerOptions(), None, "cpu", False)[0]


def embeddings(patient):
    return patient.classifier.backbone.model.get_input_embeddings().weight.detach().clone()


@pytest.mark.parametrize(
    ("family", "head", "case"), [("gpt2", "voc", 8), ("llama", "voc", 1), ("bert", "voc", 1), ("bert", "lab", 1)]
)
def test_votes_teach_a_model_that_cannot_read_and_load_with_it(model, tmp_path, no_report, family, head, case):
    patient = patient_of(stored(model(family), tmp_path / "out", tickets(""), head, case))
    before, train = embeddings(patient), patient.task.splits["train"]
    plain, voted = (refit_readout(patient, train.take(np.arange(120)), True, counted) for counted in (None, train))
    found = voted.conditions("test")
    assert found.worst > max(0.6, plain.conditions("test").worst + 0.1)
    voted.save(tmp_path / "cured")
    auto = AutoModelForMaskedLM if family == "bert" else AutoModelForCausalLM
    assert torch.equal(auto.from_pretrained(tmp_path / "cured").get_input_embeddings().weight, embeddings(voted))
    assert torch.equal(embeddings(patient), before)

    own, moved = voted.classifier, (embeddings(voted) != before).any(dim=1)
    shown = own.as_trained(train.examples[:30])
    silent = [token for one in shown for token, role in zip(one.ids, one.roles, strict=True) if role != "text"]
    assert not moved[silent].any() and not moved[own.label_tokens].any()
    assert moved[own.tokenizer.encode(f" {WORDS['cooking']}", add_special_tokens=False)].any()


def test_a_row_that_is_left_out_has_no_say_in_the_votes(model, tmp_path, no_report):
    patient = patient_of(stored(model("bert"), tmp_path, tickets("")))
    train, out = patient.task.splits["train"], np.arange(0, 240, 4)
    own = patient.classifier
    votes = Votes(own, train, uninformative(own, train))
    votes.write(without=out)
    first = embeddings(patient)
    votes._wanted[out] *= -1
    votes.write(without=out)
    assert torch.equal(embeddings(patient), first)
    assert (votes.tallies(out).argmax(axis=1) == train.targets[out, 0]).mean() > 0.8
    votes.write(without=out + 1)
    assert not torch.allclose(embeddings(patient), first)


def test_texts_with_no_token_that_may_vote_leave_the_embeddings_alone(model, tmp_path, no_report):
    patient = patient_of(stored(model("bert"), tmp_path, tickets("")))
    own, train, before = patient.classifier, patient.rows("train", 30), embeddings(patient)
    seen = [one._replace(roles=("template",) * len(one.ids)) for one in uninformative(own, train)]
    Votes(own, train, seen).write()
    assert torch.equal(embeddings(patient), before)


def test_several_labels_a_text_get_a_vote_each(model, tmp_path, no_report):
    rows = tickets("", 600)
    second = np.random.RandomState(1).rand(len(rows)) < 0.4
    rows = rows.assign(
        text=rows.text + np.where(second, " train", ""), label=rows.label + np.where(second, "|trip", "")
    )
    patient = patient_of(stored(model("bert"), tmp_path, rows, label_separator="|"))
    train = patient.task.splits["train"]
    assert refit_readout(patient, train.take(np.arange(200)), True, train).conditions("test").worst > 0.7


def test_there_are_no_votes_where_words_tell_nothing_or_classes_would_fill_the_embeddings(model, tmp_path, no_report):
    patient = patient_of(stored(model("bert"), tmp_path, tickets("", 60)))
    rows = tickets("", 3000)
    shuffled = rows.assign(label=np.random.RandomState(0).permutation(rows.label))
    told = [WordCount(replace(patient, task=lp.load_task(one))).tell_the_class() for one in (rows, shuffled)]
    many = lp.load_task(pd.DataFrame({"text": rows.text, "label": [f"c{at % 50}" for at in rows.index]}))
    assert told == [True, False]
    assert can_vote(patient.classifier, patient.task) and not can_vote(patient.classifier, many)


def test_words_settle_the_class_only_where_they_leave_little_in_doubt(model, tmp_path, no_report):
    patient, rows = patient_of(stored(model("bert"), tmp_path, tickets("", 60))), tickets("", 3000)
    random = np.random.RandomState(0)
    noisy = rows.assign(label=rows.label.where(random.rand(len(rows)) < 0.5, random.permutation(rows.label)))
    counts = [WordCount(replace(patient, task=lp.load_task(one))) for one in (rows, noisy)]
    assert [(one.tell_the_class(), one.settle_the_class()) for one in counts] == [(True, True), (True, False)]


@pytest.mark.parametrize(
    ("train_rows", "classes", "settled", "rows"),
    [(800, 4, None, 1600), (800, 4, False, 1200), (800, 4, True, 600), (800, 20, True, 1200), (800, 77, True, 1600)],
)
def test_the_readout_takes_fewer_rows_where_words_settle_a_few_classes(train_rows, classes, settled, rows):
    voting = None if settled is None else SimpleNamespace(settle_the_class=lambda: settled)
    assert _readout_rows(train_rows, classes, voting) == rows


@pytest.mark.parametrize("loss", ["full-vocab", "label-tokens"])
def test_a_cured_model_that_would_no_longer_write_a_label_is_said_so(model, tmp_path, no_report, blank_figures, loss):
    run = stored(model("gpt2"), tmp_path / "out", tickets(""), "voc", 8, loss=loss, method="full", epochs=4)
    result = lp.repair(run, out=tmp_path / "cured", train_rows=60, progress=False)
    assert result.method.startswith("reset+")
    assert any("it may write another word" in notice for notice in result.notices) == (loss == "full-vocab")


def attempt(method, worst, follows=0.0):
    """With a standard error of 0.04."""
    scores = {"absent": Score(0.9, 0.85, 0.95), "reversed": Score(worst, worst - 0.08, worst + 0.08)}
    return Attempt(method, Conditions(scores, {}, Score(follows, 0, 1), Group("a", "b", 0.5, 9), 0.2, 0.02, 100), 1.0)


@pytest.mark.parametrize(
    ("worst", "follows", "enough"),
    [(0.78, 0.0, ["votes", "readout"]), (0.67, 0.0, ["votes"]), (0.65, 0.0, []), (0.78, 0.2, [])],
)
def test_training_follows_votes_only_where_they_plainly_fall_short(worst, follows, enough):
    aim = Yardstick("a bag of words", 0.8)  # It takes 0.77 to keep 0.95 of its lead, and 0.74 for 0.9.
    assert [name for name in ("votes", "readout") if _is_enough(attempt(name, worst, follows), aim)] == enough


@pytest.mark.parametrize(
    ("method", "follows", "enough"), [("reset+votes", 0.0, True), ("reset+votes", 0.2, False), ("votes", 0.0, False)]
)
def test_training_on_far_fewer_rows_than_were_counted_only_follows_where_a_marker_may_be_left(method, follows, enough):
    assert _is_enough(attempt(method, 0.5, follows), Yardstick("a bag of words", 0.8), outnumbered=True) == enough


@pytest.mark.parametrize(
    ("first", "trained", "chosen"),
    [
        ("reset+votes", 0.63, "reset+votes"),
        ("reset+votes", 0.65, "reset+training"),
        ("reset+readout", 0.61, "reset+training"),
    ],
)
def test_training_replaces_votes_only_where_it_is_plainly_better(first, trained, chosen):
    assert Attempt.best([attempt(first, 0.6), attempt("reset+training", trained)]).method == chosen
