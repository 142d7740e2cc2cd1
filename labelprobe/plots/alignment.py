"""The paper's Fig. 11: what the read position sees and is trained to give, and the loss of each token of a reply."""

from itertools import groupby
from typing import Any, Unpack

import pandas as pd
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle

from labelprobe.pages.text import ROLE_COLOURS, token_text
from labelprobe.plots.style import (
    MONO,
    SIZE,
    Canvas,
    Figure,
    PlotOptions,
    by_layout,
    full_name,
    height,
    inches,
    plain,
    wrapped,
)

LONGEST_STRETCH = 10  # Tokens of one role and field that are drawn; the rest become an ellipsis. A reply is whole.
MOST_LINES, MOST_REPLY_LINES = 4, 10  # At the page's width.
TOKEN_SIZE = 8  # Points.
LINE, LOSS, STACK = 0.56, 0.34, 0.55  # Inches for a line of tokens, for their losses, and for the name of a stack.
SEEN, LOSS_COLOUR = "#0072B2", "#555555"
Box = dict[str, Any]
Line = list[Box]


def plot_alignment(stacked: pd.DataFrame, **options: Unpack[PlotOptions]) -> Figure:
    """The axes' units are inches. All losses share one scale."""
    canvas, tables = Canvas(**options), by_layout(stacked)
    indent = STACK if "stack" in stacked and stacked["stack"].notna().any() else 0
    lines = {name: _lines(_boxes(table), canvas.room - 0.4 - indent) for name, table in tables.items()}
    longest = max(sum(box["width"] for box in line) for drawn in lines.values() for line in drawn)
    width = max(min(7.3, canvas.room - 0.15), longest + indent + 0.1)
    names = {name: wrapped(full_name(name, rows) + _label_share(rows), width - 0.2) for name, rows in tables.items()}
    tall = sum(height(names[name]) + 0.1 + sum(map(_height, drawn)) for name, drawn in lines.items())
    most_loss = stacked.loss.max() if "loss" in stacked and stacked.loss.notna().any() else None
    with canvas.open(width + 0.15, tall + 0.35, "What does the read position see, and what is it trained to give?"):
        axes, top = canvas.axes(), 0.0
        axes.set(xlim=(-0.05 - indent, width - 0.05 - indent), ylim=(tall, 0))
        axes.set_axis_off()
        for name, drawn in lines.items():
            start, top = top, top + height(names[name]) + 0.1
            axes.text(-indent, top - 0.03, names[name], va="bottom")
            for before, line in zip([None, *drawn], drawn, strict=False):
                top += _height(line)
                _draw_line(axes, top - LINE, line, most_loss or 1)
                if line[0]["stack"] and (before is None or before[0]["stack"] != line[0]["stack"]):
                    axes.text(-indent, top - LINE + 0.34, line[0]["stack"], va="center", color=LOSS_COLOUR)
            canvas.claim(name, axes, (start, top))
        canvas.legend(_keys(set(stacked.role), most_loss))
    return canvas.figure


def _keys(roles: set[str], most_loss: float | None) -> dict[str, Any]:
    keys: dict[str, Any] = {
        role: Patch(facecolor=colour, edgecolor="grey") for role, colour in ROLE_COLOURS.items() if role in roles
    }
    keys["read position"] = Patch(facecolor="none", edgecolor="black", linewidth=2)
    keys["visible to it"] = Line2D([], [], color=SEEN, linewidth=2)
    keys["output discarded"] = Line2D([], [], color="grey", marker="x", markersize=4, linestyle="")
    return keys if most_loss is None else keys | {"the token's loss (nats)": Patch(color=LOSS_COLOUR)}


def _label_share(tokens: pd.DataFrame) -> str:
    if "loss" not in tokens or not tokens.loss.sum():
        return ""
    losses = tokens.loss.dropna()
    of_label = losses[tokens.role == "label"]
    share = of_label.sum() / losses.sum()
    return f". The label is {len(of_label)} of this reply's {len(losses)} tokens, and has {share:.1%} of its loss"


