"""`lab`: a new linear layer on a pooled hidden state. And the same from a model that has such a layer already."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from labelprobe.data.task import Task
from labelprobe.encoding.architectures import Architecture, ReadRule
from labelprobe.encoding.prompt import Encoded, Prompt
from labelprobe.models.backbone import Backbone, editing_output, find_layers
from labelprobe.models.heads.head import Encodings, Head, Scores
from labelprobe.models.rows import Inputs, Row
from labelprobe.spec import RunSpec
from perturbations import baseline

if TYPE_CHECKING:
    from labelprobe.models.classifier import Classifier


class Lab(Head):
    name, fills_slot, baseline = "lab", False, baseline("lab")

    def settings(self, spec: RunSpec, task: Task, architecture: Architecture) -> dict[str, Any]:
        return {"pooling": spec.pooling or architecture.pooling}

    def read_rule(self, spec: RunSpec, architecture: Architecture) -> ReadRule:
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
        backbone, rows = classifier.backbone, [classifier.row(encoded, encoded.reads[0][:1]) for encoded in batch]
        found = _at_reads(backbone, classifier.inputs(rows)) if classifier.packing else _pooled(backbone, rows)
        return self.by_class(found, classifier.prompt.slots)

    def by_class(self, logits: Float[Tensor, "example output"], slots: int) -> Scores:
        """A lone output is the log-odds of a second class against a first."""
        if logits.shape[1] < len(self.order):
            logits = torch.cat([torch.zeros_like(logits), logits], dim=1)
        return as_slots(logits.float()[:, self.order], slots)

    @torch.no_grad()
    def packs(self, backbone: Backbone) -> bool:
        """Only a head that reads one position: an encoder's first, or a decoder's last."""
        pooled = backbone.architecture.pooled_position
        rows = [backbone.sample_row(backbone.sample_ids(length, length), (pooled(length),)) for length in (4, 6)]
        try:
            return backbone.agree(lambda: _at_reads(backbone, backbone.pad(rows)), lambda: _pooled(backbone, rows))
        except Exception:  # A head built another way fails in a way of its own.
            return False


def _pooled(backbone: Backbone, rows: list[Row]) -> Float[Tensor, "example output"]:
    """The model's own forward pass. A decoder finds a row's end by the padding, so without any it is lent one."""
    config = backbone.model.config.get_text_config()
    if backbone.architecture.pooling != "last" or getattr(config, "pad_token_id", None) is not None:
        return backbone.forward(backbone.pad(rows))
    config.pad_token_id = min(set(range(len(rows) + 1)) - {row.ids[-1] for row in rows})
    try:
        return backbone.forward(backbone.pad(rows, config.pad_token_id))
    finally:
        config.pad_token_id = None


def _at_reads(backbone: Backbone, inputs: Inputs) -> Float[Tensor, "read output"]:
    if backbone.architecture.pooling == "last":  # Transformers gives all of these one linear layer.
        return backbone.model.score(backbone.hidden(inputs).to(backbone.dtype))
    layers = find_layers(backbone.model)
    assert layers is not None
    # What follows the last layer is given each read position as the first of a row of its own.
    with editing_output(layers[-1], lambda states: states.to(backbone.device)[inputs.reads][:, None]):
        return backbone.forward(inputs)


def as_slots(logits: Float[Tensor, "example class"], slots: int) -> Scores:
    if slots == 1:
        return logits[:, None]
    return torch.stack([torch.zeros_like(logits), logits], dim=-1)  # A softmax over (0, s) is sigmoid(s).
