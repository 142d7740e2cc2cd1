"""The deeper probes, beside their controls."""

from typing import Any, Unpack

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from labelprobe.pages.text import ROLE_COLOURS
from labelprobe.plots.style import (
    Canvas,
    Figure,
    PlotOptions,
    by_layout,
    layer_map,
    line_panels,
    log_ticks,
    not_blank,
    panel_titles,
    plain,
    tallest,
)

PATHS = {
    "label": "the whole label",
    "all heads": "all heads",
    "embedding and MLPs": "embedding + MLPs",
    "direct path": "embedding alone",
}
REASONINGS = {
    "gold": "gold reasoning: right",
    "generated": "own reasoning: final answer",
    "swapped": "another class's: follows it",
}
TASKS = {"copying": "trained model:\ncopying the label", "in-context": "pretrained model:\n{shots} demonstrations"}
SET_COLOURS = {"none": "#777777", "copying": "#D55E00", "induction": "#0072B2", "random": "#BBBBBB"}
HEAD_MARKS: dict[str, Any] = {
    "other": {"marker": ".", "color": "#999999", "markersize": 4},
    "copying": {"marker": "o", "color": SET_COLOURS["copying"], "markersize": 4},
    "induction": {"marker": "o", "color": SET_COLOURS["induction"], "markersize": 8, "fillstyle": "none"},
}


def plot_attribution(table: pd.DataFrame, **options: Unpack[PlotOptions]) -> Figure:
    shares = table[(table.measure == "share") & (table.role != "special")]
    layouts, roles = by_layout(shares), [role for role in ROLE_COLOURS if role in set(shares.role)]
    canvas = Canvas(**options)
    rows, columns = shape = canvas.shape(len(layouts), 2, 0.9)
    titles = panel_titles(layouts, canvas.panel_width(columns, 2.5, 0.9) - 0.4)
    size = max(7.5, 2.5 * columns + 0.9), (1 + 0.25 * len(roles) + tallest(titles)) * rows
    with canvas.open(*size, "What does the prediction rest on?"):
        for at, (axes, (name, by_role)) in enumerate(
            zip(canvas.grid(len(layouts), shape), layouts.items(), strict=True)
        ):
            look = {"palette": ROLE_COLOURS, "saturation": 1, "edgecolor": "grey", "errorbar": None, "legend": False}
            sns.barplot(
                by_role.assign(value=100 * by_role.value), x="value", y="role", hue="role", order=roles, ax=axes, **look
            )
            axes.hlines(
                [roles.index(role) for role in by_role.role], 100 * by_role.low, 100 * by_role.high, color="black"
            )
            axes.set_yticks(range(len(roles)), [""] * len(roles) if at % columns else roles)
            failed = (
                f"\n{by_role.incomplete.max()} of {by_role.texts.max()} texts incomplete"
                if by_role.incomplete.any()
                else ""
            )
            axes.set(xlim=(0, 100), ylim=(len(roles) - 0.4, -0.6), xlabel="share of attribution (%)", ylabel="")
            axes.set_title(titles[name] + failed)
            canvas.claim(name, axes)
    return canvas.figure


def plot_logit_lens(table: pd.DataFrame, **options: Unpack[PlotOptions]) -> Figure:
    lines = table[table.measure == "accuracy"].assign(panel=lambda rows: rows.layout, series=lambda rows: rows.shown)
    return line_panels(
        lines, "When is the answer formed?", ("layer", "layers applied"), "right class on top (%)", **options
    )


def plot_ablation(table: pd.DataFrame, **options: Unpack[PlotOptions]) -> Figure:
    effects = pd.concat(not_blank(by_layout(table[table.measure == "label effect"]), "value").values())
    intact = effects[effects.chosen == "none"]
    lines = pd.concat([intact.assign(chosen="top"), intact.assign(chosen="random"), effects[effects.chosen != "none"]])

    def finish(axes: Axes, panel: pd.DataFrame) -> None:
        axes.axhline(0, color="grey", linewidth=0.6)
        log_ticks(axes, panel["count"])

    lines = lines.assign(panel=lines.layout, series=lines.chosen + " heads")
    y = "effect of the label (log-odds)"
    return line_panels(lines, "Which heads carry the label?", ("count", "heads ablated"), y, finish, **options)


