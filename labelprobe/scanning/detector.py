"""The detector: the copies and the demonstrations, then every column against every label, then the options."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from labelprobe.data.copies import copy_groups, is_prose
from labelprobe.scanning.characters import quoted
from labelprobe.scanning.choosing import option_findings
from labelprobe.scanning.corpus import Corpus
from labelprobe.scanning.demonstrations import demonstration_findings
from labelprobe.scanning.duplicates import duplicates
from labelprobe.scanning.evidence import FAMILIES, RISK, could_find
from labelprobe.scanning.fields import alone, metadata, strong_words
from labelprobe.scanning.judging import judge, judge_all
from labelprobe.scanning.mending import strip
from labelprobe.scanning.result import LEVELS, Scan, ScanFinding
from labelprobe.scanning.searching import Survey, search
from labelprobe.scanning.sentences import some_of
from labelprobe.scanning.tokens import Ints
from labelprobe.scanning.trials import SAMPLE, Trial, once_each, sample_of

Progress = Callable[[float, str], object]
FEWEST_HELD_OUT, FEWEST_OF_A_CLASS, MOST_NOTES = 30, 8, 3


def detect(corpus: Corpus, *, progress: Progress | None = None, notes: bool = True, risk: float = RISK) -> Scan:
    """Find what gives the class away. `progress` is told the share done, and what comes next.

    Without `notes`, the strongest ordinary words are not looked for. `risk` bounds the chance of any false alarm.
    """
    detector, tell = _Detector(corpus, notes, risk), progress or (lambda share, what: None)
    findings = list[ScanFinding]()
    if len(detector.train):
        tell(0.0, "looking for copies")
        findings += duplicates(corpus, detector.content, detector.groups, detector.answers, detector.part)
        findings += demonstration_findings(corpus, np.flatnonzero(detector.labelled))
        for at, column in enumerate(detector.columns):
            start, width = 0.3 + 0.7 * at / len(detector.columns), 0.7 / len(detector.columns)
            for share, found in detector.column(column):
                tell(start + share * width, f"searching {column}")
                findings += found
        findings += option_findings(corpus, detector.splits, detector.part, detector.distinct, detector.risk)
    tell(1.0, "done")
    ordered = _ordered(_task_aside(findings, corpus, detector.prose))
    scanned, unchecked = int((detector.answers >= 0).sum()), tuple(detector.unchecked())
    return Scan(
        corpus.name,
        scanned,
        corpus.classes,
        tuple(corpus.columns),
        ordered,
        unchecked,
        detector.enough_rows,
        corpus.options,
    )


class _Detector:
    def __init__(self, corpus: Corpus, notes: bool, risk: float) -> None:
        self.corpus, self.notes = corpus, notes
        self.columns = [name for name in corpus.columns if name not in corpus.options]
        self.slots = range(corpus.targets.shape[1])
        self.labelled = corpus.targets.min(axis=1, initial=0) >= 0
        self.splits = {name: rows[self.labelled[rows]] for name, rows in corpus.splits.items()}
        self.part = max(
            self.splits, key=lambda name: (name == "train" and len(self.splits[name]) > 0, len(self.splits[name]))
        )
        self.train = self.splits[self.part]
        inputs = [name for name in self.columns if name in corpus.inputs]
        self.prose = [name for name in self.columns if inputs == [name] or is_prose(corpus.columns[name])]
        self.content = [name for name in inputs if name in self.prose] or inputs
        self.content += corpus.options
        self.held_out = [
            name for name, rows in self.splits.items() if name != self.part and len(rows) >= FEWEST_HELD_OUT
        ]
        searches = len(corpus.columns) * len(self.slots) * (1 + len(self.held_out))
        self.risk = risk / FAMILIES / max(searches, 1)

    @cached_property
    def groups(self) -> Ints:
        cells = [self.corpus.columns[name] for name in self.content]
        if not len(self.corpus) or not set(self.content) & {*self.prose, *self.corpus.options}:
            return np.arange(len(self.corpus))  # Rows of a plain table that are alike need not be copies.
        return copy_groups(*cells)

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

    def _trials(self, column: str, part: str) -> Iterator[Trial]:
        corpus, cells = self.corpus, self.corpus.columns[column]
        judged = self.distinct if part == self.part else once_each(self.splits[part], self.groups, self.answers)
        if column in self.prose and self.content != [column]:
            judged = once_each(judged, cells.dictionary_encode().indices.to_numpy(), self.answers)
        targets = corpus.targets if corpus.multi_label else corpus.targets[:, 0]
        sample = sample_of(judged, targets, cells.nbytes / len(cells), SAMPLE if part == self.part else SAMPLE // 3)
        spellings = tuple((name, *corpus.aliases.get(name, ())) for name in corpus.classes)
        for slot in self.slots:
            names = (f"not {corpus.classes[slot]}", corpus.classes[slot]) if corpus.multi_label else corpus.classes
            own = ((), spellings[slot]) if corpus.multi_label else spellings
            trial = Trial(
                corpus,
                column,
                cells,
                corpus.targets[:, slot],
                names,
                self.splits,
                part,
                judged,
                sample,
                self.risk,
                slot=slot,
                spellings=own,
            )
            if (np.bincount(trial.targets[judged]) > 1).sum() > 1:
                yield trial

    def column(self, column: str) -> Iterator[tuple[float, list[ScanFinding]]]:
        """The share of this column that is done, and what was found since."""
        if self.corpus.paired:
            return
        known = list[ScanFinding]()
        parts = [self.part, *self.held_out] if column in self.corpus.inputs else [self.part]
        for done, part in enumerate(parts):
            survey = None
            for trial in self._trials(column, part):
                yield (done + trial.slot / len(self.slots)) / len(parts), []
                if column not in self.prose:
                    found = [each for each in metadata(trial) if part == self.part or (each.shift and not known)]
                else:
                    survey = survey or Survey(trial.texts(trial.sample), len(trial.names))
                    found = list(
                        self._search(trial, survey)
                        if part == self.part
                        else _only_held_out(trial, survey, known, self.part)
                    )
                known += found
                yield (done + (trial.slot + 1) / len(self.slots)) / len(parts), found

    def _search(self, trial: Trial, survey: Survey) -> Iterator[ScanFinding]:
        labels = trial.labels_of(trial.sample)
        sightings, rest = search(survey, labels, trial.spellings)
        yield from judge_all(trial, sightings)
        if len(self.prose) > 1 and (half := alone(trial, rest)):
            yield half
        if self.notes and trial.is_input:
            for word in strong_words(rest, labels, first_class=int(self.corpus.multi_label)):
                yield judge(trial, word, as_note=True)

    @cached_property
    def _sizes(self) -> Ints:
        """`[class]`: its distinct training rows."""
        targets = self.corpus.targets[self.distinct]
        return (
            targets.sum(axis=0, dtype=int)
            if self.corpus.multi_label
            else np.bincount(targets[:, 0], minlength=len(self.corpus.classes))
        )

    @property
    def enough_rows(self) -> bool:
        rows = len(self.distinct)
        if self.corpus.options:
            return could_find(np.full(len(self.corpus.options), rows // len(self.corpus.options)))
        if self.corpus.multi_label:
            return any(could_find(np.array([size, rows - size])) for size in self._sizes)
        return could_find(self._sizes)

    def unchecked(self) -> Iterator[str]:
        corpus = self.corpus
        if few := [
            name
            for name, size in zip(corpus.classes, self._sizes, strict=False)
            if size < FEWEST_OF_A_CLASS and not corpus.options
        ]:
            yield (
                f"A marker on just one of these classes could be missed, as they have under {FEWEST_OF_A_CLASS}"
                f" distinct rows in {self.part}: {some_of(few, 8)}."
            )
        if not self.enough_rows and len(self.distinct) < len(self.train):
            yield f"Copies count once, which leaves {len(self.distinct):,} of the {len(self.train):,} rows."
        if not corpus.options and not corpus.multi_label and (self._sizes > 1).sum() < 2:
            yield "No column was searched: that needs two classes with at least two distinct rows each."
        if corpus.served and corpus.options:
            yield "Markers in the options, or echoes of them, were not compared with the prompts to be served."
        if unlabelled := int((~self.labelled).sum()):
            yield f"Rows with no label were not searched: {unlabelled:,}."
        for name, rows in self.splits.items():
            if name != self.part and name not in self.held_out and len(rows):
                yield f"The split {quoted(name)} has too few rows to be searched for markers of its own."
        if lacking := [
            name for name in self.columns if corpus.served and name in corpus.inputs and name not in corpus.served
        ]:
            yield f"The prompts to be served were not compared on {some_of(lacking)}, which they lack."


def _only_held_out(trial: Trial, survey: Survey, known: list[ScanFinding], train: str) -> Iterator[ScanFinding]:
    """Markers that the training rows lack. They teach a model nothing, but they change its score."""
    earlier = [each.handle for each in known if each.handle and each.level != "note" and each.handle.slot == trial.slot]
    if earlier:
        survey = Survey([strip(earlier, text) for text in survey.texts], len(trial.names))
    sightings = search(survey, trial.labels_of(trial.sample), trial.spellings)[0]
    told = {each.marker for each in known}
    new = [
        each for each in sightings if each.strength.reliability >= 0.4 and each.candidate.marker.description not in told
    ]
    for found in judge_all(trial, new):
        if found.shift and found.by_split.get(train, 0) < found.reliability / 2:
            yield found


def _task_aside(findings: list[ScanFinding], corpus: Corpus, prose: list[str]) -> list[ScanFinding]:
    """Where every input predicts about as well alone, as a title and its article do, that is the task."""
    halves = [found for found in findings if found.kind == "field" and found.column in prose and not found.handle]
    inputs = [name for name in prose if name in corpus.inputs]
    weakest = min(
        (max((each.reliability for each in halves if each.column == name), default=0) for name in inputs), default=0
    )
    return [
        replace(found, level="note") if found in halves and weakest and found.reliability < weakest + 0.3 else found
        for found in findings
        if not (found in halves and inputs == [found.column])
    ]


def _ordered(findings: list[ScanFinding]) -> tuple[ScanFinding, ...]:
    def badness(found: ScanFinding) -> tuple:
        return LEVELS.index(found.level), not found.is_input, not found.shift, -found.bits / max(found.entropy, 1e-9)

    ordered = sorted(findings, key=badness)
    words = [found for found in ordered if found.level == "note" and found.kind == "template"]
    return tuple(found for found in ordered if found not in words[MOST_NOTES:])
