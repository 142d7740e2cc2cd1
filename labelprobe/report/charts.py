"""The report's figures, each as a table and the function that draws it, and their files."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from labelprobe.pages.rendering import (
    FIGURE_FORMATS,
    Geometry,
    Picture,
    ShownFigure,
    ShownTable,
    TextTable,
    data_address,
    embed_figure,
    embed_table,
    figure_files,
    fixed_text,
    table_files,
    to_csv,
)
from labelprobe.plots.mechanism import plot_alignment, plot_attention, plot_fields
from labelprobe.plots.scores import (
    plot_conditions,
    plot_confusion,
    plot_convergence,
    plot_reliability,
    plot_repair,
    plot_scale,
    plot_scores,
)
from labelprobe.plots.style import Figure, cjk_fonts
from labelprobe.probing import PROBES
from labelprobe.report.curves import (
    attention_by_role,
    convergence_tables,
    field_table,
    reliability_table,
    repair_table,
    scale_table,
    stacked,
)
from labelprobe.report.panels import Panel, Variant, describe_scored
from labelprobe.report.tables import conditions_frame
from labelprobe.spec import digest
from labelprobe.store.run import Run, confusion_table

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
        "confusion": stacked({variant.name: _confusion(variant) for variant in variants}),
        "attention": stacked({variant.name: attention_by_role(variant) for variant in variants}),
        "fields": field_table(panel),
        "alignment": stacked({v.name: v.example.query("stage == 'training'") for v in variants}),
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
    split = max(splits, key=lambda candidate: (splits[candidate], candidate == reported), default=reported)
    views = {layout: PROBES[name].view(run, split) for layout, run in probed.items() if split in run.probe_splits(name)}
    return stacked(views).assign(split=split)


def _long_name(variant: Variant) -> str:
    """For a bar, which is a score in use."""
    spec = variant.runs[0].spec
    return f"{variant.name}: {describe_scored(spec) if spec.layout.marker else variant.description}"


def _confusion(variant: Variant) -> pd.DataFrame:
    table = pd.concat(map(confusion_table, variant.runs))
    if "class" in table:
        return table.groupby("class", sort=False).mean().reset_index()
    return table.groupby(["gold", "predicted"], observed=True).sum().reset_index()


class ReportFiles:
    """`new` has the files to write, and `stamps` every file of this report with a hash of its source.

    A figure's stamp also holds its geometry, which the page needs without drawing it again.
    """

    def __init__(self, folder: Path, drawn: dict[str, str]) -> None:
        self.folder, self.drawn = folder, drawn
        self.new: dict[str, bytes] = {}
        self.stamps: dict[str, str] = {}

    def figure(self, chart: Chart) -> ShownFigure:
        stem = f"{slug(chart.subject)}-{chart.kind}"
        names = {form: f"figures/{stem}.{form}" for form in (*FIGURE_FORMATS, "csv")}
        drawn = self._drawing(chart, names, chart.draw, lambda figure: figure_files(figure, chart.data))
        shown = embed_figure(stem, *chart.words, *drawn)._replace(layouts=chart.layouts)
        if chart.kind not in NARROW_PLOTS:
            return shown
        names = {"png": f"work/{stem}-narrow.png"}
        draw = partial(NARROW_PLOTS[chart.kind], chart.data, narrow=True)
        contents, geometry = self._drawing(chart, names, draw, lambda figure: {"png": figure.file("png")})
        return shown._replace(narrow=Picture(data_address(contents["png"]), geometry))

    def _drawing(
        self,
        chart: Chart,
        names: Mapping[str, str],
        draw: Callable[[], Figure],
        to_files: Callable[[Figure], dict[str, bytes]],
    ) -> tuple[dict[str, bytes], Geometry]:
        """The contents of the files that `names` has by format: as they are stored if that still holds, or new."""
        source, stamp = digest(to_csv(chart.data), _drawing_code(), cjk_fonts()), self.drawn.get(names["png"], "")
        if stamp.startswith(source) and all(self.drawn.get(name) == stamp for name in names.values()):
            contents = {form: (self.folder / name).read_bytes() for form, name in names.items()}
        else:
            contents = to_files(figure := draw())
            stamp = source + json.dumps(Geometry.of(figure))
            self.new |= {names[form]: data for form, data in contents.items()}
        self.stamps |= dict.fromkeys(names.values(), stamp)
        return contents, Geometry(*json.loads(stamp.removeprefix(source)))

    def table(self, name: str, table: TextTable, terms: Sequence[str] = ()) -> ShownTable:
        contents = table_files(name, table)
        if table.data is not None:
            texts = {"csv": to_csv(table.data), "md": table.markdown(), "tex": table.latex(floating=False)}
            contents |= {f"{name}.{form}": text.encode() for form, text in texts.items()}
        written = {f"tables/{file}": data for file, data in contents.items()}
        self.new |= written
        self.stamps |= dict.fromkeys(written, "")
        return embed_table(name, table, terms)


def slug(title: str) -> str:
    return f"{re.sub('[^a-z0-9]+', '-', title.lower())[:50].strip('-')}-{digest(title)[:4]}".lstrip("-")


@cache
def _drawing_code() -> str:
    sources = [item for item in files("labelprobe.plots").iterdir() if item.name.endswith(".py")]
    return digest(
        sorted(item.read_text(encoding="utf-8") for item in (*sources, files("labelprobe.pages") / "text.py"))
    )
