"""What an audit found."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from html import escape
from typing import Any, Literal, get_args

import pandas as pd

from labelprobe.plots.alignment import plot_alignment
from labelprobe.plots.style import Figure
from labelprobe.report.charts import data_address
from perturbations import InputError

AuditKind = Literal["leak", "misaligned", "no-target", "cross-talk", "mismatch", "inconclusive"]
ROWS_SHOWN = 8


@dataclass(frozen=True, eq=False)
class Finding:
    """`rows` count from 0 in the order of the data. `alignment` is one of them, token by token."""

    kind: AuditKind
    message: str
    mend: str
    rows: tuple[int, ...] = ()
    alignment: pd.DataFrame | None = field(default=None, repr=False)

    @property
    def where(self) -> str:
        more = f" and {len(self.rows) - ROWS_SHOWN:,} more" if len(self.rows) > ROWS_SHOWN else ""
        return ", ".join(map(str, self.rows[:ROWS_SHOWN])) + more

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}\n  Mend: {self.mend}" + (f"\n  Rows: {self.where}" if self.rows else "")


class Audit:
    """`verdict` is the kind of the first finding, or `safe`. `notes` and `unchecked` never change it."""

    def __init__(
        self,
        findings: Iterable[Finding],
        notes: Iterable[str],
        unchecked: Iterable[str],
        rows: int,
        classes: int,
        example: pd.DataFrame | None,
    ) -> None:
        self.findings = sorted(findings, key=lambda finding: get_args(AuditKind).index(finding.kind))
        self.notes, self.unchecked = list(notes), list(unchecked)
        self.rows, self.classes = rows, classes
        self.verdict: str = self.findings[0].kind if self.findings else "safe"
        drawn = [finding.alignment for finding in self.findings if finding.alignment is not None]
        self.alignment = drawn[0] if drawn else example

    @property
    def has_fault(self) -> bool:
        return self.verdict not in ("safe", "inconclusive")

    def plot(self) -> Figure:
        """The alignment diagram of an offending row, or of a sound one if none offends."""
        if self.alignment is None:
            raise InputError("No row has an answer to draw.")
        return plot_alignment(self.alignment)

    def to_dict(self) -> dict[str, Any]:
        """What `labelprobe audit --json` prints."""
        findings = [{"kind": f.kind, "message": f.message, "mend": f.mend, "rows": list(f.rows)} for f in self.findings]
        return {
            "verdict": self.verdict,
            "rows": self.rows,
            "classes": self.classes,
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
        listed = "".join(f"<li>{item}</li>" for item in (*items, *map(escape, self._remarks)))
        image = "" if self.alignment is None else f'<img alt="alignment" src="{data_address(self.plot().png(85))}">'
        return f'<div class="tex2jax_ignore mathjax_ignore"><b>{self.headline}</b><ul>{listed}</ul>{image}</div>'

    @property
    def headline(self) -> str:
        return f"Verdict: {self.verdict} ({self.rows:,} rows" + (
            f", {self.classes:,} classes)" if self.classes else ")"
        )

    @property
    def details(self) -> str:
        found = map(str, self.findings) if self.findings else ["No marker of the class is in sight of the answer."]
        return "\n".join([*found, *self._remarks])

    @property
    def _remarks(self) -> list[str]:
        return [*(f"Note: {note}" for note in self.notes), f"Not checked: {'; '.join(self.unchecked)}."]


def rows_of(examples: Iterable[Any]) -> tuple[int, ...]:
    return tuple(sorted({example.row for example in examples}))
