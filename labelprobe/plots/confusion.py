"""Confusion matrices (the paper's Fig. 12), and their multi-label counterpart."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from labelprobe.plots.style import Figure, by_layout, grid, grid_shape, plain, styled

MOST_COUNTED, MOST_NAMED, MOST_DRAWN = 12, 30, 200


def plot_confusion(stacked: pd.DataFrame) -> Figure:
    multi_label = "class" in stacked
    if not multi_label and stacked.gold.dtype != "category":  # As when read back from CSV.
        kind = pd.CategoricalDtype(pd.concat([stacked.gold, stacked.predicted]).astype(str).unique())
        stacked = stacked.assign(**{name: stacked[name].astype(str).astype(kind) for name in ("gold", "predicted")})
    tables = by_layout(stacked)
    first = next(iter(tables.values()))
    classes = list(first["class"] if multi_label else first.gold.cat.categories)[:MOST_DRAWN]
    rows, columns = shape = grid_shape(len(tables), 5 if len(classes) <= MOST_COUNTED else 3)
    side = float(np.clip(0.22 * len(classes), 2.0 if columns > 1 else 3.2, 4.0))
    longest = 40 if multi_label else 22
    margin = 0.7 + 0.07 * min(longest, max(map(len, classes)))
    title = "How often is each class predicted?" if multi_label else "Do predictions collapse onto a few classes?"
    with styled(side * columns + margin + 0.7, (side + 0.25) * rows + (1 if multi_label else margin), title) as figure:
        panels = grid(figure, len(tables), shape)
        labels = [plain(name, longest) for name in classes]
        for at, (axes, (name, table)) in enumerate(zip(panels, tables.items(), strict=True)):
            left, bottom = at % columns == 0, at + columns >= len(tables)
            (_shares if multi_label else _matrix)(axes, table)
            axes.set_title(plain(name))
            if len(classes) <= MOST_NAMED:
                axes.set_yticks(range(len(classes)), labels if left else [""] * len(classes))
                if not multi_label:
                    axes.set_xticks(range(len(classes)), labels if bottom else [""] * len(classes), rotation=90)
            axes.set_ylabel(("class" if multi_label else "gold") if left else "")
            axes.set_xlabel(("share of texts (%)" if multi_label else "predicted") if bottom else "")
        if multi_label:
            widest = max(axes.get_xlim()[1] for axes in panels)
            for axes in panels:
                axes.set_xlim(0, widest)
            figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
        else:
            figure.colorbar(panels[0].images[0], ax=panels, shrink=0.7, pad=0.02, label="share of the gold class")
    return figure


def _matrix(axes: Axes, table: pd.DataFrame) -> None:
    classes = len(table.gold.cat.categories)
    # Beyond what pixels can show, neighbouring classes are drawn as one.
    merged = -(-classes // MOST_DRAWN)
    counts = np.zeros((-(-classes // merged),) * 2, dtype=int)
    np.add.at(counts, (table.gold.cat.codes // merged, table.predicted.cat.codes // merged), table.texts)
    shares = counts / counts.sum(axis=1, keepdims=True).clip(1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, extent=(-0.5, classes - 0.5, classes - 0.5, -0.5))
    axes.spines[:].set_visible(True)
    if classes <= MOST_COUNTED:
        for row, column in zip(*counts.nonzero(), strict=True):
            colour = "white" if shares[row, column] > 0.55 else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, fontsize=7.5)


def _shares(axes: Axes, table: pd.DataFrame) -> None:
    places = np.arange(len(table))
    axes.barh(places - 0.2, 100 * table.gold_share, 0.4, color="#999999", label="gold")
    axes.barh(places + 0.2, 100 * table.predicted_share, 0.4, color="#0072B2", label="predicted")
    axes.invert_yaxis()
