"""The deeper probes. Each table has a `layout` column, so that a run stands beside its controls."""

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes

from labelprobe.plots.colours import ROLE_COLOURS
from labelprobe.plots.lines import line_panels, log_ticks
from labelprobe.plots.style import Figure, by_layout, grid, grid_shape, panel_titles, styled, tallest


def plot_attribution(table: pd.DataFrame) -> Figure:
    shares = table[(table.measure == "share") & (table.role != "special")]
    layouts, roles = by_layout(shares), [role for role in ROLE_COLOURS if role in set(shares.role)]
    rows, columns = shape = grid_shape(len(layouts), 4)
    titles = panel_titles(layouts, 2.1)
    size = max(7.5, 2.5 * columns + 0.9), (1 + 0.25 * len(roles) + tallest(titles)) * rows
    with styled(*size, "What does the prediction rest on?") as figure:
        for at, (axes, (name, own)) in enumerate(zip(grid(figure, len(layouts), shape), layouts.items(), strict=True)):
            look = {"palette": ROLE_COLOURS, "saturation": 1, "edgecolor": "grey", "errorbar": None, "legend": False}
            sns.barplot(
                own.assign(value=100 * own.value), x="value", y="role", hue="role", order=roles, ax=axes, **look
            )
            axes.hlines([roles.index(role) for role in own.role], 100 * own.low, 100 * own.high, color="black")
            axes.set_yticks(range(len(roles)), [""] * len(roles) if at % columns else roles)
            failed = f"\n{own.incomplete.max()} of {own.texts.max()} texts incomplete" if own.incomplete.any() else ""
            axes.set(xlim=(0, 100), ylim=(len(roles) - 0.4, -0.6), xlabel="share of attribution (%)", ylabel="")
            axes.set_title(titles[name] + failed)
            figure.claim(name, axes)
    return figure


def plot_logit_lens(table: pd.DataFrame) -> Figure:
    lines = table[table.measure == "accuracy"].assign(panel=lambda own: own.layout, series=lambda own: own.shown)
    return line_panels(lines, "When is the answer formed?", ("layer", "layers applied"), "right class on top (%)")


def plot_ablation(table: pd.DataFrame) -> Figure:
    effects = table[table.measure == "label effect"]
    intact = effects[effects.chosen == "none"]
    lines = pd.concat([intact.assign(chosen="top"), intact.assign(chosen="random"), effects[effects.chosen != "none"]])

    def finish(axes: Axes, panel: pd.DataFrame) -> None:
        axes.axhline(0, color="grey", linewidth=0.6)
        log_ticks(axes, panel["count"])

    lines = lines.assign(panel=lines.layout, series=lines.chosen + " heads")
    y = "effect of the label (log-odds)"
    return line_panels(lines, "Which heads carry the label?", ("count", "heads ablated"), y, finish)


def plot_knockout(table: pd.DataFrame) -> Figure:
    def finish(axes: Axes, panel: pd.DataFrame) -> None:
        last = panel.from_layer.max()
        ticks = np.arange(last, -1, -int(np.ceil((last + 1) / 13)))
        axes.set_xticks(ticks, ["none", *map(str, ticks[1:])])

    lines = table[table.measure == "swap_follow"].assign(series=lambda own: own.layout, panel="")
    x = "from_layer", "first layer in which attention to the label is blocked"
    return line_panels(lines, "Is attention to the label the cause?", x, "swap follow (%)", finish)


def plot_linear_probe(table: pd.DataFrame) -> Figure:
    before = table[table.model == "pretrained"].drop_duplicates(["site", "layer"]).assign(layout="pretrained")
    before = before.assign(input="the model before training") if "input" in before else before
    lines = pd.concat([table[table.model == "trained"], before])
    lines = lines.assign(panel=lines.site.replace("text", "mean over the text"), series=lines.layout)
    return line_panels(lines, "Is the text still understood?", ("layer", "layers applied"), "probe accuracy (%)")


def plot_onset(table: pd.DataFrame) -> Figure:
    labels = {
        "accuracy": "accuracy with no label (%)",
        "swap_follow": "swap follow (%)",
        "label attention": "attention to the label (%)",
    }
    lines = table.assign(panel=table.measure, series=table.layout)
    title = "When does the shortcut set in?"
    return line_panels(lines, title, ("step", "step"), labels, lambda axes, panel: log_ticks(axes, panel.step))
