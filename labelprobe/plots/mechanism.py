"""What the read position sees (the paper's Fig. 11), where it attends, and the deeper probes beside their controls."""

from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle

from labelprobe.pages.text import ROLE_COLOURS, token_text
from labelprobe.plots.style import (
    MONO,
    VERDICT_COLOURS,
    WIDEST,
    Figure,
    add_legend,
    by_layout,
    full_name,
    grid,
    grid_shape,
    height,
    inches,
    layer_map,
    line_panels,
    log_ticks,
    panel_titles,
    plain,
    spaced_ticks,
    styled,
    tallest,
    wrapped,
)

LONGEST_STRETCH = 10  # Tokens of one role and field that are drawn; the rest become an ellipsis.
MOST_LINES = 4
TOKEN_SIZE, NAME, LINE = 8, 0.26, 0.56  # Points; then the inches that a name and a line of tokens take.
SEEN = "#0072B2"
Box = dict[str, Any]

SHARES = {"attention": "trained", "pretrained": "before training", "uniform": "uniform"}
SHARE_COLOURS = {"trained": VERDICT_COLOURS["safe"], "before training": "#56B4E9", "uniform": "#BBBBBB"}


PATHS = {
    "label": "the whole label",
    "all heads": "all heads",
    "embedding and MLPs": "embedding + MLPs",
    "direct path": "embedding alone",
}


def plot_alignment(stacked: pd.DataFrame) -> Figure:
    """The axes' units are inches."""
    tables = by_layout(stacked)
    lines = {name: _lines(_boxes(table), WIDEST - 0.6) for name, table in tables.items()}
    width = 0.1 + max(7.2, *(sum(box["width"] for box in line) for drawn in lines.values() for line in drawn))
    tall = sum(NAME + LINE * len(drawn) for drawn in lines.values())
    with styled(
        width + 0.15, tall + 0.35, "What does the read position see, and what is it trained to give?"
    ) as figure:
        axes, top = figure.add_subplot(), 0.0
        axes.set(xlim=(-0.05, width - 0.05), ylim=(tall, 0))
        axes.set_axis_off()
        for name, drawn in lines.items():
            axes.text(0, top + 0.14, wrapped(full_name(name, tables[name]), width - 0.2, 1), va="center")
            for at, line in enumerate(drawn):
                _draw_line(axes, top + NAME + LINE * at, line)
            figure.claim(name, axes, (top, top := top + NAME + LINE * len(drawn)))
        roles = set(stacked.role)
        keys: dict[str, Any] = {
            role: Patch(facecolor=colour, edgecolor="grey") for role, colour in ROLE_COLOURS.items() if role in roles
        }
        keys["read position"] = Patch(facecolor="none", edgecolor="black", linewidth=2)
        keys["visible to it"] = Line2D([], [], color=SEEN, linewidth=2)
        keys["output discarded"] = Line2D([], [], color="grey", marker="x", markersize=4, linestyle="")
        add_legend(figure, keys)
    return figure


def _boxes(table: pd.DataFrame) -> list[Box]:
    boxes: list[Box] = []
    parts = table.role + table.field.fillna("") if "field" in table else table.role
    for _, stretch in table.fillna({"target": ""}).groupby((parts != parts.shift()).cumsum()):
        tokens: list[Any] = stretch.to_dict("records")
        if len(tokens) > LONGEST_STRETCH + 1:
            half = LONGEST_STRETCH // 2
            tokens[half:-half] = [{**tokens[half], "token": "…", "written": "…", "target": ""}]
        boxes += tokens
    pooled = len({box["target"] for box in boxes}) <= 2 and all(box["read"] for box in boxes)
    for box in boxes:
        named = box["target"] != "" and (not pooled or box is boxes[-1])
        box["text"] = plain(token_text(box), 16)
        box["arrow"] = f"↑{wrapped(box['target'], 2.2, 1)}" if named else ""
        box["width"] = 0.07 + max(inches(box["text"], TOKEN_SIZE, MONO), inches(box["arrow"]))
    return boxes


def _lines(boxes: list[Box], room: float) -> list[list[Box]]:
    lines: list[list[Box]] = [[]]
    for box in boxes:
        if sum(placed["width"] for placed in lines[-1]) + box["width"] > room:
            lines.append([])
        lines[-1].append(box)
    if len(lines) > MOST_LINES:
        half = MOST_LINES // 2
        lines[half - 1].append(lines[half][0] | {"text": "…", "arrow": "", "width": 0.25})
        del lines[half:-half]
    return lines


def _draw_line(axes: Axes, top: float, boxes: list[Box]) -> None:
    fonts, left, seen, discarded = [MONO, *rcParams["font.family"]], 0.0, 0.0, []
    for box in boxes:
        middle, read = left + box["width"] / 2, box["read"]
        edge: Any = (
            {"edgecolor": "black", "linewidth": 1.8, "zorder": 2} if read else {"edgecolor": "grey", "linewidth": 0.4}
        )
        axes.add_artist(Rectangle((left, top + 0.2), box["width"], 0.26, facecolor=ROLE_COLOURS[box["role"]], **edge))
        centred: Any = {"ha": "center", "va": "center", "in_layout": False}
        axes.text(middle, top + 0.34, box["text"], fontsize=TOKEN_SIZE, family=fonts, **centred)
        if box["arrow"]:
            axes.text(middle, top + 0.1, box["arrow"], **centred)
        if not read:
            discarded.append(middle)
        left += box["width"]
        seen = left if box["visible"] else seen
    axes.plot(discarded, [top + 0.13] * len(discarded), "x", markersize=3, color="grey")
    if seen:
        axes.plot([0.02, seen - 0.02], [top + 0.51] * 2, color=SEEN, linewidth=2)


