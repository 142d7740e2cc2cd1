"""Scores by layout, by condition and through training, and confusion matrices."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Unpack

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from labelprobe.pages.text import CONDITIONS, UNPARSED
from labelprobe.plots.style import (
    SERIES_COLOURS,
    VERDICT_COLOURS,
    Canvas,
    Figure,
    PlotOptions,
    by_layout,
    full_name,
    heat_map,
    height,
    inches,
    line_panels,
    log_ticks,
    panel_titles,
    spaced_ticks,
    spread,
    tallest,
    wrapped,
)
from perturbations.errors import and_list

WIDTH, NAME_ROOM, NARROW_NAME_ROOM = 8.5, 2.5, 1.45

BAR_COLOURS = VERDICT_COLOURS | {"frozen": "#999999"}
COLOURS = (SERIES_COLOURS[1], SERIES_COLOURS[0], *SERIES_COLOURS[2:])

CURVE_LABELS = {
    "validation_macro_f1": "validation macro-F1 (%)",
    "validation_loss": "validation loss",
    "gradient_norm": "gradient norm",
}

SWEEP_LABELS = {
    "offset": "tokens after the label",
    "position": "the label's place in the text, from start to end",
    "reliability": "share of labels that are surely right",
    "coverage": "share of training rows that show the label",
}

MOST_COUNTED, MOST_NAMED, MOST_DRAWN = 12, 30, 200
COUNT_SIZE = 7.5  # Matplotlib's "small".
SHARES = {"gold_share": ("right answers", "#999999"), "predicted_share": ("predicted", "#0072B2")}


def plot_scores(table: pd.DataFrame, **options: Unpack[PlotOptions]) -> Figure:
    """`table` has a row of the results for each run, with its layout's `name` and `is_baseline`."""
    question, scored = "Does the classifier still work once the label is gone?", "in use, with no label in the input"
    if "generates" in table and table.generates.any():
        question, scored = "Does the score hold when the model writes its answer itself?", "in use"
    if "frozen" in table:
        table = table.assign(verdict=table.verdict.mask(table.frozen & (table.verdict == "safe"), "frozen"))
        question = "How does the pretrained model score?" if table.frozen.all() else question
        scored = "in use" if table.frozen.any() else scored
    if "keeps_marker" in table and (table.keeps_marker.any() or "suspect" in set(table.verdict)):
        without = table.macro_f1_without_marker
        scored = "with the data's marker taken out" if without.notna().any() else "in use"
        table = table.assign(macro_f1=without.fillna(table.macro_f1))
    means = table.groupby("name", sort=False).agg(
        score=("macro_f1", "mean"), trained=("training_layout_f1", "mean"), verdict=("verdict", "first")
    )
    canvas = Canvas(**options)
    rows, labels = {name: at for at, name in enumerate(means.index)}, row_labels(means.index, canvas)
    with open_bars(canvas, labels, question):
        axes = canvas.axes()
        handles = verdict_bars(axes, labels, means.score, means.verdict, canvas)
        diamond: Any = {"marker": "D", "color": "black", "markerfacecolor": "white", "markersize": 5, "linestyle": ""}
        if (means.verdict != "frozen").any():
            trained = 100 * means.trained.mask(means.verdict == "frozen")
            (handles["as in training"],) = axes.plot(trained, range(len(means)), **diamond, clip_on=False)
        if len(table) > len(means):
            (handles["one seed"],) = axes.plot(100 * table.macro_f1, table["name"].map(rows), "k|")
        handles["guessing"] = axes.axvline(100 * table.chance.mean(), color="black", linestyle=":")
        if table.is_baseline.any():
            excl = 100 * table.macro_f1[table.is_baseline].mean()
            handles["no label"] = axes.axvline(excl, color="black", linestyle="--", linewidth=1)
        label_scores(axes, f"{table.split.iloc[0]} macro-F1 (%) {scored}", canvas)
        canvas.legend(handles)
        for at, layout in enumerate(table.layout.unique() if "layout" in table else ()):
            canvas.claim(layout, axes, (at - 0.5, at + 0.5))
    return canvas.figure


def row_labels(names: Sequence[str], canvas: Canvas) -> list[str]:
    return [wrapped(name, NARROW_NAME_ROOM, 4) if canvas.is_narrow else wrapped(name, NAME_ROOM) for name in names]


def open_bars(canvas: Canvas, labels: Sequence[str], question: str) -> AbstractContextManager[None]:
    """A narrow one has two lines beside each bar, and more under its axis."""
    least_row, below = (0.38, 1.1) if canvas.is_narrow else (0.32, 0.9)
    return canvas.open(WIDTH, below + len(labels) * max(least_row, max(map(height, labels)) + 0.05), question)


