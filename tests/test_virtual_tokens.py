"""Prompt and prefix tuning against PEFT's own forward pass."""

import numpy as np
import pytest
import tiny
import torch
from peft import PeftModel
from test_forward import close, gradients, training_batch
from test_generation import assert_generates_as_transformers, questions
from torch.nn.functional import cross_entropy

import labelprobe as lp

COUNT = 3
METHODS = pytest.mark.parametrize("method", ["prompt", "prefix"])


def peft_pass(model, encoded, **options):
    ids = torch.tensor([encoded.ids])
    inputs = {"input_ids": ids[:, : encoded.target or None]}
    inputs |= {"decoder_input_ids": ids[:, encoded.target :]} if encoded.target else {}
    return model(**inputs, attention_mask=torch.ones_like(inputs["input_ids"]), **options)


def peft_scores(model, encoded, tokens):
    return peft_pass(model, encoded).logits[0, encoded.last_read - len(encoded.ids), tokens]


@METHODS
@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2", "roberta", "t5", "bart"])
def test_scores_and_gradients_are_pefts(classifier, task, family, method):
    built = classifier(family, 1, method=method, virtual_tokens=COUNT, instruction="question")
    batch, gold = training_batch(built, task)
    expected = torch.stack([peft_scores(built.model, encoded, built.label_tokens) for encoded in batch])
    with built.packed():
        close(built.scores(batch)[:, 0], expected)
        found = gradients(built, built.loss(batch, gold))
    close(found, gradients(built, cross_entropy(expected, gold[:, 0], reduction="sum")))
    close(built.scores(batch)[:, 0], expected)
    assert found[0].any(dim=1).all() and bool(built.fast) == (family in tiny.CORE)


@METHODS
@pytest.mark.parametrize("fast", [True, False])
def test_attention_has_the_virtual_tokens_last(classifier, task, method, fast):
    built = classifier("llama", 1, method=method, virtual_tokens=COUNT)
    built.fast = built.fast if fast else None
    batch, _ = training_batch(built, task)
    for weights, encoded in zip(built.attention(batch), batch, strict=True):
        with built.backbone.attention("eager"):
            layers = torch.cat(peft_pass(built.model, encoded, output_attentions=True).attentions)
        expected = layers[:, :, encoded.last_read - len(encoded.ids)]
        close((weights[..., -COUNT:], weights[..., : len(encoded.ids)]), (expected[..., :COUNT], expected[..., COUNT:]))


@METHODS
@pytest.mark.parametrize("family", ["llama", "gpt_neo"])
def test_generation_is_pefts(classifier, task, family, method):
    built = classifier(family, method=method, virtual_tokens=COUNT)
    assert_generates_as_transformers(built, questions(built, task, 5))


@METHODS
@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_plain_peft_loads_the_adapter_and_gives_the_runs_scores(model, task, tmp_path, no_report, family, method):
    settings = {"epochs": 1, "batch_size": 6, "probe_rows": 3, "virtual_tokens": COUNT, "progress": False}
    run = lp.perturb(task, model=model(family), method=method, cases=[1], out=tmp_path, **settings).get(case=1)
    built, stored = lp.load_classifier(run), run.table("predictions", "test").scores[0]
    plain = built.backbone.pretrained.language_model_class.from_pretrained(model(family))
    (encoded,) = built.encode(task.splits["test"].texts[:1])
    found = peft_scores(PeftModel.from_pretrained(plain, run.weights), encoded, built.label_tokens)
    np.testing.assert_allclose(found.detach(), stored, atol=1e-3)
    np.testing.assert_allclose(built.scores([encoded]).detach()[0, 0], stored, atol=1e-3)
    assert run.curves.validation_loss.nunique() > 1


def test_a_prefix_that_would_be_lost_is_refused(classifier):
    with pytest.raises(lp.InputError, match="does not go with gradient_checkpointing"):
        classifier("gpt2", method="prefix", gradient_checkpointing=True)
    with pytest.raises(lp.InputError, match="prefix tuning does not work"):
        classifier("lfm2", method="prefix")
