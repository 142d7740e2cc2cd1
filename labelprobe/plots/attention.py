"""Attention to the label, by layer and head."""

import pandas as pd
import seaborn as sns
from matplotlib.ticker import MaxNLocator

from labelprobe.plots.colours import ROLE_COLOURS
from labelprobe.plots.style import Figure, by_layout, grid, grid_shape, plain, styled


def plot_attention(stacked: pd.DataFrame) -> Figure:
    """A heat map for each layout; a single layout gets the model before training beside it.

    Where no layout shows a label, it is attention to the text.
    """
    tables = by_layout(stacked)
    role = "label" if any((table.role == "label").any() for table in tables.values()) else "text"
    rows = {name: table[table.role == role] for name, table in tables.items() if (table.role == role).any()}
    maps = {name: table.assign(share=table.attention) for name, table in rows.items()}
    if len(maps) == 1 and stacked.pretrained.notna().all():
        (only,) = rows.values()
        maps["before training"] = only.assign(share=only.pretrained)
    height, columns = shape = grid_shape(len(maps))
    colours = sns.blend_palette(
        ["white", ROLE_COLOURS[role], "#3A1500" if role == "label" else "#00304D"], as_cmap=True
    )
    title = f"How much of the read position's attention falls on the {role}?"
    with styled(max(2.2 * columns + 1.2, 7.5), (2.1 if columns > 2 else 2.8) * height + 0.5, title) as figure:
        panels = grid(figure, len(maps), shape)
        for at, (axes, (name, table)) in enumerate(zip(panels, maps.items(), strict=True)):
            by_head = 100 * table.pivot(index="layer", columns="head", values="share")
            image = axes.imshow(by_head, cmap=colours, vmin=0, vmax=100, origin="lower", aspect="auto")
            axes.set_title(f"{plain(name)}\nmean {table.share.mean():.1%}, uniform {table.uniform.mean():.1%}")
            axes.set(xlabel="head", ylabel="" if at % columns else "layer")
            axes.spines[:].set_visible(True)
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_locator(MaxNLocator(6, integer=True))
        figure.colorbar(image, ax=panels, shrink=0.8, pad=0.02, label=f"attention to the {role} (%)")
    return figure
