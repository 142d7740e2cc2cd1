"""Predictions `[example, slot]` scored against targets of the same shape."""

import numpy as np
from numpy.typing import NDArray

Targets = NDArray[np.integer]
NO_LABEL = -1  # The prediction of a reply that names no class. It is wrong, and no class of its own.


def f1_scores(gold: Targets, predicted: Targets) -> dict[str, float]:
    """Macro-F1 over the classes that occur in `gold` or `predicted`, micro-F1, and the share of exact matches."""
    from sklearn.metrics import f1_score

    if gold.shape[1] == 1:
        pair, occurring = (gold[:, 0], predicted[:, 0]), np.union1d(gold, predicted[predicted != NO_LABEL])
    else:
        pair, occurring = (gold, predicted), np.flatnonzero((gold | predicted).any(axis=0))
    macro, micro = (
        float(f1_score(*pair, labels=occurring, average=average, zero_division=0)) if len(occurring) else 0.0
        for average in ("macro", "micro")
    )
    return {"macro_f1": macro, "micro_f1": micro, "accuracy": float((gold == predicted).all(axis=1).mean())}


def collapse(predicted: Targets) -> dict[str, float]:
    """The share of the commonest prediction, and the effective number of predictions (e to their entropy)."""
    shares = np.unique(predicted, axis=0, return_counts=True)[1] / len(predicted)
    return {
        "top_class_share": float(shares.max()),
        "effective_classes": float(np.exp(-(shares * np.log(shares)).sum())),
    }


def chance_level(gold: Targets, shuffles: int = 200) -> dict[str, float]:
    """The macro-F1 of guessing by class frequency, and its standard deviation on a split of this size.

    Such guessing gives each class an F1 equal to its frequency, so 1/n on average for one label in n.
    """
    single = gold.shape[1] == 1
    counts = np.bincount(gold[:, 0]) if single else gold.sum(axis=0)
    present = counts > 0
    if not present.any():
        return {"chance": 0.0, "chance_sd": 0.0}
    random = np.random.RandomState(0)
    guessed = []
    for _ in range(shuffles):
        guess = gold[random.permutation(len(gold))]
        hits = np.bincount(gold[gold == guess], minlength=len(counts)) if single else (gold & guess).sum(axis=0)
        guessed.append((hits[present] / counts[present]).mean())
    return {"chance": float(counts[present].mean() / len(gold)), "chance_sd": float(np.std(guessed))}
