"""Templates to HTML, and tables and figures with their files inside the page, so that it can be sent alone.

Users' text is inert in each form: HTML, CSV, Markdown and LaTeX.
"""

import gzip
import re
import tomllib
from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from labelprobe.pages.text import ROLE_COLOURS
from perturbations.forms import is_number

if TYPE_CHECKING:
    from labelprobe.plots.style import Figure

FIGURE_FORMATS = ("png", "svg", "pdf")
MEDIA = {"png": "image/png", "svg": "image/svg+xml", "pdf": "application/pdf", "csv": "text/csv", "tex": "text/x-tex"}
PACKED_FROM = 8_000  # Bytes. A page of 200 runs would be mostly SVG.

LATEX = str.maketrans(
    {letter: f"\\{letter}" for letter in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}"}
    | {"±": r"$\pm$", "×": r"$\times$", "−": "$-$", "–": "--", "↵": r"$\hookleftarrow$", "“": "``", "”": "''"}
)
WITHIN_THE_LINE = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
Tags = Mapping[str, str]


class Heading(NamedTuple):
    anchor: str
    text: Markup
    below: list["Heading"]


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(**values)


@cache
def fixed_text(name: str) -> dict[str, Any]:
    """`captions` or `terms`."""
    return tomllib.loads((files("labelprobe.pages") / "templates" / f"{name}.toml").read_text(encoding="utf-8"))


