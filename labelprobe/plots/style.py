"""The look that all figures share."""

import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from io import BytesIO
from typing import Any

import matplotlib as mpl
import pandas as pd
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

    def file(self, form: str, dpi: int = 130) -> bytes:
        """The figure as PNG, SVG or PDF. It holds no date, so the same figure gives the same bytes."""
        buffer, undated = BytesIO(), {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
        with _settings(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            self.savefig(buffer, format=form, dpi=dpi, metadata=undated.get(form))
        return buffer.getvalue()

    def png(self, dpi: int = 130) -> bytes:
        return self.file("png", dpi)

    def _repr_png_(self) -> bytes:
        return self.png(dpi=90)


@contextmanager
def styled(width: float, height: float, title: str) -> Iterator[Figure]:
    """A new figure whose title is the question that it answers."""
    with _settings():
        new = Figure(figsize=(width, height), layout="constrained")
        new.suptitle(title, x=0.01, ha="left", fontsize=11.5)
        yield new


def _settings() -> AbstractContextManager[None]:
    settings: Any = {
        "font.family": ["DejaVu Sans", *cjk_fonts()],
        "font.size": 9,
        "axes.titlesize": 9.5,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
        "text.usetex": False,
        "text.parse_math": True,
        "pdf.fonttype": 42,  # Publishers refuse the default Type 3 fonts.
        "svg.hashsalt": "labelprobe",
    }
    return mpl.rc_context(settings)


def by_layout(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    return {str(name): rows for name, rows in table.groupby("layout", sort=False)}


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
    if re.search("[\u3400-\u9fff]", line) and not cjk_fonts():
        _say_no_cjk_font()
    return line.replace("$", r"\$")


@cache
def cjk_fonts() -> list[str]:
    installed = set(font_manager.get_font_names())
    return [name for name in CJK_FONTS if name in installed][:1]


@cache
def _say_no_cjk_font() -> None:
    logging.getLogger("labelprobe").warning(
        "Chinese text in figures needs a CJK font. Install Noto Sans CJK (on Debian, fonts-noto-cjk), "
        "delete Matplotlib's font cache, and run `labelprobe report`."
    )