def label_scores(axes: Axes, label: str, canvas: Canvas) -> None:
    axes.set_xlabel(wrapped(label, min(WIDTH, canvas.room) / 2))


def verdict_bars(
    axes: Axes, labels: Sequence[str], scores: pd.Series, verdicts: pd.Series, canvas: Canvas
) -> dict[str, Any]:
    """A bar for each score, in its verdict's colour and with both written beside it. Returns the legend's entries."""
    look = {"palette": BAR_COLOURS, "saturation": 1, "width": 0.68, "errorbar": None, "legend": False}
    places = list(range(len(labels)))
    sns.barplot(x=(100 * scores).tolist(), y=places, hue=verdicts.tolist(), orient="h", dodge=False, ax=axes, **look)
    for at, (score, verdict) in enumerate(zip(scores, verdicts, strict=True)):
        shown = f"{100 * score:.1f}"
        beside = [(shown, 4, "right"), (verdict, 4.7, "left")]
        for text, ems, side in [(f"{shown}\n{verdict}", 0.9, "left")] if canvas.is_narrow else beside:
            axes.annotate(text, (100, at), (ems, 0), textcoords="offset fontsize", ha=side, va="center")
    axes.set_yticks(places, labels)
    axes.set(xlim=(0, 100), ylim=(len(labels) - 0.4, -0.6))
    return {verdict: Patch(color=colour) for verdict, colour in BAR_COLOURS.items() if verdict in set(verdicts)}


def plot_conditions(table: pd.DataFrame, **options: Unpack[PlotOptions]) -> Figure:
    """`table` has `value`, `low`, `high` and `chance` for each `model` and `condition`."""
    order, models = [name for name in CONDITIONS if name in set(table.condition)], list(table.model.unique())
    colours, step = dict(zip(models, COLOURS * len(models), strict=False)), 0.8 / len(models)
    canvas = Canvas(**options)
    with canvas.open(6.5, 0.8 + len(order) * (0.12 + 0.23 * len(models)), "Does the score depend on the marker?"):
        axes = canvas.axes()
        look = {"palette": colours, "saturation": 1, "dodge": True, "errorbar": None, "legend": False}
        scaled = table.assign(value=100 * table.value)
        sns.barplot(scaled, x="value", y="condition", hue="model", order=order, hue_order=models, ax=axes, **look)
        places = [order.index(r.condition) - 0.4 + step * (models.index(r.model) + 0.5) for r in table.itertuples()]
        axes.hlines(places, 100 * table.low, 100 * table.high, color="black")
        for place, value in zip(places, scaled.value, strict=True):
            axes.annotate(f"{value:.1f}", (100, place), (3.8, 0), textcoords="offset fontsize", ha="right", va="center")
        axes.set_yticks(range(len(order)), [CONDITIONS[name] for name in order])
        axes.set(xlim=(0, 100), ylim=(len(order) - 0.5, -0.5), xlabel="macro-F1 (%)", ylabel="")
        guessing = axes.axvline(100 * table.chance.mean(), color="black", linestyle=":")
        canvas.legend({name: Patch(color=colour) for name, colour in colours.items()} | {"guessing": guessing})
    return canvas.figure


def plot_convergence(table: pd.DataFrame, **options: Unpack[PlotOptions]) -> Figure:
    lines = _with_band(table).assign(panel=table.measure)
    return line_panels(lines, "How does training converge?", ("epoch", "epoch"), CURVE_LABELS, **options)


def plot_scale(table: pd.DataFrame, **options: Unpack[PlotOptions]) -> Figure:
    return line_panels(
        _with_band(table).assign(panel=table.group),
        "How does the score grow with the training set?",
        ("train_rows", "training texts"),
        "macro-F1 (%)",
        lambda axes, panel: log_ticks(axes, panel.train_rows),
        **options,
    )


