"""Fits that share a line, against the same fits alone."""

import pytest
import torch
from test_forward import attention, close  # noqa: F401
from test_generation import REPLY, reasoned  # noqa: F401

from labelprobe.models.backbone import Backbone
from labelprobe.models.classifier import Classifier, longest_in
from labelprobe.models.together import Member, kind_of_fit, train_together
from labelprobe.models.training import Fit, State

# Llama has no dropout of its own. Every linear map is adapted, and so those of the last layer's tail too.
STILL = {"lora_dropout": 0, "lora_targets": ("q_proj", "v_proj", "o_proj", "down_proj"), "instruction": "list"}
DIFFERENT = [
    {"case": 1, "seed": 1, "epochs": 1, "batch_size": 9},
    {"case": 7, "seed": 2, "epochs": 2, "batch_size": 7, "lr": 3e-3, "schedule": "linear"},
    {"case": 1, "seed": 3, "epochs": 1, "batch_size": 5, "weight_decay": 0.5},
]


def together_and_alone(plans):
    backbone = Backbone(plans[0].pretrained, torch.device("cpu"), torch.float32)
    assert len({kind_of_fit(plan.spec, plan.prompt) for plan, *_ in plans}) == 1
    together = train_together(backbone, [Member(plan.spec, plan.prompt, task) for plan, task, _ in plans])
    for found, (plan, task, pretrained) in zip(together, plans, strict=True):
        with Classifier(backbone, plan.spec, plan.prompt, longest_in(task, plan.prompt, pretrained)) as classifier:
            yield found, Fit(classifier, task).run()


def assert_same_fit(found, expected):
    # Adam's first moment is a running mean of the gradients themselves.
    close(found.optimizer, expected.optimizer)
    close(found.last, expected.last)
    assert found.tally.curve == [pytest.approx(point, rel=1e-3) for point in expected.tally.curve]
    assert (found.tally.step, found.tally.tokens) == (expected.tally.step, expected.tally.tokens)


@pytest.mark.usefixtures("attention")
@pytest.mark.parametrize(("head", "tokens"), [("lab", 4096), ("voc", 600), ("answer", 4096)])
def test_each_fit_ends_where_it_would_alone(planned, head, tokens):
    plans = [planned("llama", head=head, micro_batch_tokens=tokens, **STILL, **own) for own in DIFFERENT]
    for found, expected in together_and_alone(plans):
        assert_same_fit(found, expected)


def test_so_do_fits_on_replies(planned, reasoned):  # noqa: F811
    settings = {"data": reasoned, "layout": REPLY, "head": "answer", "epochs": 1, "batch_size": 18, **STILL}
    for found, expected in together_and_alone([planned("llama", seed=seed, **settings) for seed in (1, 2)]):
        assert_same_fit(found, expected)


def test_a_fit_goes_on_alone_from_a_checkpoint_that_it_made_in_company(planned):
    plans, saved = [planned("llama", **STILL, **settings) for settings in DIFFERENT[:2]], []
    backbone = Backbone(plans[0].pretrained, torch.device("cpu"), torch.float32)
    members = [Member(plan.spec, plan.prompt, task) for plan, task, _ in plans]
    members[1] = members[1]._replace(on_checkpoint=lambda state: saved.append(state.to_bytes()))
    expected = train_together(backbone, members)[1]
    with Classifier(backbone, members[1].spec, members[1].prompt, 150) as classifier:
        assert_same_fit(Fit(classifier, members[1].task, State.from_bytes(saved[0])).run(), expected)


def test_what_cannot_share_a_line(planned):
    kinds = [kind_of_fit(plan.spec, plan.prompt) for plan, *_ in (planned("llama", lora_rank=r) for r in (2, 4))]
    plan, task, pretrained = planned("gemma2", method="dora")
    assert kinds[0] != kinds[1] and kind_of_fit(plan.spec, plan.prompt) is None
    plan = planned("gemma2").plan
    backbone = Backbone(pretrained, torch.device("cpu"), torch.float32)
    assert train_together(backbone, [Member(plan.spec, plan.prompt, task)] * 2) is None
