"""A table as CSV, Markdown and LaTeX, with users' text inert in each."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

from perturbations.forms import is_number

LATEX = str.maketrans(
    {letter: f"\\{letter}" for letter in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "\n": " ", "\r": " "}
    | {"±": r"$\pm$", "×": r"$\times$", "−": "$-$", "–": "--"}
)


class Cell(NamedTuple):
    text: str
    bold: bool = False
    underline: bool = False


class TextTable(NamedTuple):
    """`rows` are for reading, and `data` holds the numbers behind them. The first `words` columns are not numbers."""

    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    words: int
    data: pd.DataFrame

    @classmethod
    def of(cls, shown: pd.DataFrame, words: int, data: pd.DataFrame | None = None) -> "TextTable":
        rows = [[Cell(str(cell)) for cell in row] for row in shown.itertuples(index=False)]
        return cls(list(shown.columns), rows, words, shown if data is None else data)

    def markdown(self) -> str:
        def written(cell: Cell) -> str:
            text = re.sub(r"[\\`*_\[\]<>|$&~]", r"\\\g<0>", " ".join(cell.text.split()))
            text = f"<ins>{text}</ins>" if cell.underline else text
            return f"**{text}**" if cell.bold else text

        rule = ["---" if at < self.words else "---:" for at in range(len(self.header))]
        lines = [[written(Cell(name)) for name in self.header], rule, *(list(map(written, row)) for row in self.rows)]
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)

    def latex(self) -> str:
        """A tabular for the booktabs package."""

        def written(cell: Cell) -> str:
            text = cell.text.translate(LATEX)
            text = rf"\underline{{{text}}}" if cell.underline else text
            return rf"\textbf{{{text}}}" if cell.bold else text

        head, *body = (" & ".join(map(written, row)) + r" \\" for row in (map(Cell, self.header), *self.rows))
        columns = "l" * self.words + "r" * (len(self.header) - self.words)
        lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", head, r"\midrule", *body, r"\bottomrule"]
        return "\n".join([*lines, r"\end{tabular}", ""])


def to_csv(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would take for a formula gets an apostrophe before it."""

    def inert(cell: Any) -> Any:
        risky = isinstance(cell, str) and re.match(r"[\t\r]|\s*[=+\-@]", cell) and not is_number(cell)
        return f"'{cell}" if risky else cell

    columns = [cells if pd.api.types.is_numeric_dtype(cells) else cells.map(inert) for _, cells in table.items()]
    return pd.concat(columns, axis=1).rename(columns=inert).to_csv(index=False, lineterminator="\n")


def percent(value: float | None, digits: int = 1) -> str:
    return "" if value is None or pd.isna(value) else f"{round(100 * value, digits) + 0:.{digits}f}"
