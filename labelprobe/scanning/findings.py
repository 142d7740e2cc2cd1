"""Findings: a candidate that was found in a sample is measured on all rows, and put in words."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from labelprobe.notices import Notice
from labelprobe.scanning.candidates import Candidate, lumped
from labelprobe.scanning.characters import quoted, some_of
from labelprobe.scanning.corpus import Corpus
from labelprobe.scanning.evidence import (
    Labels,
    Strength,
    measure,
    presence_evidence,
    stratified_folds,
    table_evidence,
    transfer,
)
from labelprobe.scanning.levels import Basis, judge_level
from labelprobe.scanning.markers import (
    ABSENT,
    CaseMarker,
    ColumnMarker,
    Marker,
    PatternMarker,
    SizeMarker,
    Span,
    SpellingMarker,
    Spellings,
)
from labelprobe.scanning.mending import strip
from labelprobe.scanning.result import Exhibit, Level, ScanFinding, label_of
from labelprobe.scanning.search import Match, Sample
from labelprobe.scanning.settings import ScanSettings
from labelprobe.scanning.tokens import Flags, Ints

SIZE_CODES = {"": "length", "\n": "number-of-lines"}  # By the unit. Users' files of accepted findings hold these.
CHUNK_BYTES = 1 << 24  # Of cells that are Python strings at one time.


@dataclass(frozen=True, eq=False, kw_only=True)
class LabelledColumn:
    """`cells` and `targets` cover all splits, and the other arrays index them.

    `judged` has the rows of `split`, with each copy counted once, and `sample` is a part of those. Where the cells are
    options, `rows` has the corpus row of each.
    """

    corpus: Corpus
    name: str
    cells: pa.Array
    targets: np.ndarray
    classes: tuple[str, ...]
    splits: Mapping[str, Ints]
    split: str
    judged: Ints
    sample: Ints
    settings: ScanSettings
    risk: float
    weight: float = 1.0
    slot: int = 0
    rows: Ints | None = None
    spellings: Spellings = ()
    _stripped: dict[tuple[Marker, ...], pa.Array] = field(default_factory=dict, init=False)

    @property
    def is_input(self) -> bool:
        return self.rows is not None or self.name in self.corpus.inputs

    def labels_of(self, cells: Ints) -> Labels:
        classes = self.targets[cells].astype(np.int64)
        if self.rows is None:
            folds = stratified_folds(classes, self.settings.folds)
        else:  # A question's options stay in one fold.
            folds = stratified_folds(np.zeros(len(self.corpus), dtype=int), self.settings.folds)[self.rows[cells]]
        return Labels(classes, self.classes, folds, self.settings, self.risk, self.weight, self.spellings)

    @cached_property
    def labels(self) -> Labels:
        return self.labels_of(self.judged)

    @cached_property
    def sample_labels(self) -> Labels:
        return self.labels_of(self.sample)

    def texts(self, cells: Sequence[int] | Ints) -> list[str]:
        return self.cells.take(np.asarray(cells, dtype=np.int64)).to_pylist()

    def sampled(self) -> Sample:
        return Sample(self.texts(self.sample), len(self.classes), self.settings)

    def cells_after(self, markers: tuple[Marker, ...]) -> pa.Array:
        """The cells with these markers out. Each finding needs one more out than the last, so the last is kept."""
        start = next((done for done in self._stripped if markers[: len(done)] == done), ())
        cells = _without(markers[len(start) :], self._stripped.get(start, self.cells))
        if markers:
            self._stripped.clear()
            self._stripped[markers] = cells
        return cells


def _read_all(marker: Marker, cells: pa.Array) -> tuple[Ints, list[str]]:
    """Every cell's reading, numbered. Cells that are the same once abridged are read once."""
    numbering, reading, codes = dict[str, int](), cache(marker.reading), []
    for chunk in _chunks(cells):
        distinct = marker.abridged(chunk).dictionary_encode()
        values = map(marker.value, distinct.dictionary.to_pylist())
        found = [numbering.setdefault(reading(value), len(numbering)) for value in values]
        codes.append(np.array(found, dtype=np.int64)[distinct.indices.to_numpy()])
    return np.concatenate(codes), list(numbering)


def _without(markers: Sequence[Marker], cells: pa.Array) -> pa.Array:
    for marker in markers:
        chunks = []
        for chunk in _chunks(cells):
            has = np.ones(len(chunk), dtype=bool)
            if isinstance(marker, PatternMarker) and (marker.needles or marker.reach):
                codes, readings = _read_all(marker, chunk)
                has = np.array([reading != ABSENT for reading in readings])[codes]
            rest = pa.array([marker.remove(text) for text in chunk.filter(has).to_pylist()], pa.large_string())
            chunks.append(pc.replace_with_mask(chunk, has, rest))
        cells = pa.concat_arrays(chunks)
    return cells


