"""A last layer that is solved for on frozen features, and one that is blind to a marker."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor, nn

from labelprobe.encoding.prompt import Encoded
from labelprobe.models.classifier import Classifier, in_batches

PENALTIES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0)  # Added to each feature's variance, which is 1.
SHARPNESS, RESTRAINT, ROUNDS = 4, 0.1, 100


def given_to(classifier: Classifier, layer: nn.Linear, inputs: Sequence[Encoded]) -> Tensor:
    """What the last layer is given, with a row for each text and slot that it is given apart."""
    found: dict[int, Tensor] = {}
    given: list[Tensor] = []

    def read(group: list[int]) -> None:
        classifier.logits([classifier.visible(inputs[at]) for at in group])
        states = given.pop()
        if states.ndim == 3 and not classifier.readout.fills_slot:  # A decoder's classifier is given every position.
            states = states[range(len(group)), [inputs[at].last_read for at in group]]
        found.update(zip(group, states.reshape(len(group), -1, states.shape[-1]).float().cpu(), strict=True))

    with layer.register_forward_pre_hook(lambda _, arguments: given.append(arguments[0])), classifier.packed():
        in_batches(classifier, inputs, read, padded=False)
    return torch.cat([found[at] for at in range(len(inputs))])


def discriminant(features: Tensor, classes: np.ndarray) -> tuple[Tensor, Tensor]:
    """A weight row and a bias for each class. On so few rows this beats logistic regression, with nothing to tune."""
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

    mean, scale = features.mean(dim=0), features.std(dim=0).clamp(min=1e-6)
    with warnings.catch_warnings(action="ignore"):  # A rare class may have one row.
        fitted = LinearDiscriminantAnalysis("lsqr", "auto").fit(((features - mean) / scale).double().numpy(), classes)
    weight, bias = torch.tensor(fitted.coef_).float() / scale, torch.tensor(fitted.intercept_).float()
    bias -= weight @ mean
    return (weight, bias) if len(weight) > 1 else (torch.cat([-weight, weight]) / 2, torch.cat([-bias, bias]) / 2)


def lab_layer(
    features: Tensor, targets: np.ndarray, solve: Callable[[Tensor, np.ndarray], tuple[Tensor, Tensor]] = discriminant
) -> tuple[Tensor, Tensor]:
    """The weight and bias of a `lab` head. With several labels a text, each label has one output."""
    fitted = [solve(features, column) for column in targets.T]
    if len(fitted) == 1:
        return fitted[0]
    weight, bias = (torch.stack([pair[k][1] - pair[k][0] for pair in fitted]) for k in (0, 1))
    return weight, bias


def can_solve(targets: np.ndarray, choices: int) -> bool:
    """It takes a row of every class, and one more to show how a class's rows vary."""
    return len(targets) > choices and all(len(set(column)) == choices for column in targets.T)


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
