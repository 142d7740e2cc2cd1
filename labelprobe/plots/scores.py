"""Scores by layout, by condition and through training, and confusion matrices."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from labelprobe.plots.style import (
    NARROW,
    SERIES_COLOURS,
    VERDICT_COLOURS,
    WIDEST,
    Figure,
    add_legend,
    by_layout,
    full_name,
    grid,
    grid_shape,
    heat_map,
    height,
    inches,
    line_panels,
    log_ticks,
    panel_titles,
    spaced_ticks,
    spread,
    styled,
    tallest,
    wrapped,
)

WIDTH, NAME_ROOM, NARROW_NAME_ROOM = 8.5, 2.5, 1.45

CONDITIONS = {
    "present": "with the marker",
    "absent": "without it",
    "reversed": "with another class's",
    "served": "as served",
}
COLOURS = (SERIES_COLOURS[1], SERIES_COLOURS[0], *SERIES_COLOURS[2:])

CURVE_LABELS = {
    "validation_macro_f1": "validation macro-F1 (%)",
    "validation_loss": "validation loss",
    "gradient_norm": "gradient norm",
}

MOST_COUNTED, MOST_NAMED, MOST_DRAWN = 12, 30, 200
COUNT_SIZE = 8
SHARES = {"gold_share": ("right answers", "#999999"), "predicted_share": ("predicted", "#0072B2")}


def plot_scores(table: pd.DataFrame, narrow: bool = False) -> Figure:
    """`table` has a row of the results for each run, with its layout's `name` and `is_baseline`."""
    scored = "in use, with no label in the input"
    if "keeps_marker" in table and (table.keeps_marker.any() or "suspect" in set(table.verdict)):
        without = table.macro_f1_without_marker
        scored = "with the data's marker taken out" if without.notna().any() else "in use"
        table = table.assign(macro_f1=without.fillna(table.macro_f1))
    means = table.groupby("name", sort=False).agg(
        score=("macro_f1", "mean"), trained=("training_layout_f1", "mean"), verdict=("verdict", "first")
    )
    rows, labels = {name: at for at, name in enumerate(means.index)}, row_labels(means.index, narrow)
    with bars_figure(labels, "Does the classifier still work once the label is gone?", narrow) as figure:
        axes = figure.add_subplot()
        handles = verdict_bars(axes, labels, means.score, means.verdict, narrow)
        diamond: Any = {"marker": "D", "color": "black", "markerfacecolor": "white", "markersize": 5, "linestyle": ""}
        (handles["as in training"],) = axes.plot(100 * means.trained, range(len(means)), **diamond, clip_on=False)
        if len(table) > len(means):
            (handles["one seed"],) = axes.plot(100 * table.macro_f1, table["name"].map(rows), "k|")
        handles["guessing"] = axes.axvline(100 * table.chance.mean(), color="black", linestyle=":")
        if table.is_baseline.any():
            excl = 100 * table.macro_f1[table.is_baseline].mean()
            handles["no label"] = axes.axvline(excl, color="black", linestyle="--", linewidth=1)
        label_scores(axes, f"{table.split.iloc[0]} macro-F1 (%) {scored}", narrow)
        add_legend(figure, handles)
        for at, layout in enumerate(table.layout.unique() if "layout" in table else ()):
            figure.claim(layout, axes, (at - 0.5, at + 0.5))
    return figure


def row_labels(names: Sequence[str], narrow: bool) -> list[str]:
    return [wrapped(name, NARROW_NAME_ROOM, 4) if narrow else wrapped(name, NAME_ROOM) for name in names]


def bars_figure(labels: Sequence[str], title: str, narrow: bool) -> AbstractContextManager[Figure]:
    """A narrow one has two lines beside each bar, and more under its axis."""
    width, least_row, below = (NARROW, 0.38, 1.1) if narrow else (WIDTH, 0.32, 0.9)
    return styled(width, below + len(labels) * max(least_row, max(map(height, labels)) + 0.05), title)


def label_scores(axes: Axes, label: str, narrow: bool) -> None:
    axes.set_xlabel(wrapped(label, NARROW / 2 if narrow else WIDTH / 2))


def verdict_bars(
    axes: Axes, labels: Sequence[str], scores: pd.Series, verdicts: pd.Series, narrow: bool
) -> dict[str, Any]:
    """A bar for each score, in its verdict's colour and with both written beside it. Returns the legend's entries."""
    look = {"palette": VERDICT_COLOURS, "saturation": 1, "width": 0.68, "errorbar": None, "legend": False}
    places = list(range(len(labels)))
    sns.barplot(x=(100 * scores).tolist(), y=places, hue=verdicts.tolist(), orient="h", dodge=False, ax=axes, **look)
    for at, (score, verdict) in enumerate(zip(scores, verdicts, strict=True)):
        shown = f"{100 * score:.1f}"
        beside = [(f"{shown}\n{verdict}", 8, "left")] if narrow else [(shown, 36, "right"), (verdict, 42, "left")]
        for text, points, side in beside:
            axes.annotate(text, (100, at), (points, 0), textcoords="offset points", ha=side, va="center")
    axes.set_yticks(places, labels)
    axes.set(xlim=(0, 100), ylim=(len(labels) - 0.4, -0.6))
    return {verdict: Patch(color=colour) for verdict, colour in VERDICT_COLOURS.items() if verdict in set(verdicts)}