def plot_attention(stacked: pd.DataFrame) -> Figure:
    """A heat map for each layout; a single layout gets the model before training beside it.

    Where no layout shows a label, it is attention to the text.
    """
    role = "label" if (stacked.role == "label").any() else "text"
    tables = by_layout(stacked[stacked.role == role])
    maps = {name: shares.groupby(["layer", "head"])[list(SHARES)].sum(min_count=1) for name, shares in tables.items()}
    if len(maps) == 1 and (only := next(iter(maps.values()))).pretrained.notna().all():
        maps["before training"], tables["before training"] = only.assign(attention=only.pretrained), pd.DataFrame()
    rows, columns = shape = grid_shape(len(maps), 4)
    side = 2.3 if columns > 2 else 2.9
    titles, dark = panel_titles(tables, side - 0.45), "#3A1500" if role == "label" else "#00304D"
    colours = sns.blend_palette(["white", ROLE_COLOURS[role], dark], as_cmap=True)
    title = f"How much of the read position's attention falls on the {role}?"
    with styled(max(side * columns + 1.3, 6), (side - 0.1 + tallest(titles)) * rows, title) as figure:
        panels = grid(figure, len(maps), shape)
        for at, (axes, (name, shares)) in enumerate(zip(panels, maps.items(), strict=True)):
            by_head = 100 * shares.attention.unstack("head")
            mesh = layer_map(axes, by_head, colours, (0, 100))
            spaced_ticks(axes.xaxis, list(by_head.columns), 6)
            axes.set_title(f"{titles[name]}\nmean {shares.attention.mean():.1%}, uniform {shares.uniform.mean():.1%}")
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
        for at, (axes, (name, shares)) in enumerate(zip(grid(figure, len(tables), shape), tables.items(), strict=True)):
            long = shares.melt("field", kinds).assign(
                value=lambda t: 100 * t.value, kind=lambda t: t.variable.map(SHARES)
            )
            look = {"palette": SHARE_COLOURS, "saturation": 1, "errorbar": None, "legend": False}
            sns.barplot(long, x="value", y="field", hue="kind", order=fields, ax=axes, **look)
            axes.set_yticks(range(len(fields)), [""] * len(fields) if at % columns else labels)
            axes.set(xlim=(0, 100), xlabel="share of attention (%)", ylabel="", title=titles[name])
            figure.claim(name, axes)
        add_legend(figure, {SHARES[name]: Patch(color=SHARE_COLOURS[SHARES[name]]) for name in kinds})
    return figure


def plot_attribution(table: pd.DataFrame) -> Figure:
    shares = table[(table.measure == "share") & (table.role != "special")]
    layouts, roles = by_layout(shares), [role for role in ROLE_COLOURS if role in set(shares.role)]
    rows, columns = shape = grid_shape(len(layouts), 4)
    titles = panel_titles(layouts, 2.1)
    size = max(7.5, 2.5 * columns + 0.9), (1 + 0.25 * len(roles) + tallest(titles)) * rows
    with styled(*size, "What does the prediction rest on?") as figure:
        for at, (axes, (name, by_role)) in enumerate(
            zip(grid(figure, len(layouts), shape), layouts.items(), strict=True)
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
            figure.claim(name, axes)
    return figure


def plot_logit_lens(table: pd.DataFrame) -> Figure:
    lines = table[table.measure == "accuracy"].assign(panel=lambda rows: rows.layout, series=lambda rows: rows.shown)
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

    lines = table[table.measure == "swap_follow"].assign(series=lambda rows: rows.layout, panel="")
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


def plot_patching(table: pd.DataFrame) -> Figure:
    """All layouts share each scale, so that a control with nothing to show stays blank."""
    layouts = by_layout(table)
    parts = table.part.isin(["head", "mlp"])
    whole, single = (max(1.0, rows.value.abs().max()) for rows in (table[~parts], table[parts]))
    titles = panel_titles(layouts, 2.5)
    tall = 0.9 + (2.6 + tallest(titles)) * len(layouts)
    with styled(WIDEST, tall, "Where does the label enter the read position?") as figure:
        rows: Any = figure.subplots(len(layouts), 3, squeeze=False, width_ratios=[3, 4, 2.2])
        for (stream, heads, paths), (name, effects) in zip(rows, layouts.items(), strict=True):
            residual = effects[effects.part == "residual"].pivot(index="layer", columns="role", values="value")
            residual = residual[[role for role in ROLE_COLOURS if role in residual]]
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
                figure.claim(name, axes)
        rows[-1, 2].set_xlabel("effect (log-odds)")
        for image, column in ((stream_image, 0), (head_image, 1)):
            bar = {"location": "bottom", "aspect": 30, "pad": 0.02, "label": "effect (log-odds)"}
            figure.colorbar(image, ax=list(rows[:, column]), **bar)  # type: ignore[arg-type]
    return figure
