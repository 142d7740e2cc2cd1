"""Candidate: a marker that is beyond chance on the sample, and has yet to be measured."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from labelprobe.scanning.evidence import Labels, table_evidence
from labelprobe.scanning.markers import Marker, number
from labelprobe.scanning.result import Kind
from labelprobe.scanning.tokens import Ints

# How far it stands from the content, which decides how strong it must be:
#   apart     form, a frame, a whole line or sentence, an echo, a column
#   loose     a phrase that keeps to one place, with nothing to part it from the content
#   scattered several such phrases, none of them strong
#   ordinary  everyday punctuation, or another script, in running text
#   whole     so much of the text that nothing would be left without it
#   bare      a word or phrase in running text
Standing = Literal["apart", "loose", "scattered", "ordinary", "whole", "bare"]


class Candidate(NamedTuple):
    """`bar` is the evidence that its search asked for. Of two that tell about as much, the more `exact` is kept."""

    marker: Marker
    kind: Kind
    bar: float
    standing: Standing = "apart"
    exact: float = 1.0


def encode(readings: Iterable[object]) -> tuple[Ints, list]:
    numbering: dict[object, int] = {}
    codes = [numbering.setdefault(reading, len(numbering)) for reading in readings]
    return np.array(codes, dtype=np.int64), list(numbering)


def ranges(values: Sequence[str], *, numeric: bool = True) -> list[tuple]:
    """Edges that cut the values into equally full ranges, from coarse to fine."""
    ranks = sorted(rank for value in values if (rank := number(value) if numeric else value or None) is not None)
    counts = [count for count in (2, 5, 14, 40, 120) if count == 2 or 8 * count <= len(ranks)]
    cuts = (sorted({ranks[len(ranks) * at // count - 1] for at in range(1, count)}) for count in counts if ranks)
    return list(dict.fromkeys(map(tuple, cuts)))


def views_of(
    marker: Marker, values: Sequence[str], views: Sequence[str], *, numeric: bool | None = None
) -> list[Marker]:
    """The marker, read in each of these ways, and by ranges of numbers or of the alphabet unless `numeric` is None."""
    cuts = [] if numeric is None else ranges(values, numeric=numeric)
    return [replace(marker, view=view) for view in views] + [replace(marker, edges=edges) for edges in cuts]


def best_view(markers: Sequence[Marker], values: Sequence[str | None], labels: Labels) -> tuple[Marker, float]:
    """The way to read these values that has the most evidence, and that evidence."""
    codes, distinct = encode(values)
    at, evidence = best_table([labels.table(lumped(encode(map(each.reading, distinct))[0][codes])) for each in markers])
    return markers[at], evidence


def best_table(tables: Sequence[Ints]) -> tuple[int, float]:
    """A later one must be clearly better than an earlier."""
    best, most = 0, -np.inf
    for at, evidence in enumerate(map(table_evidence, tables)):
        if evidence > most + 0.03 * max(most, 0):
            best, most = at, evidence
    return best, most


def lumped(codes: Ints) -> Ints:
    """The values that occur once become one value."""
    recurs = np.bincount(codes, minlength=1) > 1
    return (recurs.cumsum() * recurs)[codes]