def _headings(body: str) -> list[Heading]:
    """The contents list is read off the page, so it misses nothing. Users' text is escaped, and holds no tags."""
    found: list[Heading] = []
    for level, anchor, text in re.findall(r'<h([23]) id="([^"]+)">([^<]*)', body):
        (found[-1].below if level == "3" and found else found).append(Heading(anchor, Markup(text), []))
    return found


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("labelprobe.pages"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals |= {"roles": ROLE_COLOURS, "terms": fixed_text("terms")}
    templates.filters["headings"] = _headings
    return templates


class Cell(NamedTuple):
    text: str
    bold: bool = False
    underline: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class TextTable:
    """`rows` are for reading, and `data` holds the numbers behind them. The first `words` columns are not numbers.

    A page's filter goes by `tags`, which say whose each row is, and by `layouts`, the columns that are one's.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    words: int
    data: pd.DataFrame | None = None
    title: str = ""
    caption: str = ""
    tags: Sequence[Tags] = ()
    layouts: Sequence[str] = ()

    @classmethod
    def of(cls, shown: pd.DataFrame, words: int, data: pd.DataFrame | None = None, **more: Any) -> "TextTable":
        rows = [[Cell(str(cell)) for cell in row] for row in shown.itertuples(index=False)]
        return cls(list(shown.columns), rows, words, data, **more)

    @property
    def frame(self) -> pd.DataFrame:
        """The cells as they are shown."""
        rows = [[_one_line(cell.text) for cell in row] for row in self.rows]
        return pd.DataFrame(rows, columns=[_one_line(name) for name in self.header], dtype=str)

    def csv(self) -> str:
        """The cells as they are shown. `data` has the unrounded numbers."""
        return to_csv(self.frame)

    def markdown(self) -> str:
        def written(cell: Cell) -> str:
            text = re.sub(r"[\\`*_\[\]<>|$&~]", r"\\\g<0>", _one_line(cell.text))
            text = f"<ins>{text}</ins>" if cell.underline else text
            return f"**{text}**" if cell.bold else text

        rule = ["---" if at < self.words else "---:" for at in range(len(self.header))]
        lines = [[written(Cell(name)) for name in self.header], rule, *(list(map(written, row)) for row in self.rows)]
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)

    def latex(self, floating: bool = True) -> str:
        """A table with its caption, for booktabs and graphicx. If not `floating`, the tabular alone."""

        def written(cell: Cell) -> str:
            text = _latex(cell.text)
            text = rf"\underline{{{text}}}" if cell.underline else text
            return rf"\textbf{{{text}}}" if cell.bold else text

        head, *body = (" & ".join(map(written, row)) + r" \\" for row in (map(Cell, self.header), *self.rows))
        columns = "l" * self.words + "r" * (len(self.header) - self.words)
        lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", head, r"\midrule", *body, r"\bottomrule"]
        caption = rf"\caption{{{_latex('. '.join(filter(None, (self.title, self.caption))))}}}"
        if floating:
            opening = [r"\begin{table}", r"\centering", caption, WITHIN_THE_LINE]
            lines = [*opening, *lines, r"\end{tabular}}", r"\end{table}"]
        else:
            lines = [f"% {caption}", *lines, r"\end{tabular}"]
        text = "\n".join([*lines, ""])
        needs = r"\usepackage{booktabs, graphicx}" if floating else r"\usepackage{booktabs}"
        if re.search("[^\0-\u017f…]", text):
            needs += ", and XeLaTeX or LuaLaTeX with a font for its script"
        return f"% Needs {needs}.\n{text}"

    def __repr__(self) -> str:
        return f"{self.frame.to_string(index=False)}\n{self.caption}".rstrip()

    def _repr_html_(self) -> str:
        return render("notebook.html", lead=None, failures=(), sections=(), tables=[self])


def to_csv(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would take for a formula gets an apostrophe before it."""

    def inert(cell: Any) -> Any:
        risky = isinstance(cell, str) and re.match(r"[\t\r]|\s*[=+\-@]", cell) and not is_number(cell)
        return f"'{cell}" if risky and not re.fullmatch(r"-[\d.]+ (to|±) -?[\d.]+", cell) else cell

    columns = [cells if pd.api.types.is_numeric_dtype(cells) else cells.map(inert) for _, cells in table.items()]
    return pd.concat(columns, axis=1).rename(columns=inert).to_csv(index=False, lineterminator="\n")


def percent(value: float | None, digits: int = 1) -> str:
    return "" if value is None or pd.isna(value) else f"{round(100 * value, digits) + 0:.{digits}f}"


def _one_line(text: str) -> str:
    return " ".join(re.sub(r"[\x00-\x1f\x7f]", " ", text).split())


def _latex(text: str) -> str:
    return _one_line(text).translate(LATEX)


class Download(NamedTuple):
    """A link. The page's script unpacks a file whose `name` ends in `.gz`."""

    label: str
    name: str
    address: str


class Geometry(NamedTuple):
    """A figure's size in inches, and each layout's part of it: left, top, width and height, as percentages."""

    width: float
    height: float
    parts: Sequence[tuple[str, float, float, float, float]] = ()

    @classmethod
    def of(cls, figure: "Figure") -> "Geometry":
        return cls(round(figure.get_figwidth(), 2), round(figure.get_figheight(), 2), figure.parts())


class Picture(NamedTuple):
    source: str
    geometry: Geometry


class ShownFigure(NamedTuple):
    """For the macro `figure`. `layouts` are those that it has, and `narrow` stands in for `picture` on a phone.

    `same_fits` has, for a layout that is drawn, the others that it stands for.
    """

    name: str
    title: str
    caption: str
    picture: Picture
    downloads: list[Download]
    layouts: Sequence[str] = ()
    narrow: Picture | None = None
    same_fits: Mapping[str, Sequence[str]] = {}


class ShownTable(NamedTuple):
    """For the macro `table`. `terms` are those of terms.toml that are explained under it."""

    name: str
    table: TextTable
    downloads: list[Download]
    terms: Sequence[str] = ()


def figure_files(figure: "Figure", data: pd.DataFrame, formats: Sequence[str] = FIGURE_FORMATS) -> dict[str, bytes]:
    figure.freeze()
    return {"csv": to_csv(data).encode()} | {form: figure.file(form) for form in formats}


def embed_figure(name: str, title: str, caption: str, files: Mapping[str, bytes], geometry: Geometry) -> ShownFigure:
    """`name` is that of its files, and its anchor."""
    downloads = [download(f"{name}.{form}", files[form]) for form in ("pdf", "svg", "csv")]
    return ShownFigure(name, title, caption, Picture(data_address(files["png"]), geometry), downloads)


def embed_table(name: str, table: TextTable, terms: Sequence[str] = ()) -> ShownTable:
    return ShownTable(name, table, [download(*file) for file in table_files(name, table).items()], terms)


def table_files(name: str, table: TextTable) -> dict[str, bytes]:
    return {f"{name}-shown.csv": table.csv().encode(), f"{name}-shown.tex": table.latex().encode()}


def download(name: str, data: bytes) -> Download:
    form = name.rpartition(".")[2]
    label = "LaTeX" if form == "tex" else form.upper()
    if len(data) >= PACKED_FROM and form not in ("png", "pdf"):
        return Download(label, f"{name}.gz", packed_address(data))
    return Download(label, name, data_address(data, MEDIA.get(form, "text/plain")))


def packed_address(data: bytes) -> str:
    return data_address(gzip.compress(data, compresslevel=6, mtime=0), "application/gzip")


def data_address(data: bytes, media: str = "image/png") -> str:
    return f"data:{media};base64,{b64encode(data).decode()}"