def _boxes(table: pd.DataFrame) -> list[Box]:
    defaults = {"target": "", "field": "", "stack": "", "supervised": False, "loss": float("nan")}
    tokens: list[Any] = [
        defaults | {name: cell for name, cell in row.items() if pd.notna(cell)} for row in table.to_dict("records")
    ]
    boxes: list[Box] = []
    for _, group in groupby(tokens, lambda token: (token["role"], token["field"], token["stack"])):
        stretch = list(group)
        if len(stretch) > LONGEST_STRETCH + 1 and not stretch[0]["supervised"]:
            half = LONGEST_STRETCH // 2
            stretch[half:-half] = [{**stretch[half], "token": "…", "written": "…", "target": ""}]
        boxes += stretch
    pooled = len({box["target"] for box in boxes}) <= 2 and sum(box["read"] for box in boxes) > 2
    pooled &= all(box["read"] for box in boxes if box["stack"] != "source")
    for box in boxes:
        named = box["read"] and box["target"] != "" and (not pooled or box is boxes[-1])
        box["text"] = plain(token_text(box), 16)
        box["arrow"] = f"↑{wrapped(box['target'], 2.2, 1)}" if named else ""
        box["nats"] = "" if pd.isna(box["loss"]) else f"{box['loss']:.1f}"
        texts = inches(box["text"], TOKEN_SIZE, MONO), inches(box["arrow"]), inches(box["nats"], TOKEN_SIZE)
        box["width"] = 0.07 + max(texts)
    return boxes


def _lines(boxes: list[Box], room: float) -> list[Line]:
    """Each stack begins a line, and so does a reply. Of too many lines, those in the middle are left out."""
    lines: list[Line] = []
    for (_, is_reply), group in groupby(boxes, lambda box: (box["stack"], box["supervised"] and not box["stack"])):
        part: list[Line] = [[]]
        for box in group:
            if part[-1] and sum(placed["width"] for placed in part[-1]) + box["width"] > room - 0.25:
                part.append([])
            part[-1].append(box)
        is_reply |= part[-1][-1]["supervised"]
        half = round((MOST_REPLY_LINES if is_reply else MOST_LINES) / 2 * (2 if room < 5 else 1))
        if len(part) > 2 * half:
            gap = {"text": "…", "arrow": "", "nats": "", "width": 0.25}
            part[half - 1].append(part[half][0] | gap)
            del part[half:-half]
        lines += part
    return lines


def _height(line: Line) -> float:
    return LINE + LOSS if any(box["nats"] for box in line) else LINE


def _draw_line(axes: Axes, top: float, boxes: Line, most_loss: float) -> None:
    fonts, left, seen, discarded = [MONO, *rcParams["font.family"]], 0.0, 0.0, []
    small = rcParams["font.size"] * TOKEN_SIZE / SIZE
    centred: Any = {"ha": "center", "va": "center", "in_layout": False}
    for box in boxes:
        middle, read = left + box["width"] / 2, box["read"]
        edge: Any = (
            {"edgecolor": "black", "linewidth": 1.8, "zorder": 2} if read else {"edgecolor": "grey", "linewidth": 0.4}
        )
        axes.add_artist(Rectangle((left, top + 0.2), box["width"], 0.26, facecolor=ROLE_COLOURS[box["role"]], **edge))
        axes.text(middle, top + 0.34, box["text"], fontsize=small, family=fonts, **centred)
        bar = LOSS * box["loss"] / most_loss if box["nats"] else 0
        if box["nats"]:
            axes.add_artist(Rectangle((middle - 0.05, top + 0.19), 0.1, -bar, color=LOSS_COLOUR, linewidth=0))
            axes.text(middle, top + 0.11 - bar, box["nats"], fontsize=small, color=LOSS_COLOUR, **centred)
        if box["arrow"]:
            axes.text(middle, top + 0.1 - (min(bar + 0.16, LOSS + 0.14) if box["nats"] else 0), box["arrow"], **centred)
        if not (read or box["target"] or box["nats"] or box["stack"] == "source"):
            discarded.append(middle)
        left += box["width"]
        seen = left if box["visible"] else seen
    axes.plot(discarded, [top + 0.13] * len(discarded), "x", markersize=3, color="grey")
    if seen:
        axes.plot([0.02, seen - 0.02], [top + 0.51] * 2, color=SEEN, linewidth=2)
