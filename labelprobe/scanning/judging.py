"""From a sighting in the sample to a finding: measured on all rows, compared across splits, and put in words."""

from collections.abc import Iterable
from functools import reduce

import numpy as np

from labelprobe.scanning.candidates import Candidate, lumped
from labelprobe.scanning.evidence import Labels, table_evidence
from labelprobe.scanning.levels import level_of, word_counts
from labelprobe.scanning.markers import ABSENT, Marker
from labelprobe.scanning.mending import strip
from labelprobe.scanning.result import Exhibit, ScanFinding
from labelprobe.scanning.searching import Sighting
from labelprobe.scanning.sentences import advice, served_shift, split_shift, statement, weaker_elsewhere, word_statement
from labelprobe.scanning.strength import Strength, measure, transfer
from labelprobe.scanning.tokens import Ints
from labelprobe.scanning.trials import Trial, label_of, read_all, without

GAP, MOST_SERVED = 0.25, 20_000


def judge_all(trial: Trial, sightings: Iterable[Sighting]) -> list[ScanFinding]:
    """Those that are still more than a note on all the rows."""
    findings = (judge(trial, each.candidate, each.after) for each in sightings)
    return [found for found in findings if found.level != "note"]


def judge(trial: Trial, candidate: Candidate, after: tuple[Marker, ...] = (), *, as_note: bool = False) -> ScanFinding:
    marker, labels = trial.own(candidate.marker), trial.labels
    everywhere, readings = read_all(marker, trial.cells_after(after))
    values = everywhere[trial.judged]
    strength = measure(values, labels, candidate.bar)
    level = "note" if as_note else level_of(candidate.standing, strength, values, readings, labels)
    level = "suspect" if level == "leak" and not trial.is_input else level
    present = np.array([reading != ABSENT for reading in readings])[everywhere]
    marked = _marked(strength, labels, present[trial.judged])
    by_split, differing = _by_split(trial, everywhere, strength)
    shifts = [split_shift(by_split, trial.part, differing), _served(trial, marker, after, values, readings)]
    shift = " ".join(filter(None, shifts))
    classes = tuple(labels.names[own] for own in marked)
    if candidate.standing == "bare":
        hits, carriers, sizes = word_counts(values, readings, labels)
        own = int((hits / np.maximum(np.maximum(carriers, sizes), 1)).argmax())
        said = word_statement(
            trial, marker, level, labels.names[own], hits[own] / sizes[own], hits[own] / max(carriers[own], 1)
        )
    else:
        said = statement(trial, marker, level, classes, strength)
        if not differing:
            said = f"{said} {weaker_elsewhere(by_split, trial.part)}".rstrip()
    if is_all := candidate.standing == "whole":
        said += " It is nearly all of the text, so it may be the content itself."
    carrying = present & (trial.targets >= 0)
    return ScanFinding(
        kind=candidate.kind,
        level=level,
        column=trial.column,
        marker=marker.description,
        bits=strength.bits,
        entropy=strength.entropy,
        balanced_accuracy=strength.accuracy,
        chance=strength.chance,
        rows=int(carrying.sum()) if trial.rows is None else len(np.unique(trial.rows[carrying])),
        message=f"{said} {shift}".strip(),
        mend=advice(trial, marker, level),
        classes=(trial.names[1],) if trial.corpus.multi_label else classes,
        is_input=trial.is_input,
        by_split=by_split,
        shift=shift,
        examples=_examples(trial, marker, after, values, present[trial.judged], marked),
        handle=marker if marker.removable and not is_all else None,
    )


def _marked(strength: Strength, labels: Labels, present: np.ndarray) -> list[int]:
    """The classes that it sets apart from the rest; none if it tells them all apart."""
    sides, sizes = strength.sides, np.bincount(strength.sides, labels.sizes)
    rates = np.bincount(sides[labels.of_row], present, len(sizes)) / np.maximum(sizes, 1)
    if rates[sizes > 0].min() < rates.max() - 0.15:
        chosen = rates > (rates[sizes > 0].min() + rates.max()) / 2
    elif len(sizes) < len(sides):
        chosen = np.arange(len(sizes)) != np.bincount(sides).argmax()
    else:
        return []
    return np.flatnonzero(chosen[sides] & (labels.sizes > 1)).tolist()


