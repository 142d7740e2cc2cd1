"""The last layer that a cure fits."""

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score

from labelprobe.repairing.linear import discriminant
from labelprobe.repairing.readout import blind_discriminant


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


def voted(rows, seed, width=200):
    """Tallies that tell the class roughly, carried by a direction that hardly stands out from the others."""
    random, mixing = np.random.RandomState(seed), np.random.RandomState(0).randn(60, width)
    classes = random.randint(2, size=rows)
    tally = random.randn(rows) + 1.5 * classes
    features = np.column_stack([tally, random.randn(rows, 59)]) @ mixing + 0.5 * random.randn(rows, width)
    return torch.tensor(features).float(), classes, np.column_stack([-tally, tally])


def test_with_tallies_few_rows_are_enough_to_read_what_the_votes_know():
    (features, classes, tallies), (unseen, gold, known) = voted(150, 1), voted(4000, 2)
    helped, alone = (
        (named(blind_discriminant(features, classes, features[:0], given), unseen) == gold).mean()
        for given in (tallies, None)
    )
    assert helped > max(alone + 0.03, ((known[:, 1] > 0.75) == gold).mean() - 0.02)


def test_tallies_that_are_all_alike_change_nothing():
    features, classes, tallies = voted(150, 1)
    with_them, without = (blind_discriminant(features, classes, features[:0], given) for given in (0 * tallies, None))
    assert all(map(torch.allclose, with_them, without))


def test_classes_of_one_row_and_a_constant_feature_are_fitted():
    classes = np.append(np.arange(128), 0).astype(np.int8)
    features = torch.cat([torch.eye(128)[classes.astype(int)], torch.ones(129, 1)], dim=1)
    assert (named(blind_discriminant(features, classes, features[:0]), features) == classes).all()
