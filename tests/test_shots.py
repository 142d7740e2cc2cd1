"""Demonstrations in the context, and a model that trains nothing."""

from collections import Counter

import pandas as pd
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

import labelprobe as lp
from labelprobe.encoding.demonstrations import draw_shots
from labelprobe.encoding.pretrained import open_pretrained
from labelprobe.encoding.prompt import Shown


def test_demonstrations_are_spread_over_the_classes_and_drawn_by_the_seed(task):
    draws = [draw_shots(lp.RunSpec(shots=7, seed=seed), task) for seed in (0, 0, 1)]
    assert draws[0] == draws[1] != draws[2]
    assert all(sorted(Counter(shot.shown for shot in shots).values()) == [2, 2, 3] for shots in draws)


def test_wrong_labels_change_nothing_else(task):
    true, flipped, random = (
        draw_shots(lp.RunSpec(shots=18, shot_labels=labels), task) for labels in ("true", "flipped", "random")
    )
    assert [shot.example for shot in true] == [shot.example for shot in flipped] == [shot.example for shot in random]
    right = [sum(shot.shown == shot.example.target for shot in shots) for shots in (true, random, flipped)]
    assert right[0] == 18 > right[1] > right[2] == 0


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_context_is_what_the_tokenizer_makes_of_its_lines(planned, family):
    plan, sample, pretrained = planned(family, shots=3)
    lines = [
        f"{row.text} The predicted category is: {plan.codes[label]}\n"
        for row, (label,) in draw_shots(plan.spec, sample)
    ]
    (encoded,) = plan.prompt.encode(pretrained.vocabulary, ["Boil it."])
    whole = pretrained.vocabulary.tokenizer("".join(lines) + f"Boil it. The predicted category is: {plan.codes[0]}")
    assert list(plan.prompt.visible(encoded)) == whole["input_ids"][:-1]
    assert plan.verdict.verdict == "safe"


def test_no_row_finds_itself_among_its_demonstrations(planned):
    rows = tiny.frame()
    copies = rows[rows.split == "train"].head(12).assign(split="test")
    plan, sample, pretrained = planned("gpt2", data=lp.load_task(pd.concat([rows, copies])), shots=3)
    for name, split in sample.splits.items():
        shown = [Shown.everywhere(row.target) for row in split.examples] if name == "train" else None
        inputs = plan.prompt.encode(pretrained.vocabulary, split.examples, shown)
        for text, encoded in zip(split.texts, inputs, strict=True):
            assert pretrained.vocabulary.decode(encoded.ids).count(text) == 1
            assert encoded.fields.count("demonstration_label") == 3 or name == "train"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"shots": 19}, "as many training rows"),
        ({"shots": 18}, "demonstrations and labels need"),
        ({"shot_labels": "random"}, "Add shots"),
    ],
)
def test_demonstrations_that_cannot_be_given_get_a_message(task, model, settings, message):
    with pytest.raises(lp.InputError, match=message):
        lp.perturb(task, model=model("gpt2"), dry_run=True, **settings)


def test_a_frozen_model_is_scored_as_it_was_pretrained(task, model, tmp_path, no_report):
    study = lp.perturb(task, model=model("gpt2"), method="frozen", shots=3, seeds=[0, 1], out=tmp_path)
    assert study.results.layout.unique().tolist() == ["excl"]
    assert study.results.outcome.isna().all()
    network = AutoModelForCausalLM.from_pretrained(model("gpt2"))
    vocabulary = open_pretrained(model("gpt2")).vocabulary
    for run in study.runs:
        prompt = run.record.prompt
        (encoded,) = prompt.encode(vocabulary, task.splits["test"].examples[:1])
        logits = network(torch.tensor([prompt.visible(encoded)])).logits[0, -1, [ids[0] for ids in prompt.targets]]
        assert run.table("predictions", "test").scores[0] == pytest.approx(logits.detach().numpy(), abs=1e-4)


def test_a_long_first_column_leaves_the_second_in_a_demonstration(planned):
    rows = tiny.frame().assign(premise="and so on " * 30, text=lambda table: table.text + " Really.")
    pairs = lp.load_task(rows, text_column=["premise", "text"])
    plan, _, pretrained = planned("llama", data=pairs, shots=1)
    shown = [piece.options[0] for piece in plan.prompt.eval if piece.field == "demonstration"]
    assert "Really." in pretrained.vocabulary.decode(sum(shown, ()))
