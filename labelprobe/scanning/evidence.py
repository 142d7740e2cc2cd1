"""The scan's statistics: whether a marker is beyond chance, and how much it tells.

Evidence is minus the logarithm of a bound on the p-value, against shuffled labels. With those it passes `log(1 / risk)`
with a probability of `risk` at most, however few the rows are. Raising that threshold by the logarithm of the number
of tests holds the risk for a whole search, which is Bonferroni's correction.

Strength is cross-validated: each fold is predicted from a table of readings and classes made on the other folds.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import entr, gammaln, rel_entr

from labelprobe.judgement import retained
from labelprobe.scanning.markers import Spellings
from labelprobe.scanning.settings import DEFAULTS, ScanSettings
from labelprobe.scanning.tokens import Flags, Ints

Floats = NDArray[np.float64]

# The Dirichlet mixture, from a value that is never wrong to one that hardly leans. Each has a weight, and the
# concentration `scale * classes ** power`. Any mixture gives a true bound; this one favours what is never wrong.
MIXTURE_WEIGHTS = np.array([0.55, 0.15, 0.15, 0.15])
MIXTURE_SCALES = np.array([0.02, 0.3, 1.5, 10])
MIXTURE_POWERS = np.array([0, 0.5, 1, 1])
SMOOTHINGS = (0.2, 2, 20)  # Pseudo-counts for a held-out code, from sharp markers to vague ones. The best one counts.
# These bound the memory and the time, and bind only on very many values or classes.
MOST_CELLS, MOST_WORD_CELLS, MOST_CLASSES, MOST_GROUPS = 400_000, 2_000_000, 200, 50


@dataclass(frozen=True, eq=False)
class Labels:
    """The classes of some rows, and the `risk` of a false alarm that one search of them may take.

    `weight` is under 1 where rows are not independent, as the options of one question are not.
    """

    of_row: Ints
    names: tuple[str, ...]
    folds: Ints
    settings: ScanSettings = DEFAULTS
    risk: float = DEFAULTS.risk_per_search
    weight: float = 1.0
    spellings: Spellings = ()

    @classmethod
    def of(cls, classes: NDArray[np.integer], names: tuple[str, ...], settings: ScanSettings = DEFAULTS) -> "Labels":
        """For one search, in stratified folds."""
        folds = stratified_folds(classes, settings.folds)
        return cls(classes.astype(np.int64), names, folds, settings, settings.risk_per_search)

    def __len__(self) -> int:
        return len(self.of_row)

    @cached_property
    def sizes(self) -> Ints:
        return np.bincount(self.of_row, minlength=len(self.names))

    def take(self, rows: Ints) -> "Labels":
        return replace(self, of_row=self.of_row[rows], folds=self.folds[rows])

    def threshold(self, tests: int = 1, share: float = 1.0) -> float:
        """The evidence that each of so many tests needs, if together they take this share of the risk."""
        return float(np.log(max(tests, 1) / (share * self.risk))) / self.weight

    def table(self, values: Ints) -> Ints:
        """`[value, class]` counts."""
        classes, size = len(self.names), int(values.max(initial=0)) + 1
        return np.bincount(values * classes + self.of_row, minlength=size * classes).reshape(size, classes)

    def rates(self, table: NDArray) -> Floats:
        """`[value, class]`: the share of the class's rows that have the value."""
        return table / np.maximum(self.sizes, 1)

    def excess(self, table: NDArray) -> Floats:
        """`[value, class]`: its rate in the class, less its rate in all other rows."""
        return self.rates(table) - (table.sum(axis=1, keepdims=True) - table) / np.maximum(len(self) - self.sizes, 1)

    def counts(self, presence: sparse.csr_array) -> sparse.coo_array:
        """`[feature, class]` counts, from `[row, feature]`."""
        ones = np.ones(len(self), dtype=np.float32), (np.arange(len(self)), self.of_row)
        return (presence.T @ sparse.csr_array(ones, shape=(len(self), len(self.names)))).tocoo()


def stratified_folds(classes: NDArray[np.integer], count: int) -> Ints:
    """A fold for each row, so that every class is spread evenly."""
    order = np.random.default_rng(0).permutation(len(classes))
    folds = np.empty(len(classes), dtype=np.int64)
    folds[order[np.argsort(classes[order], kind="stable")]] = np.arange(len(classes)) % count
    return folds


