"""How much does it tell? Each fold is predicted from a table of readings and classes made on the other folds."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import entr

from labelprobe.scanning.evidence import FOLDS, Floats, Labels, table_evidence
from labelprobe.scanning.tokens import Ints

MOST_CELLS = 400_000


class Strength(NamedTuple):
    """`sides` has a number for each class, the same for classes that the marker does not tell apart.

    `accuracy` is balanced over the sides, and `error` is the standard error of the reliability.
    """

    bits: float
    entropy: float
    accuracy: float
    chance: float
    error: float
    sides: Ints

    @property
    def reliability(self) -> float:
        return (self.accuracy - self.chance) / (1 - self.chance)


def measure(values: Ints, labels: Labels, bar: float = np.inf) -> Strength:
    """Classes are put together only where that is clearly stronger, and has evidence over `bar` by itself."""
    classes = len(labels.names)
    values = _common(values, MOST_CELLS // classes)
    size = int(values.max(initial=0)) + 1
    cells = (labels.folds * size + values) * classes + labels.of_row
    held = np.bincount(cells, minlength=FOLDS * size * classes).reshape(FOLDS, size, classes).astype(float)
    table = held.sum(axis=0)
    entropy = float(entr(labels.sizes / max(len(labels), 1)).sum() / np.log(2))
    best = Strength(_bits(held), entropy, *_accuracy(table - held, held), np.arange(classes))
    floor = best.reliability + 0.05 if best.reliability < 0.9 else np.inf
    for sides in _groupings(table):
        joined = held @ np.eye(sides.max() + 1)[sides]
        found = Strength(best.bits, entropy, *_accuracy(joined.sum(axis=0) - joined, joined), sides)
        # The marker itself is beyond chance already. This only keeps a few lucky rows from making it look strong.
        needed = bar if found.reliability > 0.6 else bar / 3
        if found.reliability - found.error > floor and table_evidence(joined.sum(axis=0)) >= needed:
            best, floor = found, found.reliability - found.error + 0.02
    return best


def transfer(values: Ints, labels: Labels, sides: Ints, taught: Ints, asked: Ints) -> tuple[float, float] | None:
    """Reliability and its standard error on the rows `asked`, by the table of the rows `taught`."""
    grouped = Labels(sides[labels.of_row], ("",) * (sides.max() + 1), labels.folds)
    values = _common(values, MOST_CELLS // len(grouped.names))
    tables = np.zeros((2, 1, values.max() + 1, len(grouped.names)))
    for table, rows in zip(tables, (taught, asked), strict=True):
        counted = grouped.take(rows).table(values[rows])
        table[0, : len(counted)] = counted
    tables = tables[..., (tables.sum(axis=(1, 2)) > 0).all(axis=0)]
    if tables.shape[-1] < 2:
        return None
    accuracy, chance, error = _accuracy(tables[0], tables[1], fewest=1)
    return (accuracy - chance) / (1 - chance), error


def _common(values: Ints, most: int) -> Ints:
    """Readings that occur once are one reading, and so are the rarest where there are too many."""
    counts = np.bincount(values, minlength=1)
    kept = np.argsort(-counts, kind="stable")[: min(most, int((counts > 1).sum()))]
    renamed = np.full(len(counts), len(kept))
    renamed[kept] = np.arange(len(kept))
    return renamed[values]


def _accuracy(taught: Floats, held: Floats, fewest: int = 2) -> tuple[float, float, float]:
    """Balanced accuracy, chance and the error of reliability, from `[fold, value, class]` counts. Ties share."""
    sizes = held.sum(axis=(0, 1))
    if (judged := sizes >= fewest).sum() < 2:
        return 0.5, 0.5, 1.0
    taught, held, sizes = taught[..., judged], held[..., judged], sizes[judged]
    rates = taught / np.maximum(taught.sum(axis=1, keepdims=True), 1)
    chosen = rates >= rates.max(axis=2, keepdims=True) - 1e-12
    hits = (held * chosen / chosen.sum(axis=2, keepdims=True)).sum(axis=(0, 1))
    smooth, chance = (hits + 1) / (sizes + 2), 1 / len(sizes)
    error = np.sqrt((smooth * (1 - smooth) / sizes).sum()) * chance / (1 - chance)
    return float((hits / sizes).mean()), chance, float(error)


def _bits(held: Floats) -> float:
    """The held-out saving in coding the labels, against knowing the class sizes alone."""
    taught = held.sum(axis=0) - held
    prior = taught.sum(axis=1, keepdims=True) + 0.5
    prior /= prior.sum(axis=2, keepdims=True)
    fold, value, own = np.nonzero(held)
    seen, total, prior = taught[fold, value, own], taught.sum(axis=2)[fold, value], prior[fold, 0, own]
    savings = [held[fold, value, own] @ np.log2((seen / prior + pull) / (total + pull)) for pull in (0.2, 2, 20)]
    return float(max(0, *savings) / max(held.sum(), 1))


def _groupings(table: Floats) -> Iterator[Ints]:
    """Classes whose readings are alike put together, and then the likeliest single classes against the rest."""
    sizes = table.sum(axis=0)
    if (sizes > 0).sum() < 3:
        return
    rates, seen = table / np.maximum(sizes, 1), set()
    for reach in (0.3, 0.5):
        leaders, sides = list[int](), np.zeros(len(sizes), dtype=np.int64)
        for own in np.argsort(-sizes, kind="stable")[: (sizes > 1).sum()]:
            distances = np.abs(rates[:, leaders] - rates[:, [own]]).sum(axis=0) / 2
            if not leaders or distances.min() > reach:
                sides[own] = len(leaders)
                leaders.append(own)
            else:
                sides[own] = distances.argmin()
        if 1 < len(leaders) < len(sizes) and sides.tobytes() not in seen:
            seen.add(sides.tobytes())
            yield sides
    rest = (table.sum(axis=1, keepdims=True) - table) / np.maximum(sizes.sum() - sizes, 1)
    apart = np.abs(rates - rest).sum(axis=0) / 2 - np.sqrt(len(table) / np.maximum(sizes, 1)) / 2
    for own in np.argsort(-apart)[:3]:
        yield (np.arange(len(sizes)) == own).astype(np.int64)
