"""A new last layer on frozen features, after Kirichenko, Izmailov and Wilson (2023), that is blind to a marker."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor, nn

from labelprobe.encoding.prompt import Encoded
from labelprobe.models.classifier import Classifier
from labelprobe.repairing.linear import can_solve, given_to, lab_layer

PENALTIES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0)  # Added to each feature's variance, which is 1.
SHARPNESS, RESTRAINT, ROUNDS = 4, 0.1, 100


@torch.no_grad()
def refit_last_layer(
    classifier: Classifier, inputs: Sequence[Encoded], others: Sequence[Encoded], targets: np.ndarray
) -> bool:
    """Fit it to `inputs`, if the model has a layer of classes that trains. `others` are the first of the same rows
    with another marker, or none.
    """
    outputs = classifier.prompt.slots if classifier.prompt.slots > 1 else classifier.prompt.choices
    modules = [classifier.head] if classifier.head else list(classifier.model.modules())
    layers = [m for m in modules if isinstance(m, nn.Linear) and m.out_features == outputs and m.weight.requires_grad]
    if classifier.readout.fills_slot or not layers or not can_solve(targets, classifier.prompt.choices):
        return False
    layer = layers[-1]
    features, paired = given_to(classifier, layer, [*inputs, *others]).split([len(inputs), len(others)])
    weight, bias = lab_layer(features, targets, partial(blind_discriminant, moves=features[: len(others)] - paired))
    order = getattr(classifier.readout, "order", list(range(outputs)))
    if layer.bias is None:
        weight = weight + torch.outer(bias, _constant(features))
    else:
        layer.bias[order] = bias.to(layer.bias)
    layer.weight[order] = weight.to(layer.weight)
    return True


def blind_discriminant(features: Tensor, classes: np.ndarray, moves: Tensor) -> tuple[Tensor, Tensor]:
    """A weight row and a bias for each class. A row of `moves` is what a marker added to one text's features."""
    from sklearn.linear_model import RidgeCV

    mean, scale = features.mean(dim=0), features.std(dim=0).clamp(min=1e-6)
    rows, moved = ((features - mean) / scale).double().numpy(), (moves / scale).double().numpy()
    member = np.eye(int(classes.max()) + 1)[classes]
    shares, centres = member.mean(axis=0), member.T @ rows / member.sum(axis=0)[:, None]
    within = rows - centres[classes]
    swayed = moved.T @ moved / max(1, len(moved))
    # Ridge regression spans the same directions, and scores each penalty on left-out rows at no further cost.
    penalty = RidgeCV(len(rows) * np.array(PENALTIES)).fit(rows, member).alpha_ / len(rows)
    spread = within.T @ within / len(rows) + swayed + penalty * np.eye(rows.shape[1])
    weight = np.linalg.solve(spread, centres.T).T
    bias = np.log(shares) - (weight * centres).sum(axis=1) / 2
    bias += _to_shares(rows @ weight.T + bias, shares)
    raw = torch.from_numpy(weight).float() / scale
    return raw, torch.from_numpy(bias).float() - raw @ mean


def _constant(features: Tensor) -> Tensor:
    """A direction along which every row has 1, which stands in for a bias that a layer lacks."""
    rows = features.double()
    ridge = 1e-6 * rows.square().sum(dim=1).mean() * torch.eye(rows.shape[1])
    return torch.linalg.solve(rows.T @ rows / len(rows) + ridge, rows.mean(dim=0)).float()


def _to_shares(scores: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Biases with which each class is named about as often as it occurs, since a penalty starves the rare ones.

    They are held back, or a model that is seldom in doubt would be pushed far for the sake of a few rows.
    """
    bias = np.zeros(len(shares))
    for _ in range(ROUNDS):
        named = softmax(SHARPNESS * (scores + bias), axis=1).mean(axis=0)
        bias += (np.log(shares / named.clip(min=1e-6)) - RESTRAINT * bias) / SHARPNESS
    return bias
