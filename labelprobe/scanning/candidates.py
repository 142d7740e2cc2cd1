"""Candidates: markers that have yet to be measured, as a `Finder` proposes them or as a user names them.

This has what all of them need: the best way to read a marker's values, and each class's form.
"""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from labelprobe.scanning.characters import quoted
from labelprobe.scanning.corpus import Corpus
from labelprobe.scanning.evidence import Labels, stratified_sample, table_evidence
from labelprobe.scanning.induction import placement
from labelprobe.scanning.markers import ABSENT, NUMBER, ColumnMarker, Marker, PatternMarker, number
from labelprobe.scanning.result import Kind
from labelprobe.scanning.separation import Separation
from labelprobe.scanning.settings import DEFAULTS, ScanSettings
from labelprobe.scanning.tokens import Ints, Tokens
from perturbations.errors import InputError, listing


class Candidate(NamedTuple):
    """`threshold` is the evidence that it had to pass. Candidates are tried in order of their bits times `priority`."""

    marker: Marker
    kind: Kind
    threshold: float
    separation: Separation = "apart"
    priority: float = 1.0


class Part(NamedTuple):
    """Something with a few values that may tell the class with another. `values` has a number for each text."""

    values: Ints
    marker: Callable[[], Marker]


class Finder(ABC):
    """One way to find markers in a sample of one column. `finders/__init__.py` lists them.

    A finder is made without the labels, and may be asked about several. So what needs no label is worked out once.
    """

    def __init__(self, tokens: Tokens, classes: int) -> None:
        self.tokens, self.texts, self.settings, self.classes = tokens, tokens.texts, tokens.settings, classes

    @abstractmethod
    def propose(self, labels: Labels) -> list[Candidate]:
        """The markers whose evidence passes `labels.threshold(tests)`, where `tests` counts all that were tried.

        The search measures them, drops the weak and the doubled, and words the findings.
        """

    def parts(self) -> Iterable[Part]:
        """What might be one half of a marker. They are chosen without the labels."""
        return ()


def encode(readings: Iterable[object]) -> tuple[Ints, list]:
    """A number for each reading, and the distinct readings."""
    numbering: dict[object, int] = {}
    codes = [numbering.setdefault(reading, len(numbering)) for reading in readings]
    return np.array(codes, dtype=np.int64), list(numbering)


def lumped(codes: Ints) -> Ints:
    """The values that occur once become one value."""
    recurs = np.bincount(codes, minlength=1) > 1
    return (recurs.cumsum() * recurs)[codes]


def by_views(marker: Marker, views: Iterable[str]) -> list[Marker]:
    return [replace(marker, view=view) for view in views]


