"""The report's figures, each as a table and the function that draws it."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import pandas as pd

from labelprobe.analysis.fields import attention_by_role, field_table
from labelprobe.analysis.mechanism import repair_table
from labelprobe.analysis.panels import Panel, Variant
from labelprobe.analysis.plain_names import describe_scored
from labelprobe.analysis.progression import convergence_tables, reliability_table, scale_table
from labelprobe.plots.alignment import plot_alignment
from labelprobe.plots.attention import plot_attention, plot_fields
from labelprobe.plots.conditions import plot_conditions
from labelprobe.plots.confusion import plot_confusion
from labelprobe.plots.scores import plot_scores
from labelprobe.plots.style import Figure
from labelprobe.plots.training import plot_convergence, plot_reliability, plot_repair, plot_scale
from labelprobe.probes.deeper import PROBES
from labelprobe.report.conditions import conditions_frame
from labelprobe.report.rendering import fixed_text
from labelprobe.store.run import Run
from labelprobe.store.views import confusion_table

PLOTS: dict[str, Callable[[pd.DataFrame], Figure]] = {
    "scores": plot_scores,
    "conditions": plot_conditions,
    "confusion": plot_confusion,
    "attention": plot_attention,
    "fields": plot_fields,
    "alignment": plot_alignment,
    **{name: probe.draw for name, probe in PROBES.items()},
    "reliability": plot_reliability,
    "repair": plot_repair,
    "convergence": plot_convergence,
    "scale": plot_scale,
}
# The figures that give the answer are drawn a second time for a phone. The others shrink to its width.
NARROW_PLOTS = {"scores": plot_scores, "conditions": plot_conditions, "repair": plot_repair}


class Chart(NamedTuple):
    """`kind` is a key of PLOTS, and `subject` what the figure is of. `layouts` are those that it shows."""

    kind: str
    subject: str
    data: pd.DataFrame
    layouts: Sequence[str] = ()

    @property
    def words(self) -> tuple[str, str]:
        """Its heading, and how to read it."""
        if self.kind in PROBES:
            return PROBES[self.kind].heading, f"{PROBES[self.kind].caption} On {self.data.split.iloc[0]} texts."
        heading, caption = fixed_text("captions")[self.kind]
        return f"{heading}: {self.subject}" if self.kind == "convergence" else heading, caption

    def draw(self) -> Figure:
        return PLOTS[self.kind](self.data)

    def draw_narrow(self) -> Figure:
        return NARROW_PLOTS[self.kind](self.data, narrow=True)


def score_chart(panel: Panel) -> Chart:
    columns = ["seed", "verdict", "macro_f1", "macro_f1_without_marker", "training_layout_f1", "chance"]
    rows = [
        v.rows[columns].assign(
            name=_long_name(v), is_baseline=v is panel.excl, layout=v.name, keeps_marker=v.keeps_marker
        )
        for v in panel.variants
    ]
    return Chart("scores", panel.title, pd.concat(rows).reset_index(), [variant.name for variant in panel.variants])


def leading_chart(panel: Panel) -> Chart:
    models = panel.conditions
    return Chart("conditions", panel.title, conditions_frame(models)) if models else score_chart(panel)


def panel_charts(panel: Panel) -> dict[str, Chart]:
    """Confusion matrices are summed over seeds, and attention is averaged. Deeper probes show one seed."""
    variants = panel.variants
    probed = {variant.name: run for variant in variants if (run := probed_run(variant))}
    tables = {
        "confusion": _stacked({variant.name: _confusion(variant) for variant in variants}),
        "attention": _stacked({variant.name: attention_by_role(variant) for variant in variants}),
        "fields": field_table(panel),
        "alignment": _stacked({v.name: v.example.query("stage == 'training'") for v in variants}),
        **{name: _probe_views(name, probed, panel.split) for name in PROBES},
        "reliability": reliability_table(panel),
        "repair": repair_table(panel),
    }
    inputs = {variant.name: variant.description for variant in variants}
    scored = {v.name: v.description if v.keeps_marker else describe_scored(v.runs[0].spec) for v in variants}
    charts = {}
    for kind, table in tables.items():
        if len(table):
            described = table.assign(input=table.layout.map(scored if kind == "confusion" else inputs))
            charts[kind] = Chart(kind, panel.title, described, list(table.layout.unique()))
    return {(first := leading_chart(panel)).kind: first, "scores": score_chart(panel), **charts}


def study_charts(panels: Sequence[Panel]) -> Iterator[Chart]:
    if len(scale := scale_table(panels)):
        yield Chart("scale", "study", scale)
    for data, table in convergence_tables(panels).items():
        yield Chart("convergence", data, table)


def probed_run(variant: Variant) -> Run | None:
    """The seed with the most deeper probes."""
    counts = [sum(run.probe_path(name).exists() for name in PROBES) for run in variant.runs]
    return variant.runs[counts.index(max(counts))] if any(counts) else None


def _probe_views(name: str, probed: dict[str, Run], reported: str) -> pd.DataFrame:
    """One figure never mixes splits. It has the one that most layouts were probed on."""
    splits = Counter(split for run in probed.values() for split in run.probe_splits(name))
    split = max(splits, key=lambda own: (splits[own], own == reported), default=reported)
    views = {layout: PROBES[name].view(run, split) for layout, run in probed.items() if split in run.probe_splits(name)}
    return _stacked(views).assign(split=split)


def _stacked(tables: dict[str, pd.DataFrame | None]) -> pd.DataFrame:
    present = {name: table for name, table in tables.items() if table is not None}
    return (
        pd.concat(present, names=["layout"]).reset_index(level=0).reset_index(drop=True) if present else pd.DataFrame()
    )


def _long_name(variant: Variant) -> str:
    """For a bar, which is a score in use."""
    spec = variant.runs[0].spec
    return f"{variant.name}: {describe_scored(spec) if spec.layout.marker else variant.description}"


def _confusion(variant: Variant) -> pd.DataFrame:
    table = pd.concat(map(confusion_table, variant.runs))
    if "class" in table:
        return table.groupby("class", sort=False).mean().reset_index()
    return table.groupby(["gold", "predicted"], observed=True).sum().reset_index()
