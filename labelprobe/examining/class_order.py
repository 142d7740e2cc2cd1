"""Which of a sequence classifier's outputs is each class of the data."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from labelprobe.data.metrics import Targets
from labelprobe.notices import Notice
from perturbations import InputError
from perturbations.errors import listing, option

ROWS_A_CLASS = 100
DOUBT = 1e-3  # The most that a sign test may leave for the order with any two classes exchanged.


def is_unnamed(config: Any) -> bool:
    return config.num_labels == 1 or all(re.fullmatch(r"LABEL_\d+", str(name)) for name in config.id2label.values())


def named_order(config: Any, classes: Sequence[str], given: Sequence[str] | None) -> list[int] | None:
    """The output of each class by its name, in `given` or else in the config. None if neither names them."""
    outputs = max(2, config.num_labels)  # A lone output is the log-odds of the second of two classes.
    if config.problem_type == "regression":
        raise InputError("The model is a regression, which has no classes to predict.")
    if outputs != len(classes):
        raise InputError(
            f"The model tells {outputs} classes apart, and the data has {len(classes)}: {listing(classes)}. "
            "Give data with rows of each of the model's classes."
        )
    names = list(map(str, given or [config.id2label[output] for output in range(config.num_labels)]))
    if not given and is_unnamed(config):
        names = names if set(names) == set(classes) else []
    if not names:
        return None
    for spelt in (str, str.casefold):
        known, wanted = list(map(spelt, names)), list(map(spelt, classes))
        if sorted(known) == sorted(set(wanted)):
            return list(map(known.index, wanted))
    raise InputError(
        f"The model's classes are {listing(names)}, and the data's {listing(classes)}. Make them agree, or give the "
        f"data's names in the order of the model's outputs with {option('model_classes')}."
    )


def predicted_order(model: str, classes: Sequence[str], gold: Targets, predicted: Targets) -> tuple[list[int], Notice]:
    """The order in which the outputs agree best with the labels, if that is beyond doubt, and a notice that says so.

    Classes that the data numbers from 0 keep their numbers, unless the predictions say otherwise.
    """
    from scipy.optimize import linear_sum_assignment

    has, gets = (
        targets if gold.shape[1] > 1 else np.eye(len(classes), dtype=int)[targets[:, 0]]
        for targets in (gold, predicted)
    )
    has, gets = has.astype(int), gets.astype(int)
    order = linear_sum_assignment(has.T @ gets, maximize=True)[1].tolist()
    doubted = _most_doubted(has, gets[:, order])
    numbers = [int(name) for name in classes] if set(classes) == set(map(str, range(len(classes)))) else None
    if numbers and (doubted or order == numbers):
        return numbers, Notice("outputs-numbered", model=model)
    by_output = [classes[order.index(output)] for output in range(len(classes))]
    if not doubted and not numbers:
        return order, Notice("outputs-predicted", model=model, rows=len(gold), classes=by_output)
    cause = "they do not fit the data's class numbers"
    if doubted:
        cause = f"they do not tell {' from '.join(listing([classes[k]]) for k in doubted)}"
    raise InputError(
        f"The config of {model} names no classes, and its predictions do not settle their order: {cause}. Give the "
        f"class of each output in turn, such as {option('model_classes', by_output)}."
    )


def _most_doubted(has: NDArray[np.integer], gets: NDArray[np.integer]) -> tuple[int, int] | None:
    """Two classes whose outputs might as well be exchanged. Both tables are `[row, class]`, of 0 and 1."""
    from scipy.stats import binom

    doubts = np.zeros((has.shape[1], has.shape[1]))
    for one in range(has.shape[1]):
        agrees = (has[:, [one]] - has) * (gets[:, [one]] - gets)
        right, wrong = (agrees > 0).sum(axis=0), (agrees < 0).sum(axis=0)
        doubts[one] = binom.sf(right - 1, right + wrong, 0.5)
    np.fill_diagonal(doubts, 0)
    first, second = np.unravel_index(doubts.argmax(), doubts.shape)
    return (int(first), int(second)) if doubts.max() > DOUBT else None
