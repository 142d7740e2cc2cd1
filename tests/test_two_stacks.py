"""Encoder-decoders: the label in the source or in the target, against Transformers' own tokenizer and loss."""

import json

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import labelprobe as lp
from labelprobe.encoding.prompt import Shown
from perturbations import Layout

FAMILIES = ["t5", "bart"]


@pytest.mark.parametrize(
    ("label_in", "head", "leaking"),
    [
        ("source", "voc", "0145678"),
        ("source", "lab", "0145678"),
        ("target", "voc", "15678"),
        ("target", "lab", "0145678"),
    ],
)
def test_a_source_leaks_as_an_encoder_does_and_a_target_as_a_decoder(model, task, label_in, head, leaking):
    verdicts = lp.perturb(task, model=model("t5"), head=head, label_in=label_in, dry_run=True).verdicts
    assert "".join(verdicts.layout[verdicts.verdict == "leak"].str[-1]) == leaking


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("label_in", ["source", "target"])
@pytest.mark.parametrize("case", [0, 1, 8])
def test_the_verdict_is_a_leak_just_where_the_models_own_logits_move_with_the_label(
    planned, model, family, label_in, case
):
    plan, sample, pretrained = planned(family, case, label_in=label_in)
    network, texts = AutoModelForSeq2SeqLM.from_pretrained(model(family)).eval(), sample.splits["train"].texts[:1] * 2
    logits = []
    for row in plan.prompt.encode(pretrained.vocabulary, texts, [Shown.everywhere([k]) for k in (0, 1)]):
        source, target = (torch.tensor([ids]) for ids in (row.ids[: row.target], row.ids[row.target :]))
        logits.append(network(input_ids=source, decoder_input_ids=target).logits[0, row.last_read - row.target])
    assert torch.equal(*logits) == (plan.verdict.verdict != "leak")


def test_an_appended_label_in_the_target_shares_the_baselines_fit(planned):
    fits = {
        (stack, case): planned("t5", case, label_in=stack).plan.fit
        for stack in ("source", "target")
        for case in (None, 0)
    }
    assert fits["target", 0] == fits["target", None]
    assert len(set(fits.values())) == 3


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "design", [{"cases": [0]}, {"cases": [0], "head": "answer"}, {"layouts": [Layout("r", reply="So: {label}")]}]
)
def test_an_export_is_shifted_as_the_model_shifts_its_own_labels(model, task, tmp_path, family, design):
    lp.perturb(task, model=model(family), export=tmp_path, **design)
    row = json.loads(next(tmp_path.glob("*/*incl/*/train.jsonl")).read_text().splitlines()[0])
    tokenizer, network = (
        AutoTokenizer.from_pretrained(model(family)),
        AutoModelForSeq2SeqLM.from_pretrained(model(family)),
    )
    assert row["input_ids"] == tokenizer(row["text"])["input_ids"]
    labels = [tokenizer.bos_token_id if label == -100 else label for label in row["labels"]]  # BART's opening.
    assert network.prepare_decoder_input_ids_from_labels(torch.tensor([labels])).tolist() == [row["decoder_input_ids"]]
    assert tokenizer.decode(row["labels"][row["reads"][0] :], skip_special_tokens=True).strip() == row["target"]


def test_label_in_is_refused_where_no_model_has_two_stacks(model, task):
    with pytest.raises(lp.InputError, match="is for an encoder-decoder"):
        lp.perturb(task, model=model("gpt2"), label_in="target", dry_run=True)
