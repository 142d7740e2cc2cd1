"""Activation patching: the residual stream by role, each head and MLP, and whole paths."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from labelprobe.plots.colours import ROLE_COLOURS
from labelprobe.plots.style import Figure, by_layout, plain, styled

PATHS = {
    "label": "the whole label",
    "all heads": "all heads",
    "embedding and MLPs": "embedding + MLPs",
    "direct path": "embedding alone",
}


def plot_patching(table: pd.DataFrame) -> Figure:
    """All layouts share each scale, so that a control with nothing to show stays blank."""
    layouts = by_layout(table)
    parts = table.part.isin(["head", "mlp"])
    whole, single = (max(1.0, rows.value.abs().max()) for rows in (table[~parts], table[parts]))
    with styled(11, 1.2 + 2.4 * len(layouts), "Where does the label enter the read position?") as figure:
        rows: Any = figure.subplots(len(layouts), 3, squeeze=False, width_ratios=[3, 4, 2.2])
        for (stream, heads, paths), (name, own) in zip(rows, layouts.items(), strict=True):
            residual = own[own.part == "residual"].pivot(index="layer", columns="role", values="value")
            residual = residual[[role for role in ROLE_COLOURS if role in residual]]
            stream_image = _heat(stream, residual, whole, f"{plain(name, 24)}: residual stream", "layers applied")
            stream.set_xticks(range(residual.shape[1]), residual.columns)

            by_head = own[own.part == "head"].pivot(index="layer", columns="head", values="value")
            count = by_head.shape[1]
            by_head[count] = own[own.part == "mlp"].set_index("layer").value
            head_image = _heat(heads, by_head, single, "heads and MLP at the read position", "layer")
            ticks = range(0, count - count // 13, -(-count // 12))
            heads.set_xticks([*ticks, count], [*map(str, ticks), "MLP"])
            heads.axvline(count - 0.5, color="black", linewidth=0.8)

            totals = own[own.layer.isna()].set_index("part").loc[list(PATHS)]
            paths.barh(list(PATHS.values()), totals.value, color=ROLE_COLOURS["label"])
            paths.hlines(range(len(PATHS)), totals.low, totals.high, color="black")
            paths.set(xlim=(min(0, table[table.layer.isna()].low.min()), 1.15 * whole), title="paths")
            paths.invert_yaxis()
        rows[-1, 2].set_xlabel("effect (log-odds)")
        for image, column in ((stream_image, 0), (head_image, 1)):
            bar = {"location": "bottom", "aspect": 30, "pad": 0.02, "label": "effect (log-odds)"}
            figure.colorbar(image, ax=list(rows[:, column]), **bar)  # type: ignore[arg-type]
    return figure


def _heat(axes: Axes, values: pd.DataFrame, scale: float, title: str, ylabel: str) -> Any:
    axes.set(title=title, ylabel=ylabel)
    axes.yaxis.set_major_locator(MaxNLocator(7, integer=True))
    axes.spines[:].set_visible(True)
    return axes.imshow(values.astype(float), cmap="RdBu_r", vmin=-scale, vmax=scale, origin="lower", aspect="auto")
