"""Is it beyond chance? Evidence is minus the logarithm of a bound on the p-value, against labels dealt out at random.

With random labels it passes `log(1 / risk)` with a probability of `risk` at most, however few the rows are. Raising the
bar by the logarithm of the number of candidates holds that risk for a whole search.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import gammaln, rel_entr

from labelprobe.scanning.tokens import Ints

Floats = NDArray[np.float64]
RISK = 0.01  # Of any false alarm in one scan.
FAMILIES = 10  # The searches of one column share its risk.
FOLDS = 10


@dataclass(frozen=True, eq=False)
class Labels:
    """The classes of some rows, and the risk of a false alarm that one search of them may take.

    `weight` is under 1 where rows are not independent, as the options of one question are not.
    """

    of_row: Ints
    names: tuple[str, ...]
    folds: Ints
    risk: float = RISK / FAMILIES
    weight: float = 1.0

    def __len__(self) -> int:
        return len(self.of_row)

    @cached_property
    def sizes(self) -> Ints:
        return np.bincount(self.of_row, minlength=len(self.names))

    def take(self, rows: Ints) -> "Labels":
        return replace(self, of_row=self.of_row[rows], folds=self.folds[rows])

    def bar(self, searched: int) -> float:
        return float(np.log(max(searched, 1) / self.risk)) / self.weight

    def table(self, values: Ints) -> Ints:
        """`[value, class]` counts."""
        classes, size = len(self.names), int(values.max(initial=0)) + 1
        return np.bincount(values * classes + self.of_row, minlength=size * classes).reshape(size, classes)

    def counts(self, presence: sparse.csr_array) -> sparse.coo_array:
        """`[feature, class]` counts, from `[row, feature]`."""
        ones = np.ones(len(self), dtype=np.float32), (np.arange(len(self)), self.of_row)
        return (presence.T @ sparse.csr_array(ones, shape=(len(self), len(self.names)))).tocoo()


def deal(classes: Ints) -> Ints:
    """A fold for each row, so that every class is spread evenly."""
    order = np.random.default_rng(0).permutation(len(classes))
    folds = np.empty(len(classes), dtype=np.int64)
    folds[order[np.argsort(classes[order], kind="stable")]] = np.arange(len(classes)) % FOLDS
    return folds


def _arrangements(counts: NDArray) -> float:
    return float(gammaln(counts.sum() + 1) - gammaln(counts + 1).sum())


def table_evidence(table: NDArray) -> float:
    """That a `[value, class]` table is no accident.

    Each value's labels are coded with a Dirichlet mixture, but for the commonest value's, which are what is left.
    """
    table = table[table.sum(axis=1) > 0][:, table.sum(axis=0) > 0]
    if min(table.shape) < 2:
        return 0.0
    sizes, largest = table.sum(axis=0), table.sum(axis=1).argmax()
    others = np.delete(table, largest, axis=0)
    value, own = np.nonzero(others)
    strengths = np.array([[0.02], [0.3 * np.sqrt(len(sizes))], [1.5 * len(sizes)], [10 * len(sizes)]])
    prior = strengths * ((sizes / sizes.sum() + 1 / len(sizes)) / 2)[own]
    coded = (gammaln(prior + others[value, own]) - gammaln(prior)).sum(axis=1)
    coded -= (gammaln(strengths + others.sum(axis=1)) - gammaln(strengths)).sum(axis=1)
    return (
        float(np.logaddexp.reduce(coded + np.log([0.55, 0.15, 0.15, 0.15])))
        + _arrangements(sizes)
        - _arrangements(table[largest])
    )


def ceiling(table: NDArray) -> float:
    """The most evidence that a table with these totals could have."""
    values, sizes = (totals[totals > 0] for totals in (table.sum(axis=1), table.sum(axis=0)))
    if min(len(values), len(sizes)) < 2:
        return 0.0
    likeliest = (sizes.max() / sizes.sum() + 1 / len(sizes)) / 2
    taken = np.arange(sizes.sum() - values.max())
    fewest = np.log((sizes.sum() - taken) / (sizes.min() - taken).clip(1)).sum()
    return min(_arrangements(sizes), fewest) + (len(values) - 1) * float(np.log(likeliest))


def presence_evidence(hits: NDArray, carriers: NDArray, size: NDArray, rows: int) -> Floats:
    """That `hits` of the `carriers` of something fall in a class of `size`, out of `rows`, by no accident."""
    hits, carriers, size = (np.asarray(each, dtype=float) for each in (hits, carriers, size))

    def choose(total: NDArray | int, some: NDArray) -> Floats:
        return gammaln(total + 1) - gammaln(some + 1) - gammaln(total - some + 1)

    chance = choose(size, hits) + choose(rows - size, carriers - hits) - choose(rows, carriers)
    # Fisher's exact test. The terms of its tail shrink at least as fast as the first two do.
    ratio = (size - hits) * (carriers - hits) / ((hits + 1) * (rows - size - carriers + hits + 1))
    return (np.log((1 - ratio).clip(1e-9)) - chance).clip(0)


class Leanings(NamedTuple):
    """`[feature]`: the class in which each stands out most, and how. `surplus` is its evidence over its own bar."""

    own: Ints
    recall: Floats
    precision: Floats
    excess: Floats
    evidence: Floats
    surplus: Floats


def leanings(presence: sparse.csr_array, labels: Labels, shares: Floats) -> Leanings:
    """Of the features in `[row, feature]`, which divide one search's risk among them by their `shares`."""
    counts, carriers = labels.counts(presence), np.asarray(presence.sum(axis=0), dtype=float)
    hits, size, total = counts.data, labels.sizes[counts.col], carriers[counts.row]
    excess = hits / size - (total - hits) / np.maximum(len(labels) - size, 1)
    evidence = presence_evidence(hits, total, size, len(labels))
    order = np.lexsort((excess, evidence, counts.row))
    best = order[np.diff(counts.row[order], append=-1) != 0]
    evidence = evidence[best] - np.log(np.count_nonzero(labels.sizes))
    # What is on several classes stands out in no one of them.
    common = np.argsort(-shares, kind="stable")[: 30 * (len(labels.names) > 2)]
    for at, has in zip(common, counts.tocsr()[common].toarray(), strict=True):
        evidence[at] = max(evidence[at], table_evidence(np.array([has, labels.sizes - has])))
    with np.errstate(divide="ignore"):
        bars = labels.bar(2) - np.log(shares / max(shares.sum(), 1e-9)) / labels.weight
    return Leanings(
        counts.col[best], (hits / size)[best], (hits / total)[best], excess[best], evidence, evidence - bars
    )


def excess_evidence(hits: float, expected: float, rows: int) -> float:
    """That so many independent guesses are right by no accident: Chernoff's bound."""
    if hits <= expected:
        return 0.0
    return float(rel_entr(hits, expected) + rel_entr(max(rows - hits, 0), rows - expected))


def could_find(sizes: Ints, reliability: float = 0.9, bar: float = 9.0) -> bool:
    """Whether a marker of that reliability, with a form for each class, would stand out in classes of these sizes."""
    sizes = np.sort(sizes[sizes > 1])[-200:]
    if len(sizes) < 2:
        return False
    return table_evidence((reliability * np.eye(len(sizes)) + (1 - reliability) / len(sizes)) * sizes) >= bar