def plot_conditions(table: pd.DataFrame, narrow: bool = False) -> Figure:
    """`table` has `value`, `low`, `high` and `chance` for each `model` and `condition`."""
    order, models = [name for name in CONDITIONS if name in set(table.condition)], list(table.model.unique())
    colours, step = dict(zip(models, COLOURS * len(models), strict=False)), 0.8 / len(models)
    size = NARROW if narrow else 6.5, 0.8 + len(order) * (0.12 + 0.23 * len(models))
    with styled(*size, "Does the score depend on the marker?") as figure:
        axes = figure.add_subplot()
        look = {"palette": colours, "saturation": 1, "dodge": True, "errorbar": None, "legend": False}
        scaled = table.assign(value=100 * table.value)
        sns.barplot(scaled, x="value", y="condition", hue="model", order=order, hue_order=models, ax=axes, **look)
        places = [order.index(r.condition) - 0.4 + step * (models.index(r.model) + 0.5) for r in table.itertuples()]
        axes.hlines(places, 100 * table.low, 100 * table.high, color="black")
        for place, value in zip(places, scaled.value, strict=True):
            axes.annotate(f"{value:.1f}", (100, place), (34, 0), textcoords="offset points", ha="right", va="center")
        axes.set_yticks(range(len(order)), [CONDITIONS[name] for name in order])
        axes.set(xlim=(0, 100), ylim=(len(order) - 0.5, -0.5), xlabel="macro-F1 (%)", ylabel="")
        guessing = axes.axvline(100 * table.chance.mean(), color="black", linestyle=":")
        add_legend(figure, {name: Patch(color=colour) for name, colour in colours.items()} | {"guessing": guessing})
    return figure


def plot_convergence(table: pd.DataFrame) -> Figure:
    lines = _with_band(table).assign(panel=table.measure)
    return line_panels(lines, "How does training converge?", ("epoch", "epoch"), CURVE_LABELS)


def plot_scale(table: pd.DataFrame) -> Figure:
    return line_panels(
        _with_band(table).assign(panel=table.group),
        "How does the score grow with the training set?",
        ("train_rows", "training texts"),
        "macro-F1 (%)",
        lambda axes, panel: log_ticks(axes, panel.train_rows),
    )


def plot_reliability(table: pd.DataFrame) -> Figure:
    def finish(axes: Axes, panel: pd.DataFrame) -> None:
        if pd.notna(excl := 100 * panel.excl.iloc[0]):
            axes.axhline(excl, color="black", linestyle="--", linewidth=1)
            place = axes.get_yaxis_transform()
            axes.annotate("no label", (1, excl), (0, -11 if excl > 20 else 3), place, "offset points", ha="right")
        by_bits = dict(sorted(zip(panel.leak_bits, panel.reliability, strict=True)))
        ticks, top = spread(axes, list(by_bits), 0.17), axes.secondary_xaxis("top")
        top.set_xticks(ticks, [f"{by_bits[bits]:.3g}" for bits in ticks])
        top.set_xlabel("reliability r")

    lines = table.assign(panel=table.series, series="score with no label shown")
    return line_panels(lines, "How much leak is too much?", ("leak_bits", "leak (bits)"), "macro-F1 (%)", finish, 0.4)


def plot_repair(table: pd.DataFrame, narrow: bool = False) -> Figure:
    names = [
        full_name(row.layout, table[table.layout == row.layout]) if row.stage == "before" else f"repair: {row.change}"
        for row in table.itertuples()
    ]
    labels = row_labels(names, narrow)
    with bars_figure(labels, "What repairs the leak?", narrow) as figure:
        axes = figure.add_subplot()
        handles = verdict_bars(axes, labels, table.value, table.verdict, narrow)
        axes.hlines(range(len(table)), 100 * table.low, 100 * table.high, color="black")
        label_scores(axes, "macro-F1 (%) in use, with no label in the input", narrow)
        add_legend(figure, handles)
        for at, layout in enumerate(table.layout):
            figure.claim(layout, axes, (at - 0.5, at + 0.5))
            if at and at % 2 == 0:
                axes.axhline(at - 0.5, color="#CCCCCC", linewidth=0.8)
    return figure


def _with_band(table: pd.DataFrame) -> pd.DataFrame:
    sd = table.sd.astype(float).fillna(0)
    return table.assign(low=table.value - sd, high=table.value + sd)


