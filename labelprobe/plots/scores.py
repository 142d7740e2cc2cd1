"""Score by layout, beside the verdict."""

from typing import Any

import pandas as pd
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from labelprobe.plots.colours import VERDICT_COLOURS
from labelprobe.plots.style import Figure, plain, styled


def plot_scores(table: pd.DataFrame) -> Figure:
    """`table` has a row of the results for each run, with its layout's `name` and `is_baseline`."""
    means = table.groupby("name", sort=False).agg(
        score=("macro_f1", "mean"), own=("training_layout_f1", "mean"), verdict=("verdict", "first")
    )
    rows = {name: at for at, name in enumerate(means.index)}
    with styled(10, 1.5 + 0.32 * len(means), "Does the classifier still work once the label is gone?") as figure:
        axes = figure.add_subplot()
        axes.barh(range(len(means)), 100 * means.score, 0.68, color=[VERDICT_COLOURS[v] for v in means.verdict])
        diamond: Any = {
            "marker": "D",
            "color": "black",
            "markerfacecolor": "white",
            "markersize": 5,
            "linestyle": "",
        }
        handles: list[Any] = [
            Patch(color=c, label=f"verdict: {v}") for v, c in VERDICT_COLOURS.items() if v in set(means.verdict)
        ]
        handles += axes.plot(
            100 * means.own, range(len(means)), **diamond, clip_on=False, label="in its training layout"
        )
        if len(table) > len(means):
            handles += axes.plot(100 * table.macro_f1, table["name"].map(rows), "k|", label="one seed")
        lines: list[Line2D] = [axes.axvline(100 * table.chance.mean(), color="black", linestyle=":", label="chance")]
        if table.is_baseline.any():
            excl = 100 * table.macro_f1[table.is_baseline].mean()
            lines.append(axes.axvline(excl, color="black", linestyle="--", linewidth=1, label="excl baseline"))
        for at, (score, verdict) in enumerate(zip(means.score, means.verdict, strict=True)):
            axes.text(107.5, at, f"{100 * score:.1f}", ha="right", va="center")
            axes.text(109, at, verdict, va="center")
        axes.set_yticks(range(len(means)), [plain(name, 56) for name in means.index])
        axes.set(
            xlim=(0, 100),
            ylim=(len(means) - 0.4, -0.6),
            xlabel=f"{table.split.iloc[0]} macro-F1 (%) in the evaluation layout",
        )
        figure.legend(handles=[*handles, *lines], loc="outside lower center", ncols=7, columnspacing=1.2)
    return figure
