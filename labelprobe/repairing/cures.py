"""The cures. Each takes a patient and training rows, and returns a new one. With `reset` it starts from the
pretrained layers.
"""

from functools import partial
from math import ceil
from random import Random
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from labelprobe.data.sampling import stratified_rows
from labelprobe.data.task import Split
from labelprobe.encoding.prompt import Encoded
from labelprobe.models.backbone import Backbone
from labelprobe.models.classifier import Classifier
from labelprobe.models.heads.lab import OwnClassifier
from labelprobe.models.methods.head import HeadOnly
from labelprobe.models.methods.lora import Lora
from labelprobe.models.methods.method import Method
from labelprobe.repairing.linear import can_solve, given_to, lab_layer
from labelprobe.repairing.patient import Patient
from labelprobe.repairing.readout import blind_discriminant
from labelprobe.repairing.votes import Votes
from labelprobe.spec import RunSpec
from labelprobe.training.batches import Ready
from labelprobe.training.loop import Fit

BRIEF: dict[str, Any] = {"batch_size": 8, "schedule": "linear", "gradient_checkpointing": False, "lora_dropout": 0.0}
BRIEF |= {name: getattr(RunSpec(), name) for name in ("lr", "weight_decay", "lora_rank", "lora_alpha")}
MOST_FOLDS, LEFT_OUT = 4, 0.1  # A fold leaves out at most this share of the counted rows, if so few folds allow it.
PAIRS = 100  # Rows that are read both with a marker and without.


class _EveryLinear(Lora):
    @classmethod
    def config(cls, backbone: Backbone, spec: RunSpec) -> Any:
        return super().config(backbone, spec.model_copy(update={"lora_targets": tuple(backbone.layer_maps)}))


def uninformative(classifier: Classifier, split: Split) -> list[Encoded]:
    """Rows without the marker or as served, and as many with the marker of a class drawn whatever their own."""
    random, marking, examples = Random(classifier.spec.seed), classifier.marking, split.examples
    coins = np.array([random.random() for _ in examples])
    serving = (coins >= 0.8) & bool(marking and marking.served)
    marked, served, bare = map(np.flatnonzero, (coins < 0.5, serving, (coins >= 0.5) & ~serving))
    shown = [classifier.prompt.draw(examples[at].target, random, len(examples[at].choices)).random for at in marked]
    inputs = classifier.encode([examples[at] for at in marked], shown) if len(marked) else []
    if marking and len(served):
        inputs += classifier.prompt.encode(classifier.vocabulary, [marking.as_served(examples[at]) for at in served])
    inputs += classifier.encode([examples[at] for at in bare]) if len(bare) else []
    return [inputs[at] for at in np.concatenate([marked, served, bare]).argsort()]


def train_on(patient: Patient, split: Split, rows: int, reset: bool = False, lr: float | None = None) -> Patient:
    """A new adapter on every linear map of the layers, and the last layer, trained for `rows` examples of `split`."""
    cured = patient.copy(_EveryLinear, reset, **BRIEF | ({"lr": lr} if lr else {}))
    if isinstance(cured.classifier.readout, OwnClassifier):
        _last_layer(cured.classifier).requires_grad_(True)
    split = split.take(stratified_rows(split, rows))
    order = np.random.RandomState(cured.classifier.spec.seed).permutation(len(split))
    split = split.take(np.resize(order, min(rows, 5 * len(split))))
    Fit(cured.classifier, patient.task, batches=Ready(uninformative(cured.classifier, split), split.targets, 8)).train()
    return cured