def plot_knockout(table: pd.DataFrame, **options: Unpack[PlotOptions]) -> Figure:
    def finish(axes: Axes, panel: pd.DataFrame) -> None:
        last = panel.from_layer.max()
        ticks = np.arange(last, -1, -int(np.ceil((last + 1) / 13)))
        axes.set_xticks(ticks, ["none", *map(str, ticks[1:])])

    lines = table[table.measure == "swap_follow"].assign(series=lambda rows: rows.layout, panel="")
    x = "from_layer", "first layer in which attention to the label is blocked"
    return line_panels(lines, "Is attention to the label the cause?", x, "swap follow (%)", finish, **options)


def plot_linear_probe(table: pd.DataFrame, **options: Unpack[PlotOptions]) -> Figure:
    before = table[table.model == "pretrained"].drop_duplicates(["site", "layer"]).assign(layout="pretrained")
    before = before.assign(input="the model before training") if "input" in before else before
    lines = pd.concat([table[table.model == "trained"], before])
    lines = lines.assign(panel=lines.site.replace("text", "mean over the text"), series=lines.layout)
    return line_panels(
        lines, "Is the text still understood?", ("layer", "layers applied"), "probe accuracy (%)", **options
    )


def plot_onset(table: pd.DataFrame, **options: Unpack[PlotOptions]) -> Figure:
    labels = {
        "accuracy": "accuracy with no label (%)",
        "swap_follow": "swap follow (%)",
        "label attention": "attention to the label (%)",
    }
    lines = table.assign(panel=table.measure, series=table.layout)
    title = "When does the shortcut set in?"
    return line_panels(
        lines, title, ("step", "step"), labels, lambda axes, panel: log_ticks(axes, panel.step), **options
    )


