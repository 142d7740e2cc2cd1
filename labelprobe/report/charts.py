"""The report's figures, each as a table and the function that draws it, and their files."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from importlib.resources import files
from itertools import count
from pathlib import Path
from typing import NamedTuple, Unpack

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
from labelprobe.pages.text import UNPARSED
from labelprobe.plots.alignment import plot_alignment
from labelprobe.plots.attention import plot_attention, plot_fields
from labelprobe.plots.scores import (
    plot_conditions,
    plot_confusion,
    plot_convergence,
    plot_repair,
    plot_scale,
    plot_scores,
    plot_sweep,
)
from labelprobe.plots.style import Figure, PlotOptions, cjk_fonts
from labelprobe.probing import PROBES
from labelprobe.report.curves import (
    attention_by_role,
    convergence_tables,
    field_table,
    repair_table,
    scale_table,
    stacked,
    sweep_table,
)
from labelprobe.report.panels import Panel, Variant, describe_scored
from labelprobe.report.tables import conditions_frame
from labelprobe.spec import digest
from labelprobe.store.run import Run, confusion_table
from perturbations.errors import InputError, and_list, listing

PLOTS: dict[str, Callable[..., Figure]] = {
    "scores": plot_scores,
    "conditions": plot_conditions,
    "confusion": plot_confusion,
    "attention": plot_attention,
    "fields": plot_fields,
    "alignment": plot_alignment,
    **{name: probe.draw for name, probe in PROBES.items()},
    "sweep": plot_sweep,
    "reliability": plot_sweep,
    "repair": plot_repair,
    "convergence": plot_convergence,
    "scale": plot_scale,
}
# The figures that give the answer are drawn a second time for a phone. The others shrink to its width.
ALSO_NARROW = ("scores", "conditions", "sweep", "repair")
OF_PANEL: dict[str, Callable[[Panel], pd.DataFrame]] = {
    "confusion": lambda panel: _confusions(panel),
    "attention": lambda panel: stacked({variant.name: attention_by_role(variant) for variant in panel.variants}),
    "fields": field_table,
    "alignment": lambda panel: stacked({v.name: _alignment(v) for v in panel.variants}),
    "sweep": sweep_table,
    "reliability": lambda panel: sweep_table(panel, ["reliability"]),
    "repair": repair_table,
}


class Chart(NamedTuple):
    """`kind` is a key of PLOTS, and `subject` what the figure is of. `layouts` are those that it shows.

    `same_fits` has, for a layout that is drawn, the others that it stands for.
    """

    kind: str
    subject: str
    data: pd.DataFrame
    layouts: Sequence[str] = ()
    same_fits: Mapping[str, Sequence[str]] = {}

    @property
    def words(self) -> tuple[str, str]:
        """Its heading, and how to read it."""
        if self.kind in PROBES:
            return PROBES[self.kind].heading, f"{PROBES[self.kind].caption} On {self.data.split.iloc[0]} texts."
        heading, caption = fixed_text("captions")[self.kind]
        return f"{heading}: {self.subject}" if self.kind == "convergence" else heading, caption

    def draw(self, **options: Unpack[PlotOptions]) -> Figure:
        return PLOTS[self.kind](self.data, **options)


def score_chart(panel: Panel) -> Chart:
    columns = ["seed", "verdict", "macro_f1", "macro_f1_without_marker", "training_layout_f1", "chance"]
    variants = [*panel.variants, *panel.frozen]
    firsts = {name: first for first, rest in panel.same_fits(v.name for v in variants).items() for name in rest}
    rows = [
        v.rows[columns].assign(
            name=_long_name(v) + (f" (one fit with {firsts[v.name]})" if v.name in firsts else ""),
            is_baseline=v is panel.excl and not v.is_frozen,
            layout=v.name,
            keeps_marker=v.keeps_marker,
            generates=v.spec.generates,
            frozen=v.is_frozen,
        )
        for v in variants
    ]
    return Chart("scores", panel.title, pd.concat(rows).reset_index(), [variant.name for variant in variants])


def leading_chart(panel: Panel) -> Chart:
    """The one that gives the answer: a marker's effect, or a sweep that has every layout, or the scores."""
    if conditions := panel_chart(panel, "conditions"):
        return conditions
    sweep = panel_chart(panel, "sweep")
    return sweep if sweep and len(sweep.layouts) == len(panel.perturbed) else score_chart(panel)


def panel_charts(panel: Panel) -> dict[str, Chart]:
    """In the order of the page. The sweep's figure covers reliability."""
    kinds = "conditions", "scores", "confusion", "attention", "fields", "alignment", *PROBES, "sweep", "repair"
    return {kind: chart for kind in kinds if (chart := panel_chart(panel, kind))}


def panel_chart(panel: Panel, kind: str) -> Chart | None:
    """Confusion matrices are summed over seeds, and attention is averaged. Deeper probes show one seed."""
    if kind == "scores":
        return score_chart(panel)
    if kind == "conditions":
        return Chart(kind, panel.title, conditions_frame(models)) if (models := panel.conditions) else None
    if not len(table := _probe_views(kind, panel) if kind in PROBES else OF_PANEL[kind](panel)):
        return None
    layouts, same_fits = list(table.layout.unique()), {}
    if kind in PROBES or kind in ("confusion", "attention", "fields"):
        same_fits = panel.same_fits(layouts)
        table = table[table.layout.isin(same_fits)]
        table = table.assign(
            same_fit=table.layout.map({name: and_list(rest) for name, rest in same_fits.items() if rest})
        )
    inputs = {v.name: v.scored_description if kind == "confusion" else v.description for v in panel.variants}
    return Chart(kind, panel.title, table.assign(input=table.layout.map(inputs)), layouts, same_fits)