def plot_confusion(stacked: pd.DataFrame) -> Figure:
    """Many classes go by their number, in the order of the task's classes."""
    if "class" in stacked:
        return _plot_shares(stacked)
    if stacked.gold.dtype != "category":  # As when read back from CSV.
        kind = pd.CategoricalDtype(pd.concat([stacked.gold, stacked.predicted]).astype(str).unique())
        stacked = stacked.assign(**{name: stacked[name].astype(str).astype(kind) for name in ("gold", "predicted")})
    tables, classes = by_layout(stacked), list(stacked.gold.cat.categories)
    labels, row = _labels(classes)
    counted = len(classes) <= MOST_COUNTED
    column = max(row, inches(str(stacked.texts.max()), COUNT_SIZE) + 0.06 if counted else 0)
    least = (3.2 if len(tables) == 1 else 1.75) if labels else 2.8
    wide, tall = max(least, column * len(classes)), max(least, row * len(classes))
    margin = 0.35 + max(map(inches, labels or ["000"]))
    rows, columns = shape = grid_shape(len(tables), max(1, int((WIDEST - margin - 1.2) / (wide + 0.2))))
    titles, numbered = panel_titles(tables, wide - 0.05), "" if labels else ", by number"
    size = (wide + 0.25) * columns + margin + 1.1, (tall + tallest(titles) + 0.35) * rows + margin
    with styled(*size, "In use, do predictions collapse onto a few classes?") as figure:
        panels = grid(figure, len(tables), shape)
        for at, (axes, (name, table)) in enumerate(zip(panels, tables.items(), strict=True)):
            mesh, numbers = _matrix(axes, table, counted)
            axes.set(title=titles[name], xlabel="", ylabel="")
            if at % columns == 0:
                _name_classes(axes.yaxis, labels, numbers, f"right class{numbered}", 0)
            if at >= columns * (rows - 1):
                _name_classes(axes.xaxis, labels, numbers, f"predicted class{numbered}", 90)
            figure.claim(name, axes)
        figure.colorbar(mesh, ax=panels, shrink=0.7, pad=0.02, aspect=20 * rows, label="share of the right class")
    return figure


def _labels(classes: Sequence[object]) -> tuple[list[str], float]:
    """The classes' names if they are few enough, and the room that each needs across its line."""
    if len(classes) > MOST_NAMED:
        return [], 0.0
    labels = [wrapped(name, 1.7, 2 if len(classes) <= MOST_COUNTED else 1) for name in classes]
    return labels, max(map(height, labels)) + 0.02


def _name_classes(axis: Any, labels: list[str], numbers: Sequence[int], title: str, rotation: int) -> None:
    axis.set_label_text(title)
    if labels:
        axis.set_ticks(np.arange(len(labels)) + 0.5, labels, rotation=rotation)
    else:
        spaced_ticks(axis, numbers, 6)


def _matrix(axes: Axes, table: pd.DataFrame, counted: bool) -> tuple[Any, range]:
    """The mesh, and the number of each row's class."""
    classes = len(table.gold.cat.categories)
    # Beyond what pixels can show, neighbouring classes are drawn as one.
    merged = -(-classes // MOST_DRAWN)
    counts = np.zeros((-(-classes // merged),) * 2, dtype=int)
    np.add.at(counts, (table.gold.cat.codes // merged, table.predicted.cat.codes // merged), table.texts)
    shares = pd.DataFrame(counts / counts.sum(axis=1, keepdims=True).clip(1))
    look = {"annot": np.where(counts, counts.astype(str), ""), "fmt": "", "annot_kws": {"fontsize": COUNT_SIZE}}
    mesh = heat_map(axes, shares, "Blues", (0, 1), **(look if counted else {}))
    for text in axes.texts:
        text.set_in_layout(False)
    return mesh, range(0, classes, merged)


def _plot_shares(stacked: pd.DataFrame) -> Figure:
    tables = {name: table.head(MOST_DRAWN) for name, table in by_layout(stacked).items()}
    classes = list(next(iter(tables.values()))["class"])
    (labels, row), widest = _labels(classes), 105 * stacked[list(SHARES)].max(axis=None) or 1
    rows, columns = shape = grid_shape(len(tables), 4)
    titles, tall = panel_titles(tables, 1.95), max(1.6, max(row, 0.24 if labels else 0.05) * len(classes))
    size = max(2.2 * columns + 0.5 + max(map(inches, labels or ["000"])), 5), (tall + tallest(titles) + 0.8) * rows
    cut = f" (the first {MOST_DRAWN})" if stacked["class"].nunique() > MOST_DRAWN else ""
    with styled(*size, f"In use, how often is each class predicted{cut}?") as figure:
        for at, (axes, (name, table)) in enumerate(zip(grid(figure, len(tables), shape), tables.items(), strict=True)):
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
            figure.claim(name, axes)
        add_legend(figure, {words: Patch(color=colour) for words, colour in SHARES.values()})
    return figure