def _chunks(cells: pa.Array) -> Iterator[pa.Array]:
    size = max(1, len(cells) * CHUNK_BYTES // max(cells.nbytes, 1))
    return (cells[start : start + size] for start in range(0, len(cells), size))


def judge_all(column: LabelledColumn, matches: Iterable[Match]) -> list[ScanFinding]:
    """Those that are still more than a note on all the rows."""
    findings = (judge(column, match.candidate, match.after) for match in matches)
    return [found for found in findings if found.level != "note"]


def judge(
    column: LabelledColumn, candidate: Candidate, after: tuple[Marker, ...] = (), *, as_note: bool = False
) -> ScanFinding:
    """A candidate measured on all rows, with the markers `after` out, and compared across the splits."""
    marker = replace(candidate.marker, column=column.name, slot=column.slot, on_options=column.rows is not None)
    everywhere, readings = _read_all(marker, column.cells_after(after))
    present = np.array([reading != ABSENT for reading in readings])[everywhere]
    labels, values, stands = column.labels, everywhere[column.judged], present[column.judged]
    strength = measure(values, labels, candidate.threshold, stands)
    level, basis = judge_level(candidate.separation, strength, column.settings)
    is_sure = level == "leak" or (basis == "all" and strength.reliability >= column.settings.leak_reliability)
    if as_note or (level == "leak" and not column.is_input):
        level = "note" if as_note else "suspect"
    marked, is_lacking = _marked_classes(strength, labels, stands, basis)
    classes = tuple(labels.names[label] for label in marked)
    by_split, differing = _by_split(column, everywhere, strength)
    shifts = split_shift(by_split, column.split, differing), _served_shift(column, marker, after, values, readings)
    is_whole, is_word = candidate.separation == "whole", candidate.separation == "woven"
    remarks = (
        Notice("those-rows-lack-it") if is_lacking and not is_word else "",
        unused(column.is_input),
        "" if differing or is_word else weaker_elsewhere(by_split, column.split),
        Notice("may-be-the-content") if is_whole else "",
        *shifts,
    )
    subject = _subject(column, marker)
    if is_word:
        message = worded("word-leans", remarks, subject=subject, **_word_figures(labels, stands))
    else:
        figures = _figures(column, strength, basis, int(stands.sum()))
        code, what = "marker-gives-away" if is_sure else "marker-hints", what_is_told(column, classes)
        message = worded(code, remarks, subject=subject, what=what, figures=figures)
    carrying = present & (column.targets >= 0)
    return ScanFinding(
        kind=candidate.kind,
        level=level,
        column=column.name,
        marker=marker.description,
        bits=strength.bits,
        entropy=strength.entropy,
        balanced_accuracy=strength.accuracy,
        chance=strength.chance,
        rows=int(carrying.sum()) if column.rows is None else len(np.unique(column.rows[carrying])),
        message=message,
        mend=_advice(column, marker, level),
        classes=column.classes[1:] if column.corpus.multi_label else classes,
        is_input=column.is_input,
        by_split=by_split,
        shift=" ".join(filter(None, shifts)),
        examples=_examples(column, marker, after, values, stands, marked),
        handle=marker if marker.removable and not is_whole else None,
        code=SIZE_CODES[marker.unit] if isinstance(marker, SizeMarker) else "whole-text" if is_whole else "",
        coverage=float(stands.mean()),
        precision=strength.share_right,
    )


def _marked_classes(strength: Strength, labels: Labels, present: Flags, basis: Basis) -> tuple[list[int], bool]:
    """The classes that it sets apart from the rest, none if it tells them all apart; and whether they lack it."""
    groups, judged = strength.groups, labels.sizes > 1
    sizes = np.bincount(groups, labels.sizes * judged)
    rates = np.bincount(groups[labels.of_row], present & judged[labels.of_row], len(sizes)) / np.maximum(sizes, 1)
    lowest, highest = rates[sizes > 0].min(), rates.max()
    if len(sizes) == len(groups) > 2:
        is_uneven = np.median(rates[sizes > 0]) < labels.settings.few * highest
    else:
        is_uneven = lowest < max(highest - labels.settings.least_excess, labels.settings.few * highest)
    if is_uneven:
        chosen = (rates > (lowest + highest) / 2)[groups] & judged
        is_lacking = chosen.sum() > labels.settings.most * judged.sum()
        return np.flatnonzero(judged & ~chosen if is_lacking else chosen).tolist(), bool(is_lacking)
    if len(sizes) == len(groups) or basis == "marked":
        return [], False
    return np.flatnonzero((groups != np.bincount(groups).argmax()) & judged).tolist(), False


def _by_split(column: LabelledColumn, values: Ints, strength: Strength) -> tuple[dict[str, float], list[str]]:
    """Its reliability in each split, by what it means where it was found, and the splits where that differs."""
    by_split, differing = {}, []
    grouped = strength.groups[column.targets.clip(0)]
    for name, rows in column.splits.items():
        rows = rows[column.targets[rows] >= 0]
        if name == column.split:
            by_split[name] = strength.reliability
        elif len(rows) and (moved := transfer(values, grouped, column.judged, rows)):
            by_split[name], error = moved
            if column.settings.is_shift(by_split[name] - strength.reliability, np.hypot(error, strength.error)):
                differing.append(name)
    return by_split, differing


def _served_shift(
    column: LabelledColumn, marker: Marker, after: tuple[Marker, ...], values: Ints, readings: list[str]
) -> str:
    """A sentence, if the prompts to be served lack it or fill it otherwise."""
    settings = column.settings
    if not len(cells := column.corpus.served.get(column.name, ())):
        return ""
    cells = cells.take(np.arange(0, len(cells), len(cells) // settings.sample_cells + 1))
    codes, served_readings = _read_all(marker, _without(after, cells))
    numbering = {reading: at for at, reading in enumerate(readings)}
    served = np.array([numbering.setdefault(reading, len(numbering)) for reading in served_readings])[codes]
    source = np.repeat([0, 1], [len(values), len(served)])
    table = Labels(source, ("", ""), source).table(lumped(np.concatenate([values, served])))
    rates = table / table.sum(axis=0)
    in_training, in_use = (float(np.mean(each != numbering.get(ABSENT, -1))) for each in (values, served))
    # A marker on one small class is in few rows, so its going moves few of them.
    moved, most = np.abs(rates[:, 0] - rates[:, 1]).sum() / 2, max(in_training, in_use)
    if moved < settings.served_gap * most or table_evidence(table) < settings.served_evidence:
        return ""
    if (filling := marker.served_filling(cells.to_pylist())) is not None:
        how = Notice("served-with", filling=quoted(filling)) if filling else Notice("served-with-nothing")
    elif abs(in_training - in_use) >= settings.served_presence_gap * most:
        how = Notice("served-less-often", in_training=in_training, in_use=in_use)
    else:
        how = Notice("served-with-others")
    return Notice("dangerous-in-use", how=how)


def _examples(
    column: LabelledColumn, marker: Marker, after: tuple[Marker, ...], values: Ints, present: Flags, marked: list[int]
) -> tuple[Exhibit, ...]:
    """Two rows in which it is right: of two classes if two have it."""
    labels = column.labels
    rates = labels.rates(labels.table(lumped(values)))
    margin = (rates - rates.mean(axis=1, keepdims=True))[lumped(values), labels.of_row]
    fit = np.flatnonzero(margin > 0) if (margin > 0).any() else np.arange(len(values))
    ranked = fit[np.lexsort((-margin[fit], ~np.isin(labels.of_row[fit], marked), ~present[fit]))]
    other = ranked[(values[ranked] != values[ranked[0]]) & (labels.of_row[ranked] != labels.of_row[ranked[0]])]
    second = other[:1] if len(other) and (present[other[0]] or not marker.removable) else ranked[1:2]
    exhibits = []
    for cell in column.judged[[ranked[0], *second]].tolist():
        (text,), row = column.texts([cell]), cell if column.rows is None else int(column.rows[cell])
        spans = marker.spans(text) or _found_within(text, marker, after)
        label = label_of(column.corpus, row) if column.rows is None else column.classes[column.targets[cell]]
        exhibits.append(Exhibit(row, column.corpus.place(row), label, text, tuple(spans)))
    return tuple(exhibits)


def _found_within(text: str, marker: Marker, after: tuple[Marker, ...]) -> list[Span]:
    """The spans in the raw text of a marker that shows only once others are out."""
    rest = strip(after, text)
    shift = text.find(rest)
    return [(start + shift, end + shift) for start, end in marker.spans(rest)] if shift >= 0 else []


def worded(code: str, remarks: Iterable[str] = (), **values: Any) -> Notice:
    """A finding's message: the sentence of its code, then the remarks that are not empty."""
    return reduce(with_remark, filter(None, remarks), Notice(code, **values, remarks=Notice.of("")))


def with_remark(message: str, remark: str) -> Notice:
    """A finding's message with one more remark, and with the code that it had if that takes any."""
    notice = Notice.of(message)
    if "remarks" not in notice.values:
        return Notice("one-more-remark", before=notice, remark=Notice.of(remark))
    remarks = Notice("one-more-remark", before=notice.values["remarks"], remark=Notice.of(remark))
    return Notice(notice.code, **notice.values | {"remarks": remarks})


def unused(is_input: bool) -> str:
    return "" if is_input else Notice("not-an-input")


def _rows_of(split: str, splits: Collection[str]) -> str:
    """The split that a figure was measured in is named if the data has others."""
    return f"{split} rows" if len(splits) > 1 else "rows"


def against_chance(accuracy: float, chance: float, split: str, splits: Collection[str]) -> Notice:
    digits = 0 if chance >= 0.01 else 2
    return Notice("against-chance", accuracy=accuracy, chance=chance, digits=digits, rows=_rows_of(split, splits))


def weaker_elsewhere(by_split: Mapping[str, float], found_in: str) -> str:
    """For the splits in which it has under half of its reliability."""
    weaker = [name for name, value in by_split.items() if value < by_split[found_in] / 2]
    return _between_splits("weaker-elsewhere", by_split, found_in, weaker)


def split_shift(by_split: Mapping[str, float], found_in: str, differing: Sequence[str]) -> str:
    return _between_splits("dangerous-between-splits", by_split, found_in, differing)


def _between_splits(code: str, by_split: Mapping[str, float], found_in: str, others: Sequence[str]) -> str:
    listed = " and ".join(f"{by_split[name]:.2f} in {name}" for name in others)
    return Notice(code, reliability=by_split[found_in], split=found_in, others=listed) if others else ""


def _subject(column: LabelledColumn, marker: Marker) -> str:
    if isinstance(marker, ColumnMarker):
        return marker.description[0].upper() + marker.description[1:]
    if column.rows is None:
        return f"In {quoted(column.name)}, {marker.description}"
    return f"In the {'replies' if column.corpus.paired else 'options'}, {marker.description}"


def what_is_told(column: LabelledColumn, classes: Sequence[str] = ()) -> str:
    if column.rows is not None:
        return "which is chosen" if column.corpus.paired else "which is right"
    if column.corpus.multi_label:
        return f"whether a row is {quoted(column.classes[1])}"
    return f"the {'classes' if len(classes) > 1 else 'class'} {some_of(classes)}" if classes else "the class"


def _figures(column: LabelledColumn, strength: Strength, basis: Basis, stands: int) -> Notice:
    """It `stands` in so many of the judged rows."""
    if basis == "marked":
        rows = "options" if column.rows is not None else _rows_of(column.split, column.splits)
        return Notice("where-it-stands", stands=stands, total=len(column.judged), rows=rows, right=strength.share_right)
    if basis == "pair":
        one, other = (quoted(column.classes[label]) for label in strength.pair)
        return Notice("between-two-classes", one=one, other=other, accuracy=strength.pair_accuracy)
    return against_chance(strength.accuracy, strength.chance, column.split, column.splits)


def _word_figures(labels: Labels, present: Flags) -> dict[str, Any]:
    """For the class that it is surest to lean to."""
    hits, total = np.bincount(labels.of_row[present], minlength=len(labels.names)), int(present.sum())
    evidence = presence_evidence(hits, np.array(total), labels.sizes, len(labels))
    label = int((evidence * (labels.excess(hits[None])[0] > 0)).argmax())
    inside, size = int(hits[label]), int(labels.sizes[label])
    name = quoted(labels.names[label])
    return {"name": name, "inside": inside, "size": size, "outside": total - inside, "others": len(labels) - size}


def _advice(column: LabelledColumn, marker: Marker, level: Level) -> Notice:
    if not column.is_input:
        return Notice("keep-column-out", column=quoted(column.name))
    if level == "note":
        return Notice("nothing-if-the-task")
    if not marker.removable:
        action = Notice("even-it-out")
    elif marker.in_content:
        action = Notice("rewrite-those-rows")
    elif isinstance(marker, ColumnMarker):
        action = Notice("leave-column-out", column=quoted(column.name))
    elif isinstance(marker, CaseMarker):
        action = Notice("lower-its-case")
    else:
        action = Notice("write-it-as-usual" if isinstance(marker, SpellingMarker) else "take-it-out")
    return action if level == "leak" else Notice("read-some-rows", action=action)
