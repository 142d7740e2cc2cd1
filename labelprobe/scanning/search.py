"""One column against one label: its markers are found in a sample, then measured on all rows and put in words."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from labelprobe.scanning.candidates import Candidate, Separation, encode, fitted, lumped
from labelprobe.scanning.characters import quoted, some_of
from labelprobe.scanning.corpus import Corpus
from labelprobe.scanning.evidence import (
    Labels,
    Strength,
    measure,
    stratified_folds,
    table_evidence,
    transfer,
    wilson_lower_bound,
)
from labelprobe.scanning.finders import FINDERS
from labelprobe.scanning.finders.echoes import is_echo
from labelprobe.scanning.finders.forms import WHOLE_TEXT
from labelprobe.scanning.markers import (
    ABSENT,
    CaseMarker,
    ColumnMarker,
    JointMarker,
    Marker,
    PatternMarker,
    Span,
    SpellingMarker,
    Spellings,
)
from labelprobe.scanning.mending import strip
from labelprobe.scanning.result import Exhibit, Level, ScanFinding, label_of
from labelprobe.scanning.settings import ScanSettings
from labelprobe.scanning.tokens import Flags, Ints, Tokens

CHUNK_BYTES = 1 << 24  # Of cells that are Python strings at one time.
NOT_AN_INPUT = " This column is not an input; it would leak if used."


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


def level_of(separation: Separation, strength: Strength, values: Ints, readings: list[str], labels: Labels) -> Level:
    """The nearer a marker stands to the content, the stronger it must be."""
    settings = labels.settings
    if separation in ("apart", "loose", "scattered") and strength.reliability >= settings.leak_reliability:
        return "leak"
    if separation in ("ordinary", "bare"):
        hits, support = _word_counts(values, readings, labels)
        most = np.maximum(np.maximum(support, labels.sizes), 1)
        bound = wilson_lower_bound(hits, most, settings.word_deviations)
        levels: dict[Level, tuple[float, float]] = {"leak": settings.word_leak, "suspect": settings.word_suspect}
        for level, (least, sure) in levels.items():
            if ((hits >= least * most) & (bound >= sure)).any():
                return level
    suspect_from = {
        "apart": settings.suspect_apart,
        "loose": settings.suspect_loose,
        "scattered": settings.suspect_in_text,
        "ordinary": settings.suspect_in_text,
        "whole": settings.leak_reliability,
        "bare": np.inf,
    }
    return "suspect" if strength.reliability >= suspect_from[separation] else "note"


def _word_counts(values: Ints, readings: list[str], labels: Labels) -> tuple[Ints, Ints]:
    """`[class]`: its rows that have one of its forms, and all rows that have one."""
    table = labels.table(values)
    table[[reading == ABSENT for reading in readings[: len(table)]]] = 0
    owner, classes = labels.rates(table).argmax(axis=1), len(labels.names)
    hits = np.bincount(owner, table[np.arange(len(table)), owner], classes)
    return hits.astype(int), np.bincount(owner, table.sum(axis=1), classes).astype(int)


class Sample:
    """Some texts, with all that the finders can work out about them without their labels."""

    def __init__(self, texts: Sequence[str], classes: int, settings: ScanSettings) -> None:
        self.texts, self.tokens = texts, Tokens(texts, settings)
        self.finders = [finder(self.tokens, classes) for finder in FINDERS]

    @classmethod
    def of(cls, column: LabelledColumn) -> "Sample":
        return cls(column.texts(column.sample), len(column.classes), column.settings)


class Match(NamedTuple):
    """A candidate as it stands in the sample. It is read with the markers `after` taken out."""

    candidate: Candidate
    values: Ints
    strength: Strength
    level: Level
    after: tuple[Marker, ...] = ()

    @classmethod
    def of(cls, candidate: Candidate, texts: Sequence[str], labels: Labels) -> "Match":
        values, readings = encode(map(candidate.marker.read, texts))
        strength = measure(values, labels, candidate.threshold)
        return cls(candidate, values, strength, level_of(candidate.separation, strength, values, readings, labels))

    @property
    def marker(self) -> Marker:
        return self.candidate.marker

    @property
    def is_content(self) -> bool:
        """Taking it out would damage the text, and what is left could look like another marker."""
        in_the_text = self.candidate.separation in ("ordinary", "whole", "bare") and self.level != "leak"
        return in_the_text or not self.marker.removable

    def rank(self, settings: ScanSettings) -> tuple[bool, float]:
        least = self.strength.reliability - settings.sure_deviations * self.strength.error
        is_sure = self.level == "leak" and least >= settings.leak_reliability
        return not is_sure, -self.strength.bits * self.candidate.priority


def search(sample: Sample, labels: Labels, *, prose: bool = True) -> tuple[list[Match], Tokens]:
    """The markers, and the texts without them. Each is taken out before the next is judged, so none is told twice."""
    settings, raw, texts, kept = labels.settings, sample.texts, sample.texts, list[Match]()

    def retested(match: Match, among: Sequence[str]) -> Match | None:
        """Fitted to the texts, unless it went with those that were taken out since it was proposed."""
        if among is not sample.texts:
            match = Match.of(match.candidate, among, labels)
            evidence = table_evidence(labels.table(lumped(match.values)))
            if match.level == "note" or evidence < match.candidate.threshold * settings.retest_share:
                return None
        return _fitted(match, raw, texts, tuple(each.marker for each in kept), labels)

    for turn in range(settings.rounds):
        candidates = [candidate for finder in sample.finders for candidate in finder.propose(labels)]
        matches = [Match.of(candidate, texts, labels) for candidate in candidates]
        matches = sorted((each for each in matches if each.level != "note"), key=lambda each: each.rank(settings))
        waiting = [each for each in matches if not each.is_content]
        needed, again = settings.leak_reliability if turn else settings.search_again_from, False
        while waiting and (len(kept) < settings.most_markers or waiting[0].level == "leak"):
            found = retested(waiting.pop(_cause(waiting, texts, labels)), texts)
            if not found or found.is_content:
                continue
            if found.marker.in_content and again:
                break  # Without the markers before it, it may prove to have a place.
            rest = [found.marker.remove(text) for text in texts]
            if prose and _is_everything(texts, rest):
                matches.append(found._replace(candidate=found.candidate._replace(separation="whole"), level="suspect"))
                continue
            _keep(kept, found, turn, settings)
            texts = rest
            # Taking out a strong marker can lay another bare.
            again |= found.strength.reliability >= needed and turn < settings.rounds - 1
        if not again:
            break
        sample = Sample(texts, len(labels.names), settings)
    left, content = texts, list[Match]()
    for match in sorted(matches, key=lambda each: not each.marker.removable):
        if match.is_content and len(content) < settings.most_markers and (found := retested(match, left)):
            content.append(found)
            if not found.marker.removable:
                break
            left = [found.marker.remove(text) for text in left]
    return kept + content, sample.tokens if texts is sample.texts else Tokens(texts, settings)


def _fitted(
    match: Match, raw: Sequence[str], texts: Sequence[str], removed: tuple[Marker, ...], labels: Labels
) -> Match:
    """With its forms in the `texts`, and with the markers `removed` from those if they hid it in the `raw` ones."""
    candidate = match.candidate
    values = [candidate.marker.value(text) for text in texts]
    marker = fitted(candidate.marker, values, labels)
    kind = "echo" if candidate.kind == "template" and is_echo(marker, labels.spellings) else candidate.kind
    changed = [
        before != text and marker.read(before) != marker.reading(value)
        for before, text, value in zip(raw, texts, values, strict=True)
    ]
    was_hidden = (np.bincount(labels.of_row, changed, len(labels.names)) > labels.settings.stray * labels.sizes).any()
    after = removed if was_hidden else ()
    if any(each.in_content for each in after):
        # What shows only where content was cut out, as a small first letter does, is not there to be mended.
        mendable = [each for each in after if not each.in_content]
        if Match.of(candidate, [strip(mendable, text) for text in raw], labels).level != "leak":
            marker = replace(marker, in_content=True)
    return match._replace(candidate=candidate._replace(marker=marker, kind=kind), after=after)


def _is_everything(texts: Sequence[str], rest: Sequence[str]) -> bool:
    """Whether taking it out leaves no words in half of the rows that have it."""
    pairs = zip(texts, rest, strict=True)
    left = [any(map(str.isalpha, new)) for old, new in pairs if new != old and any(map(str.isalpha, old))]
    return 2 * sum(left) < len(left)


def _cause(waiting: list[Match], texts: Sequence[str], labels: Labels) -> int:
    """The first, unless it is a side effect: a closing sentence also changes the final punctuation."""
    settings, first = labels.settings, waiting[0]
    for at, other in enumerate(waiting):
        if other.level == "leak" and _is_only_its_case(first.marker, other.marker, texts, settings):
            return at
    for at, other in sorted(enumerate(waiting), key=lambda pair: -pair[1].candidate.priority):
        is_as_strong = other.strength.reliability > first.strength.reliability - settings.cause_gap
        if is_as_strong and other.candidate.priority > first.candidate.priority:
            left = Match.of(first.candidate, [other.marker.remove(text) for text in texts], labels)
            if left.strength.reliability < settings.side_effect_left * first.strength.reliability:
                return at
    return 0


def _is_only_its_case(words: Marker, case: Marker, texts: Sequence[str], settings: ScanSettings) -> bool:
    """In rows that are written in capitals, and others not, any common words of theirs look like a tag."""
    if not (isinstance(words, PatternMarker) and isinstance(case, CaseMarker) and case.pattern == WHOLE_TEXT):
        return False
    rests = [case.value(words.remove(text)) for text in texts if any(map(str.isupper, words.value(text) or ""))]
    return sum(rest in ("upper case", "title case") for rest in rests) > settings.nearly_all * len(rests)


def _keep(kept: list[Match], new: Match, turn: int, settings: ScanSettings) -> None:
    """What goes with an earlier marker row for row, mistakes and all, is a part of it."""
    for at, old in enumerate(kept):
        first, other = old.marker, new.marker
        together = _determines(old.values, new.values, settings) and first.in_content == other.in_content
        together &= new.strength.bits > settings.joint_bits * old.strength.bits
        # Any two markers that are never wrong go together.
        is_perfect = old.strength.reliability >= settings.perfect_reliability
        if together and (turn or not is_perfect or old.candidate.kind == new.candidate.kind == "form"):
            joint = JointMarker(
                parts=(*first.parts, other) if isinstance(first, JointMarker) else (first, other),
                description=f"{first.description}, with {other.description}",
                forms=first.forms,
                meanings=first.meanings,
                in_content=first.in_content,
            )
            kept[at] = old._replace(candidate=old.candidate._replace(marker=joint))
            return
    kept.append(new)


def _determines(one: Ints, other: Ints, settings: ScanSettings) -> bool:
    """Whether the first reading fixes the second, in nearly all rows that do not have its commonest."""
    most = dict[int, int]()
    for (value, _), count in Counter(zip(one.tolist(), other.tolist(), strict=True)).items():
        most[value] = max(most.get(value, 0), count)
    return len(one) - sum(most.values()) <= settings.exceptions * (len(other) - np.bincount(other).max())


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
    labels, values = column.labels, everywhere[column.judged]
    strength = measure(values, labels, candidate.threshold)
    level = "note" if as_note else level_of(candidate.separation, strength, values, readings, labels)
    if level == "leak" and not column.is_input:
        level = "suspect"
    present = np.array([reading != ABSENT for reading in readings])[everywhere]
    marked = _marked_classes(strength, labels, present[column.judged])
    classes = tuple(labels.names[label] for label in marked)
    by_split, differing = _by_split(column, everywhere, strength)
    shifts = split_shift(by_split, column.split, differing), _served_shift(column, marker, after, values, readings)
    shift = " ".join(filter(None, shifts))
    if candidate.separation == "bare":
        sentences = [_word_statement(column, marker, level, *_word_counts(values, readings, labels))]
    else:
        sentences = [_statement(column, marker, level, classes, strength)]
        sentences += [] if differing else [weaker_elsewhere(by_split, column.split)]
    if is_whole := candidate.separation == "whole":
        sentences.append("It is nearly all of the text, so it may be the content itself.")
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
        message=" ".join(filter(None, [*sentences, shift])),
        mend=_advice(column, marker, level),
        classes=column.classes[1:] if column.corpus.multi_label else classes,
        is_input=column.is_input,
        by_split=by_split,
        shift=shift,
        examples=_examples(column, marker, after, values, present[column.judged], marked),
        handle=marker if marker.removable and not is_whole else None,
    )


def _marked_classes(strength: Strength, labels: Labels, present: Flags) -> list[int]:
    """The classes that it sets apart from the rest; none if it tells them all apart."""
    groups, sizes = strength.groups, np.bincount(strength.groups, labels.sizes)
    rates = np.bincount(groups[labels.of_row], present, len(sizes)) / np.maximum(sizes, 1)
    if rates[sizes > 0].min() < rates.max() - labels.settings.least_excess:
        chosen = rates > (rates[sizes > 0].min() + rates.max()) / 2
    elif len(sizes) < len(groups):
        chosen = np.arange(len(sizes)) != np.bincount(groups).argmax()
    else:
        return []
    return np.flatnonzero(chosen[groups] & (labels.sizes > 1)).tolist()


def _by_split(column: LabelledColumn, values: Ints, strength: Strength) -> tuple[dict[str, float], list[str]]:
    """Its reliability in each split, by what it means where it was found, and the splits where that differs."""
    by_split, differing = {}, []
    every = Labels(column.targets.clip(0).astype(np.int64), column.classes, column.targets)
    for name, rows in column.splits.items():
        rows = rows[column.targets[rows] >= 0]
        if name == column.split:
            by_split[name] = strength.reliability
        elif len(rows) and (moved := transfer(values, every, strength.groups, column.judged, rows)):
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
        how = f"the prompts to be served have {quoted(filling) if filling else 'nothing'} in its place"
    elif abs(in_training - in_use) >= settings.served_presence_gap * most:
        how = f"it is in {in_training:.0%} of the training rows but {in_use:.0%} of the prompts to be served"
    else:
        how = "the prompts to be served have other values in its place"
    return f"This is the dangerous kind: {how}, so a model that leans on it will fail in use."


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


def against_chance(accuracy: float, chance: float, split: str, splits: Collection[str]) -> str:
    """`split` is the one that the figure was measured in. It is named if the data has other `splits`."""
    rows = f"the {split} rows" if len(splits) > 1 else "the rows"
    return f"by it alone, {accuracy:.0%} of {rows} are right, where guessing gets {chance:.0%}"


def weaker_elsewhere(by_split: Mapping[str, float], found_in: str) -> str:
    """For the splits in which it has under half of its reliability."""
    weaker = [f"{value:.2f} in {name}" for name, value in by_split.items() if value < by_split[found_in] / 2]
    return f"Its reliability is {by_split[found_in]:.2f} in {found_in}, but {' and '.join(weaker)}." if weaker else ""


def split_shift(by_split: Mapping[str, float], found_in: str, differing: Sequence[str]) -> str:
    if not differing:
        return ""
    others = " and ".join(f"{by_split[name]:.2f} in {name}" for name in differing)
    return (
        f"This is the dangerous kind: its reliability is {by_split[found_in]:.2f} in {found_in} but {others},"
        " so a model that leans on it will do well on one and badly on the other."
    )


def _subject(column: LabelledColumn, marker: Marker) -> str:
    if isinstance(marker, ColumnMarker):
        return marker.description[0].upper() + marker.description[1:]
    if column.rows is None:
        return f"In {quoted(column.name)}, {marker.description}"
    return f"In the {'replies' if column.corpus.paired else 'options'}, {marker.description}"


def _statement(column: LabelledColumn, marker: Marker, level: Level, classes: Sequence[str], strength: Strength) -> str:
    if column.rows is not None:
        what = "which is chosen" if column.corpus.paired else "which is right"
    elif column.corpus.multi_label:
        what = f"whether a row is {quoted(column.classes[1])}"
    elif classes:
        what = f"the {'classes' if len(classes) > 1 else 'class'} {some_of(classes)}"
    else:
        what = "the class"
    verb = "gives away" if level == "leak" or strength.reliability >= column.settings.leak_reliability else "hints at"
    figures = against_chance(strength.accuracy, strength.chance, column.split, column.splits)
    return f"{_subject(column, marker)} {verb} {what}: {figures}.{'' if column.is_input else NOT_AN_INPUT}"


def _word_statement(column: LabelledColumn, marker: Marker, level: Level, hits: Ints, support: Ints) -> str:
    sizes = column.labels.sizes
    label = int((hits / np.maximum(np.maximum(support, sizes), 1)).argmax())
    recall, precision = hits[label] / sizes[label], hits[label] / max(support[label], 1)
    verb = {"leak": "gives away", "suspect": "nearly gives away", "note": "leans to"}[level]
    return (
        f"{_subject(column, marker)} {verb} the class {quoted(column.classes[label])}: it is in {recall:.0%} of those"
        f" rows, and {precision:.0%} of the rows that have it are of that class."
        f"{'' if column.is_input else NOT_AN_INPUT}"
    )


def _advice(column: LabelledColumn, marker: Marker, level: Level) -> str:
    if not column.is_input:
        return f"Keep {quoted(column.name)} out of the model's input, unless it is known before the label is."
    if level == "note":
        return "Nothing, if this is what the task is about. If it was added along with the label, take it out."
    if not marker.removable:
        action = "even it out across the classes, or collect rows that go against it. No edit of single rows mends it."
    elif marker.in_content:
        action = (
            "rewrite those rows, or collect rows that go against it. It cannot be told from the content, so a mend"
            " leaves it."
        )
    elif isinstance(marker, ColumnMarker):
        action = f"leave {quoted(column.name)} out of the input."
    elif isinstance(marker, CaseMarker):
        action = "put that part of every row in lower case, in training and in serving."
    elif isinstance(marker, SpellingMarker):
        action = "write it the usual way in every row, in training and in serving."
    else:
        action = "take it out of every row, in training and in serving."
    if level == "leak":
        return action[0].upper() + action[1:]
    return f"Read some rows. If it is no part of the task, {action}"
