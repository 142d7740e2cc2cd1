"""Scores with a marker present, absent and reversed."""

import pandas as pd
import seaborn as sns
from matplotlib.patches import Patch

from labelprobe.plots.colours import SERIES_COLOURS
from labelprobe.plots.style import NARROW, Figure, add_legend, styled

CONDITIONS = {
    "present": "with the marker",
    "absent": "without it",
    "reversed": "with another class's",
    "served": "as served",
}
COLOURS = (SERIES_COLOURS[1], SERIES_COLOURS[0], *SERIES_COLOURS[2:])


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
