"""Small multiples of lines with bands, which most figures along an axis are made of."""

from collections.abc import Callable, Mapping, Sequence
from itertools import cycle

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from labelprobe.plots.colours import SERIES_COLOURS
from labelprobe.plots.style import WIDEST, Figure, add_legend, full_name, grid, grid_shape, styled, tallest
from labelprobe.plots.text import TITLE_SIZE, wrapped

MARKERS = "osD^v<>PX"


def line_panels(
    table: pd.DataFrame,
    title: str,
    x: tuple[str, str],
    y: str | Mapping[str, str],
    finish: Callable[[Axes, pd.DataFrame], None] | None = None,
    above: float = 0.0,
) -> Figure:
    """A panel for each `panel`, and in it a line for each `series`: `value`, from `low` to `high`.

    `x` is a column and its label. `y` labels a common scale, or gives each panel a label and a scale of its own.
    A label that holds `%` shows fractions as percentages. `above` is room in inches for what `finish` puts there.
    """
    panels, series = dict(list(table.groupby("panel", sort=False))), table.series.unique()
    colours, markers = (dict(zip(series, cycle(looks), strict=False)) for looks in (SERIES_COLOURS, MARKERS))
    rows, columns = shape = grid_shape(len(panels), 4)
    width = max(7.5, min(3.4 * columns + 0.5, WIDEST))
    titles = {name: wrapped(_named(name, table), (width - 0.5) / columns - 0.55, 4, TITLE_SIZE) for name in panels}
    with styled(width, (2.5 + above + tallest(titles) * isinstance(y, str)) * rows, title) as figure:
        all_axes = grid(figure, len(panels), shape)
        for at, (axes, (name, panel)) in enumerate(zip(all_axes, panels.items(), strict=True)):
            label = y if isinstance(y, str) else y[str(name)]
            factor = 100 if "%" in label else 1
            lines = panel.sort_values(x[0], kind="stable", ignore_index=True)
            lines = lines.assign(along=lines[x[0]].astype(float), value=factor * lines.value)
            look = {"palette": colours, "markers": markers, "dashes": False, "markersize": 3.5, "markeredgewidth": 0}
            by = {"x": "along", "y": "value", "hue": "series", "style": "series"}
            sns.lineplot(lines, **by, **look, estimator=None, legend=False, ax=axes)
            for own, line in lines.groupby("series", sort=False):
                band = factor * line.low, factor * line.high
                axes.fill_between(line.along, *band, color=colours[own], alpha=0.15, linewidth=0)
            axes.set(xlabel=x[1], ylabel="" if isinstance(y, str) and at % columns else label)
            if isinstance(y, str):
                axes.set_title(titles[name])
                axes.sharey(all_axes[0])
                figure.claim(str(name), axes)
            if factor == 100:
                axes.set_ylim(-3, 103)
            if pd.api.types.is_integer_dtype(table[x[0]]):
                axes.xaxis.set_major_locator(MaxNLocator(7, integer=True))
            if finish:
                finish(axes, panel)
        keys = {name: Line2D([], [], color=colours[name], marker=markers[name], markersize=3.5) for name in series}
        add_legend(figure, {_named(name, table): key for name, key in keys.items()})
    return figure


def log_ticks(axes: Axes, values: pd.Series) -> None:
    """A logarithmic axis that can hold 0, with ticks at measured values."""
    axes.set_xscale("symlog", linthresh=1, linscale=0.3)
    axes.set_xlim(0.8 * values.min() or -0.2, 1.2 * values.max())
    ticks = spread(axes, sorted(set(values)), 0.05 + 0.035 * len(f"{values.max():,}"))
    axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    axes.set_xticks([], minor=True)


def spread(axes: Axes, values: Sequence[float], least: float) -> list[float]:
    """Those of the rising x values that stand `least` of the axis apart, from the last one back."""
    places = axes.xaxis.get_transform().transform(np.array([*axes.get_xlim(), *values], dtype=float))
    kept: list[tuple[float, float]] = []
    for value, place in zip(values[::-1], places[:1:-1] / (places[1] - places[0]), strict=True):
        if not kept or kept[-1][1] - place >= least:
            kept.append((value, place))
    return [value for value, _ in reversed(kept)]


def _named(name: object, table: pd.DataFrame) -> str:
    own = table[table.layout == name] if "layout" in table and "input" in table else ()
    return full_name(str(name), own) if len(own) else str(name)