def plot_sweep(table: pd.DataFrame, **options: Unpack[PlotOptions]) -> Figure:
    """A panel for each `sweep` and `series`, with the mean score `at` each setting. A `seed`'s score is a dot."""

    def finish(axes: Axes, panel: pd.DataFrame) -> None:
        of_runs = table[table.panel == panel.panel.iloc[0]]
        if "seed" in of_runs and of_runs.seed.nunique() > 1:
            dots: Any = {"color": SERIES_COLOURS[0], "marker": "_", "linestyle": "", "alpha": 0.7}
            axes.plot(of_runs["at"], 100 * of_runs.macro_f1, **dots)
        for name, level, line in (("no label", panel.excl.mean(), "--"), ("guessing", panel.chance.mean(), ":")):
            if pd.notna(level):
                axes.axhline(100 * level, color="black", linestyle=line, linewidth=1)
                place, shift = axes.get_yaxis_transform(), (0, -1.2 if name == "no label" else 0.3)
                axes.annotate(name, (1, 100 * level), shift, place, "offset fontsize", ha="right")
        ticks = spread(axes, sorted(set(panel["at"])), 0.12)
        axes.set_xticks(ticks, [f"{tick:.3g}" for tick in ticks])
        if panel.sweep.iloc[0] == "reliability":
            bits, top = dict(zip(panel["at"], panel.leak_bits, strict=True)), axes.secondary_xaxis("top")
            ticks = spread(axes, sorted(bits), 0.2)
            top.set_xticks(ticks, [f"{bits[tick]:.2f}" for tick in ticks])
            top.set_xlabel("leak (bits)")

    table = table.assign(panel=table.series + ", by " + table.sweep)
    points = table.drop_duplicates(["panel", "at"]).drop(columns="input", errors="ignore")
    trained = points.assign(series="as in training", value=points.trained, low=np.nan, high=np.nan)
    lines = pd.concat([points.assign(series="in use"), trained])
    labels = dict(zip(points.panel, points.sweep.map(SWEEP_LABELS), strict=True))
    question = f"How does the score depend on the label's {and_list(points.sweep.unique())}?"
    above = 0.4 if "reliability" in set(points.sweep) else 0
    return line_panels(lines, question, ("at", labels), "macro-F1 (%)", finish, above, **options)


def plot_repair(table: pd.DataFrame, **options: Unpack[PlotOptions]) -> Figure:
    names = [
        full_name(row.layout, table[table.layout == row.layout]) if row.stage == "before" else f"repair: {row.change}"
        for row in table.itertuples()
    ]
    canvas = Canvas(**options)
    labels = row_labels(names, canvas)
    with open_bars(canvas, labels, "What repairs the leak?"):
        axes = canvas.axes()
        handles = verdict_bars(axes, labels, table.value, table.verdict, canvas)
        axes.hlines(range(len(table)), 100 * table.low, 100 * table.high, color="black")
        label_scores(axes, "macro-F1 (%) in use, with no label in the input", canvas)
        canvas.legend(handles)
        for at, layout in enumerate(table.layout):
            canvas.claim(layout, axes, (at - 0.5, at + 0.5))
            if at and at % 2 == 0:
                axes.axhline(at - 0.5, color="#CCCCCC", linewidth=0.8)
    return canvas.figure


def _with_band(table: pd.DataFrame) -> pd.DataFrame:
    sd = table.sd.astype(float).fillna(0)
    return table.assign(low=table.value - sd, high=table.value + sd)


def plot_confusion(stacked: pd.DataFrame, **options: Unpack[PlotOptions]) -> Figure:
    """Many classes go by their number, in the order of the task's classes."""
    canvas = Canvas(**options)
    if "class" in stacked:
        return _plot_shares(stacked, canvas)
    if stacked.gold.dtype != "category":  # As when read back from CSV.
        names = pd.concat([stacked.gold, stacked.predicted]).astype(str).unique()
        kind = pd.CategoricalDtype(sorted(names, key=lambda name: name == UNPARSED))
        stacked = stacked.assign(**{name: stacked[name].astype(str).astype(kind) for name in ("gold", "predicted")})
    tables, predicted = by_layout(stacked), list(stacked.predicted.cat.categories)
    classes = [name for name in predicted if name != UNPARSED]
    labels, row = _labels(predicted, 1.0 if canvas.is_narrow else 1.7)
    names = 0.35 + max(map(inches, labels or ["000"]))
    margin = names + (0.1 if canvas.is_narrow else 1.2)
    count = inches(str(stacked.texts.max()), COUNT_SIZE) + 0.06 if len(predicted) <= MOST_COUNTED else 0
    if row * len(predicted) > canvas.room - margin:
        labels, row = [], 0.0
    least = (3.2 if len(tables) == 1 else 1.75) if labels else 2.8
    needed = max(row, count) * len(predicted)
    wide = max(1.1 if canvas.room < WIDTH else least, needed)
    rows, columns = shape = canvas.shape(len(tables), wide + 0.2, margin, most=6)
    wide = canvas.panel_width(columns, max(least, needed) + 0.2, margin) - 0.2
    tall = max(min(least, wide), row * len(classes))
    titles, numbered = panel_titles(tables, wide - 0.05), "" if labels else ", by number"
    below = names * (2 if len(tables) % columns else 1) + (0.7 if canvas.is_narrow else 0)
    size = (wide + 0.25) * columns + margin, (tall + tallest(titles) + 0.35) * rows + below
    with canvas.open(*size, "In use, do predictions collapse onto a few classes?"):
        panels = canvas.grid(len(tables), shape)
        for at, (axes, (name, table)) in enumerate(zip(panels, tables.items(), strict=True)):
            mesh, numbers = _matrix(axes, table, len(classes), 0 < count * len(predicted) <= wide + 0.01)
            axes.set(title=titles[name], xlabel="", ylabel="")
            if at % columns == 0:
                _name_classes(axes.yaxis, labels[: len(classes)], numbers, f"right class{numbered}", 0)
            if at + columns >= len(tables):
                _name_classes(axes.xaxis, labels, numbers, wrapped(f"predicted class{numbered}", wide + 0.1), 90)
            canvas.claim(name, axes)
        canvas.colorbar(mesh, panels, "share of the right class", shrink=0.7, aspect=20 * rows)
    return canvas.figure


