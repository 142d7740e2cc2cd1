"""Scan: what the detector found."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from labelprobe.data.task import class_names
from labelprobe.judgement import Leak, judge_leak, retained
from labelprobe.notices import Notice
from labelprobe.pages.scan import scan_html, scan_junit, scan_markdown, scan_repr, write_scan_page
from labelprobe.scanning.corpus import Corpus
from labelprobe.scanning.markers import Marker, Span
from labelprobe.scanning.mending import Mend
from labelprobe.scanning.writing import Account

Kind = Literal["form", "template", "echo", "field", "order", "duplicate"]
Level = Literal["leak", "suspect", "note"]
LEVELS: tuple[Level, ...] = ("leak", "suspect", "note")
FailOn = Literal["leak", "suspect", "inconclusive", "never"]
# The verdicts, and levels, that fail a scan from each on.
FAILING: dict[str, tuple[str, ...]] = {
    "leak": ("leak",),
    "suspect": ("leak", "suspect"),
    "inconclusive": ("leak", "suspect", "inconclusive"),
    "never": (),
}


class Exhibit(NamedTuple):
    """One row's whole cell, raw, with the marker's characters. A span of no width shows where something is missing."""

    row: int
    place: str
    label: str
    text: str
    spans: tuple[Span, ...]


def label_of(corpus: Corpus, row: int) -> str:
    """A row's label, as an exhibit shows it."""
    if corpus.options:
        return corpus.options[corpus.targets[row, 0]] if corpus.paired else corpus.classes[corpus.targets[row, 0]]
    names = class_names(corpus.targets[row].tolist(), corpus.classes, corpus.multi_label)
    return names if isinstance(names, str) else ", ".join(names) or "none"


@dataclass(frozen=True)
class ScanFinding:
    """One thing that gives the class away.

    `marker` names it in words, and `handle` finds it in a row and takes it out; a length or a copy has no handle.
    `bits` is what it tells of the label on held-out rows, out of `entropy`. `balanced_accuracy` is for telling
    `classes` from the others, or all classes apart if `classes` is empty. `rows` counts the rows that carry it.
    `by_split` has its reliability in each split, and `shift` says in a sentence if it differs there or when served.
    `coverage` is the share of rows that it stands in, and `precision` the share of those in which it is right; both
    are 0 where they were not measured.
    `code` is a fixed word for a finding without a handle, by which it is known once it has been accepted.
    """

    kind: Kind
    level: Level
    column: str
    marker: str
    bits: float
    entropy: float
    balanced_accuracy: float
    chance: float
    rows: int
    message: str
    mend: str
    classes: tuple[str, ...] = ()
    is_input: bool = True
    by_split: Mapping[str, float] = field(default_factory=dict)
    shift: str = ""
    examples: tuple[Exhibit, ...] = ()
    handle: Marker | None = None
    code: str = ""
    coverage: float = 0.0
    precision: float = 0.0

    @property
    def reliability(self) -> float:
        return retained(self.balanced_accuracy, 1, self.chance)

    @property
    def is_mendable(self) -> bool:
        return self.handle is not None and not self.handle.in_content

    def to_dict(self) -> dict[str, Any]:
        figures = ("bits", "entropy", "balanced_accuracy", "chance", "reliability", "coverage", "precision")
        return {
            **{name: getattr(self, name) for name in ("kind", "level", "column", "marker")},
            **{name: round(float(getattr(self, name)), 4) for name in figures},
            **{name: getattr(self, name) for name in ("rows", "message", "mend")},
        }


class Accepted(NamedTuple):
    finding: ScanFinding
    reason: str


@dataclass(frozen=True, repr=False)
class Scan:
    """`findings` come worst first. `unchecked` says what was not looked at, or could not be judged.

    `notices` has what the scan logged: how the data was read, and what was written. `mend_command` is the command that
    writes a mended copy of this data, where the data is a file, a folder or a Hub id. `account` is that of the
    copy, if one was written. `guessed_label` is the label's column, if only its name suggested that it is one.
    What a person has `accepted` is not among the `findings`, and so in neither the verdict nor the mend.
    """

    name: str
    rows: int
    classes: tuple[str, ...]
    columns: tuple[str, ...]
    findings: tuple[ScanFinding, ...] = ()
    unchecked: tuple[Notice, ...] = ()
    enough_rows: bool = True
    options: tuple[str, ...] = ()
    notices: tuple[Notice, ...] = ()
    mend_command: str = ""
    account: Account | None = None
    guessed_label: str = ""
    accepted: tuple[Accepted, ...] = ()
    fail_on: FailOn = "leak"

    @property
    def verdict(self) -> Leak:
        return judge_leak((found.level for found in self.findings), self.enough_rows)

    @property
    def failed(self) -> bool:
        """Whether the command exits with 1."""
        return self.fails(self.verdict)

    def fails(self, level: str) -> bool:
        return level in FAILING[self.fail_on]

    @property
    def summary(self) -> str:
        """The answer: the worst finding, or why there is none."""
        if self.verdict == "inconclusive":
            return f"{self.rows:,} rows are too few to find even a strong marker. Scan more rows."
        if self.verdict == "clean":
            known = "the content and the accepted findings" if self.accepted else "the content"
            return f"Nothing apart from {known} was found to give the class away in {self.rows:,} rows."
        return self.findings[0].message

    @property
    def mend(self) -> Mend:
        """Takes out the `leak` markers that can be told from the content."""
        leaks = self.at("leak")
        return Mend(
            tuple(dict.fromkeys(found.handle for found in leaks if found.handle and found.is_mendable)),
            tuple(f"{found.marker} in {found.column}: {found.mend}" for found in leaks if not found.is_mendable),
            self.options,
        )

    def at(self, level: Level) -> list[ScanFinding]:
        return [found for found in self.findings if found.level == level]

    def to_dict(self) -> dict[str, Any]:
        result: dict[str, Any] = {
            "verdict": self.verdict,
            "unchecked": list(self.unchecked),
            "notices": list(self.notices),
            "findings": [found.to_dict() for found in self.findings],
        }
        if self.guessed_label:
            result["guessed_label"] = self.guessed_label
        if self.accepted:
            result["accepted"] = [found.to_dict() | {"reason": reason} for found, reason in self.accepted]
        return result | {"account": self.account.to_dict()} if self.account else result

    def to_markdown(self) -> str:
        """A short summary, for a pull request or a CI job's page."""
        return scan_markdown(self)

    def to_junit(self) -> str:
        """JUnit XML, with a test case for the verdict and for each leak and suspect."""
        return scan_junit(self)

    def write_report(self, folder: str | Path) -> Path:
        """Write the scan as one page, and return its path."""
        return write_scan_page(self, Path(folder))

    def _repr_html_(self) -> str:
        return scan_html(self)

    def __repr__(self) -> str:
        return scan_repr(self)
