"""The look that all figures share: colours, labels that fit, heat maps and lines with bands."""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, lru_cache
from io import BytesIO
from itertools import cycle
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib import figure, font_manager
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path
from matplotlib.ticker import MaxNLocator

from labelprobe.notices import Notice, log

VERDICT_COLOURS = {"safe": "#0072B2", "suspect": "#CC79A7", "mismatch": "#E69F00", "leak": "#D55E00"}
SERIES_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")

CJK_FONTS = (
    "Noto Sans CJK SC",
    "Noto Sans CJK JP",
    "PingFang SC",
    "Microsoft YaHei",
    "SimHei",
    "WenQuanYi Zen Hei",
)
SIZE, TITLE_SIZE = 9, 9.5
SANS, MONO = "DejaVu Sans", "DejaVu Sans Mono"
SLACK = 1.06  # On a grid of pixels, letters come out a little wider than their outlines.

WIDEST = 11  # Inches: the width of the page.
NARROW = 4.4  # Inches: what a phone shows whole, with text of 10 pixels.
HEADING_SIZE = 11.5

MOST_AS_SHAPES = 400  # Cells. More are stored as pixels in SVG and PDF.

MARKERS = "osD^v<>PX"


def plain(text: object, most: int = 32) -> str:
    """On one line, and shortened in the middle to `most` characters."""
    return _inert(_shortened(_one_line(text), most))


def wrapped(text: object, room: float, most_lines: int = 3, size: float = SIZE) -> str:
    """In lines of at most `room` inches. What needs more than `most_lines` loses its middle."""
    whole = _one_line(text)
    most = min(len(whole), int(most_lines * room * 300 / size))
    while len(lines := _lines(_shortened(whole, most), room, size)) > most_lines:
        most = min(most - 1, int(0.93 * most))
    return _inert("\n".join(lines))


def inches(label: str, size: float = SIZE, font: str = SANS) -> float:
    """The width of its longest line."""
    return size * max(sum(_letter_inches(c, font) for c in line) for line in label.replace(r"\$", "$").split("\n"))


def height(label: str, size: float = SIZE) -> float:
    """In inches. A CJK font's lines are the taller."""
    return (label.count("\n") + 1) * size * (1.5 if re.search("[\u2e80-\uffff]", label) else 1.25) / 72


@cache
def cjk_fonts() -> list[str]:
    installed = set(font_manager.get_font_names())
    return [name for name in CJK_FONTS if name in installed][:1]


def _lines(text: str, room: float, size: float) -> list[str]:
    """Broken after a space, a hyphen or an underscore, or else anywhere."""
    lines = [""]
    for word in re.findall(r"[^ _-]*[ _-]|[^ _-]+", text):
        for piece in [word] if inches(word.rstrip(), size) <= room else word:
            if lines[-1] and inches((lines[-1] + piece).rstrip(), size) > room:
                lines.append("")
            lines[-1] += piece
    return [line.rstrip() for line in lines]


@lru_cache(maxsize=20_000)
def _letter_inches(letter: str, font: str) -> float:
    """At a size of one point. It is measured between two bars, since a space has no outline."""
    properties = FontProperties(family=[font, SANS, *cjk_fonts()], size=100)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        wide, bare = (
            text_to_path.get_text_width_height_descent(s, properties, False)[0] for s in (f"|{letter}|", "||")
        )
    return SLACK * (wide - bare) / 100 / 72


def _one_line(text: object) -> str:
    line = re.sub(r"[\x00-\x1f\x7f]", " ", str(text).replace("\n", "↵"))
    if re.search("[\u3400-\u9fff]", line) and not cjk_fonts():
        _say_no_cjk_font()
    return line


def _shortened(line: str, most: int) -> str:
    return line if len(line) <= most else f"{line[: most // 2]}…{line[len(line) - (most - 1) // 2 :]}"


def _inert(line: str) -> str:
    return line.replace("$", r"\$")


@cache
def _say_no_cjk_font() -> None:
    log.warning(Notice("no-cjk-font"))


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


def heat_map(axes: Axes, values: pd.DataFrame, colours: Any, scale: tuple[float, float], **options: Any) -> Any:
    """Without ticks or a colour bar. Returns what a colour bar is made from."""
    look = {"cmap": colours, "vmin": scale[0], "vmax": scale[1], "rasterized": values.size > MOST_AS_SHAPES}
    sns.heatmap(values.astype(float), ax=axes, cbar=False, xticklabels=False, yticklabels=False, **look, **options)
    axes.spines[:].set_visible(True)
    return axes.collections[0]


