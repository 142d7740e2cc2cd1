"""A model that was trained elsewhere, behind the interface that the probes use."""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from labelprobe.data.task import Split
from labelprobe.encoding.prompt import Encoded, Prompt
from labelprobe.models.backbone import Backbone
from labelprobe.models.classifier import Classifier, as_slots
from labelprobe.spec import RunSpec
from perturbations import InputError
from perturbations.errors import listing


class Examined(Classifier):
    """It takes the plain path. A sequence classifier keeps its own head, whose output `order[k]` is class k."""

    def __init__(self, model: Any, backbone: Backbone, spec: RunSpec, prompt: Prompt, order: Sequence[int]) -> None:
        self._describe(backbone, spec, prompt)
        self.model, self.order = model, list(order)

    def logits(self, batch: Sequence[Encoded], full_vocab: bool = False) -> Float[Tensor, "example slot choice"]:
        if self.spec.head != "lab":
            return super().logits(batch, full_vocab)
        inputs = self.backbone.pad([self._row(encoded, (0,)) for encoded in batch])
        return as_slots(self.backbone.forward(inputs).float()[:, self.order], self.prompt.slots)

    @torch.no_grad()
    def suits(self, split: Split) -> float:
        """In the training layout, a language model's probability of any label, or a classifier's of the gold class."""
        shares = []
        for encoded, gold in zip(self.encode(split.texts, split.targets.tolist()), split.targets, strict=True):
            chances = self.logits([encoded], full_vocab=True)[0].softmax(dim=-1)
            if self.spec.head == "lab":
                shares.append(chances[range(len(gold)), gold.tolist()].mean())
            else:
                shares.append(chances[:, self.label_tokens.unique()].sum(dim=-1).mean())
        return float(torch.stack(shares).mean())


def output_order(config: Any, classes: Sequence[str]) -> tuple[list[int], list[str]]:
    """Which of a classifier's outputs is each class, and a notice if that had to be assumed."""
    names = [str(config.id2label[index]).casefold() for index in range(config.num_labels)]
    if all(name.casefold() in names for name in classes) and len(names) == len(classes):
        return [names.index(name.casefold()) for name in classes], []
    if len(names) != len(classes) or not all(name.startswith("label_") for name in names):
        raise InputError(
            f"The model's classes are {listing(config.id2label.values())}, and the data's {listing(classes)}. "
            "Make them agree, with --class-names or the config's id2label."
        )
    notice = f"The model's config names no classes, so its outputs are taken to be {listing(classes)}, in that order."
    return list(range(len(classes))), [notice]
