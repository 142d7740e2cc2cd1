"""Score by layout, beside the verdict."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from labelprobe.plots.colours import VERDICT_COLOURS
from labelprobe.plots.style import NARROW, Figure, add_legend, styled
from labelprobe.plots.text import height, wrapped

WIDTH, NAME_ROOM, NARROW_NAME_ROOM = 8.5, 2.5, 1.45


def plot_scores(table: pd.DataFrame, narrow: bool = False) -> Figure:
    """`table` has a row of the results for each run, with its layout's `name` and `is_baseline`."""
    scored = "in use, with no label in the input"
    if "keeps_marker" in table and (table.keeps_marker.any() or "suspect" in set(table.verdict)):
        without = table.macro_f1_without_marker
        scored = "with the data's marker taken out" if without.notna().any() else "in use"
        table = table.assign(macro_f1=without.fillna(table.macro_f1))
    means = table.groupby("name", sort=False).agg(
        score=("macro_f1", "mean"), own=("training_layout_f1", "mean"), verdict=("verdict", "first")
    )
    rows, labels = {name: at for at, name in enumerate(means.index)}, row_labels(means.index, narrow)
    with bars_figure(labels, "Does the classifier still work once the label is gone?", narrow) as figure:
        axes = figure.add_subplot()
        handles = verdict_bars(axes, labels, means.score, means.verdict, narrow)
        diamond: Any = {"marker": "D", "color": "black", "markerfacecolor": "white", "markersize": 5, "linestyle": ""}
        (handles["as in training"],) = axes.plot(100 * means.own, range(len(means)), **diamond, clip_on=False)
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
