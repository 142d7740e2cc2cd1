"""What an Architecture says of a model is what plain Transformers does with it."""

import pickle

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from labelprobe.encoding.architectures import architecture_of
from labelprobe.encoding.pretrained import open_pretrained
from labelprobe.store.record import Plan

IDS = torch.arange(20, 26)[None]


@pytest.fixture(params=["gpt2", "llama", "bert"])
def opened(request, model):
    return open_pretrained(model(request.param))


def test_a_position_sees_the_tokens_that_its_logits_depend_on(opened):
    model, length = opened.language_model_class.from_pretrained(opened.location), IDS.shape[1]
    each_changed = IDS + 10 * torch.eye(length, dtype=torch.long)
    logits = model(torch.cat([IDS, each_changed])).logits
    depends = ((logits[1:] - logits[0]).abs().amax(dim=-1) > 1e-6).T
    assert depends.equal(opened.architecture.attention_mask(torch.ones_like(depends)))
    assert depends.sum(dim=1).tolist() == [opened.architecture.horizon(at, length) for at in range(length)]


def test_a_token_is_read_where_the_models_own_loss_scores_it(opened):
    model, labels = opened.language_model_class.from_pretrained(opened.location), torch.full_like(IDS, -100)
    labels[0, 3] = 40
    output = model(IDS, labels=labels)
    ours = -output.logits[0, 3 - opened.architecture.shift].log_softmax(dim=-1)[40]
    assert output.loss.item() == pytest.approx(ours.item(), rel=1e-6)


def test_the_pooled_position_is_the_one_that_the_models_own_classifier_reads(opened):
    model, states = AutoModelForSequenceClassification.from_pretrained(opened.location), []
    norm = [module for module in model.base_model.modules() if "Norm" in type(module).__name__][-1]
    norm.register_forward_hook(lambda _, __, output: states.append(output))
    (gradient,) = torch.autograd.grad(model(IDS).logits[0, 0], states)
    assert gradient[0].any(dim=-1).nonzero().item() == opened.architecture.pooled_position(IDS.shape[1])


@pytest.mark.parametrize(
    ("family", "settings", "expected"),
    [("bert", {}, "encoder"), ("bert", {"is_decoder": True}, "decoder"), ("mistral3", {}, "decoder")],
)
def test_a_config_decides_the_architecture(family, settings, expected):
    assert architecture_of(family, AutoConfig.for_model(family, **settings)).name == expected


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_an_encoder_decoder_is_neither_of_its_halves(family):
    assert architecture_of(family, AutoConfig.for_model(family)).name == "encoder-decoder"


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_a_prompt_is_the_same_when_stored_or_sent_to_a_worker(planned, family):
    plan = planned(family, 8).plan
    assert Plan.model_validate_json(plan.model_dump_json()).prompt == plan.prompt
    assert pickle.loads(pickle.dumps(plan)).prompt == plan.prompt