def find_chart(panels: Sequence[Panel], kind: str) -> Chart:
    """The one figure of this kind that the panels have."""
    if kind not in PLOTS:
        raise InputError(f'There is no figure "{kind}". Choose from {listing(PLOTS, len(PLOTS))}.')
    if kind in ("scale", "convergence"):
        charts = [chart for chart in study_charts(panels) if chart.kind == kind]
    else:
        charts = [chart for panel in panels if (chart := panel_chart(panel, kind))]
    if not charts:
        raise InputError(f"These runs have no {kind} figure.")
    if len(charts) > 1:
        subjects = listing(chart.subject for chart in charts)
        raise InputError(f'There is a {kind} figure for each of {subjects}. Choose one, as with head="voc".')
    return charts[0]


def study_charts(panels: Sequence[Panel]) -> Iterator[Chart]:
    if len(scale := scale_table(panels)):
        yield Chart("scale", "study", scale)
    for data, table in convergence_tables(panels).items():
        yield Chart("convergence", data, table)


def probed_run(variant: Variant) -> Run | None:
    """The seed with the most deeper probes."""
    counts = [sum(run.probe_path(name).exists() for name in PROBES) for run in variant.runs]
    return variant.runs[counts.index(max(counts))] if any(counts) else None


def _probe_views(name: str, panel: Panel) -> pd.DataFrame:
    """One figure never mixes splits. It has the one that most layouts were probed on."""
    probed = {variant.name: run for variant in panel.variants if (run := probed_run(variant))}
    splits = Counter(split for run in probed.values() for split in run.probe_splits(name))
    split = max(splits, key=lambda candidate: (splits[candidate], candidate == panel.split), default=panel.split)
    views = {layout: PROBES[name].view(run, split) for layout, run in probed.items() if split in run.probe_splits(name)}
    return stacked(views).assign(split=split)


def _long_name(variant: Variant) -> str:
    """For a bar, which is a score in use."""
    spec = variant.spec
    return f"{variant.name}: {describe_scored(spec) if spec.layout.marker else variant.description}"


def _alignment(variant: Variant) -> pd.DataFrame:
    """Virtual tokens have no ids, so they are not among those stored."""
    tokens = variant.example.query("stage == 'training'")
    if not variant.spec.virtual_tokens:
        return tokens
    virtual = {"token": f"{variant.spec.virtual_tokens} virtual", "role": "virtual", "read": False, "visible": True}
    first = tokens.head(1).assign(**virtual, position=-1, field="", target="", attention=float("nan"))
    return pd.concat([first, tokens])


def _confusions(panel: Panel) -> pd.DataFrame:
    """All with the task's classes in their order, and last a column for replies with no label if any has them."""
    table = stacked({variant.name: _confusion(variant) for variant in panel.variants})
    if "class" in table:
        return table
    classes = [*panel.first.classes, *({UNPARSED} & set(table.predicted) - set(panel.first.classes))]
    return table.assign(**{name: pd.Categorical(table[name].astype(str), classes) for name in ("gold", "predicted")})


def _confusion(variant: Variant) -> pd.DataFrame:
    table = pd.concat(map(confusion_table, variant.runs))
    if "class" in table:
        return table.groupby("class", sort=False).mean().reset_index()
    return table.groupby(["gold", "predicted"], observed=True).sum().reset_index()


class ReportFiles:
    """`new` has the files to write, and `stamps` every file of this report with a hash of its source.

    A figure's stamp also holds its geometry, which the page needs without drawing it again.
    `progress` is told of each figure that has to be drawn.
    """

    def __init__(self, folder: Path, drawn: dict[str, str], progress: Callable[[str], None] | None = None) -> None:
        self.folder, self.drawn, self._progress = folder, drawn, progress
        self._drawings = count(1)
        self.new: dict[str, bytes] = {}
        self.stamps: dict[str, str] = {}

    def figure(self, chart: Chart) -> ShownFigure:
        stem = f"{slug(chart.subject)}-{chart.kind}"
        names = {form: f"figures/{stem}.{form}" for form in (*FIGURE_FORMATS, "csv")}
        drawn = self._drawing(chart, names, chart.draw, FIGURE_FORMATS)
        shown = embed_figure(stem, *chart.words, *drawn)._replace(layouts=chart.layouts, same_fits=chart.same_fits)
        if chart.kind not in ALSO_NARROW:
            return shown
        names = {"png": f"work/{stem}-narrow.png"}
        contents, geometry = self._drawing(chart, names, partial(chart.draw, style="narrow"), ["png"])
        return shown._replace(narrow=Picture(data_address(contents["png"]), geometry))

    def _drawing(
        self,
        chart: Chart,
        names: Mapping[str, str],
        draw: Callable[[], Figure],
        formats: Sequence[str],
    ) -> tuple[dict[str, bytes], Geometry]:
        """The contents of the files that `names` has by format: as they are stored if that still holds, or new."""
        source, stamp = digest(to_csv(chart.data), _drawing_code(), cjk_fonts()), self.drawn.get(names["png"], "")
        if stamp.startswith(source) and all(self.drawn.get(name) == stamp for name in names.values()):
            contents = {form: (self.folder / name).read_bytes() for form, name in names.items()}
        else:
            if self._progress:
                self._progress(f"figure {next(self._drawings)}: {chart.kind.replace('_', ' ')}")
            contents = figure_files(figure := draw(), chart.data, formats)
            stamp = source + json.dumps(Geometry.of(figure))
            self.new |= {name: contents[form] for form, name in names.items()}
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
