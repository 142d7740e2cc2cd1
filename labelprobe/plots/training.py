"""Convergence (the paper's Fig. 8), data scale (Fig. 9), and the effects of reliability and repair."""

import pandas as pd
from matplotlib.axes import Axes

from labelprobe.plots.lines import line_panels, log_ticks, spread
from labelprobe.plots.scores import bars_figure, label_scores, row_labels, verdict_bars
from labelprobe.plots.style import Figure, add_legend, full_name

CURVE_LABELS = {
    "validation_macro_f1": "validation macro-F1 (%)",
    "validation_loss": "validation loss",
    "gradient_norm": "gradient norm",
}


def plot_convergence(table: pd.DataFrame) -> Figure:
    lines = _with_band(table).assign(panel=table.measure)
    return line_panels(lines, "How does training converge?", ("epoch", "epoch"), CURVE_LABELS)


def plot_scale(table: pd.DataFrame) -> Figure:
    return line_panels(
        _with_band(table).assign(panel=table.group),
        "How does the score grow with the training set?",
        ("train_rows", "training texts"),
        "macro-F1 (%)",
        lambda axes, panel: log_ticks(axes, panel.train_rows),
    )


def plot_reliability(table: pd.DataFrame) -> Figure:
    def finish(axes: Axes, panel: pd.DataFrame) -> None:
        if pd.notna(excl := 100 * panel.excl.iloc[0]):
            axes.axhline(excl, color="black", linestyle="--", linewidth=1)
            place = axes.get_yaxis_transform()
            axes.annotate("no label", (1, excl), (0, -11 if excl > 20 else 3), place, "offset points", ha="right")
        by_bits = dict(sorted(zip(panel.leak_bits, panel.reliability, strict=True)))
        ticks, top = spread(axes, list(by_bits), 0.17), axes.secondary_xaxis("top")
        top.set_xticks(ticks, [f"{by_bits[bits]:.3g}" for bits in ticks])
        top.set_xlabel("reliability r")

    lines = table.assign(panel=table.series, series="score with no label shown")
    return line_panels(lines, "How much leak is too much?", ("leak_bits", "leak (bits)"), "macro-F1 (%)", finish, 0.4)


def plot_repair(table: pd.DataFrame, narrow: bool = False) -> Figure:
    names = [
        full_name(row.layout, table[table.layout == row.layout]) if row.stage == "before" else f"repair: {row.change}"
        for row in table.itertuples()
    ]
    labels = row_labels(names, narrow)
    with bars_figure(labels, "What repairs the leak?", narrow) as figure:
        axes = figure.add_subplot()
        handles = verdict_bars(axes, labels, table.value, table.verdict, narrow)
        axes.hlines(range(len(table)), 100 * table.low, 100 * table.high, color="black")
        label_scores(axes, "macro-F1 (%) in use, with no label in the input", narrow)
        add_legend(figure, handles)
        for at, layout in enumerate(table.layout):
            figure.claim(layout, axes, (at - 0.5, at + 0.5))
            if at and at % 2 == 0:
                axes.axhline(at - 0.5, color="#CCCCCC", linewidth=0.8)
    return figure


def _with_band(table: pd.DataFrame) -> pd.DataFrame:
    sd = table.sd.astype(float).fillna(0)
    return table.assign(low=table.value - sd, high=table.value + sd)
