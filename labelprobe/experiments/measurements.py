"""The functions of `labelprobe.probes`: one measurement of one run, as a result that draws itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from html import escape
from typing import Any

import pandas as pd

from labelprobe.experiments.probe import probe
from labelprobe.experiments.study import Study
from labelprobe.plots.style import Figure
from labelprobe.plots.tokens import attribution_html
from labelprobe.probes.deeper import PROBES
from labelprobe.probes.deeper.probe import ProbeOptions
from labelprobe.report.charts import PLOTS, data_address
from labelprobe.report.curves import reliability_table
from labelprobe.report.narrator import repair_table
from labelprobe.report.panels import Panel, describe_scored
from labelprobe.store.run import Run, attention_table, confusion_table
from perturbations import InputError

TEXTS_SHOWN = 3


@dataclass(frozen=True, eq=False)
class ProbeResult:
    """`table` is the measurement, `per_text` what it was summed from, and `finding` what it shows, if anything.

    `input` says what the model was given, where the layout's name would mislead.
    """

    name: str
    layout: str
    table: pd.DataFrame
    per_text: pd.DataFrame = field(default_factory=pd.DataFrame)
    finding: str = ""
    input: str = ""

    def plot(self) -> Figure:
        table = self.table if "layout" in self.table else self.table.assign(layout=self.layout)
        return PLOTS[self.name](table.assign(input=self.input) if self.input else table)

    def __repr__(self) -> str:
        return f"{self.finding}\n{self.table!r}".strip()

    def _repr_html_(self) -> str:
        tokens = attribution_html(self.per_text, self.layout, TEXTS_SHOWN) if self.name == "attribution" else ""
        image = f'<img alt="{self.name}" src="{data_address(self.plot().png(dpi=85))}">'
        return f'<p class="tex2jax_ignore mathjax_ignore">{escape(self.finding)}</p>{image}{tokens}'


def attention(run: Run, split: str | None = None, by_field: bool = False) -> ProbeResult:
    """Attention from the read position in the training layout, by layer, head and role, and if asked by field."""
    per_text = run.table("attention", run.split(split))
    return ProbeResult("attention", run.spec.layout.name, attention_table(run, split, by_field), per_text)


def confusion(run: Run, split: str | None = None) -> ProbeResult:
    """The confusion matrix in the evaluation layout."""
    tables = confusion_table(run, split), run.predictions(split)
    return ProbeResult("confusion", run.spec.layout.name, *tables, input=describe_scored(run.spec))


def alignment(run: Run, split: str | None = None) -> ProbeResult:
    """One training input, token by token. `per_text` has the gradients and swaps, if the layout shows a label."""
    table = run.table("alignment").query("stage == 'training'").drop(columns="stage")
    per_text = run.table("label_use", run.split(split)) if run.shows_label else pd.DataFrame()
    return ProbeResult("alignment", run.spec.layout.name, table, per_text)


def reliability(run: Run, values: Sequence[float] = (0, 0.5, 0.9, 1), **options: Any) -> ProbeResult:
    """Train the run's layout with the label right only so often, and give score against `leak_bits`."""
    if not any(0 < value < 1 for value in values):
        raise InputError("Give at least one reliability between 0 and 1.")
    tables = (reliability_table(panel, through=run) for panel in _followed_up(run, reliability=values, **options))
    return ProbeResult("reliability", run.spec.layout.name, pd.concat(tables))


def repair(run: Run, **options: Any) -> ProbeResult:
    """Train the smallest change that the verdict clears, and give the score before and after."""
    tables = (repair_table(panel, run) for panel in _followed_up(run, repair=True, **options))
    return ProbeResult("repair", run.spec.layout.name, pd.concat(tables))


@cache
def deeper(name: str) -> Callable[..., ProbeResult]:
    """The function for one of the deeper probes."""
    probe = PROBES[name]

    def measure(run: Run, **options: Any) -> ProbeResult:
        from labelprobe.probes.bench import Bench

        per_text = Bench(run, ProbeOptions.checked(options)).table(name)
        return ProbeResult(name, run.spec.layout.name, probe.summed(per_text), per_text, probe.finding(run, per_text))

    measure.__name__, measure.__doc__ = name, f"{probe.heading}. {probe.caption}"
    return measure


def _followed_up(run: Run, **options: Any) -> list[Panel]:
    out = run.folder.parents[1]
    study = probe(out, where={"run": run.key}, **options)
    wanted = run.record.condition("layout", "read_at")
    return Study(out, {r.key for r in study.runs if r.record.condition("layout", "read_at") == wanted}).panels