def layer_map(axes: Axes, values: pd.DataFrame, colours: Any, scale: tuple[float, float]) -> Any:
    """A row for each layer, from the bottom up. A model that mixes kinds of layer may skip numbers."""
    mesh = heat_map(axes, values, colours, scale)
    axes.invert_yaxis()
    spaced_ticks(axes.yaxis, [int(layer) for layer in values.index], 6)
    return mesh


def line_panels(
    table: pd.DataFrame,
    title: str,
    x: tuple[str, str],
    y: str | Mapping[str, str],
    finish: Callable[[Axes, pd.DataFrame], None] | None = None,
    above: float = 0.0,
) -> Figure:
    """A panel for each `panel`, and in it a line for each `series`: `value`, from `low` to `high`.

    `x` is a column and its label. `y` labels a common scale, or gives each panel a label and a scale of its own.
    A label that holds `%` shows fractions as percentages. `above` is room in inches for what `finish` puts there.
    """
    panels, series = dict(list(table.groupby("panel", sort=False))), table.series.unique()
    colours, markers = (dict(zip(series, cycle(looks), strict=False)) for looks in (SERIES_COLOURS, MARKERS))
    rows, columns = shape = grid_shape(len(panels), 4)
    width = max(7.5, min(3.4 * columns + 0.5, WIDEST))
    titles = {name: wrapped(_named(name, table), (width - 0.5) / columns - 0.55, 4, TITLE_SIZE) for name in panels}
    with styled(width, (2.5 + above + tallest(titles) * isinstance(y, str)) * rows, title) as figure:
        all_axes = grid(figure, len(panels), shape)
        for at, (axes, (name, panel)) in enumerate(zip(all_axes, panels.items(), strict=True)):
            label = y if isinstance(y, str) else y[str(name)]
            factor = 100 if "%" in label else 1
            lines = panel.sort_values(x[0], kind="stable", ignore_index=True)
            lines = lines.assign(along=lines[x[0]].astype(float), value=factor * lines.value)
            look = {"palette": colours, "markers": markers, "dashes": False, "markersize": 3.5, "markeredgewidth": 0}
            by = {"x": "along", "y": "value", "hue": "series", "style": "series"}
            sns.lineplot(lines, **by, **look, estimator=None, legend=False, ax=axes)
            for line_name, line in lines.groupby("series", sort=False):
                band = factor * line.low, factor * line.high
                axes.fill_between(line.along, *band, color=colours[line_name], alpha=0.15, linewidth=0)
            axes.set(xlabel=x[1], ylabel="" if isinstance(y, str) and at % columns else label)
            if isinstance(y, str):
                axes.set_title(titles[name])
                axes.sharey(all_axes[0])
                figure.claim(str(name), axes)
            if factor == 100:
                axes.set_ylim(-3, 103)
            if pd.api.types.is_integer_dtype(table[x[0]]):
                axes.xaxis.set_major_locator(MaxNLocator(7, integer=True))
            if finish:
                finish(axes, panel)
        keys = {name: Line2D([], [], color=colours[name], marker=markers[name], markersize=3.5) for name in series}
        add_legend(figure, {_named(name, table): key for name, key in keys.items()})
    return figure


def log_ticks(axes: Axes, values: pd.Series) -> None:
    """A logarithmic axis that can hold 0, with ticks at measured values."""
    axes.set_xscale("symlog", linthresh=1, linscale=0.3)
    axes.set_xlim(0.8 * values.min() or -0.2, 1.2 * values.max())
    ticks = spread(axes, sorted(set(values)), 0.05 + 0.035 * len(f"{values.max():,}"))
    axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    axes.set_xticks([], minor=True)


def spread(axes: Axes, values: Sequence[float], least: float) -> list[float]:
    """Those of the rising x values that stand `least` of the axis apart, from the last one back."""
    places = axes.xaxis.get_transform().transform(np.array([*axes.get_xlim(), *values], dtype=float))
    kept: list[tuple[float, float]] = []
    for value, place in zip(values[::-1], places[:1:-1] / (places[1] - places[0]), strict=True):
        if not kept or kept[-1][1] - place >= least:
            kept.append((value, place))
    return [value for value, _ in reversed(kept)]


def _named(name: object, table: pd.DataFrame) -> str:
    rows = table[table.layout == name] if "layout" in table and "input" in table else ()
    return full_name(str(name), rows) if len(rows) else str(name)
