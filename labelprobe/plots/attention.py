"""Attention from the read position: by layer and head, and by field."""

import pandas as pd
import seaborn as sns
from matplotlib.patches import Patch

from labelprobe.plots.colours import ROLE_COLOURS, VERDICT_COLOURS
from labelprobe.plots.heat import layer_map
from labelprobe.plots.style import (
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

SHARES = {"attention": "trained", "pretrained": "before training", "uniform": "uniform"}
SHARE_COLOURS = {"trained": VERDICT_COLOURS["safe"], "before training": "#56B4E9", "uniform": "#BBBBBB"}


def plot_attention(stacked: pd.DataFrame) -> Figure:
    """A heat map for each layout; a single layout gets the model before training beside it.

    Where no layout shows a label, it is attention to the text.
    """
    role = "label" if (stacked.role == "label").any() else "text"
    tables = by_layout(stacked[stacked.role == role])
    maps = {name: own.groupby(["layer", "head"])[list(SHARES)].sum(min_count=1) for name, own in tables.items()}
    if len(maps) == 1 and (only := next(iter(maps.values()))).pretrained.notna().all():
        maps["before training"], tables["before training"] = only.assign(attention=only.pretrained), pd.DataFrame()
    rows, columns = shape = grid_shape(len(maps), 4)
    side = 2.3 if columns > 2 else 2.9
    titles, dark = panel_titles(tables, side - 0.45), "#3A1500" if role == "label" else "#00304D"
    colours = sns.blend_palette(["white", ROLE_COLOURS[role], dark], as_cmap=True)
    title = f"How much of the read position's attention falls on the {role}?"
    with styled(max(side * columns + 1.3, 6), (side - 0.1 + tallest(titles)) * rows, title) as figure:
        panels = grid(figure, len(maps), shape)
        for at, (axes, (name, own)) in enumerate(zip(panels, maps.items(), strict=True)):
            by_head = 100 * own.attention.unstack("head")
            mesh = layer_map(axes, by_head, colours, (0, 100))
            spaced_ticks(axes.xaxis, list(by_head.columns), 6)
            axes.set_title(f"{titles[name]}\nmean {own.attention.mean():.1%}, uniform {own.uniform.mean():.1%}")
            axes.set(xlabel="head", ylabel="" if at % columns else "layer")
            figure.claim(name, axes)
        figure.colorbar(mesh, ax=panels, shrink=0.8, pad=0.02, label=f"attention to the {role} (%)")
    return figure


def plot_fields(stacked: pd.DataFrame) -> Figure:
    """A panel for each layout, and in it each field's share beside the pretrained and the uniform one."""
    fields = sorted(stacked.field.unique(), key=lambda field: field.startswith("("))
    labels, tables = [wrapped(field, 1.6, 2) for field in fields], by_layout(stacked)
    kinds = [name for name in SHARES if stacked[name].notna().any()]
    rows, columns = shape = grid_shape(len(tables), 3)
    titles, margin = panel_titles(tables, 2.5), max(map(inches, labels)) + 0.3
    tall = len(fields) * max(0.4, max(map(height, labels)) + 0.1) + tallest(titles) + 0.7
    with styled(max(3 * columns + margin, 6), tall * rows, "Which field does the read position attend to?") as figure:
        for at, (axes, (name, own)) in enumerate(zip(grid(figure, len(tables), shape), tables.items(), strict=True)):
            long = own.melt("field", kinds).assign(value=lambda t: 100 * t.value, kind=lambda t: t.variable.map(SHARES))
            look = {"palette": SHARE_COLOURS, "saturation": 1, "errorbar": None, "legend": False}
            sns.barplot(long, x="value", y="field", hue="kind", order=fields, ax=axes, **look)
            axes.set_yticks(range(len(fields)), [""] * len(fields) if at % columns else labels)
            axes.set(xlim=(0, 100), xlabel="share of attention (%)", ylabel="", title=titles[name])
            figure.claim(name, axes)
        add_legend(figure, {SHARES[name]: Patch(color=SHARE_COLOURS[SHARES[name]]) for name in kinds})
    return figure