def _labels(classes: Sequence[object], room: float = 1.7) -> tuple[list[str], float]:
    """The classes' names if they are few enough, and the room that each needs across its line."""
    if len(classes) > MOST_NAMED:
        return [], 0.0
    labels = [wrapped(name, room, 2 if len(classes) <= MOST_COUNTED else 1) for name in classes]
    return labels, max(map(height, labels)) + 0.02


def _name_classes(axis: Any, labels: list[str], numbers: Sequence[int], title: str, rotation: int) -> None:
    axis.set_label_text(title)
    if labels:
        axis.set_ticks(np.arange(len(labels)) + 0.5, labels, rotation=rotation)
    else:
        spaced_ticks(axis, numbers, 6)


def _matrix(axes: Axes, table: pd.DataFrame, classes: int, counted: bool) -> tuple[Any, range]:
    """The mesh, and the number of each row's class. Replies with no label have a column, and no row."""
    # Beyond what pixels can show, neighbouring classes are drawn as one.
    merged = -(-classes // MOST_DRAWN)
    counts = np.zeros([-(-size // merged) for size in (classes, len(table.predicted.cat.categories))], dtype=int)
    np.add.at(counts, (table.gold.cat.codes // merged, table.predicted.cat.codes // merged), table.texts)
    shares = pd.DataFrame(counts / counts.sum(axis=1, keepdims=True).clip(1))
    look = {"annot": np.where(counts, counts.astype(str), ""), "fmt": "", "annot_kws": {"fontsize": "small"}}
    mesh = heat_map(axes, shares, "Blues", (0, 1), **(look if counted else {}))
    for text in axes.texts:
        text.set_in_layout(False)
    return mesh, range(0, classes, merged)


def _plot_shares(stacked: pd.DataFrame, canvas: Canvas) -> Figure:
    tables = {name: table.head(MOST_DRAWN) for name, table in by_layout(stacked).items()}
    classes = list(next(iter(tables.values()))["class"])
    (labels, row), widest = _labels(classes), 105 * stacked[list(SHARES)].max(axis=None) or 1
    margin = 0.5 + max(map(inches, labels or ["000"]))
    rows, columns = shape = canvas.shape(len(tables), 1.7, margin)
    titles = panel_titles(tables, canvas.panel_width(columns, 2.2, margin) - 0.25)
    tall = max(1.6, max(row, 0.24 if labels else 0.05) * len(classes))
    size = max(2.2 * columns + margin, 5), (tall + tallest(titles) + 0.8) * rows
    cut = f" (the first {MOST_DRAWN})" if stacked["class"].nunique() > MOST_DRAWN else ""
    with canvas.open(*size, f"In use, how often is each class predicted{cut}?"):
        for at, (axes, (name, table)) in enumerate(zip(canvas.grid(len(tables), shape), tables.items(), strict=True)):
            long = table.assign(place=np.arange(len(table)) + 0.5).melt("place", list(SHARES))
            look = {"palette": {share: colour for share, (_, colour) in SHARES.items()}, "saturation": 1}
            bars = {"orient": "h", "native_scale": True, "errorbar": None, "legend": False}
            sns.barplot(
                long.assign(value=100 * long.value), x="value", y="place", hue="variable", ax=axes, **look, **bars
            )
            axes.set(xlim=(0, widest), ylim=(len(classes), 0), xlabel="share of texts (%)", ylabel="", yticks=[])
            axes.set_title(titles[name])
            axes.locator_params(axis="x", nbins=4)
            if at % columns == 0:
                _name_classes(axes.yaxis, labels, range(len(classes)), "class" if labels else "class, by number", 0)
            canvas.claim(name, axes)
        canvas.legend({words: Patch(color=colour) for words, colour in SHARES.values()})
    return canvas.figure