def plot_patching(table: pd.DataFrame, **options: Unpack[PlotOptions]) -> Figure:
    """All layouts share each scale. One in which nothing has any effect is left out."""
    canvas, layouts = Canvas(**options), not_blank(by_layout(table), "value")
    parts = table.part.isin(["head", "mlp"])
    whole, single = (max(1.0, rows.value.abs().max()) for rows in (table[~parts], table[parts]))
    titles = panel_titles(layouts, 2.5)
    shape, ratios = ((3 * len(layouts), 1), None) if canvas.room < 9 else ((len(layouts), 3), [3, 4, 2.2])
    tall = 0.9 + (2.6 if ratios else 2.1) * shape[0] + tallest(titles) * len(layouts)
    with canvas.open(canvas.room, tall, "Where does the label enter the read position?"):
        rows = np.reshape(np.array(canvas.grid(3 * len(layouts), shape, ratios)), (-1, 3))
        for (stream, heads, paths), (name, effects) in zip(rows, layouts.items(), strict=True):
            residual = effects[effects.part == "residual"].pivot(index="layer", columns="role", values="value")
            residual = residual[[role for role in ROLE_COLOURS if role in residual]]
            if "field" in effects:
                fields = effects[effects.part == "field"].pivot_table("value", "layer", "field", sort=False)
                residual = residual.join(fields.rename(columns=lambda field: f"{{{plain(field, 14)}}}"))
            stream_image = layer_map(stream, residual, "RdBu_r", (-whole, whole))
            stream.set(title=f"{titles[name]}\nresidual stream", xlabel="", ylabel="layers applied")
            places = [at + 0.5 for at in range(residual.shape[1])]
            stream.set_xticks(
                places, residual.columns, rotation=90 * (residual.shape[1] > 4 or "instruction" in residual)
            )

            by_head = effects[effects.part == "head"].pivot(index="layer", columns="head", values="value")
            count = by_head.shape[1]
            by_head[count] = effects[effects.part == "mlp"].set_index("layer").value
            head_image = layer_map(heads, by_head, "RdBu_r", (-single, single))
            heads.set(title="heads and MLP at the read position", xlabel="", ylabel="layer")
            ticks = range(0, count - count // 9, -(-count // 12))
            heads.set_xticks([at + 0.5 for at in (*ticks, count)], [*map(str, ticks), "MLP"])
            heads.axvline(count, color="black", linewidth=0.8)

            totals = effects[effects.layer.isna()].set_index("part").loc[list(PATHS)]
            look = {"color": ROLE_COLOURS["label"], "saturation": 1, "errorbar": None}
            sns.barplot(x=totals.value.tolist(), y=list(PATHS.values()), ax=paths, **look)
            paths.hlines(range(len(PATHS)), totals.low, totals.high, color="black")
            paths.set(xlim=(min(0, table[table.layer.isna()].low.min()), 1.15 * whole), title="paths")
            paths.locator_params(axis="x", nbins=4)
            for axes in (stream, heads, paths):
                canvas.claim(name, axes)
        rows[-1, 2].set_xlabel("effect (log-odds)")
        for image, column in ((stream_image, 0), (head_image, 1)):
            canvas.colorbar(image, [rows[-1, column]], "effect (log-odds)", location="bottom", aspect=30, shrink=1)
    return canvas.figure


def plot_commitment(table: pd.DataFrame, **options: Unpack[PlotOptions]) -> Figure:
    def finish(axes: Axes, panel: pd.DataFrame) -> None:
        axes.set_xticks(panel.kept.unique())

    lines = table.assign(panel=table.layout, series=table.reasoning.map(REASONINGS), kept=100 * table.kept)
    x = "kept", "reasoning kept (%)"
    return line_panels(lines, "Where in the reply is the class settled?", x, "texts (%)", finish, **options)


def plot_induction(table: pd.DataFrame, **options: Unpack[PlotOptions]) -> Figure:
    """For each layout, the heads' scores, and then each task's label effect with each set of heads ablated."""
    canvas, tasks = Canvas(**options), [task for task in TASKS if task in set(table.task)]
    copied = not_blank(by_layout(table[(table.task == "copying") & (table.measure == "label effect")]), "value")
    layouts, columns = by_layout(table[table.layout.isin(list(copied))]), 1 + len(tasks)
    shape = (columns * len(layouts), 1) if canvas.room < 3 * columns else (len(layouts), columns)
    titles = panel_titles(layouts, canvas.panel_width(shape[1], 3.6) - 0.5)
    tall = (2.1 if shape[1] == 1 else 2.7) * shape[0] + tallest(titles) * len(layouts)
    with canvas.open(3.6 * columns, tall, "Are the heads that copy the label those that learn in context?"):
        panels = iter(canvas.grid(columns * len(layouts), shape))
        for name, rows in layouts.items():
            canvas.claim(name, axes := next(panels))
            _draw_scores(axes, rows, titles[name])
            for task in tasks:
                canvas.claim(name, axes := next(panels))
                _draw_task(axes, rows[rows.task == task], TASKS[task])
        looks = {f"{chosen} heads": Line2D([], [], linestyle="", **look) for chosen, look in HEAD_MARKS.items()}
        canvas.legend(looks)
    return canvas.figure


def _draw_scores(axes: Axes, rows: pd.DataFrame, title: str) -> None:
    """After training against before it, or against the layer where the pretrained model is not at hand."""
    scores = rows[rows.measure == "induction score"].astype({"layer": int, "head": int})
    heads = scores.pivot(index=["layer", "head"], columns="model", values="value").reset_index()
    heads = heads.set_axis([f"{layer}.{head}" for layer, head in zip(heads.layer, heads["head"], strict=True)])
    x = "pretrained" if "pretrained" in heads else "layer"
    for chosen, look in HEAD_MARKS.items():
        names = heads.index if chosen == "other" else rows.heads[rows.chosen == chosen].iloc[0].split()
        axes.plot(heads[x][names], heads.trained[names], linestyle="", **look)
    overlap = rows[rows.measure == "overlap"].iloc[0]
    shared = f"{overlap.value:.0f} of {overlap['count']:.0f} in both sets; chance {overlap.chance:.2g}"
    axes.set(title=f"{title}\n{shared}", ylim=(-0.05, 1.05), ylabel="score after training", xlabel="layer")
    if x == "pretrained":
        axes.axline((0, 0), slope=1, color="grey", linewidth=0.6, zorder=0)
        axes.set(xlim=(-0.05, 1.05), xlabel="induction score before training")


def _draw_task(axes: Axes, rows: pd.DataFrame, title: str) -> None:
    if rows.empty:
        axes.set_axis_off()
        return
    effects = rows[rows.measure == "label effect"].set_index("chosen").loc[list(SET_COLOURS)]
    axes.barh(range(len(effects)), effects.value, color=list(SET_COLOURS.values()))
    axes.hlines(range(len(effects)), effects.low, effects.high, color="black")
    axes.axvline(0, color="grey", linewidth=0.6)
    axes.set_yticks(range(len(effects)), effects.index)
    axes.set(ylim=(len(effects) - 0.4, -0.6), ylabel="heads ablated", xlabel="effect of the label (log-odds)")
    axes.set_title(title.format(shots=int(effects.shots.iloc[0])))
