"""How the outputs of a model that was trained elsewhere answer to a task's classes."""

from collections.abc import Sequence
from typing import Any

import torch

from labelprobe.data.task import Split
from labelprobe.models.classifier import Classifier
from perturbations import InputError
from perturbations.errors import listing


@torch.no_grad()
def suits(classifier: Classifier, split: Split) -> float:
    """In the training layout, a language model's probability of any label, or a classifier's of the gold class."""
    shares = []
    for encoded, gold in zip(classifier.as_trained(split.examples), split.targets, strict=True):
        chances = classifier.logits([encoded], full_vocab=True)[0].softmax(dim=-1)
        if classifier.readout.fills_slot:
            shares.append(chances[:, classifier.label_tokens.unique()].sum(dim=-1).mean())
        else:
            shares.append(chances[range(len(gold)), gold.tolist()].mean())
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