def by_ranges(
    marker: Marker, values: Iterable[str | None], settings: ScanSettings, *, numeric: bool = True
) -> list[Marker]:
    """The marker, read by equally full ranges of numbers or of the alphabet, from coarse to fine."""
    ranks = sorted(rank for value in values if value and (rank := number(value) if numeric else value) is not None)
    counts = [2, *(count for count in settings.range_counts if settings.rows_per_range * count <= len(ranks))]
    cuts = (sorted({ranks[len(ranks) * at // count - 1] for at in range(1, count)}) for count in counts if ranks)
    return [replace(marker, edges=edges) for edges in dict.fromkeys(map(tuple, cuts))]


def best_view(markers: Sequence[Marker], values: Sequence[str | None], labels: Labels) -> tuple[Marker, float]:
    """The way to read these values that has the most evidence, and that evidence."""
    codes, distinct = encode(values)
    tables = [labels.table(lumped(encode(map(marker.reading, distinct))[0][codes])) for marker in markers]
    at, evidence = best_table(tables, labels.settings)
    return markers[at], evidence


def best_table(tables: Sequence[Ints], settings: ScanSettings) -> tuple[int, float]:
    """A later one must be clearly better than an earlier."""
    best, most = 0, -np.inf
    for at, evidence in enumerate(map(table_evidence, tables)):
        if evidence > most + settings.view_gain * max(most, 0):
            best, most = at, evidence
    return best, most


def fitted(marker: Marker, values: Sequence[str | None], labels: Labels) -> Marker:
    """The marker with each class's usual form, and the class that each reading points to."""
    which, distinct = encode(values)
    codes, readings = encode(map(marker.reading, distinct))
    codes = codes[which]
    table, forms = labels.table(codes), [ABSENT] * len(labels.names)
    is_usual = codes == labels.excess(table).argmax(axis=0)[labels.of_row]
    counts = Counter(zip(labels.of_row[is_usual].tolist(), which[is_usual].tolist(), strict=True))
    for label, at in sorted(counts, key=lambda pair: (counts[pair], -pair[1])):
        forms[label] = distinct[at] if marker.reading(distinct[at]) != ABSENT else ABSENT
    likeliest = labels.rates(table).argmax(axis=1)
    common = np.argsort(-table.sum(axis=1), kind="stable")[: labels.settings.most_meanings]
    return replace(marker, forms=tuple(forms), meanings={readings[at]: int(likeliest[at]) for at in common})


def marker_from_pattern(corpus: Corpus, column: str, pattern: str) -> Marker:
    """The whole match goes when it is removed. Its value is the group "value", or the first group, or all of it."""
    try:
        re.compile(pattern)
    except re.error as error:
        raise InputError(f"{quoted(pattern)} is not a regular expression: {error}.") from error
    marker = PatternMarker(column=column, description=f"what matches {quoted(pattern)}", pattern=pattern)
    texts = _training_rows(corpus, column)[0]
    marked = [(text, marker.spans(text)[0], marker.spans(text, frame=False)) for text in texts if marker.spans(text)]
    if not marked:
        raise InputError(
            f"{quoted(pattern)} matches nothing in {quoted(column)}. Check it against a row of {corpus.name}."
        )
    frames = Counter(
        (text[start : inner[0][0]], text[inner[0][1] : end]) for text, (start, end), inner in marked if inner
    )
    around = [(text[:start], text[end:]) for text, (start, end), _ in marked]
    side, margins, flush = placement(around, [text for text in texts if not marker.spans(text)], DEFAULTS)
    frame = max(frames, key=frames.__getitem__, default=("", ""))
    return _fitted_to_corpus(replace(marker, frame=frame, side=side, margins=margins, flush=flush), corpus)


def marker_from_column(corpus: Corpus, column: str) -> Marker:
    return _fitted_to_corpus(ColumnMarker(column=column, description=f"the column {quoted(column)}"), corpus)


def _training_rows(corpus: Corpus, column: str) -> tuple[list[str], np.ndarray]:
    if column not in corpus.columns:
        raise InputError(f"{corpus.name} has no column {quoted(column)}. Its columns are: {listing(corpus.columns)}.")
    rows = corpus.splits.get("train", np.arange(len(corpus)))
    rows = rows[(corpus.targets[rows] >= 0).all(axis=1)]
    if not len(rows):
        raise InputError(f"{corpus.name} has no labelled training rows to learn the marker's forms from.")
    rows = stratified_sample(rows, corpus.targets if corpus.multi_label else corpus.targets[:, 0], DEFAULTS.sample_rows)
    return corpus.texts(column, rows), corpus.targets[rows]


def _fitted_to_corpus(marker: Marker, corpus: Corpus) -> Marker:
    """In a multi-label task it is the marker of the class that it tells most about."""
    texts, targets = _training_rows(corpus, marker.column)
    values = [marker.value(text) for text in texts]
    slots = [Labels.of(classes, ("no", "yes") if corpus.multi_label else corpus.classes) for classes in targets.T]
    numeric = 2 * sum(bool(NUMBER.fullmatch(value)) for value in values if value) > len(values)
    views = by_views(marker, ("whole", "wording")) + by_ranges(marker, values, DEFAULTS, numeric=numeric)
    scored = [best_view(views, values, labels) for labels in slots]
    slot = int(np.argmax([evidence for _, evidence in scored]))
    return replace(fitted(scored[slot][0], values, slots[slot]), slot=slot)
