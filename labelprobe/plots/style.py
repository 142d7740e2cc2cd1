"""The look that all figures share: colours, labels that fit, heat maps and lines with bands."""

import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, lru_cache
from io import BytesIO
from itertools import cycle
from typing import Any, Literal, NamedTuple, TypedDict, Unpack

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
from matplotlib.transforms import offset_copy

from labelprobe.notices import Notice, log
from perturbations import InputError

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

HEADING_SIZE = 11.5
ROOMY_FROM = 6  # Inches. With less, what would stand side by side is stacked.
TICKS_ROOM = 0.6  # Inches that the ticks and the label of an axis take.

MOST_AS_SHAPES = 400  # Cells. More are stored as pixels in SVG and PDF.

MARKERS = "osD^v<>PX"


class Style(NamedTuple):
    """The most inches that a figure is wide, its text's size in points, and whether its question is its title."""

    width: float
    font_size: float
    titled: bool


STYLES = {
    "report": Style(11, SIZE, True),  # The width of the page.
    "paper": Style(3.25, 7, False),  # One of a page's two columns. The paper's caption stands for the title.
    "narrow": Style(4.4, SIZE, True),  # What a phone shows whole, with text of 10 pixels.
}


class PlotOptions(TypedDict, total=False):
    """What every `plot()` takes.

    Attributes:
        ax: Axes to draw in, whose figure is returned. For a plot of several panels, give one for each, or one to be
            divided among them.
        figsize: The new figure's width and height in inches. Panels and labels are arranged to fit.
        title: In place of the question that the figure answers. "" gives none.
        style: "paper" is 3.25 inches wide, with text of 7 points and no title, for a column of a paper.
    """

    ax: Axes | Sequence[Axes] | None
    figsize: tuple[float, float] | None
    title: str | None
    style: Literal["report", "paper", "narrow"]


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
    with _settings():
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

    def __init__(self, font_size: float = SIZE, **settings: Any) -> None:
        super().__init__(**settings)
        self._font_size = font_size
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
        with nullcontext() if isinstance(fname, PdfPages) else _settings(self._font_size):
            super().savefig(fname, **options)

    def file(self, form: str, dpi: int = 130) -> bytes:
        """The figure as PNG, SVG or PDF. It holds no date, so the same figure gives the same bytes."""
        buffer, undated = BytesIO(), {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
        self.savefig(buffer, format=form, dpi=dpi, metadata=undated.get(form))
        return buffer.getvalue()

    def freeze(self) -> None:
        """Lay the figure out now and for good, so that each of its files takes one drawing."""
        if engine := self.get_layout_engine():
            with _settings(self._font_size):
                engine.execute(self)
            self.set_layout_engine(None)

    def png(self, dpi: int = 130) -> bytes:
        return self.file("png", dpi)

    def _repr_png_(self) -> bytes:
        return self.png(dpi=90)


class Canvas:
    """Where one plot is drawn: a new figure, or the user's axes.

    A plot reckons in inches as if its text had `SIZE` points, and may be `room` wide. A style with smaller text
    shrinks it all alike.
    """

    figure: Figure

    def __init__(self, **options: Unpack[PlotOptions]) -> None:
        self._given, self._style = _checked(options)
        self._figsize, self._title = options.get("figsize"), options.get("title")
        self._scale = self._style.font_size / SIZE
        self._panels: list[Axes] = []
        if self._given:
            self.figure = self._given[0].get_figure(root=True)  # type: ignore[assignment]
            self.room = max(self._width_of(self._given[0]) + TICKS_ROOM, STYLES["paper"].width)
        else:
            self.room = (self._figsize[0] if self._figsize else self._style.width) / self._scale

    @property
    def is_narrow(self) -> bool:
        return self.room < ROOMY_FROM

    def shape(self, panels: int, least: float, margin: float = 0.5, most: int = 4) -> tuple[int, int]:
        """The rows and columns of an even grid whose panels are `least` wide or more, beside a `margin`."""
        rows = -(-panels // min(most, max(1, int((self.room - margin) / least))))
        return rows, -(-panels // rows)

    def panel_width(self, columns: int, wanted: float, margin: float = 0.5) -> float:
        """What each of so many panels in a row gets."""
        return max(1.0, min(wanted, (self.room - margin) / columns))

    @contextmanager
    def open(self, width: float, tall: float, question: str) -> Iterator[None]:
        """Draw within this. The title and the legend add to the height."""
        title = (question if self._style.titled else "") if self._title is None else self._title
        with _settings(self._style.font_size):
            if not self._given:
                self._new_figure(self.room if self._figsize or self.is_narrow else min(width, self.room), tall, title)
            yield
            if self._given:
                self._finish_given(title)
            elif self._figsize:
                self.figure.set_size_inches(*self._figsize)

    def axes(self) -> Axes:
        return self.grid(1, (1, 1))[0]

    def grid(self, panels: int, shape: tuple[int, int], width_ratios: Sequence[float] | None = None) -> list[Axes]:
        if len(self._given) == panels:
            self._panels = self._given
            return self._panels
        if not self._given:
            cells = self.figure.add_gridspec(*shape, width_ratios=width_ratios)
        elif len(self._given) == 1 and (place := self._given[0].get_subplotspec()):
            cells = place.subgridspec(*shape, width_ratios=width_ratios)  # type: ignore[assignment]
            self._given[0].remove()
        else:
            raise InputError(f"This figure has {panels} panels. As ax, give one for each, or one subplot for them all.")
        self._panels = [self.figure.add_subplot(cells[at]) for at in range(panels)]
        return self._panels

    def claim(self, layout: str, axes: Axes, between: tuple[float, float] | None = None) -> None:
        if not self._given:
            self.figure.claim(layout, axes, between)

    def colorbar(self, mesh: Any, panels: Iterable[Axes], label: str, **look: Any) -> None:
        """Beside the panels, or under them where room is short."""
        look = {"location": "bottom", "aspect": 30} if self.is_narrow else {"shrink": 0.8} | look
        self.figure.colorbar(mesh, ax=list(panels), pad=0.02, label=label, **look)

    def legend(self, handles: Mapping[str, Any]) -> None:
        """Under the plot, in as many columns as fit."""
        last = self._panels[-1]
        room = max(2, self._width_of(last)) if self._given else self.figure.get_figwidth() / self._scale - 0.3
        labels = [wrapped(name, room - 0.6, 2) for name in handles]
        widths = [inches(label) + 0.55 for label in labels]
        counts = range(1, len(labels) + 1)  # Matplotlib fills one column after another, as evenly as it can.
        columns = max([1, *(count for count in counts if sum(map(max, np.array_split(widths, count))) <= room)])
        rows = -(-len(labels) // columns)
        look: Any = {"ncols": columns, "columnspacing": 1.2, "markerscale": self._scale}
        if self._given:
            below = offset_copy(last.transAxes, self.figure, y=-TICKS_ROOM * self._scale if last.axison else 0)
            place: Any = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "bbox_transform": below}
            last.legend(list(handles.values()), labels, borderaxespad=0, **place, **look)
        else:
            added = rows * (max(map(height, labels)) + 0.06)
            self.figure.set_figheight(self.figure.get_figheight() + added * self._scale)
            self.figure.legend(list(handles.values()), labels, loc="outside lower center", **look)

    def _new_figure(self, width: float, tall: float, title: str) -> None:
        heading = self._heading(title, width - 0.3)
        size = width * self._scale, (tall + (height(heading, HEADING_SIZE) if title else 0.1)) * self._scale
        self.figure = Figure(self._style.font_size, figsize=size, layout="constrained")
        if title:
            self.figure.suptitle(heading, x=0.01, ha="left", fontsize=HEADING_SIZE * self._scale)

    def _finish_given(self, title: str) -> None:
        """The user's axes were made with other fonts than the labels were fitted to."""
        for axes in self._panels:
            axes.tick_params(labelsize=self._style.font_size)
            for label in (axes.xaxis.label, axes.yaxis.label):
                label.set_fontsize(self._style.font_size)
        first = self._panels[0]
        lines = [self._heading(title, max(2, self._width_of(first))), first.get_title()]
        first.set_title("\n".join(filter(None, lines)))

    def _heading(self, title: str, room: float) -> str:
        """The user's own title is left as it is, so that it may hold line breaks and formulas."""
        return wrapped(title, room, size=HEADING_SIZE) if self._title is None else title

    def _width_of(self, axes: Axes) -> float:
        return axes.bbox.width / self.figure.dpi / self._scale


def _checked(options: PlotOptions) -> tuple[list[Axes], Style]:
    if unknown := sorted(set(options) - set(PlotOptions.__annotations__)):
        raise InputError(f"A plot has no option {unknown[0]}. It takes ax, figsize, title and style.")
    style, ax, figsize = options.get("style", "report"), options.get("ax"), options.get("figsize")
    given = [] if ax is None else list(np.ravel(np.array(ax, dtype=object)))
    if style not in STYLES:
        raise InputError(f'There is no style "{style}". Choose "report" or "paper".')
    if not all(isinstance(axes, Axes) for axes in given):
        raise InputError("ax takes Matplotlib's axes, such as those that plt.subplots() gives.")
    if figsize is not None and given:
        raise InputError("Give ax or figsize, not both: the figure that ax belongs to has a size already.")
    if figsize is not None and (np.shape(figsize) != (2,) or min(figsize) < 1):
        raise InputError("figsize is a width and a height of an inch or more, such as (5, 3).")
    return given, STYLES[style]


@contextmanager
def _settings(font_size: float = SIZE) -> Iterator[None]:
    scale = font_size / SIZE
    settings: Any = {
        "font.family": [SANS, *cjk_fonts()],
        "font.size": font_size,
        "axes.titlesize": TITLE_SIZE * scale,
        "lines.linewidth": 1.5 * scale,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
        "text.usetex": False,
        "text.parse_math": True,
        "pdf.fonttype": 42,  # Publishers refuse the default Type 3 fonts.
        "ps.fonttype": 42,
        "svg.hashsalt": "labelprobe",
    }
    with mpl.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def by_layout(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    return {str(name): rows for name, rows in table.groupby("layout", sort=False)}


def not_blank(tables: Mapping[Any, pd.DataFrame], column: str) -> dict[Any, pd.DataFrame]:
    """Those in which the column is not all zero, unless none is left."""
    return {name: rows for name, rows in tables.items() if rows[column].fillna(0).any()} or dict(tables)


def full_name(layout: str, rows: pd.DataFrame) -> str:
    """A layout's name, with its plain words as `input` and the layouts of its `same_fit`, if the table has them."""
    name = f"{layout}: {rows.input.iloc[0]}" if "input" in rows else layout
    shared = rows.same_fit.iloc[0] if "same_fit" in rows else None
    return f"{name} (one fit with {shared})" if isinstance(shared, str) and shared else name


def panel_titles(tables: Mapping[str, pd.DataFrame], room: float) -> dict[str, str]:
    return {name: wrapped(full_name(name, rows), room, 4, TITLE_SIZE) for name, rows in tables.items()}


def tallest(titles: Mapping[str, str]) -> float:
    return max(height(title, TITLE_SIZE) for title in titles.values())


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
    question: str,
    x: tuple[str, str | Mapping[str, str]],
    y: str | Mapping[str, str],
    finish: Callable[[Axes, pd.DataFrame], object] | None = None,
    above: float = 0.0,
    **options: Unpack[PlotOptions],
) -> Figure:
    """A panel for each `panel`, and in it a line for each `series`: `value`, from `low` to `high`.

    `x` is a column and its label, or each panel's. `y` labels a common scale, or gives each panel a label and a scale.
    A label that holds `%` shows fractions as percentages. `above` is room in inches for what `finish` puts there.
    """
    panels, series = dict(list(table.groupby("panel", sort=False))), table.series.unique()
    colours, markers = (dict(zip(series, cycle(looks), strict=False)) for looks in (SERIES_COLOURS, MARKERS))
    canvas = Canvas(**options)
    rows, columns = shape = canvas.shape(len(panels), 1.8 if len(panels) > 3 else 2.5)
    width = min(max(7.5, 3.4 * columns + 0.5), canvas.room)
    tall = (2.0 if canvas.is_narrow else 2.5) + above
    titles = {name: wrapped(_named(name, table), (width - 0.5) / columns - 0.55, 4, TITLE_SIZE) for name in panels}
    with canvas.open(width, (tall + tallest(titles) if isinstance(y, str) else tall) * rows, question):
        all_axes = canvas.grid(len(panels), shape)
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
            axes.set_xlabel(wrapped(x[1] if isinstance(x[1], str) else x[1][str(name)], (width - 0.5) / columns - 0.3))
            axes.set_ylabel("" if isinstance(y, str) and at % columns else wrapped(label, tall - 0.5))
            if isinstance(y, str):
                axes.set_title(titles[name])
                if at and not axes.get_shared_y_axes().joined(axes, all_axes[0]):
                    axes.sharey(all_axes[0])
                canvas.claim(str(name), axes)
            if factor == 100:
                axes.set_ylim(-3, 103)
            if pd.api.types.is_integer_dtype(table[x[0]]):
                axes.xaxis.set_major_locator(MaxNLocator(5 if canvas.is_narrow else 7, integer=True))
            if finish:
                finish(axes, panel)
        keys = {name: Line2D([], [], color=colours[name], marker=markers[name], markersize=3.5) for name in series}
        canvas.legend({_named(name, table): key for name, key in keys.items()})
    return canvas.figure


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
