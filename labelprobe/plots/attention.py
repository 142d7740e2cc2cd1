"""Where the read position attends: by layer and head, and by field."""

from typing import Unpack

import pandas as pd
import seaborn as sns
from matplotlib.patches import Patch

from labelprobe.pages.text import ROLE_COLOURS
from labelprobe.plots.style import (
    VERDICT_COLOURS,
    Canvas,
    Figure,
    PlotOptions,
    by_layout,
    height,
    inches,
    layer_map,
    not_blank,
    panel_titles,
    spaced_ticks,
    tallest,
    wrapped,
)

SHARES = {"attention": "trained", "pretrained": "before training", "uniform": "uniform"}
SHARE_COLOURS = {"trained": VERDICT_COLOURS["safe"], "before training": "#56B4E9", "uniform": "#BBBBBB"}
TARGETS = {"label": "the label", "reply": "the reasoning", "text": "the text"}
KINDS = {"self": "self-attention", "cross": "cross-attention"}
BEFORE = "before training"


def plot_attention(stacked: pd.DataFrame, **options: Unpack[PlotOptions]) -> Figure:
    """A heat map for each layout in which a label, or reasoning before one, is in sight; with none, of the text.

    A single layout gets the model before training beside it.
    """
    seen = stacked[stacked.uniform > 0]
    telling = seen[seen.role.isin(["label", "reply"])]
    tables = by_layout(telling if len(telling) else seen[seen.role == "text"] if "text" in set(seen.role) else seen)
    roles = [role for role in TARGETS if any(role in set(rows.role) for rows in tables.values())] or ["text"]
    target = " or ".join(TARGETS[role] for role in roles)
    maps = {name: shares.groupby(["layer", "head"])[list(SHARES)].sum(min_count=1) for name, shares in tables.items()}
    kinds = {name: KINDS.get(rows.kind.iloc[0]) for name, rows in tables.items() if "kind" in rows}
    if len(maps) == 1 and (only := next(iter(maps.values()))).pretrained.notna().all():
        maps[BEFORE], tables[BEFORE] = only.assign(attention=only.pretrained), pd.DataFrame()
    canvas = Canvas(**options)
    margin = 0.3 if canvas.is_narrow else 1.3
    rows, columns = shape = canvas.shape(len(maps), 1.8, margin)
    side = canvas.panel_width(columns, 2.3 if columns > 2 else 2.9, margin)
    titles = panel_titles(tables, side - 0.45)
    for name, shares in maps.items():
        means = f"mean {shares.attention.mean():.1%}, uniform {shares.uniform.mean():.1%}"
        titles[name] = "\n".join(filter(None, [titles[name], kinds.get(name), wrapped(means, side - 0.1)]))
    dark = "#3A1500" if roles[0] == "label" else "#00304D"
    colours = sns.blend_palette(["white", ROLE_COLOURS[roles[0]], dark], as_cmap=True)
    size = max(side * columns + margin, 6), (side - 0.25 + tallest(titles)) * rows + (0.6 if canvas.is_narrow else 0)
    with canvas.open(*size, f"How much of the read position's attention falls on {target}?"):
        panels = canvas.grid(len(maps), shape)
        for at, (axes, (name, shares)) in enumerate(zip(panels, maps.items(), strict=True)):
            by_head = 100 * shares.attention.unstack("head")
            mesh = layer_map(axes, by_head, colours, (0, 100))
            spaced_ticks(axes.xaxis, list(by_head.columns), 6)
            axes.set(title=titles[name], xlabel="head", ylabel="" if at % columns else "layer")
            canvas.claim(name, axes)
        canvas.colorbar(mesh, panels, f"attention to {target} (%)" if len(roles) == 1 else "attention (%)")
    return canvas.figure


def plot_fields(stacked: pd.DataFrame, **options: Unpack[PlotOptions]) -> Figure:
    """A panel for each layout, and in it each field's share beside the pretrained and the uniform one."""
    fields = sorted(stacked.field[stacked.uniform > 0].unique(), key=lambda field: field.startswith("("))
    labels, tables = [wrapped(field, 1.6, 2) for field in fields], not_blank(by_layout(stacked), "attention")
    kinds = [name for name in SHARES if stacked[name].notna().any()]
    canvas, margin = Canvas(**options), max(map(inches, labels)) + 0.3
    rows, columns = shape = canvas.shape(len(tables), 2.2, margin, most=3)
    titles = panel_titles(tables, canvas.panel_width(columns, 3, margin) - 0.5)
    tall = len(fields) * max(0.4, max(map(height, labels)) + 0.1) + tallest(titles) + 0.7
    with canvas.open(max(3 * columns + margin, 6), tall * rows, "Which field does the read position attend to?"):
        for at, (axes, (name, shares)) in enumerate(zip(canvas.grid(len(tables), shape), tables.items(), strict=True)):
            long = shares.melt("field", kinds).assign(
                value=lambda t: 100 * t.value, kind=lambda t: t.variable.map(SHARES)
            )
            look = {"palette": SHARE_COLOURS, "saturation": 1, "errorbar": None, "legend": False}
            sns.barplot(long, x="value", y="field", hue="kind", order=fields, ax=axes, **look)
            axes.set_yticks(range(len(fields)), [""] * len(fields) if at % columns else labels)
            axes.set(xlim=(0, 100), xlabel="share of attention (%)", ylabel="", title=titles[name])
            canvas.claim(name, axes)
        canvas.legend({SHARES[name]: Patch(color=SHARE_COLOURS[SHARES[name]]) for name in kinds})
    return canvas.figure
