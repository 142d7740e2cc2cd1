"""A cure's last layer: a discriminant that looks away from whatever a marker does to the features."""

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor

PENALTIES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0)  # Added to each feature's variance, which is 1.
TALLY_PENALTY = 0.03  # Light, since a tally, unlike a class, follows from its text without noise.
SHARPNESS, RESTRAINT, ROUNDS = 4, 0.1, 100


def blind_discriminant(
    features: Tensor, classes: np.ndarray, moves: Tensor, tallies: np.ndarray | None = None
) -> tuple[Tensor, Tensor]:
    """A weight row and a bias for each class. A row of `moves` is what a marker added to one text's features.

    `tallies` are each row's summed votes. The directions that carry them are hardly penalised, so that a penalty
    strong enough for the noise in the others does not blur what many more rows have taught.
    """
    from sklearn.linear_model import RidgeCV

    mean, scale = features.mean(dim=0), features.std(dim=0).clamp(min=1e-6)
    rows, moved = ((features - mean) / scale).double().numpy(), (moves / scale).double().numpy()
    member = np.eye(int(classes.max()) + 1)[classes]
    shares, centres = member.mean(axis=0), member.T @ rows / member.sum(axis=0)[:, None]
    within = rows - centres[classes]
    swayed = moved.T @ moved / max(1, len(moved))
    trusted = np.zeros((rows.shape[1], 0)) if tallies is None else _carrying(tallies, rows, swayed)
    # Ridge regression spans the same directions, and scores each penalty on left-out rows at no further cost.
    penalty = RidgeCV(len(rows) * np.array(PENALTIES)).fit(np.hstack([rows, rows @ trusted]), member).alpha_ / len(rows)
    spared = trusted @ np.linalg.solve(np.eye(trusted.shape[1]) + trusted.T @ trusted, trusted.T)
    spread = within.T @ within / len(rows) + swayed + penalty * (np.eye(rows.shape[1]) - spared)
    weight = np.linalg.solve(spread, centres.T).T
    bias = np.log(shares) - (weight * centres).sum(axis=1) / 2
    bias += _to_shares(rows @ weight.T + bias, shares)
    raw = torch.from_numpy(weight).float() / scale
    return raw, torch.from_numpy(bias).float() - raw @ mean


def _carrying(tallies: np.ndarray, rows: np.ndarray, swayed: np.ndarray) -> np.ndarray:
    """The directions from which the tallies can be read, scaled to vary as much as all the features together."""
    width = rows.shape[1]
    spread = rows.T @ rows / len(rows) + swayed + TALLY_PENALTY * np.eye(width)
    directions = np.linalg.solve(spread, rows.T @ (tallies - tallies.mean(axis=0)) / len(rows))
    return directions * (width / ((rows @ directions).var(axis=0).sum() or 1.0)) ** 0.5


def _to_shares(scores: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Biases with which each class is named about as often as it occurs, since a penalty starves the rare ones.

    They are held back, or a model that is seldom in doubt would be pushed far for the sake of a few rows.
    """
    bias = np.zeros(len(shares))
    for _ in range(ROUNDS):
        named = softmax(SHARPNESS * (scores + bias), axis=1).mean(axis=0)
        bias += (np.log(shares / named.clip(min=1e-6)) - RESTRAINT * bias) / SHARPNESS
    return bias
