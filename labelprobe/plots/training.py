"""Convergence (the paper's Fig. 8), data scale (Fig. 9), and the effects of reliability and repair."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from labelprobe.plots.colours import VERDICT_COLOURS
from labelprobe.plots.lines import line_panels, log_ticks
from labelprobe.plots.style import Figure, plain, styled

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
            axes.annotate("excl", (1, excl), (0, -10), xycoords=axes.get_yaxis_transform(), textcoords="offset points")
        for point in panel.itertuples():
            text, place = f"r = {point.reliability:g}", (point.leak_bits, 100 * point.value)
            rise = -13 if point.value > 0.1 else 6
            axes.annotate(text, place, (0, rise), textcoords="offset points", fontsize=8, ha="right")
        axes.margins(x=0.12)

    lines = table.assign(panel=table.series, series="score with no label shown")
    return line_panels(lines, "How much leak is too much?", ("leak_bits", "leak (bits)"), "macro-F1 (%)", finish)


def plot_repair(table: pd.DataFrame) -> Figure:
    with styled(8.5, 1.3 + 0.3 * len(table), "What repairs the leak?") as figure:
        axes = figure.add_subplot()
        places = [at + 0.5 * (at // 2) for at in range(len(table))]
        axes.barh(places, 100 * table.value, 0.85, color=[VERDICT_COLOURS[verdict] for verdict in table.verdict])
        axes.hlines(places, 100 * table.low, 100 * table.high, color="black")
        names = [row.layout if row.stage == "before" else row.change for row in table.itertuples()]
        axes.set_yticks(places, [plain(name, 40) for name in names])
        for place, value in zip(places, table.value, strict=True):
            axes.text(108, place, f"{100 * value:.1f}", ha="right", va="center")
        axes.set(xlim=(0, 100), xlabel="macro-F1 (%) with no label shown")
        axes.invert_yaxis()
        handles = [Patch(color=VERDICT_COLOURS[v], label=f"verdict: {v}") for v in table.verdict.unique()]
        figure.legend(handles=handles, loc="outside lower center", ncols=3)
    return figure


def _with_band(table: pd.DataFrame) -> pd.DataFrame:
    sd = table.sd.astype(float).fillna(0)
    return table.assign(low=table.value - sd, high=table.value + sd)
