"""Stored measurements as results that draw themselves."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import pandas as pd

from labelprobe.plots.alignment import plot_alignment
from labelprobe.plots.attention import plot_attention
from labelprobe.plots.confusion import plot_confusion
from labelprobe.plots.style import Figure
from labelprobe.store.run import Run
from labelprobe.store.views import attention_table, confusion_table


@dataclass(frozen=True, eq=False)
class ProbeResult:
    """`table` is the measurement, and `per_text` what it was summed from."""

    name: str
    table: pd.DataFrame
    per_text: pd.DataFrame
    _draw: Callable[[Mapping[str, pd.DataFrame]], Figure]

    def plot(self) -> Figure:
        return self._draw({self.name: self.table})

    def __repr__(self) -> str:
        return repr(self.table)

    def _repr_png_(self) -> bytes:
        return self.plot().png()


def attention(run: Run, split: str | None = None) -> ProbeResult:
    """Attention from the read position in the training layout, by layer, head and role."""
    per_text = run.table("attention", run.split(split))
    return ProbeResult(run.spec.layout.name, attention_table(run, split), per_text, plot_attention)


def confusion(run: Run, split: str | None = None) -> ProbeResult:
    """The confusion matrix in the evaluation layout."""
    return ProbeResult(run.spec.layout.name, confusion_table(run, split), run.predictions(split), plot_confusion)


def alignment(run: Run, split: str | None = None) -> ProbeResult:
    """One training input, token by token. `per_text` has the gradients and swaps, if the layout shows a label."""
    table = run.table("alignment").query("stage == 'training'").drop(columns="stage")
    per_text = run.table("label_use", run.split(split)) if run.spec.layout.shows_label else pd.DataFrame()
    return ProbeResult(run.spec.layout.name, table, per_text, plot_alignment)
