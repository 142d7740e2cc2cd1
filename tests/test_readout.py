"""The last layer that a cure fits."""

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score

from labelprobe.examining.readout import blind_discriminant, discriminant


def faint(rows, seed, shares=(0.12, 0.28, 0.2, 0.28, 0.12), width=200):
    """Classes in a row, which a few strong directions tell apart only roughly, among many weak ones that do not."""
    random, mixing = np.random.RandomState(seed), np.random.RandomState(0).randn(5, width)
    classes = random.choice(len(shares), rows, p=shares)
    strong = random.randn(rows, 5) + 0.7 * np.outer(classes, np.eye(5)[0])
    return torch.tensor(strong @ mixing + random.randn(rows, width)).float(), classes


def named(layer, features):
    return (features @ layer[0].T + layer[1]).argmax(dim=1).numpy()


def test_a_faint_task_is_read_better_than_by_a_plain_discriminant_and_rare_classes_are_named():
    (features, classes), (unseen, gold) = faint(500, 1), faint(4000, 2)
    own = named(blind_discriminant(features, classes, features[:0]), unseen)
    plain = named(discriminant(features, classes), unseen)
    assert f1_score(gold, own, average="macro") > f1_score(gold, plain, average="macro") + 0.03
    assert np.bincount(own) / len(own) == pytest.approx(np.bincount(gold) / len(gold), abs=0.06)


def test_it_looks_away_from_what_a_marker_moves():
    random = np.random.RandomState(0)
    classes = np.arange(400) % 2
    features = torch.tensor(random.randn(400, 2) + 3 * classes[:, None]).float()
    moves = torch.tensor(random.choice([-8.0, 8.0], (400, 1)) * [1, 0]).float()
    blind, seeing = (blind_discriminant(features, classes, given) for given in (moves[:50], moves[:0]))
    assert (named(blind, features + moves) == classes).mean() > 0.9
    assert (named(seeing, features + moves) == classes).mean() < 0.6


def test_classes_of_one_row_and_a_constant_feature_are_fitted():
    classes = np.append(np.arange(128), 0).astype(np.int8)
    features = torch.cat([torch.eye(128)[classes.astype(int)], torch.ones(129, 1)], dim=1)
    assert (named(blind_discriminant(features, classes, features[:0]), features) == classes).all()
