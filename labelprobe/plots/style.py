"""The look that all figures share."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from io import BytesIO
from typing import Any

import matplotlib as mpl
import pandas as pd
from matplotlib import figure
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import PdfPages

from labelprobe.plots.text import SANS, SIZE, TITLE_SIZE, cjk_fonts, height, inches, wrapped

WIDEST = 11  # Inches: the width of the page.
NARROW = 4.4  # Inches: what a phone shows whole, with text of 10 pixels.
HEADING_SIZE = 11.5


class Figure(figure.Figure):
    """A Matplotlib figure that shows itself in a notebook without pyplot."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._claims: list[tuple[str, Axes, tuple[float, float] | None]] = []

    def claim(self, layout: str, axes: Axes, between: tuple[float, float] | None = None) -> None:
        """Say that these axes are a layout's; or the figure's whole width, `between` two of their y values."""
        self._claims.append((layout, axes, between))

    def parts(self) -> list[tuple[str, float, float, float, float]]:
        """Each claim as last drawn: its layout, then left, top, width and height as percentages of the figure."""
        parts = []
        for layout, axes, between in self._claims:
            left, low, right, high = axes.get_position().extents
            if between:
                ends = (axes.transData - self.transFigure).transform([(0, y) for y in between])[:, 1]
                left, low, right, high = 0, min(ends), 1, max(ends)
            x, y, wide, tall = (round(100 * float(share), 1) for share in (left, 1 - high, right - left, high - low))
            parts.append((layout, x, y, wide, tall))
        return parts

    def savefig(self, fname: Any, **options: Any) -> None:
        """As Matplotlib's, which reads the fonts' settings only when it writes, and so needs ours again."""
        # PdfPages embeds its fonts when it is closed, and the text must be encoded for the type that holds then.
        with nullcontext() if isinstance(fname, PdfPages) else _settings():
            super().savefig(fname, **options)

    def file(self, form: str, dpi: int = 130) -> bytes:
        """The figure as PNG, SVG or PDF. It holds no date, so the same figure gives the same bytes."""
        buffer, undated = BytesIO(), {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            self.savefig(buffer, format=form, dpi=dpi, metadata=undated.get(form))
        return buffer.getvalue()

    def png(self, dpi: int = 130) -> bytes:
        return self.file("png", dpi)

    def _repr_png_(self) -> bytes:
        return self.png(dpi=90)


@contextmanager
def styled(width: float, tall: float, title: str) -> Iterator[Figure]:
    """A new figure whose title is the question that it answers. The title and the legend add to its height."""
    with _settings(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        title = wrapped(title, width - 0.3, size=HEADING_SIZE)
        new = Figure(figsize=(width, tall + height(title, HEADING_SIZE)), layout="constrained")
        new.suptitle(title, x=0.01, ha="left", fontsize=HEADING_SIZE)
        yield new


def add_legend(new: Figure, handles: Mapping[str, Any]) -> None:
    """Under the figure, in as many columns as fit."""
    room = new.get_figwidth() - 0.3
    labels = [wrapped(name, room - 0.6, 2) for name in handles]
    widths = [inches(label) + 0.55 for label in labels]
    columns = len(labels) if sum(widths) <= room else max(1, int(room / max(widths)))
    rows = -(-len(labels) // columns)
    new.set_figheight(new.get_figheight() + rows * (max(map(height, labels)) + 0.06))
    new.legend(
        list(handles.values()), labels, loc="outside lower center", ncols=-(-len(labels) // rows), columnspacing=1.2
    )


def _settings() -> AbstractContextManager[None]:
    settings: Any = {
        "font.family": [SANS, *cjk_fonts()],
        "font.size": SIZE,
        "axes.titlesize": TITLE_SIZE,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
        "text.usetex": False,
        "text.parse_math": True,
        "pdf.fonttype": 42,  # Publishers refuse the default Type 3 fonts.
        "ps.fonttype": 42,
        "svg.hashsalt": "labelprobe",
    }
    return mpl.rc_context(settings)


def by_layout(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    return {str(name): rows for name, rows in table.groupby("layout", sort=False)}


def full_name(layout: str, rows: pd.DataFrame) -> str:
    """A layout's name, with its plain words if the table has them as `input`."""
    return f"{layout}: {rows.input.iloc[0]}" if "input" in rows else layout


def panel_titles(tables: Mapping[str, pd.DataFrame], room: float) -> dict[str, str]:
    return {name: wrapped(full_name(name, rows), room, 4, TITLE_SIZE) for name, rows in tables.items()}


def tallest(titles: Mapping[str, str]) -> float:
    return max(height(title, TITLE_SIZE) for title in titles.values())


def grid_shape(panels: int, most_columns: int = 5) -> tuple[int, int]:
    rows = -(-panels // most_columns)
    return rows, -(-panels // rows)


def grid(new: Figure, panels: int, shape: tuple[int, int]) -> list[Axes]:
    return [new.add_subplot(*shape, at + 1) for at in range(panels)]


def spaced_ticks(axis: Any, labels: Sequence[object], most: int) -> None:
    """Name some of a heat map's rows or columns, at even steps."""
    places = range(0, len(labels), -(-len(labels) // most))
    axis.set_ticks([at + 0.5 for at in places], [str(labels[at]) for at in places], rotation=0)
