"""A last layer that is solved for on frozen features, with no training steps."""

import warnings
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from labelprobe.encoding.prompt import Encoded
from labelprobe.models.classifier import Classifier
from labelprobe.models.scoring import in_batches


def given_to(classifier: Classifier, layer: nn.Linear, inputs: Sequence[Encoded]) -> Tensor:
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
    weight, bias = (torch.stack([own[k][1] - own[k][0] for own in fitted]) for k in (0, 1))
    return weight, bias


def can_solve(targets: np.ndarray, choices: int) -> bool:
    """It takes a row of every class, and one more to show how a class's rows vary."""
    return len(targets) > choices and all(len(set(column)) == choices for column in targets.T)