def _by_split(trial: Trial, values: Ints, strength: Strength) -> tuple[dict[str, float], list[str]]:
    """Its reliability in each split, by what it means where it was found, and the splits where that differs."""
    found, differing = {trial.part: strength.reliability}, []
    every = Labels(trial.targets.clip(0).astype(np.int64), trial.names, trial.targets)
    for name, rows in trial.splits.items():
        rows = rows[trial.targets[rows] >= 0]
        if name != trial.part and len(rows) and (moved := transfer(values, every, strength.sides, trial.judged, rows)):
            found[name] = moved[0]
            if abs(moved[0] - strength.reliability) >= max(GAP, 3 * np.hypot(moved[1], strength.error)):
                differing.append(name)
    return {name: found[name] for name in trial.splits if name in found}, differing


def _served(trial: Trial, marker: Marker, after: tuple[Marker, ...], values: Ints, readings: list[str]) -> str:
    if not len(cells := trial.corpus.served.get(trial.column, ())):
        return ""
    cells = cells.take(np.arange(0, len(cells), len(cells) // MOST_SERVED + 1))
    codes, theirs = read_all(marker, reduce(lambda rest, other: without(other, rest), after, cells))
    numbering = {reading: at for at, reading in enumerate(readings)}
    served = np.array([numbering.setdefault(reading, len(numbering)) for reading in theirs])[codes]
    source = np.repeat([0, 1], [len(values), len(served)])
    table = Labels(source, ("", ""), source).table(lumped(np.concatenate([values, served])))
    rates = table / table.sum(axis=0)
    shares = [float(np.mean(own != numbering.get(ABSENT, -1))) for own in (values, served)]
    # A marker on one small class is in few rows, so its going moves few of them.
    differs = np.abs(rates[:, 0] - rates[:, 1]).sum() / 2 >= 0.4 * max(shares)
    if not differs or table_evidence(table) < 4:
        return ""
    return served_shift(shares[0], shares[1], marker.served_filling(cells.to_pylist()))


def _examples(
    trial: Trial, marker: Marker, after: tuple[Marker, ...], values: Ints, present: np.ndarray, marked: list[int]
) -> tuple[Exhibit, ...]:
    """Two short rows in which it is right: of two classes if two have it."""
    labels = trial.labels
    rates = labels.table(lumped(values)) / np.maximum(labels.sizes, 1)
    margin = (rates - rates.mean(axis=1, keepdims=True))[lumped(values), labels.of_row]
    fit = np.flatnonzero(margin > 0) if (margin > 0).any() else np.arange(len(values))
    ranked = fit[np.lexsort((-margin[fit], ~np.isin(labels.of_row[fit], marked), ~present[fit]))]
    other = ranked[(values[ranked] != values[ranked[0]]) & (labels.of_row[ranked] != labels.of_row[ranked[0]])]
    second = other[:1] if len(other) and (present[other[0]] or not marker.removable) else ranked[1:2]
    exhibits = []
    for cell in trial.judged[[ranked[0], *second]].tolist():
        (text,), row = trial.texts([cell]), cell if trial.rows is None else int(trial.rows[cell])
        spans = marker.spans(text) or _found_within(text, marker, after)
        label = label_of(trial.corpus, row) if trial.rows is None else trial.names[trial.targets[cell]]
        exhibits.append(Exhibit(row, trial.corpus.place(row), label, text, tuple(spans)))
    return tuple(exhibits)


def _found_within(text: str, marker: Marker, after: tuple[Marker, ...]) -> list[tuple[int, int]]:
    """The spans in the raw text of a marker that shows only once others are out."""
    rest = strip(after, text)
    shift = text.find(rest)
    return [(start + shift, end + shift) for start, end in marker.spans(rest)] if shift >= 0 else []
