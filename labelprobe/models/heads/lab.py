"""`lab`: a new linear layer on a pooled hidden state. And the same from a model that has such a layer already."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from labelprobe.data.task import Task
from labelprobe.encoding.prompt import Encoded, Prompt, ReadRule
from labelprobe.models.backbone import Backbone
from labelprobe.models.heads.head import Encodings, Head, Scores
from labelprobe.spec import RunSpec
from perturbations import baseline

if TYPE_CHECKING:
    from labelprobe.models.classifier import Classifier


class Lab(Head):
    name, fills_slot, baseline = "lab", False, baseline("lab")

    def settings(self, spec: RunSpec, task: Task, causal: bool) -> dict[str, Any]:
        return {"pooling": spec.pooling or ("last" if causal else "first")}

    def read_rule(self, spec: RunSpec, causal: bool) -> ReadRule:
        return spec.pooling or "first"

    def layer(self, backbone: Backbone, prompt: Prompt) -> nn.Linear | None:
        layer = nn.Linear(backbone.width, prompt.slots if prompt.slots > 1 else prompt.choices)
        nn.init.normal_(layer.weight, std=0.02)
        nn.init.zeros_(layer.bias)
        return layer.to(backbone.device)

    def logits(self, classifier: "Classifier", batch: Encodings, full_vocab: bool) -> Scores:
        assert classifier.head is not None
        hidden = classifier.backbone.hidden(classifier.inputs([classifier.row(e, e.reads[0]) for e in batch]))
        groups = hidden.split([len(encoded.reads[0]) for encoded in batch])
        return as_slots(classifier.head(torch.stack([group.mean(dim=0) for group in groups])), classifier.prompt.slots)

    def supervised(self, prompt: Prompt, encoded: Encoded, gold: list[int]) -> dict[str, Any]:
        return {"input_ids": encoded.ids, "labels": gold if prompt.slots > 1 else gold[0]}


class OwnClassifier(Lab):
    """A sequence classifier's own head, whose output `order[k]` is class k."""

    def __init__(self, order: Sequence[int]) -> None:
        self.order = list(order)

    def layer(self, backbone: Backbone, prompt: Prompt) -> None:
        return None

    def logits(self, classifier: "Classifier", batch: Encodings, full_vocab: bool) -> Scores:
        inputs = classifier.backbone.pad([classifier.row(encoded, (0,)) for encoded in batch])
        return as_slots(classifier.backbone.forward(inputs).float()[:, self.order], classifier.prompt.slots)


def as_slots(logits: Float[Tensor, "example class"], slots: int) -> Scores:
    if slots == 1:
        return logits[:, None]
    return torch.stack([torch.zeros_like(logits), logits], dim=-1)  # A softmax over (0, s) is sigmoid(s).
