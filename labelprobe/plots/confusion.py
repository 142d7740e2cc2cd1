"""Confusion matrices (the paper's Fig. 12), and their multi-label counterpart."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from labelprobe.plots.heat import heat_map
from labelprobe.plots.style import (
    WIDEST,
    Figure,
    add_legend,
    by_layout,
    grid,
    grid_shape,
    panel_titles,
    spaced_ticks,
    styled,
    tallest,
)
from labelprobe.plots.text import height, inches, wrapped

MOST_COUNTED, MOST_NAMED, MOST_DRAWN = 12, 30, 200
COUNT_SIZE = 8
SHARES = {"gold_share": ("right answers", "#999999"), "predicted_share": ("predicted", "#0072B2")}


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
    cut = f" (the first {MOST_DRAWN})" * (stacked["class"].nunique() > MOST_DRAWN)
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
