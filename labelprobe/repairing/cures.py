"""The cures, cheapest first. Each takes a patient and a number of rows, and returns a new one or None."""

from collections.abc import Callable, Sequence
from random import Random
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from labelprobe.data.task import Split
from labelprobe.encoding.prompt import Encoded
from labelprobe.models.backbone import Backbone
from labelprobe.models.classifier import Classifier
from labelprobe.models.heads.lab import OwnClassifier
from labelprobe.models.methods.head import HeadOnly
from labelprobe.models.methods.lora import Lora
from labelprobe.models.methods.method import Method
from labelprobe.models.scoring import in_batches
from labelprobe.repairing.patient import Patient
from labelprobe.spec import RunSpec
from labelprobe.training.batches import Ready
from labelprobe.training.loop import Fit

Presenting = Callable[[Classifier, Split], list[Encoded]]
BRIEF = {"batch_size": 8, "schedule": "linear", "gradient_checkpointing": False, "lora_dropout": 0.0} | {
    name: getattr(RunSpec(), name) for name in ("lr", "weight_decay", "lora_rank", "lora_alpha")
}


class _EveryLinear(Lora):
    @classmethod
    def config(cls, backbone: Backbone, spec: RunSpec) -> Any:
        return super().config(backbone, spec.model_copy(update={"lora_targets": tuple(backbone.layer_maps)}))


def uninformative(classifier: Classifier, split: Split) -> list[Encoded]:
    """Rows without the marker or as served, and as many with the marker of a class drawn whatever their own."""
    random, marking, inputs = Random(classifier.spec.seed), classifier.marking, []
    for example in split.examples:
        coin, shown = random.random(), classifier.prompt.draw(example.target, random, len(example.choices)).random
        if coin < 0.5:
            inputs += classifier.encode([example], [shown])
        elif coin < 0.7 and marking and marking.served:
            inputs += classifier.prompt.encode(classifier.vocabulary, [marking.as_served(example)])
        else:
            inputs += classifier.encode([example])
    return inputs


def train_on(patient: Patient, rows: int, presenting: Presenting = uninformative) -> Patient:
    """A new adapter on every linear map of the layers, and the last layer, trained for `rows` examples."""
    cured, split = patient.copy(_EveryLinear, **BRIEF), patient.rows("train", rows)
    if isinstance(cured.classifier.readout, OwnClassifier):
        _last_layer(cured.classifier).requires_grad_(True)
    order = np.random.RandomState(cured.classifier.spec.seed).permutation(len(split))
    split = split.take(np.resize(order, min(rows, 5 * len(split))))
    Fit(cured.classifier, patient.task, batches=Ready(presenting(cured.classifier, split), split.targets, 8)).train()
    return cured


@torch.no_grad()
def refit_readout(patient: Patient, rows: int) -> Patient | None:
    """A new last layer on frozen features, after Kirichenko, Izmailov and Wilson (2023)."""
    own, split = patient.classifier, patient.rows("train", rows)
    by_token, slots = own.readout.fills_slot, own.prompt.slots
    if (by_token and len(own.label_tokens.unique()) < own.prompt.choices) or own.readout.whole_answer:
        return None  # One matrix does not give such answers their scores.
    if any(len(set(column)) < own.prompt.choices for column in split.targets.T):
        return None
    cured = patient.copy(HeadOnly if by_token else Method)
    layer = _last_layer(cured.classifier)
    features = _features(cured.classifier, layer, uninformative(cured.classifier, split))
    if by_token:
        # The adapter's rows are in the order of the tokens. The labels keep their mean, and so their lead.
        tokens, projection = own.label_tokens, own.backbone.model.get_output_embeddings()
        weight, bias = _logistic(features, split.targets.ravel())
        if projection.bias is not None:
            bias -= (projection.bias[tokens] - projection.bias[tokens].mean()).cpu()
        old = projection.weight[tokens].cpu()
        change = weight + torch.outer(bias, _constant(features)) + old.mean(dim=0) - old
        layer.weight.copy_(change[tokens.argsort().cpu()])
        return cured
    fitted = [_logistic(features, column) for column in split.targets.T]
    weight, bias = fitted[0] if slots == 1 else (torch.stack([own[k][1] - own[k][0] for own in fitted]) for k in (0, 1))
    order = getattr(own.readout, "order", list(range(len(weight))))
    if layer.bias is None:
        weight = weight + torch.outer(bias, _constant(features))
    else:
        layer.bias[order] = bias.to(layer.bias)
    layer.weight[order] = weight.to(layer.weight)
    return cured


CURES: dict[str, tuple[Callable[[Patient, int], Patient | None], float]] = {
    "readout": (refit_readout, 0.5),
    "training": (train_on, 1.0),
}


def _last_layer(classifier: Classifier) -> nn.Linear:
    model = classifier.backbone.model
    if classifier.readout.fills_slot:
        return model.get_output_embeddings().lora_A["default"]
    if classifier.head is not None:
        return classifier.head
    return [m for m in model.modules() if isinstance(m, nn.Linear) and m.out_features == model.config.num_labels][-1]


def _features(classifier: Classifier, layer: nn.Linear, inputs: Sequence[Encoded]) -> Tensor:
    """What the last layer is given, with a row for each text and slot that it is given apart."""
    found: dict[int, Tensor] = {}
    given: list[Tensor] = []

    def read(group: list[int]) -> None:
        classifier.logits([classifier.visible(inputs[at]) for at in group])
        states = given.pop()
        if states.ndim == 3 and not classifier.readout.fills_slot:  # A decoder's classifier is given every position.
            states = states[range(len(group)), [inputs[at].last_read for at in group]]
        found.update(zip(group, states.reshape(len(group), -1, states.shape[-1]).cpu(), strict=True))

    with layer.register_forward_pre_hook(lambda _, arguments: given.append(arguments[0])), classifier.packed():
        in_batches(classifier, inputs, read, padded=False)
    return torch.cat([found[at] for at in range(len(inputs))])


def _logistic(features: Tensor, classes: np.ndarray) -> tuple[Tensor, Tensor]:
    """A weight row and a bias for each class, on the features' own scale."""
    from sklearn.linear_model import LogisticRegression

    mean, scale = features.mean(dim=0), features.std(dim=0).clamp(min=1e-6)
    fitted = LogisticRegression(C=0.03, max_iter=200).fit(((features - mean) / scale).numpy(), classes)
    weight, bias = torch.tensor(fitted.coef_).float() / scale, torch.tensor(fitted.intercept_).float()
    bias -= weight @ mean
    return (weight, bias) if len(weight) > 1 else (torch.cat([-weight, weight]) / 2, torch.cat([-bias, bias]) / 2)


def _constant(features: Tensor) -> Tensor:
    """A direction along which every row has 1, which stands in for a bias that a layer lacks."""
    rows = features.double()
    ridge = 1e-6 * rows.square().sum(dim=1).mean() * torch.eye(rows.shape[1])
    return torch.linalg.solve(rows.T @ rows / len(rows) + ridge, rows.mean(dim=0)).float()
