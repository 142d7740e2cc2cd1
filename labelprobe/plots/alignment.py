"""The shifted-loss alignment (the paper's Fig. 11), drawn from real tokens."""

from itertools import pairwise
from typing import Any
from unicodedata import east_asian_width

import pandas as pd
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle

from labelprobe.plots.colours import ROLE_COLOURS
from labelprobe.plots.style import Figure, by_layout, plain, styled

LONGEST_STRETCH = 10  # Tokens of one role that are drawn; the rest become an ellipsis.
INCHES_PER_CHARACTER = 0.066
SEEN = "#0072B2"


def plot_alignment(stacked: pd.DataFrame) -> Figure:
    tables = by_layout(stacked)
    rows = [_boxes(table) for table in tables.values()]
    span = max(100, *(sum(box["width"] for box in boxes) for boxes in rows))
    title = "What does the read position see, and what is it trained to give?"
    with styled(INCHES_PER_CHARACTER * span + 0.3, 1.1 + 0.78 * len(rows), title) as figure:
        axes = figure.add_subplot()
        axes.set(xlim=(-0.5, span + 5), ylim=(len(rows) - 0.3, -0.45))
        axes.set_axis_off()
        for at, (name, boxes) in enumerate(zip(tables, rows, strict=True)):
            _draw_row(axes, at, name, boxes)
        roles = {role for table in tables.values() for role in table.role}
        handles: list[Any] = [
            Patch(facecolor=colour, edgecolor="grey", label=role)
            for role, colour in ROLE_COLOURS.items()
            if role in roles
        ]
        handles += [
            Patch(facecolor="none", edgecolor="black", linewidth=2, label="read position"),
            Line2D([], [], color=SEEN, linewidth=2, label="visible to it"),
            Line2D([], [], color="grey", marker="x", markersize=4, linestyle="", label="output discarded"),
        ]
        figure.legend(handles=handles, loc="outside lower left", ncols=5)
    return figure


def _boxes(table: pd.DataFrame) -> list[dict[str, Any]]:
    boxes: list[dict[str, Any]] = []
    for _, stretch in table.groupby((table.role != table.role.shift()).cumsum()):
        tokens: list[Any] = stretch.to_dict("records")
        if len(tokens) > LONGEST_STRETCH + 1:
            half = LONGEST_STRETCH // 2
            tokens[half:-half] = [{**tokens[half], "token": "…", "target": ""}]
        boxes += tokens
    for box in boxes:
        box["text"] = plain(box["token"].strip(" ") or "␣", 16)
        box["width"] = 1.6 + _width(box["text"])
    for box, following in pairwise(boxes):
        if following["read"] and following["target"] != box["target"]:  # Keep neighbouring targets apart.
            box["width"] = max(box["width"], 2.5 + 1.2 * _width(box["target"]))
    return boxes


def _width(text: str) -> float:
    return sum(1.75 if east_asian_width(letter) in "WF" else 1 for letter in text)


def _draw_row(axes: Axes, row: int, name: str, boxes: list[dict[str, Any]]) -> None:
    axes.text(0, row - 0.27, plain(name, 60), va="center", fontsize=9)
    pooled = len({box["target"] for box in boxes}) <= 2 and all(box["read"] for box in boxes)
    fonts = ["DejaVu Sans Mono", *rcParams["font.family"]]
    left = seen = written = 0.0
    for box in boxes:
        middle, read = left + box["width"] / 2, box["read"]
        edge: Any = (
            {"edgecolor": "black", "linewidth": 1.8, "zorder": 2} if read else {"edgecolor": "grey", "linewidth": 0.4}
        )
        axes.add_patch(Rectangle((left, row + 0.12), box["width"], 0.34, facecolor=ROLE_COLOURS[box["role"]], **edge))
        axes.text(middle, row + 0.3, box["text"], ha="center", va="center", fontsize=7, family=fonts)
        if not read and middle > written:
            axes.plot(middle, row + 0.02, marker="x", markersize=3, color="grey")
        elif box["target"] and (not pooled or box is boxes[-1]):
            target = f"↑{plain(box['target'], 24)}"
            axes.text(left, row - 0.02, target, va="center", fontsize=8.5, zorder=4)
            written = left + 1.2 * _width(target)
        left += box["width"]
        seen = left if box["visible"] else seen
    axes.plot([0.2, seen - 0.2], [row + 0.53] * 2, color=SEEN, linewidth=2)
