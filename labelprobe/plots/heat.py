"""A heat map in a panel."""

from typing import Any

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes

from labelprobe.plots.style import spaced_ticks

MOST_AS_SHAPES = 400  # Cells. More are stored as pixels in SVG and PDF.


def heat_map(axes: Axes, values: pd.DataFrame, colours: Any, scale: tuple[float, float], **options: Any) -> Any:
    """Without ticks or a colour bar. Returns what a colour bar is made from."""
    look = {"cmap": colours, "vmin": scale[0], "vmax": scale[1], "rasterized": values.size > MOST_AS_SHAPES}
    sns.heatmap(values.astype(float), ax=axes, cbar=False, xticklabels=False, yticklabels=False, **look, **options)
    axes.spines[:].set_visible(True)
    return axes.collections[0]


def layer_map(axes: Axes, values: pd.DataFrame, colours: Any, scale: tuple[float, float]) -> Any:
    """A row for each layer, from the bottom up. A model that mixes kinds of layer may skip numbers."""
    mesh = heat_map(axes, values, colours, scale)
    axes.invert_yaxis()
    spaced_ticks(axes.yaxis, [int(layer) for layer in values.index], 6)
    return mesh
