"""Templates to HTML, and a table as CSV, Markdown and LaTeX, with text from users inert in each."""

import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from labelprobe.plots.style import ROLE_COLOURS
from perturbations.forms import is_number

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
    return tomllib.loads((files("labelprobe.report") / "templates" / f"{name}.toml").read_text(encoding="utf-8"))


def _headings(body: str) -> list[Heading]:
    """The contents list is read off the page, so it misses nothing. Users' text is escaped, and holds no tags."""
    found: list[Heading] = []
    for level, anchor, text in re.findall(r'<h([23]) id="([^"]+)">([^<]*)', body):
        (found[-1].below if level == "3" and found else found).append(Heading(anchor, Markup(text), []))
    return found


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("labelprobe.report"),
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
            lines = [
                r"\begin{table}",
                r"\centering",
                caption,
                WITHIN_THE_LINE,
                *lines,
                r"\end{tabular}}",
                r"\end{table}",
            ]
        else:
            lines = [f"% {caption}", *lines, r"\end{tabular}"]
        text = "\n".join([*lines, ""])
        needs = r"\usepackage{booktabs, graphicx}" if floating else r"\usepackage{booktabs}"
        beyond_latin = ", and XeLaTeX or LuaLaTeX with a font for its script" * bool(re.search("[^\0-\u017f…]", text))
        return f"% Needs {needs}{beyond_latin}.\n{text}"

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
