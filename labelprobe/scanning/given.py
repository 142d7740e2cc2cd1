"""Markers named by hand. Their forms are learnt from the labelled rows."""

import re
from collections import Counter
from dataclasses import replace

import numpy as np

from labelprobe.scanning.candidates import best_view, views_of
from labelprobe.scanning.characters import quoted
from labelprobe.scanning.corpus import Corpus
from labelprobe.scanning.evidence import Labels
from labelprobe.scanning.kinds import ColumnMarker
from labelprobe.scanning.markers import NUMBER, Marker
from labelprobe.scanning.patterns import PatternMarker, surroundings
from labelprobe.scanning.searching import taught
from labelprobe.scanning.trials import sample_of
from perturbations.errors import InputError, listing


def marker_from_pattern(corpus: Corpus, column: str, pattern: str) -> Marker:
    """The whole match goes when it is removed. Its value is the group "value", or the first group, or all of it."""
    try:
        re.compile(pattern)
    except re.error as error:
        raise InputError(f"{quoted(pattern)} is not a regular expression: {error}.") from error
    marker = PatternMarker(column=column, description=f"what matches {quoted(pattern)}", pattern=pattern)
    texts = _rows(corpus, column)[0]
    marked = [(text, marker.spans(text)[0], marker.spans(text, frame=False)) for text in texts if marker.spans(text)]
    if not marked:
        raise InputError(
            f"{quoted(pattern)} matches nothing in {quoted(column)}. Check it against a row of {corpus.name}."
        )
    frames = Counter(
        (text[start : inner[0][0]], text[inner[0][1] : end]) for text, (start, end), inner in marked if inner
    )
    around = [(text[:start], text[end:]) for text, (start, end), _ in marked]
    side, margins, flush = surroundings(around, [text for text in texts if not marker.spans(text)])
    frame = max(frames, key=frames.__getitem__, default=("", ""))
    return _learnt(replace(marker, frame=frame, side=side, margins=margins, flush=flush), corpus)


def marker_from_column(corpus: Corpus, column: str) -> Marker:
    return _learnt(ColumnMarker(column=column, description=f"the column {quoted(column)}"), corpus)


def _rows(corpus: Corpus, column: str) -> tuple[list[str], np.ndarray]:
    if column not in corpus.columns:
        raise InputError(f"{corpus.name} has no column {quoted(column)}. Its columns are: {listing(corpus.columns)}.")
    rows = corpus.splits.get("train", np.arange(len(corpus)))
    rows = rows[(corpus.targets[rows] >= 0).all(axis=1)]
    if not len(rows):
        raise InputError(f"{corpus.name} has no labelled training rows to learn the marker's forms from.")
    rows = sample_of(rows, corpus.targets if corpus.multi_label else corpus.targets[:, 0])
    return corpus.texts(column, rows), corpus.targets[rows].astype(np.int64)


def _learnt(marker: Marker, corpus: Corpus) -> Marker:
    """In a multi-label task it is the marker of the class that it tells most about."""
    texts, targets = _rows(corpus, marker.column)
    values = [marker.value(text) for text in texts]
    names = ("no", "yes") if corpus.multi_label else corpus.classes
    slots = [Labels(own, names, own) for own in targets.T]
    views = [marker, replace(marker, view="wording")]
    numbers = sum(bool(NUMBER.fullmatch(value)) for value in values if value)
    views += views_of(marker, [value or "" for value in values], (), numeric=2 * numbers > len(values))
    scored = [best_view(views, values, labels) for labels in slots]
    slot = int(np.argmax([evidence for _, evidence in scored]))
    return replace(taught(scored[slot][0], values, slots[slot]), slot=slot)
