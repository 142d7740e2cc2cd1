"""The detector: the copies and the demonstrations, then every column against every label, then the options."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from labelprobe.data.copies import copy_groups, is_prose
from labelprobe.judgement import retained
from labelprobe.notices import Notice
from labelprobe.scanning.candidates import Candidate, best_view, by_ranges, by_views, encode, fitted
from labelprobe.scanning.characters import quoted, some_of, whole_word
from labelprobe.scanning.corpus import Corpus
from labelprobe.scanning.demonstrations import demonstration_findings
from labelprobe.scanning.duplicates import Duplicates
from labelprobe.scanning.evidence import (
    Labels,
    associations,
    could_find,
    measure,
    naive_bayes,
    once_each,
    stratified_sample,
    table_evidence,
)
from labelprobe.scanning.findings import LabelledColumn, against_chance, judge, judge_all, unused, what_is_told, worded
from labelprobe.scanning.markers import NUMBER, ColumnMarker, PatternMarker
from labelprobe.scanning.mending import strip
from labelprobe.scanning.options import option_findings
from labelprobe.scanning.result import LEVELS, Exhibit, Scan, ScanFinding, label_of
from labelprobe.scanning.search import Sample, search
from labelprobe.scanning.separation import FOREIGN
from labelprobe.scanning.settings import DEFAULTS, ScanSettings
from labelprobe.scanning.tokens import Ints, Tokens

Progress = Callable[[float, str], object]
COPIES_TIME = 0.3  # The share of a progress bar that comes before the columns.
# The ways to read a cell, and what of a column each is.
COLUMN_VIEWS = {
    "whole": "",
    "site": "the web site or mail domain in ",
    "presence": "whether there is a value in ",
    "first character": "the first character in ",
    "last character": "the last character in ",
    "shape": "the pattern of digits and letters in ",
    "length": "the length of the value in ",
}


def detect(
    corpus: Corpus, *, progress: Progress | None = None, notes: bool = True, settings: ScanSettings = DEFAULTS
) -> Scan:
    """Find what gives the class away.

    `progress` is told the share done, and what comes next. Without `notes`, the strongest ordinary words are not looked
    for. `settings` has every threshold.
    """
    detector, tell = _Detector(corpus, notes, settings), progress or (lambda share, what: None)
    findings = list[ScanFinding]()
    if len(detector.train):
        tell(0.0, "looking for copies")
        findings += detector.duplicates()
        findings += demonstration_findings(corpus, np.flatnonzero(detector.labelled), settings)
        for at, name in enumerate(() if corpus.paired else detector.columns):
            for share, found in detector.column(name):
                tell(COPIES_TIME + (1 - COPIES_TIME) * (at + share) / len(detector.columns), f"searching {name}")
                findings += found
        if corpus.options:
            rows = detector.distinct
            findings += option_findings(corpus, detector.splits, detector.split, rows, settings, detector.risk)
    tell(1.0, "done")
    return Scan(
        name=corpus.name,
        rows=int(detector.labelled.sum()),
        classes=corpus.classes,
        columns=tuple(corpus.columns),
        findings=_worst_first(detector.without_the_task(findings), settings),
        unchecked=tuple(detector.unchecked()),
        enough_rows=detector.enough_rows,
        options=corpus.options,
    )


class _Detector:
    """`split` is the one that is trained on, `train` its labelled rows, and `content` the columns that make a copy."""

    def __init__(self, corpus: Corpus, notes: bool, settings: ScanSettings) -> None:
        self.corpus, self.notes, self.settings = corpus, notes, settings
        self.columns = [name for name in corpus.columns if name not in corpus.options]
        self.slots = range(corpus.targets.shape[1])
        self.labelled = corpus.targets.min(axis=1, initial=0) >= 0
        self.splits = {name: rows[self.labelled[rows]] for name, rows in corpus.splits.items()}
        sizes = {name: len(rows) for name, rows in self.splits.items()}
        self.split = "train" if sizes.get("train") else max(sizes, key=sizes.__getitem__)
        self.train = self.splits[self.split]
        self.held_out = [name for name in sizes if name != self.split and sizes[name] >= settings.fewest_held_out]
        inputs = [name for name in self.columns if name in corpus.inputs]
        self.prose = [name for name in self.columns if inputs == [name] or is_prose(corpus.columns[name])]
        self.content = [*([name for name in inputs if name in self.prose] or inputs), *corpus.options]
        searches = len(corpus.columns) * len(self.slots) * (1 + len(self.held_out))
        self.risk = settings.risk_per_search / max(searches, 1)

    @cached_property
    def groups(self) -> Ints:
        """A number for each row, the same for copies."""
        if not len(self.corpus) or not set(self.content) & {*self.prose, *self.corpus.options}:
            return np.arange(len(self.corpus))  # Rows of a plain table that are alike need not be copies.
        return copy_groups(*(self.corpus.columns[name] for name in self.content))

    @cached_property
    def answers(self) -> Ints:
        """Each row's whole label as one number; negative if it has none."""
        corpus = self.corpus
        if corpus.paired:
            chosen = pc.choose(corpus.targets[:, 0].clip(0), *(corpus.columns[name] for name in corpus.options))
            answers = chosen.dictionary_encode().indices.to_numpy()
        elif corpus.multi_label:
            answers = pd.factorize(corpus.targets @ np.random.default_rng(0).integers(1 << 40, size=len(self.slots)))[0]
        else:
            answers = corpus.targets[:, 0]
        return np.where(self.labelled, answers, -1).astype(np.int64)

    @cached_property
    def distinct(self) -> Ints:
        return once_each(self.train, self.groups, self.answers)

    def duplicates(self) -> Iterator[ScanFinding]:
        splits = {self.split: self.train} | self.splits
        return Duplicates(self.corpus, splits, self.content, self.groups, self.answers, self.settings).findings(
            self.prose
        )

    def _against_each_label(self, name: str, split: str) -> Iterator[LabelledColumn]:
        corpus, settings, cells = self.corpus, self.settings, self.corpus.columns[name]
        if split == self.split:
            judged, most = self.distinct, settings.sample_rows
        else:
            judged, most = once_each(self.splits[split], self.groups, self.answers), settings.held_out_sample_rows
        if name in self.prose and self.content != [name]:
            judged = once_each(judged, cells.dictionary_encode().indices.to_numpy(), self.answers)
        targets = corpus.targets if corpus.multi_label else corpus.targets[:, 0]
        sample = stratified_sample(judged, targets, settings.sample_size(cells.nbytes / len(cells), most), settings)
        spellings = tuple((label, *corpus.aliases.get(label, ())) for label in corpus.classes)
        for slot in self.slots:
            if (np.bincount(corpus.targets[judged, slot]) > 1).sum() > 1:
                label = corpus.classes[slot]
                yield LabelledColumn(
                    corpus=corpus,
                    name=name,
                    cells=cells,
                    targets=corpus.targets[:, slot],
                    classes=(f"not {label}", label) if corpus.multi_label else corpus.classes,
                    splits=self.splits,
                    split=split,
                    judged=judged,
                    sample=sample,
                    settings=settings,
                    risk=self.risk,
                    slot=slot,
                    spellings=((), spellings[slot]) if corpus.multi_label else spellings,
                )

    def column(self, name: str) -> Iterator[tuple[float, list[ScanFinding]]]:
        """The share of this column that is done, and what was found since."""
        known = list[ScanFinding]()
        splits = [self.split, *self.held_out] if name in self.corpus.inputs else [self.split]
        for done, split in enumerate(splits):
            sample = None
            for column in self._against_each_label(name, split):
                yield (done + column.slot / len(self.slots)) / len(splits), []
                if name not in self.prose:
                    found = [each for each in _metadata(column) if not done or (each.shift and not known)]
                else:
                    sample = sample or column.sampled()
                    found = self._only_held_out(column, sample, known) if done else self._text(column, sample)
                known += found
                yield (done + (column.slot + 1) / len(self.slots)) / len(splits), found

    def _text(self, column: LabelledColumn, sample: Sample) -> list[ScanFinding]:
        matches, rest = search(sample, column.sample_labels)
        findings = judge_all(column, matches)
        if len(self.prose) > 1 and (alone := _words_alone(column, rest)):
            findings.append(alone)
        if self.notes and column.is_input:
            words = _strong_words(rest, column.sample_labels, first_class=int(self.corpus.multi_label))
            notes = (judge(column, word, as_note=True) for word in words)
            # A word that only taking a marker out has made, as "its" of "it's", is not in the rows.
            findings += [note for note in notes if note.reliability >= self.settings.note_excess / 2]
        return findings

    def _only_held_out(self, column: LabelledColumn, sample: Sample, known: list[ScanFinding]) -> list[ScanFinding]:
        """Markers that the training rows lack. They teach a model nothing, but they change its score."""
        handles = [each.handle for each in known if each.handle and each.level != "note"]
        if earlier := [handle for handle in handles if handle.slot == column.slot]:
            sample = Sample([strip(earlier, text) for text in sample.texts], len(column.classes), self.settings)
        findings = judge_all(column, search(sample, column.sample_labels)[0])
        return [found for found in findings if found.shift and found.marker not in {each.marker for each in known}]

    def without_the_task(self, findings: list[ScanFinding]) -> Iterator[ScanFinding]:
        """Where every input predicts about as well alone, as a title and its article do, that is the task."""
        alone = [each for each in findings if each.kind == "field" and each.column in self.prose and not each.handle]
        inputs = [name for name in self.prose if name in self.corpus.inputs]
        best = [max((each.reliability for each in alone if each.column == name), default=0) for name in inputs]
        weakest = min(best, default=0)
        for found in findings:
            if found not in alone:
                yield found
            elif inputs != [found.column]:
                is_the_task = weakest and found.reliability < weakest + self.settings.alone_gap
                yield replace(found, level="note") if is_the_task else found

    @cached_property
    def _sizes(self) -> Ints:
        """`[class]`: its distinct training rows."""
        targets = self.corpus.targets[self.distinct]
        if self.corpus.multi_label:
            return targets.sum(axis=0, dtype=int)
        return np.bincount(targets[:, 0], minlength=len(self.corpus.classes))

    @cached_property
    def enough_rows(self) -> bool:
        rows, options, sizes = len(self.distinct), len(self.corpus.options), [self._sizes]
        if options:
            sizes = [np.full(options, rows // options)]
        elif self.corpus.multi_label:
            sizes = [np.array([size, rows - size]) for size in self._sizes]
        return any(could_find(each, self.settings.strong_reliability, self.settings.usual_threshold) for each in sizes)

    def unchecked(self) -> Iterator[Notice]:
        corpus, fewest = self.corpus, self.settings.fewest_of_a_class
        small = [name for name, size in zip(corpus.classes, self._sizes, strict=False) if size < fewest]
        if small and not corpus.options:
            yield Notice("small-classes-unsearched", fewest=fewest, split=self.split, classes=some_of(small, 8))
        if not self.enough_rows and len(self.distinct) < len(self.train):
            yield Notice("copies-count-once", distinct=len(self.distinct), rows=len(self.train))
        if not corpus.options and not corpus.multi_label and (self._sizes > 1).sum() < 2:
            yield Notice("no-column-searched")
        if corpus.served and corpus.options:
            yield Notice("served-options-uncompared")
        if unlabelled := int((~self.labelled).sum()):
            yield Notice("unlabelled-rows-unsearched", rows=unlabelled)
        for name, rows in self.splits.items():
            if name != self.split and name not in self.held_out and len(rows):
                yield Notice("small-split-unsearched", split=quoted(name))
        lacking = [name for name in self.columns if name in corpus.inputs and name not in corpus.served]
        if corpus.served and lacking:
            yield Notice("served-columns-lacking", columns=some_of(lacking))


def _metadata(column: LabelledColumn) -> list[ScanFinding]:
    """The column by its whole value or, if that tells clearly more, by a part, such as the month of a date."""
    settings, candidate = column.settings, _whole_cell(column)
    whole = [found for found in [candidate and judge(column, candidate)] if found and found.level != "note"]
    reliability = whole[0].reliability if whole else 0
    if reliability > settings.strong_reliability or len(set(column.texts(column.sample))) < settings.few_values:
        return whole
    matches = search(column.sampled(), column.sample_labels, prose=False)[0]
    parts = judge_all(column, [match._replace(candidate=_as_field(match.candidate)) for match in matches])
    return parts if any(found.reliability > reliability + settings.part_gain for found in parts) else whole


def _as_field(part: Candidate) -> Candidate:
    return part._replace(kind="field", separation="column" if part.separation in FOREIGN else part.separation)


def _whole_cell(column: LabelledColumn) -> Candidate | None:
    settings = column.settings
    rows = stratified_sample(column.judged, column.targets, settings.sample_cells, settings)
    values, labels = column.texts(rows), column.labels_of(rows)
    filled = [value.strip() for value in values[:: len(values) // settings.glance_rows + 1] if value]
    # Numbers, or ids such as "row-17" that differ in one number only.
    shapes = Counter(NUMBER.sub("0", value) for value in filled).most_common(1)
    numeric = any(shape.count("0") == 1 and count >= settings.nearly_all * len(filled) for shape, count in shapes)
    views = by_views(ColumnMarker(), COLUMN_VIEWS) + by_ranges(ColumnMarker(), values, settings, numeric=numeric)
    marker, evidence = best_view(views, values, labels)
    if evidence < (threshold := labels.threshold(len(views))):
        return None
    if marker.edges and not numeric:  # Many recurring values have less evidence than their ranges, but may tell more.
        readings = ((each, encode(map(each.reading, values))[0]) for each in (*views[:2], marker))
        marker = max(readings, key=lambda pair: measure(pair[1], labels).bits)[0]
    ranged = "the size of the number in " if numeric else "how the value begins in "
    description = f"{ranged if marker.edges else COLUMN_VIEWS[marker.view]}the column {quoted(column.name)}"
    return Candidate(fitted(replace(marker, description=description), values, labels), "field", threshold, "column")


def _words_alone(column: LabelledColumn, tokens: Tokens) -> ScanFinding | None:
    """One text of several that predicts without the others."""
    corpus, labels, name = column.corpus, column.sample_labels, quoted(column.name)
    scores, judged = naive_bayes(tokens.bag[0], labels), labels.sizes > 1
    guesses = np.where(judged, scores, -np.inf).argmax(axis=1)
    right = np.bincount(labels.of_row, guesses == labels.of_row, len(labels.names))[judged]
    accuracy, chance = float((right / labels.sizes[judged]).mean()), 1 / len(right)
    # Guesses made from each other's labels are not independent, which can double the variance.
    if table_evidence(labels.table(guesses)) / 2 < labels.threshold():
        return None
    if retained(accuracy, 1, chance) < column.settings.suspect_alone:
        return None
    strength = measure(guesses, labels)
    sure = np.argsort(-(scores[np.arange(len(labels)), labels.of_row] - scores.mean(axis=1)))
    shown = column.sample[[sure[0], *sure[labels.of_row[sure] != labels.of_row[sure[0]]][:1]]].tolist()
    figures = against_chance(accuracy, chance, column.split, column.splits)
    return ScanFinding(
        kind="field",
        level="suspect",
        column=column.name,
        marker=f"the words of {name} alone",
        bits=strength.bits,
        entropy=strength.entropy,
        balanced_accuracy=accuracy,
        chance=chance,
        rows=int((column.targets >= 0).sum()),
        message=worded(
            "one-text-alone", [unused(column.is_input)], column=name, what=what_is_told(column), figures=figures
        ),
        mend=Notice("train-on-one-text", column=name),
        code="words-alone",
        classes=column.classes[1:] if corpus.multi_label else (),
        is_input=column.is_input,
        examples=tuple(
            Exhibit(row, corpus.place(row), label_of(corpus, row), text, ())
            for row, text in zip(shown, column.texts(shown), strict=True)
        ),
    )


def _strong_words(tokens: Tokens, labels: Labels, first_class: int) -> Iterator[Candidate]:
    """The ordinary words that lean most to a class, one for each."""
    (bag, words), settings = tokens.bag, labels.settings
    tested = associations(bag, labels, np.ones(len(words)))
    leans = tested.excess >= np.maximum(settings.note_excess, settings.word_precision * tested.recall)
    leans &= (tested.evidence >= tested.threshold) & (tested.label >= first_class)
    leans &= np.array([len(word) > 1 or not word.isascii() for word in words], dtype=bool)  # Not the "s" of "it's".
    strong = np.flatnonzero(leans)[np.argsort(-tested.excess[leans], kind="stable")]
    for at in strong[np.sort(np.unique(tested.label[strong], return_index=True)[1])][: settings.most_notes]:
        word = words[at]
        marker = PatternMarker(
            description=f"the word {quoted(word)}",
            pattern=whole_word(f"(?i:{re.escape(word)})", word, word),
            view="presence",
            side="inside",
            margins=(" ", " "),
            needles=(word,),
        )
        values = [marker.value(text) for text in tokens.texts]
        yield Candidate(fitted(marker, values, labels), "template", tested.threshold[at], "woven")


def _worst_first(findings: Iterator[ScanFinding], settings: ScanSettings) -> tuple[ScanFinding, ...]:
    def badness(found: ScanFinding) -> tuple:
        return LEVELS.index(found.level), -round(found.bits, 2), not found.is_input, not found.shift

    ordered = sorted(findings, key=badness)
    words = [found for found in ordered if found.level == "note" and found.kind == "template"]
    return tuple(found for found in ordered if found not in words[settings.most_notes :])
