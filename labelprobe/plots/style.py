"""The look that all figures share."""

import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from io import BytesIO
from typing import Any

import matplotlib as mpl
from matplotlib import figure, font_manager
from matplotlib.axes import Axes

CJK_FONTS = (
    "Noto Sans CJK SC",
    "Noto Sans CJK JP",
    "PingFang SC",
    "Microsoft YaHei",
    "SimHei",
    "WenQuanYi Zen Hei",
)


class Figure(figure.Figure):
    """A Matplotlib figure that shows itself in a notebook without pyplot."""

    def png(self, dpi: int = 130) -> bytes:
        buffer = BytesIO()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            self.savefig(buffer, format="png", dpi=dpi)
        return buffer.getvalue()

    def _repr_png_(self) -> bytes:
        return self.png(dpi=90)


@contextmanager
def styled(width: float, height: float, title: str) -> Iterator[Figure]:
    """A new figure whose title is the question that it answers."""
    settings: Any = {
        "font.family": ["DejaVu Sans", *_cjk_fonts()],
        "font.size": 9,
        "axes.titlesize": 9.5,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
        "text.usetex": False,
        "text.parse_math": True,
    }
    with mpl.rc_context(settings):
        new = Figure(figsize=(width, height), layout="constrained")
        new.suptitle(title, x=0.01, ha="left", fontsize=11.5)
        yield new


def grid_shape(panels: int, most_columns: int = 5) -> tuple[int, int]:
    rows = -(-panels // most_columns)
    return rows, -(-panels // rows)


def grid(new: Figure, panels: int, shape: tuple[int, int]) -> list[Axes]:
    return [new.add_subplot(*shape, at + 1) for at in range(panels)]


def plain(text: object, most: int = 32) -> str:
    """A user's text as a label: shortened in the middle, on one line, and never read as mathematics."""
    line = re.sub(r"[\x00-\x1f\x7f]", " ", str(text).replace("\n", "↵"))
    if len(line) > most:
        line = f"{line[: most // 2]}…{line[-(most // 2 - 1) :]}"
    if re.search("[\u3400-\u9fff]", line) and not _cjk_fonts():
        _say_no_cjk_font()
    return line.replace("$", r"\$")


@cache
def _cjk_fonts() -> list[str]:
    installed = set(font_manager.get_font_names())
    return [name for name in CJK_FONTS if name in installed][:1]


@cache
def _say_no_cjk_font() -> None:
    logging.getLogger("labelprobe").warning(
        "Chinese text in figures needs a CJK font. Install Noto Sans CJK (on Debian, fonts-noto-cjk), "
        "delete Matplotlib's font cache, and run `labelprobe report`."
    )
