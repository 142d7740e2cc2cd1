"""The scan, on the fields that a run reads: to warn of a marker, or to make one the thing that is measured."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from labelprobe.data.task import Example, Task
from labelprobe.data.unlabelled import read_examples
from labelprobe.encoding.marking import WHOLE, Marking
from labelprobe.encoding.prompt import Prompt, Shown
from labelprobe.encoding.verdict import Verdict, seen_fields
from labelprobe.encoding.vocabulary import Vocabulary
from labelprobe.scanning.corpus import Corpus
from labelprobe.scanning.detector import detect
from labelprobe.scanning.given import marker_from_column, marker_from_pattern
from labelprobe.scanning.kinds import ColumnMarker
from labelprobe.scanning.markers import Marker
from labelprobe.scanning.result import Scan, ScanFinding
from perturbations import InputError, Layout
from perturbations.errors import listing
from perturbations.templates import CHOICES, content_fields

log = logging.getLogger("labelprobe")

ROWS_TRIED = 200
WHOLE_FIELD_FROM = 0.5  # The reliability of a field alone: nearer to always right than to guessing.


class NoMarker(InputError):
    """The scan found nothing that can be taken out of a row."""


@dataclass(frozen=True)
class MarkerOptions:
    """`marker` is "auto" or a regular expression, and `eval` has unlabelled rows as they will be served."""

    marker: str | None = None
    marker_column: str | None = None
    served_as: str | None = None
    eval: Any = None

    def __post_init__(self) -> None:
        if self.served_as is not None and self.eval is not None:
            raise InputError("--served-as and --eval both say how the marker is served. Give one of them.")
        if not self and (self.served_as is not None or self.eval is not None):
            raise InputError("--served-as and --eval say how a marker is served. Add --marker auto.")

    def __bool__(self) -> bool:
        return bool(self.marker or self.marker_column)

    def marking(self, task: Task, layout: Layout) -> Marking:
        fields = fields_of(task, layout)
        column = WHOLE if task.text_columns == (self.marker_column,) and WHOLE in fields else self.marker_column
        if column is not None and column not in fields:
            raise InputError(
                f'The model reads {listing(fields)}, and not "{column}". Put {{{column}}} in a --template, or give it '
                "as another --text-column."
            )
        if self.marker == "auto":
            markers = _found(scanned(task, (column,) if column else fields))
        elif self.marker:
            markers = [_matching(_corpus(task, fields), [column] if column else fields, self.marker)]
        else:
            markers = [marker_from_column(_corpus(task, fields), column or WHOLE)]
        marking = Marking(tuple(markers), (), len(task.text_columns) < 2)
        if self.served_as is not None:
            return replace(marking, served=(self.served_as,) * len(markers))
        return marking if self.eval is None else replace(marking, served=self._learnt(marking, task, fields))

    def _learnt(self, marking: Marking, task: Task, fields: Sequence[str]) -> tuple[str | None, ...]:
        named = {marker.column for marker in marking.markers} & set(fields) - {WHOLE, *task.text_columns}
        served: list[str | None] = []
        examples = [own for own in read_examples(self.eval, task.reading, fields=named)[1] if own.text]
        for marker in marking.markers:
            texts = [example.fields.get(marker.column, example.text) for example in examples]
            served.append(marker.served_filling(texts))
            if served[-1] is None and sum(marker.value(text) is not None for text in texts) > len(texts) / 5:
                log.warning(
                    f"In the rows of --eval, {marker.description} has no one usual value, so the rows are not scored "
                    "as served. Give a value with --served-as."
                )
                return ()
        return tuple(served)


def fields_of(task: Task, layout: Layout) -> tuple[str, ...]:
    """The columns of a training input. The options of multiple choice are scanned in any case."""
    text = task.text_columns if len(task.text_columns) > 1 else (WHOLE,)
    names = [name for name in content_fields(layout.train) if name != CHOICES or not task.has_choices]
    return tuple(dict.fromkeys(column for name in names for column in (text if name == WHOLE else (name,))))


@lru_cache(maxsize=4)
def scanned(task: Task, fields: tuple[str, ...]) -> Scan:
    return detect(_corpus(task, fields), notes=False)


def with_markers(
    verdict: Verdict, task: Task, layout: Layout, prompt: Prompt, vocabulary: Vocabulary
) -> tuple[Verdict, list[str]]:
    """A leak or a suspect in the data that the read position can see is the run's too, whatever its layout.

    A suspect of form in the task's own text, such as its length, gets a notice alone. Most real sets have one.
    """
    notices, findings = [], []
    for found in _in_sight(task, layout, prompt):
        if not _reaches(found, task, prompt, vocabulary):
            notices.append(
                f"The data has {found.marker}, but it is lost as {vocabulary.name} tokenizes or cuts the text."
            )
            continue
        notices.append(f"The data {'leaks' if found.level == 'leak' else 'may leak'}. {found.message}")
        is_usual = found.level == "suspect" and found.kind == "form" and found.column not in layout.columns
        if found.kind != "duplicate" and not is_usual:
            findings.append(found)
    if scanned(task, fields_of(task, layout)).verdict == "inconclusive":
        notices.append("There are too few rows to scan the data for a marker, so a verdict speaks of the layout alone.")
    if not findings:
        return verdict, notices
    worst = max(findings, key=_strength)
    bits = max(verdict.leak_bits, round(worst.bits, 4))
    if worst.level == "leak":
        verdict = replace(verdict, verdict="leak", leak_bits=bits, marker=worst.marker, marker_field=worst.column)
    elif verdict.verdict != "leak":
        verdict = replace(verdict, leak_bits=bits, suspect=worst.marker, suspect_field=worst.column)
    return replace(verdict, verdict="suspect") if verdict.verdict == "safe" else verdict, notices


def found_marking(task: Task, layout: Layout, prompt: Prompt, vocabulary: Vocabulary) -> Marking | None:
    """The markers that a trained run is measured on: every leak, and the suspect of a field that the template adds.

    A suspect in the task's own text is left, since it may be the task, and the baseline reads it too.
    """
    findings = [
        found
        for found in _in_sight(task, layout, prompt)
        if found.kind != "duplicate" and _reaches(found, task, prompt, vocabulary)
    ]
    markers = [found.handle for found in findings if found.level == "leak" and found.handle]
    for column in fields_of(task, layout):
        of_column = [found for found in findings if found.column == column]
        if column in (WHOLE, *task.text_columns) or not of_column:
            continue
        worst = max(of_column, key=_strength)
        if worst.handle:
            markers.append(worst.handle)
        elif worst.reliability >= WHOLE_FIELD_FROM:
            slot = task.classes.index(worst.classes[0]) if task.multi_label and worst.classes else 0
            markers = [marker for marker in markers if marker.column != column]
            markers.append(ColumnMarker(column=column, description=f'the field "{column}"', slot=slot))
    return Marking(tuple(dict.fromkeys(markers)), (), len(task.text_columns) < 2) if markers else None


def _in_sight(task: Task, layout: Layout, prompt: Prompt) -> list[ScanFinding]:
    """The leaks and suspects in what the read position sees in training."""
    seen, fields = seen_fields(prompt, training=True), fields_of(task, layout)
    return [
        found
        for found in scanned(task, fields).findings
        if found.level != "note"
        and (found.column in seen if found.column in fields else CHOICES in seen or found.kind == "duplicate")
    ]


def _strength(found: ScanFinding) -> tuple[bool, float]:
    return found.level == "leak", found.bits


def _reaches(found: ScanFinding, task: Task, prompt: Prompt, vocabulary: Vocabulary) -> bool:
    """Whether the tokens change when the marker is taken out, in any of a few rows that have it."""
    if found.handle is None:
        return True
    marking, split = Marking((found.handle,), (), len(task.text_columns) < 2), next(iter(task.splits.values()))
    rows = split.take(range(0, len(split), max(1, len(split) // (10 * ROWS_TRIED)))).examples
    pairs = [(row, absent) for row in rows if _cells(absent := marking.absent(row)) != _cells(row)][:ROWS_TRIED]
    shown = [Shown.everywhere([0] * prompt.slots)] * 2
    inputs = (prompt.encode(vocabulary, pair, shown) for pair in pairs)
    return not pairs or any(one.ids != other.ids for one, other in inputs)


def _cells(example: Example) -> tuple[object, ...]:
    return example.text, dict(example.fields), example.choices


def _corpus(task: Task, fields: Sequence[str]) -> Corpus:
    if len(task.text_columns) > 1 and WHOLE in task.text_columns:  # Here it names one column, and not all of them.
        task = replace(task, splits={name: replace(s, texts=list(s.fields[WHOLE])) for name, s in task.splits.items()})
    corpus = Corpus.of(task, fields)
    if "train" in corpus.splits:
        return corpus
    return replace(corpus, splits={})  # Markers are learnt from the labelled rows that there are.


def _found(scan: Scan) -> list[Marker]:
    """The leaks, or failing those the worst suspect."""
    leaks, suspects = ([f.handle for f in scan.at(level) if f.handle] for level in ("leak", "suspect"))
    if not leaks and not suspects:
        said = f"{scan.summary} That cannot be taken out of a row." if scan.findings else scan.summary
        raise NoMarker(f"There is no marker to test. {said} Name one with --marker REGEX or --marker-column NAME.")
    return list(dict.fromkeys(leaks or suspects[:1]))


def _matching(corpus: Corpus, columns: Sequence[str], pattern: str) -> Marker:
    refusals = []
    for column in columns:
        try:
            return marker_from_pattern(corpus, column, pattern)
        except InputError as refusal:
            refusals.append(refusal)
    raise refusals[0]
