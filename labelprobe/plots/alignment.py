"""The shifted-loss alignment (the paper's Fig. 11), drawn from real tokens."""

from typing import Any

import pandas as pd
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle

from labelprobe.plots.style import (
    MONO,
    ROLE_COLOURS,
    WIDEST,
    Figure,
    add_legend,
    by_layout,
    full_name,
    inches,
    plain,
    styled,
    wrapped,
)
from labelprobe.plots.tokens import token_text

LONGEST_STRETCH = 10  # Tokens of one role and field that are drawn; the rest become an ellipsis.
MOST_LINES = 4
TOKEN_SIZE, NAME, LINE = 8, 0.26, 0.56  # Points; then the inches that a name and a line of tokens take.
SEEN = "#0072B2"
Box = dict[str, Any]


def plot_alignment(stacked: pd.DataFrame) -> Figure:
    """The axes' units are inches."""
    tables = by_layout(stacked)
    lines = {name: _lines(_boxes(table), WIDEST - 0.6) for name, table in tables.items()}
    width = 0.1 + max(7.2, *(sum(box["width"] for box in line) for own in lines.values() for line in own))
    tall = sum(NAME + LINE * len(own) for own in lines.values())
    with styled(
        width + 0.15, tall + 0.35, "What does the read position see, and what is it trained to give?"
    ) as figure:
        axes, top = figure.add_subplot(), 0.0
        axes.set(xlim=(-0.05, width - 0.05), ylim=(tall, 0))
        axes.set_axis_off()
        for name, own in lines.items():
            axes.text(0, top + 0.14, wrapped(full_name(name, tables[name]), width - 0.2, 1), va="center")
            for at, line in enumerate(own):
                _draw_line(axes, top + NAME + LINE * at, line)
            figure.claim(name, axes, (top, top := top + NAME + LINE * len(own)))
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
        if sum(own["width"] for own in lines[-1]) + box["width"] > room:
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
        discarded += [middle] * (not read)
        left += box["width"]
        seen = left if box["visible"] else seen
    axes.plot(discarded, [top + 0.13] * len(discarded), "x", markersize=3, color="grey")
    if seen:
        axes.plot([0.02, seen - 0.02], [top + 0.51] * 2, color=SEEN, linewidth=2)
