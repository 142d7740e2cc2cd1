"""Activation patching: the residual stream by role, each head and MLP, and whole paths."""

from typing import Any

import pandas as pd
import seaborn as sns

from labelprobe.plots.colours import ROLE_COLOURS
from labelprobe.plots.heat import layer_map
from labelprobe.plots.style import WIDEST, Figure, by_layout, panel_titles, styled, tallest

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
    titles = panel_titles(layouts, 2.5)
    tall = 0.9 + (2.6 + tallest(titles)) * len(layouts)
    with styled(WIDEST, tall, "Where does the label enter the read position?") as figure:
        rows: Any = figure.subplots(len(layouts), 3, squeeze=False, width_ratios=[3, 4, 2.2])
        for (stream, heads, paths), (name, own) in zip(rows, layouts.items(), strict=True):
            residual = own[own.part == "residual"].pivot(index="layer", columns="role", values="value")
            residual = residual[[role for role in ROLE_COLOURS if role in residual]]
            stream_image = layer_map(stream, residual, "RdBu_r", (-whole, whole))
            stream.set(title=f"{titles[name]}\nresidual stream", xlabel="", ylabel="layers applied")
            places = [at + 0.5 for at in range(residual.shape[1])]
            stream.set_xticks(
                places, residual.columns, rotation=90 * (residual.shape[1] > 4 or "instruction" in residual)
            )

            by_head = own[own.part == "head"].pivot(index="layer", columns="head", values="value")
            count = by_head.shape[1]
            by_head[count] = own[own.part == "mlp"].set_index("layer").value
            head_image = layer_map(heads, by_head, "RdBu_r", (-single, single))
            heads.set(title="heads and MLP at the read position", xlabel="", ylabel="layer")
            ticks = range(0, count - count // 9, -(-count // 12))
            heads.set_xticks([at + 0.5 for at in (*ticks, count)], [*map(str, ticks), "MLP"])
            heads.axvline(count, color="black", linewidth=0.8)

            totals = own[own.layer.isna()].set_index("part").loc[list(PATHS)]
            look = {"color": ROLE_COLOURS["label"], "saturation": 1, "errorbar": None}
            sns.barplot(x=totals.value.tolist(), y=list(PATHS.values()), ax=paths, **look)
            paths.hlines(range(len(PATHS)), totals.low, totals.high, color="black")
            paths.set(xlim=(min(0, table[table.layer.isna()].low.min()), 1.15 * whole), title="paths")
            paths.locator_params(axis="x", nbins=4)
            for axes in (stream, heads, paths):
                figure.claim(name, axes)
        rows[-1, 2].set_xlabel("effect (log-odds)")
        for image, column in ((stream_image, 0), (head_image, 1)):
            bar = {"location": "bottom", "aspect": 30, "pad": 0.02, "label": "effect (log-odds)"}
            figure.colorbar(image, ax=list(rows[:, column]), **bar)  # type: ignore[arg-type]
    return figure
