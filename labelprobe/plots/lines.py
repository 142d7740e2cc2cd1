"""Small multiples of lines with bands, which most figures along an axis are made of."""

from collections.abc import Callable, Mapping
from itertools import cycle

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from labelprobe.plots.colours import SERIES_COLOURS
from labelprobe.plots.style import Figure, grid, grid_shape, plain, styled

MARKERS = "osD^v<>Px"


def line_panels(
    table: pd.DataFrame,
    title: str,
    x: tuple[str, str],
    y: str | Mapping[str, str],
    finish: Callable[[Axes, pd.DataFrame], None] | None = None,
) -> Figure:
    """A panel for each `panel`, and in it a line for each `series`: `value`, from `low` to `high`.

    `x` is a column and its label. `y` labels a common scale, or gives each panel a label and a scale of its own.
    A label that holds `%` shows fractions as percentages.
    """
    panels = dict(list(table.groupby("panel", sort=False)))
    styles = dict(zip(table.series.unique(), zip(cycle(SERIES_COLOURS), cycle(MARKERS)), strict=False))
    rows, columns = shape = grid_shape(len(panels), 4)
    legend_columns = max(1, min(len(styles), 90 // max(len(plain(name, 48)) + 6 for name in styles)))
    height = 2.5 * rows + 0.5 + 0.2 * -(-len(styles) // legend_columns)
    with styled(max(7.5, min(3.4 * columns + 0.5, 11)), height, title) as figure:
        handles, all_axes = {}, grid(figure, len(panels), shape)
        for at, (axes, (name, panel)) in enumerate(zip(all_axes, panels.items(), strict=True)):
            label = y if isinstance(y, str) else y[str(name)]
            factor = 100 if "%" in label else 1
            for series, line in panel.sort_values(x[0], kind="stable").groupby("series", sort=False):
                (colour, marker), along = styles[series], line[x[0]].astype(float)
                (handles[series],) = axes.plot(along, factor * line.value, color=colour, marker=marker, markersize=3.5)
                axes.fill_between(along, factor * line.low, factor * line.high, color=colour, alpha=0.15, linewidth=0)
            axes.set(xlabel=x[1], ylabel="" if isinstance(y, str) and at % columns else label)
            if isinstance(y, str):
                axes.set_title(plain(name, 40))
                axes.sharey(all_axes[0])
            if factor == 100:
                axes.set_ylim(-3, 103)
            if pd.api.types.is_integer_dtype(table[x[0]]):
                axes.xaxis.set_major_locator(MaxNLocator(7, integer=True))
            if finish:
                finish(axes, panel)
        names = [name for name in styles if name in handles]
        labels = [plain(name, 48) for name in names]
        figure.legend([handles[name] for name in names], labels, loc="outside lower center", ncols=legend_columns)
    return figure


def log_ticks(axes: Axes, values: pd.Series) -> None:
    """A logarithmic axis that can hold 0, with ticks at measured values."""
    ticks = sorted(set(values))
    ticks = ticks[::-1][:: -(-len(ticks) // 7)]
    axes.set_xscale("symlog", linthresh=1, linscale=0.3)
    axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    axes.set_xticks([], minor=True)
    axes.set_xlim(0.8 * values.min() or -0.2, 1.2 * values.max())