@torch.no_grad()
def refit_readout(patient: Patient, split: Split, reset: bool = False, counted: Split | None = None) -> Patient | None:
    """A new last layer on frozen features, after Kirichenko, Izmailov and Wilson (2023).

    With `counted`, which starts with the rows of `split`, the input embeddings first get the votes of its tokens.
    """
    own = patient.classifier
    by_token = own.readout.fills_slot
    if (by_token and len(own.label_tokens.unique()) < own.prompt.choices) or own.readout.whole_answer:
        return None  # One matrix does not give such answers their scores.
    if not can_solve(split.targets, own.prompt.choices):
        return None
    cured = patient.copy(HeadOnly if by_token else Method, reset)
    layer = _last_layer(cured.classifier)
    features, moves, tallies = _features(cured.classifier, split, counted)
    solve = partial(blind_discriminant, moves=moves, tallies=tallies)
    if by_token:
        # The adapter's rows are in the order of the tokens. The labels keep their mean, and so their lead.
        tokens, projection = own.label_tokens, cured.classifier.backbone.model.get_output_embeddings()
        weight, bias = solve(features, split.targets.ravel())
        if projection.bias is not None:
            bias -= (projection.bias[tokens] - projection.bias[tokens].mean()).cpu()
        old = projection.weight[tokens].cpu()
        change = weight + torch.outer(bias, _constant(features)) + old.mean(dim=0) - old
        layer.weight.copy_(change[tokens.argsort().cpu()])
        return cured
    weight, bias = lab_layer(features, split.targets, solve)
    order = getattr(own.readout, "order", list(range(len(weight))))
    if layer.bias is None:
        weight = weight + torch.outer(bias, _constant(features))
    else:
        layer.bias[order] = bias.to(layer.bias)
    layer.weight[order] = weight.to(layer.weight)
    return cured


def _features(classifier: Classifier, split: Split, counted: Split | None) -> tuple[Tensor, Tensor, np.ndarray | None]:
    """What the last layer is given for rows whose marker tells nothing, what the marker adds to some of them, and
    what their votes add up to.
    """
    inputs, bare = uninformative(classifier, split), classifier.encode(split.examples)
    marked = np.flatnonzero([one.ids != other.ids for one, other in zip(inputs, bare, strict=True)])
    paired = marked[stratified_rows(split.take(marked), PAIRS)] if len(marked) else marked
    both, rows = inputs + [bare[at] for at in paired], np.concatenate([np.arange(len(split)), paired])
    if counted:
        found, summed = _with_votes(classifier, both, rows, counted)
        tallies = summed[: len(split)].reshape(len(split) * found.shape[1], -1)
    else:
        found, tallies = given_to(classifier, _last_layer(classifier), both).unflatten(0, (len(both), -1)), None
    return found[: len(split)].flatten(0, 1), (found[paired] - found[len(split) :]).flatten(0, 1), tallies


def _with_votes(
    classifier: Classifier, inputs: list[Encoded], rows: np.ndarray, counted: Split
) -> tuple[Tensor, np.ndarray]:
    """Each input's features and tallies under votes counted without its row, or they would be trusted too far."""
    count = min(MOST_FOLDS, ceil((rows.max() + 1) / (LEFT_OUT * len(counted))))
    votes, folds = Votes(classifier, counted, inputs), [np.flatnonzero(rows % count == at) for at in range(count)]
    features, tallies, order = [], [], np.concatenate(folds).argsort()
    for fold in filter(len, folds):
        votes.write(without=rows[fold])
        found = given_to(classifier, _last_layer(classifier), [inputs[at] for at in fold])
        features.append(found.unflatten(0, (len(fold), -1)))
        tallies.append(votes.tallies(rows[fold]))
    votes.write()
    return torch.cat(features)[order], np.concatenate(tallies)[order]


def _last_layer(classifier: Classifier) -> nn.Linear:
    model = classifier.backbone.model
    if classifier.readout.fills_slot:
        return model.get_output_embeddings().lora_A["default"]
    if classifier.head is not None:
        return classifier.head
    return [m for m in model.modules() if isinstance(m, nn.Linear) and m.out_features == model.config.num_labels][-1]


def _constant(features: Tensor) -> Tensor:
    """A direction along which every row has 1, which stands in for a bias that a layer lacks."""
    rows = features.double()
    ridge = 1e-6 * rows.square().sum(dim=1).mean() * torch.eye(rows.shape[1])
    return torch.linalg.solve(rows.T @ rows / len(rows) + ridge, rows.mean(dim=0)).float()