def stratified_sample(rows: Ints, targets: np.ndarray, size: int, settings: ScanSettings = DEFAULTS) -> Ints:
    """About `size` of the rows, with as many of each class as it has, up to an equal share."""
    if len(rows) <= size:
        return rows
    rows = np.random.default_rng(0).permutation(rows)
    if targets.ndim > 1:  # With several labels a row, half of the sample is drawn blindly.
        share = max(settings.sampled_per_class, size // (2 * targets.shape[1]))
        return np.unique(np.concatenate([rows[: size // 2], *(rows[has[rows] == 1][:share] for has in targets.T)]))
    rank = pd.Series(targets[rows]).groupby(targets[rows]).cumcount().to_numpy()
    # A class needs two rows to be searched at all.
    least = min(settings.sampled_per_class, settings.sample_overrun * size // (rank == 0).sum() + 2)
    return np.sort(rows[rank < max(np.partition(rank, size)[size], least)])


def once_each(rows: Ints, *keys: Ints) -> Ints:
    """The first of the rows for each combination of keys. Copies are no further evidence."""
    return rows[~pd.DataFrame({at: key[rows] for at, key in enumerate(keys)}).duplicated().to_numpy()]


def _log_arrangements(counts: NDArray) -> float:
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
    value, label = np.nonzero(others)
    concentration = (MIXTURE_SCALES * len(sizes) ** MIXTURE_POWERS)[:, None]
    prior = concentration * ((sizes / sizes.sum() + 1 / len(sizes)) / 2)[label]
    coded = (gammaln(prior + others[value, label]) - gammaln(prior)).sum(axis=1)
    coded -= (gammaln(concentration + others.sum(axis=1)) - gammaln(concentration)).sum(axis=1)
    mixed = float(np.logaddexp.reduce(coded + np.log(MIXTURE_WEIGHTS)))
    return mixed + _log_arrangements(sizes) - _log_arrangements(table[largest])


def ceiling(table: NDArray) -> float:
    """The most evidence that a table with these totals could have."""
    values, sizes = (totals[totals > 0] for totals in (table.sum(axis=1), table.sum(axis=0)))
    if min(len(values), len(sizes)) < 2:
        return 0.0
    likeliest = (sizes.max() / sizes.sum() + 1 / len(sizes)) / 2
    taken = np.arange(sizes.sum() - values.max())
    fewest = np.log((sizes.sum() - taken) / (sizes.min() - taken).clip(1)).sum()
    return min(_log_arrangements(sizes), fewest) + (len(values) - 1) * float(np.log(likeliest))


def presence_evidence(hits: NDArray, support: NDArray, size: NDArray, rows: int) -> Floats:
    """That of the `support` rows with a feature, `hits` fall in a class of `size`, out of `rows`, by no accident."""
    hits, support, size = (np.asarray(each, dtype=float) for each in (hits, support, size))

    def choose(total: NDArray | int, some: NDArray) -> Floats:
        return gammaln(total + 1) - gammaln(some + 1) - gammaln(total - some + 1)

    chance = choose(size, hits) + choose(rows - size, support - hits) - choose(rows, support)
    # Fisher's exact test. The terms of its tail shrink at least as fast as the first two do.
    ratio = (size - hits) * (support - hits) / ((hits + 1) * (rows - size - support + hits + 1))
    return (np.log((1 - ratio).clip(1e-9)) - chance).clip(0)


def excess_evidence(hits: float, expected: float, rows: int) -> float:
    """That so many independent guesses are right by no accident: Chernoff's bound."""
    if hits <= expected:
        return 0.0
    return float(rel_entr(hits, expected) + rel_entr(max(rows - hits, 0), rows - expected))


def could_find(sizes: Ints, reliability: float, evidence: float) -> bool:
    """Whether a marker of that reliability, with a form for each class, has that evidence in classes of these sizes."""
    sizes = np.sort(sizes[sizes > 1])[-MOST_CLASSES:]
    if len(sizes) < 2:
        return False
    return table_evidence((reliability * np.eye(len(sizes)) + (1 - reliability) / len(sizes)) * sizes) >= evidence


class Associations(NamedTuple):
    """`[feature]`: the class in which each stands out most, how it does, and the evidence that it has and needs."""

    label: Ints
    recall: Floats
    precision: Floats
    excess: Floats
    evidence: Floats
    threshold: Floats


def associations(presence: sparse.csr_array, labels: Labels, weights: Floats) -> Associations:
    """Of the features in `[row, feature]`, which divide their share of the risk in proportion to `weights`."""
    counts, support = labels.counts(presence), np.asarray(presence.sum(axis=0), dtype=float)
    hits, size, total = counts.data, labels.sizes[counts.col], support[counts.row]
    excess = hits / size - (total - hits) / np.maximum(len(labels) - size, 1)
    evidence = presence_evidence(hits, total, size, len(labels))
    order = np.lexsort((excess, evidence, counts.row))
    best = order[np.diff(counts.row[order], append=-1) != 0]
    evidence = evidence[best] - np.log(np.count_nonzero(labels.sizes))
    if len(labels.names) > 2:  # What is on several classes stands out in no one of them.
        common = np.argsort(-weights, kind="stable")[: labels.settings.tested_on_all_classes]
        for at, has in zip(common, counts.tocsr()[common].toarray(), strict=True):
            evidence[at] = max(evidence[at], table_evidence(np.array([has, labels.sizes - has])))
    with np.errstate(divide="ignore"):
        thresholds = labels.threshold(2) - np.log(weights / max(weights.sum(), 1e-9)) / labels.weight
    return Associations(counts.col[best], (hits / size)[best], (hits / total)[best], excess[best], evidence, thresholds)


class Strength(NamedTuple):
    """`groups` has a number for each class, the same for classes that the marker does not tell apart.

    `accuracy` is balanced over the groups, and `error` is the standard error of the reliability. `overall` is the
    reliability with no classes grouped, and `class_share` the share of the classes outside the largest group.
    It stands in a share `coverage` of the rows, and has the reliability `precision` there; each class counts the same.
    `share_right` is the plain share of those rows that it gets right.
    `pair` has the two classes that it tells apart best, and `pair_reliability` what it is sure to reach between them.
    """

    bits: float
    entropy: float
    accuracy: float
    chance: float
    error: float
    groups: Ints
    overall: float = 0.0
    class_share: float = 1.0
    coverage: float = 1.0
    precision: float = 0.0
    share_right: float = 0.0
    pair: tuple[int, ...] = ()
    pair_accuracy: float = 0.0
    pair_reliability: float = 0.0

    @property
    def reliability(self) -> float:
        return retained(self.accuracy, 1, self.chance)


class _Counts(NamedTuple):
    """`[fold, cell]` counts. A cell is a value and a class that meet in some row; the cells are in order of value."""

    value: Ints
    label: Ints
    held: Floats

    @classmethod
    def of(cls, values: Ints, classes: Ints, folds: Ints, count: int) -> "_Counts":
        width = int(classes.max(initial=0)) + 1
        cell, keys = pd.factorize(values * width + classes, sort=True)
        held = np.bincount(folds * len(keys) + cell, minlength=count * len(keys)).reshape(count, len(keys))
        return cls(keys // width, keys % width, held.astype(float))

    def take(self, cells: Flags) -> "_Counts":
        return _Counts(self.value[cells], self.label[cells], self.held[:, cells])

    def grouped(self, groups: Ints) -> "_Counts":
        width = int(groups.max()) + 1
        cell, keys = pd.factorize(self.value * width + groups[self.label], sort=True)
        return _Counts(keys // width, keys % width, _sums(self.held, cell))

    def table(self, classes: int, most: int) -> Floats:
        """`[value, class]` over all folds. Values from the `most`-th on are one."""
        cells = self.value.clip(max=most) * classes + self.label
        size = (min(int(self.value.max(initial=0)), most) + 1) * classes
        return np.bincount(cells, self.held.sum(axis=0), size).astype(float).reshape(-1, classes)

    def judged(self, fewest: int = 2) -> "_Counts":
        """Without the classes that have fewer rows."""
        return self.take((np.bincount(self.label, self.held.sum(axis=0)) >= fewest)[self.label])

    def hits(self, fitted: Floats | None = None) -> Floats:
        """`[cell]`: its rows that are predicted rightly from `fitted`, by default from the other folds. Ties share."""
        fitted = self.held.sum(axis=0) - self.held if fitted is None else fitted
        rates = fitted / _sums(fitted, self.label).clip(1)[:, self.label]
        is_first = np.diff(self.value, prepend=-1) > 0
        starts, value = np.flatnonzero(is_first), is_first.cumsum() - 1
        highest = np.maximum.reduceat(rates, starts, axis=1)[:, value]
        chosen = rates >= highest - 1e-12
        ties = np.where(highest > 0, _sums(chosen, value)[:, value], len(np.unique(self.label)))
        return (self.held * chosen / ties).sum(axis=0)

    def accuracy(self, fitted: Floats | None = None) -> tuple[float, float, float]:
        """Balanced accuracy, chance, and the standard error of the reliability."""
        sizes = np.bincount(self.label, self.held.sum(axis=0))
        if np.count_nonzero(sizes) < 2:
            return 0.5, 0.5, 1.0
        hits, sizes = np.bincount(self.label, self.hits(fitted))[sizes > 0], sizes[sizes > 0]
        smooth, chance = (hits + 1) / (sizes + 2), 1 / len(sizes)
        error = np.sqrt((smooth * (1 - smooth) / sizes).sum()) * chance / (1 - chance)
        return float((hits / sizes).mean()), chance, float(error)


def _sums(counts: NDArray, groups: Ints) -> Floats:
    """`[fold, group]`, from `[fold, cell]` and each cell's group."""
    return np.array([np.bincount(groups, fold) for fold in counts], dtype=float)


def measure(values: Ints, labels: Labels, threshold: float = np.inf, present: Flags | None = None) -> Strength:
    """Classes are grouped only where that is clearly stronger, and has evidence over `threshold` by itself.

    `present` has the rows that the marker stands in; by default all.
    """
    settings, classes, values = labels.settings, len(labels.names), _by_frequency(values)
    if present is not None:  # The one row that lacks it does not count among the rare values.
        values = np.where(present, values + 1, 0)
    every = _Counts.of(values, labels.of_row, labels.folds, settings.folds)
    counts, entropy = every.judged(), float(entr(labels.sizes / max(len(labels), 1)).sum() / np.log(2))
    best = Strength(_bits(every, classes), entropy, *counts.accuracy(), np.arange(classes))
    best = best._replace(overall=best.reliability, precision=best.reliability)
    if (judged := labels.sizes > 1).sum() < 2:
        return best
    if present is not None:
        best = best._replace(**_where_it_stands(counts, labels))
        if (
            best.precision >= settings.strong_reliability
            and (np.bincount(labels.of_row[present]) > 1).sum() >= settings.most * judged.sum()
        ):
            return best  # It tells all the classes apart wherever it stands, and any grouping would be luck.
    if best.reliability >= settings.strong_reliability or judged.sum() < 3:
        return best
    table, floor = every.table(classes, MOST_CELLS // classes), best.reliability + settings.grouping_gain
    if judged.sum() * settings.least_class_share <= 1:
        pair = _farthest_pair(table, judged)
        accuracy, chance, error = counts.take(np.isin(counts.label, pair)).accuracy()
        least = retained(accuracy, 1, chance) - settings.sure_deviations * error
        best = best._replace(pair=pair, pair_accuracy=accuracy, pair_reliability=least)
    for groups in _groupings(table, settings):
        joined = every.grouped(groups)
        accuracy, chance, error = joined.judged().accuracy()
        found = best._replace(accuracy=accuracy, chance=chance, error=error, groups=groups)
        if found.reliability - error <= floor:
            continue
        # The marker itself is beyond chance already. This only keeps a few lucky rows from making it look strong.
        needed = threshold if found.reliability > settings.strong_grouping else threshold * settings.retest_share
        if table_evidence(joined.table(groups.max() + 1, len(table))) >= needed:
            best = found._replace(class_share=1 - np.bincount(groups[judged]).max() / judged.sum())
            floor = found.reliability - error + settings.regrouping_gain
    return best


def _where_it_stands(counts: _Counts, labels: Labels) -> dict[str, Any]:
    """The value 0 is its absence. A class with very few rows counts for less, since its shares are mostly noise."""
    weights = 1 / labels.sizes.clip(labels.settings.sampled_per_class)[counts.label]
    rows, hits, stands = counts.held.sum(axis=0), counts.hits(), counts.value > 0
    shares = weights * rows / (weights @ rows)
    right = (shares * hits / rows)[stands].sum() / max(shares[stands].sum(), 1e-9)
    return {
        "coverage": float(shares[stands].sum()),
        "precision": float(retained(right, 1, np.bincount(counts.label, shares).max())),
        "share_right": float(hits[stands].sum() / max(rows[stands].sum(), 1)),
    }


def _farthest_pair(table: Floats, judged: Flags) -> tuple[int, ...]:
    """By total variation, less what the noise of a small class adds to that."""
    classes = np.flatnonzero(judged)
    sizes = table[:, classes].sum(axis=0)
    rates, noise = table[:, classes] / sizes, np.sqrt(len(table) / sizes) / 2
    distances = np.abs(rates[:, :, None] - rates[:, None]).sum(axis=0) / 2 - noise - noise[:, None]
    np.fill_diagonal(distances, -np.inf)
    return tuple(classes[list(np.unravel_index(distances.argmax(), distances.shape))].tolist())


def transfer(values: Ints, classes: Ints, train: Ints, test: Ints) -> tuple[float, float] | None:
    """Reliability and its standard error on the rows `test`, by the table of the rows `train`."""
    rows, side = np.concatenate([train, test]), np.repeat([0, 1], [len(train), len(test)])
    counts = _Counts.of(_by_frequency(values)[rows], classes[rows], side, 2)
    counts = counts.take(np.isin(counts.label, np.intersect1d(classes[train], classes[test])))
    if len(np.unique(counts.label)) < 2:
        return None
    accuracy, chance, error = counts._replace(held=counts.held[1:]).accuracy(counts.held[:1])
    return retained(accuracy, 1, chance), error


def _by_frequency(values: Ints) -> Ints:
    """Numbered from the commonest on. Those that occur once are one value."""
    counts = np.bincount(values, minlength=1)
    kept = np.argsort(-counts, kind="stable")[: int((counts > 1).sum())]
    renamed = np.full(len(counts), len(kept))
    renamed[kept] = np.arange(len(kept))
    return renamed[values]


def _bits(counts: _Counts, classes: int) -> float:
    """The held-out saving in coding the labels, against knowing the class sizes alone."""
    if not counts.held.any():
        return 0.0
    seen = counts.held.sum(axis=0) - counts.held
    sizes, total = _sums(seen, counts.label), _sums(seen, counts.value)[:, counts.value]
    prior = ((sizes + 0.5) / (sizes.sum(axis=1, keepdims=True) + classes / 2))[:, counts.label]
    savings = [(counts.held * np.log2((seen / prior + pull) / (total + pull))).sum() for pull in SMOOTHINGS]
    return float(max(0, *savings) / counts.held.sum())


def _groupings(table: Floats, settings: ScanSettings) -> Iterator[Ints]:
    """Classes whose readings are alike put together, and then the likeliest single classes against the rest."""
    sizes = table.sum(axis=0)
    rates, seen = table / np.maximum(sizes, 1), set()
    for reach in settings.grouping_distances:
        leaders, groups = list[int](), np.zeros(len(sizes), dtype=np.int64)
        for label in np.argsort(-sizes, kind="stable")[: (sizes > 1).sum()]:
            distances = np.abs(rates[:, leaders] - rates[:, [label]]).sum(axis=0) / 2
            if leaders and (distances.min() <= reach or len(leaders) == MOST_GROUPS):
                groups[label] = distances.argmin()
            else:
                groups[label] = len(leaders)
                leaders.append(label)
        if 1 < len(leaders) < len(sizes) and groups.tobytes() not in seen:
            seen.add(groups.tobytes())
            yield groups
    rest = (table.sum(axis=1, keepdims=True) - table) / np.maximum(sizes.sum() - sizes, 1)
    apart = np.abs(rates - rest).sum(axis=0) / 2 - np.sqrt(len(table) / np.maximum(sizes, 1)) / 2
    for label in np.argsort(-apart)[: settings.classes_against_rest]:
        yield (np.arange(len(sizes)) == label).astype(np.int64)


def honest_evidence(features: sparse.csr_array, labels: Labels) -> float:
    """That the features of `[row, feature]` tell the class together: half the rows are guessed from the rest."""
    found = []
    for is_fitted in (labels.folds % 2 == 0, labels.folds % 2 == 1):
        one, other = np.flatnonzero(is_fitted), np.flatnonzero(~is_fitted)
        lean = labels.take(one).excess(labels.take(one).counts(features[one]).toarray())
        scores = features[other] @ np.where(lean > 0, lean / np.abs(lean).max(axis=1, keepdims=True).clip(1e-9), 0)
        found.append(table_evidence(labels.take(other).table((scores.argmax(axis=1) + 1) * scores.any(axis=1))))
    return max(found) - np.log(2)


def naive_bayes(bag: sparse.csr_array, labels: Labels) -> Floats:
    """`[row, class]`: held-out log likelihoods, from the `[row, word]` of the words that each row has."""
    support = bag.sum(axis=0)
    words = min(int((support > 1).sum()), MOST_WORD_CELLS // len(labels.names))
    bag = bag[:, np.argsort(-support, kind="stable")[:words]]
    scores, total = np.zeros((len(labels), len(labels.names))), labels.counts(bag).toarray()
    for fold in np.unique(labels.folds):
        rows = np.flatnonzero(labels.folds == fold)
        counts = total - labels.take(rows).counts(bag[rows]).toarray()
        # Smoothing in step with a class's size keeps unseen words from favouring small classes.
        counts = counts + (counts.sum(axis=0) + 1) / (counts.sum(axis=0) + 1).mean()
        scores[rows] = bag[rows] @ np.log(counts / np.maximum(counts.sum(axis=0), 1e-9))
    return scores
