"""What an audit found."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from html import escape
from typing import Any, Literal, Unpack, get_args

import pandas as pd

from labelprobe.notices import Notice
from labelprobe.pages.rendering import data_address
from labelprobe.plots.alignment import plot_alignment
from labelprobe.plots.style import Figure, PlotOptions
from perturbations import InputError

AuditKind = Literal["leak", "misaligned", "no-target", "cross-talk", "mismatch", "inconclusive"]
ROWS_SHOWN = 8


@dataclass(frozen=True, eq=False)
class Finding:
    """`rows` count from 0 in the order of the data. `alignment` is one of them, token by token."""

    kind: AuditKind
    message: Notice
    mend: Notice
    rows: tuple[int, ...] = ()
    alignment: pd.DataFrame | None = field(default=None, repr=False)

    @classmethod
    def of(
        cls, kind: AuditKind, message: Notice, rows: tuple[int, ...] = (), alignment: pd.DataFrame | None = None
    ) -> "Finding":
        """For a message that has one mend, whose code is the message's and "-mend"."""
        return cls(kind, message, Notice(f"{message.code}-mend", **message.values), rows, alignment)

    @property
    def where(self) -> str:
        more = f" and {len(self.rows) - ROWS_SHOWN:,} more" if len(self.rows) > ROWS_SHOWN else ""
        return ", ".join(map(str, self.rows[:ROWS_SHOWN])) + more

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}\n  Mend: {self.mend}" + (f"\n  Rows: {self.where}" if self.rows else "")


@dataclass(frozen=True, eq=False, repr=False)
class Audit:
    """`findings` come worst first. `notes` and `unchecked` never change the verdict.

    `rows` were audited and `classes` found. `example` is a row with an answer, token by token. With `free_form`,
    the answers are texts and no classes, so no search for a marker was made.
    """

    findings: list[Finding]
    notes: list[Notice]
    unchecked: list[Notice]
    rows: int = 0
    classes: int = 0
    example: pd.DataFrame | None = None
    free_form: bool = False

    def __post_init__(self) -> None:
        self.findings.sort(key=lambda finding: get_args(AuditKind).index(finding.kind))

    @property
    def verdict(self) -> str:
        """The kind of the first finding, or `safe`."""
        return self.findings[0].kind if self.findings else "safe"

    @property
    def alignment(self) -> pd.DataFrame | None:
        """An offending row token by token, or a sound one if none offends."""
        return next((finding.alignment for finding in self.findings if finding.alignment is not None), self.example)

    @property
    def has_fault(self) -> bool:
        return self.verdict not in ("safe", "inconclusive")

    def plot(self, **options: Unpack[PlotOptions]) -> Figure:
        """The alignment diagram of an offending row, or of a sound one if none offends.

        `options` are `ax`, `figsize`, `title` and `style`.
        """
        if self.alignment is None:
            raise InputError("No row has an answer to draw.")
        return plot_alignment(self.alignment, **options)

    def to_dict(self) -> dict[str, Any]:
        """What `labelprobe audit --json` prints."""
        findings = [{"kind": f.kind, "message": f.message, "mend": f.mend, "rows": list(f.rows)} for f in self.findings]
        return {
            "verdict": self.verdict,
            "rows": self.rows,
            "classes": self.classes,
            "free_form": self.free_form,
            "findings": findings,
            "notes": self.notes,
            "unchecked": self.unchecked,
        }

    def __repr__(self) -> str:
        return f"{self.headline}\n{self.details}"

    def _repr_html_(self) -> str:
        items = [
            f"<b>{f.kind}.</b> {escape(f.message)} <i>Mend:</i> {escape(f.mend)}" + (f.where and f" Rows {f.where}.")
            for f in self.findings
        ]
        items += [f"Note: {escape(note)}" for note in self.notes]
        items.append("Not checked:" + _html_list(map(escape, self.unchecked)))
        image = "" if self.alignment is None else f'<img alt="alignment" src="{data_address(self.plot().png(85))}">'
        return f'<div class="tex2jax_ignore mathjax_ignore"><b>{self.headline}</b>{_html_list(items)}{image}</div>'

    @property
    def headline(self) -> str:
        classes = f", {self.classes:,} classes" if self.classes else ", free-form answers" if self.free_form else ""
        return f"Verdict: {self.verdict} ({self.rows:,} rows{classes})"

    @property
    def details(self) -> str:
        sound = Notice("sound-free-form" if self.free_form else "sound-classes")
        found = map(str, self.findings) if self.findings else [sound]
        notes, unchecked = (f"Note: {note}" for note in self.notes), (f"  - {part}" for part in self.unchecked)
        return "\n".join([*found, *notes, "Not checked:", *unchecked])


def _html_list(items: Iterable[str]) -> str:
    return "<ul>" + "".join(f"<li>{item}</li>" for item in items) + "</ul>"


def rows_of(examples: Iterable[Any]) -> tuple[int, ...]:
    return tuple(sorted({example.row for example in examples}))
