"""What the probes show, store and conclude."""

import inspect

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from setups import load

import labelprobe as lp
from labelprobe.probing import PROBES
from labelprobe.probing.contrast import Contrast
from labelprobe.probing.probe import ProbeKeywords, ProbeOptions
from labelprobe.store.record import FORMAT
from perturbations import CASES, Layout, Role

SHORT = {"epochs": 1, "probe_rows": 9, "progress": False}


@pytest.fixture
def run(model, task, tmp_path, no_report):
    return lp.perturb(task, model=model("gpt2"), cases=[1], out=tmp_path, **SHORT).get(case=1)


def test_a_random_field_is_neither_the_gold_class_nor_swapped(classifier):
    built, split = (
        classifier("gpt2", layout=Layout("r", "{random} {text} {label}", "{text} {slot}")),
        lp.load_task().splits["train"],
    )
    split = split.take(np.flatnonzero(split.targets[:, 0] < 3))
    contrast = Contrast.of(built, split, len(split))
    random, again = ([e.ids[e.roles.index(Role.LABEL)] for e in inputs] for inputs in (contrast.true, contrast.swapped))
    gold = [built.prompt.train[0].options[value][0] for value in contrast.gold]
    assert random == again
    assert np.mean(np.equal(random, gold)) == pytest.approx(1 / 3, abs=0.12)


def test_a_layout_with_only_a_random_label_has_nothing_to_swap(model, task, tmp_path, no_report):
    layout = Layout("r", "{random} {text} is {slot}", "{text} is {slot}")
    run = lp.perturb(task, model=model("gpt2"), layouts=[layout], out=tmp_path, **SHORT).get(layout="r")
    assert run.record.measures["test"].swap_follow is None
    with pytest.raises(lp.InputError, match=r"only a \{random\} one"):
        lp.probes.knockout(run)


def test_a_smaller_probe_or_another_split_takes_nothing_away(run):
    large = lp.probes.logit_lens(run, texts=6).per_text
    small, other = lp.probes.logit_lens(run, texts=3), lp.probes.logit_lens(run, split="validation", texts=9)
    assert (small.table.texts == 3).all() and (other.table.texts == 6).all()
    assert run.probe_table("logit_lens").equals(large)
    assert run.probe_table("logit_lens").attrs == {"split": "test", "texts": 6, "format": FORMAT}
    assert run.probe_table("logit_lens", "validation").equals(other.per_text)
    assert lp.probes.attribution(run, split="validation", texts=1).finding.endswith("(Measured on validation.)")


def test_a_probe_that_is_asked_for_and_suits_no_run_says_so(cli, run):
    assert "None of these runs has a reply" in cli("probe", run.folder.parents[1], "--probes", "commitment").stderr


def test_each_probe_is_a_function_that_help_describes():
    for name in PROBES:
        function = getattr(lp.probes, name)
        assert inspect.isfunction(function) and name in lp.probes.__all__ and "`texts`" in function.__doc__
    assert set(ProbeKeywords.__annotations__) == set(ProbeOptions.model_fields)
    assert all(f"{name}:" in lp.probe.__doc__ for name in ProbeOptions.model_fields)


def test_a_probe_table_from_a_later_release_is_refused(run):
    table = lp.probes.logit_lens(run, texts=2).per_text
    table.attrs["format"] += 1
    table.to_parquet(run.probe_path("logit_lens"))
    with pytest.raises(lp.InputError, match="Upgrade labelprobe"):
        run.probe_table("logit_lens")


def test_reliability_is_given_for_a_case_read_at_the_label(model, task, tmp_path, no_report):
    run = lp.perturb(task, model=model("gpt2"), cases=[1], read_at="label", out=tmp_path, **SHORT).get(case=1)
    assert lp.probes.reliability(run, [0.5, 1], progress=False).table.reliability.tolist() == [0.5, 1]


@pytest.mark.parametrize(
    ("texts", "lost", "gained", "expected"),
    [
        (200, 1, 1, "only the readout is lost"),
        (20, 0, 0, "cannot be told"),
        (200, 16, 8, "cannot be told"),
        (200, 14, 0, "also cost"),
    ],
)
def test_only_the_readout_is_lost_only_within_the_margin(run, texts, lost, gained, expected):
    """In each of these, the two models' own intervals overlap."""
    before = np.arange(texts) >= texts // 10
    after = before.copy()
    after[:gained], after[texts - lost :] = True, False
    keys = {"row": range(texts), "site": "read position", "layer": 2, "measure": "accuracy"}
    table = pd.concat(
        pd.DataFrame({**keys, "model": m, "value": v * 1.0}) for m, v in (("trained", after), ("pretrained", before))
    )
    table.attrs["split"] = "test"
    summed = PROBES["linear_probe"].summarize(table)
    assert summed.low.max() < summed.high.min()
    assert expected in PROBES["linear_probe"].finding(run, table)


@torch.no_grad()
def test_the_linear_probe_finds_the_class_where_it_was_put_and_nowhere_else(model, tmp_path, no_report):
    """Every text is the same few words, with one of its class among them. The last block wipes the stream clean."""
    words = {"cooking": "one", "health": "two", "money": "three"}
    rows = tiny.frame((12, 3, 8)).reset_index(drop=True)
    rows["text"] = [f"{'so ' * (1 + at % 4)}{words[label]} {at}" for at, label in enumerate(rows.label)]
    planted, tokenizer = load(model("gpt2"))
    for at, word in enumerate(words.values()):
        planted.transformer.wte.weight[tokenizer(f" {word}")["input_ids"], at] = 30
    planted.transformer.h[-1].register_forward_hook(lambda _, __, output: output * 0 + torch.arange(32))
    study = lp.examine(planted, tokenizer, rows, CASES[0], probes=["linear_probe"], out=tmp_path, progress=False)
    accuracy = PROBES["linear_probe"].view(study.runs[0]).set_index(["site", "layer"]).value
    assert accuracy["text", 0] == accuracy["text", 1] == 1
    assert accuracy["text", 2] == pytest.approx(1 / 3)
    assert accuracy["read position", 0] < 0.6


@pytest.mark.parametrize(
    ("agreement", "sentence"),
    [
        ([0.5, 0.4, 0.6, 0.7, 1], "settled late: it is the final one on 50% of texts before it reasons, and on 70%"),
        ([0.5, 0.6, 0.95, 1, 1], "on 95% after 50% of its reasoning"),
        ([0.95, 1, 1, 1, 1], "On 95% of texts it gives the same answer without"),
    ],
)
def test_commitment_says_where_the_models_own_answer_is_settled(agreement, sentence):
    cuts = pd.DataFrame({"kept": [0, 0.25, 0.5, 0.75, 1], "value": agreement})
    table = pd.concat(cuts.assign(reasoning=name) for name in ("gold", "generated", "swapped"))
    assert sentence in PROBES["commitment"].describe(None, table)
