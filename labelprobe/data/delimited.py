"""CSV and TSV as people save them, and the search for a header that spreadsheets share."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from io import BytesIO, TextIOWrapper
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from labelprobe.data import table as limits
from labelprobe.data.table import Columns, Origin, Table
from perturbations import InputError

DELIMITERS = ",;\t|"
HEADER_WITHIN = 50  # Rows searched for the header.
BY_CHANCE = 3  # Among many texts of several lines, one may have up to this many that all look like rows.


def read_delimited(text: str, path: Path, columns: Columns, raw: bool = False) -> Table:
    """With `raw`, the spaces that open a cell are kept, unless the file can be read only without them."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.FILE_BYTES - 1))
    candidates = [
        (at, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
        for at, line in enumerate(islice(lines_of(text), HEADER_WITHIN))
        for delimiter in sorted(DELIMITERS, key=line.count, reverse=True)
    ]
    at, delimiter, header = candidates[find_header([cells for _, _, cells in candidates], columns)]
    if not columns.are_in(header):  # The caller says which column is missing.
        return Table(pd.DataFrame(columns=[cell.strip() for cell in header]), str(path))

    def parse(quoting: int, skip: bool) -> Table:
        dialect = {"delimiter": delimiter, "quoting": quoting, "skipinitialspace": skip}
        table = under_header(_grid(text, at, len(header), dialect, path), str(path))
        return replace(table, origin=Origin(path, dialect={**dialect, "above": at}))

    # Many TSV files never quote, and then a text may open with a quotation mark.
    body = islice(lines_of(text), at, None) if delimiter == "\t" else ()
    row_per_line = {line.count("\t") for line in body if line.strip()} == {len(header) - 1}
    try:
        table = parse(csv.QUOTE_MINIMAL, not raw)
        spaced = raw and _has_spaces_before_quotes(table)
    except InputError:
        if row_per_line:
            return parse(csv.QUOTE_NONE, not raw)
        if not (spaced := raw):
            raise
    if spaced:
        notice = f"{path} has spaces after its separators, so those that open a cell without quotes are not seen."
        table = replace(parse(csv.QUOTE_MINIMAL, True), notices=(notice,))
    if row_per_line and any(_with_line_breaks(table)):
        return parse(csv.QUOTE_NONE, not raw)
    return replace(table, notices=(*table.notices, *_check_quotes(table, text, delimiter)))


def lines_of(text: str) -> Iterator[str]:
    """Lines with their endings, as a CSV reader wants them. StringIO would hold four bytes for each character."""
    return TextIOWrapper(BytesIO(text.encode(errors="surrogatepass")), "utf-8", "surrogatepass", newline="")


def find_header(rows: Sequence[Sequence[Any]], columns: Columns) -> int:
    """The first row that names the columns. Failing that, the first with several cells, to quote in a message."""
    filled = [sum(not pd.isna(cell) and str(cell).strip() != "" for cell in row) for row in rows]
    named = (at for at, row in enumerate(rows) if columns.are_in(row))
    return next(named, next((at for at, cells in enumerate(filled) if cells > 1), 0))


def under_header(grid: pd.DataFrame, source: str) -> Table:
    """The rows under a grid's first, less any that repeat it, as joined files do."""
    header, body = grid.iloc[0].fillna(""), grid.iloc[1:]
    body = body[~(body.fillna("") == header).all(axis=1) | (len(header) == 1)]
    return Table(body.set_axis([str(name).strip() for name in header], axis=1), source)


def _grid(text: str, above: int, width: int, dialect: dict[str, Any], path: Path) -> pd.DataFrame:
    # Arrow's and pandas' fast readers let an unbalanced quotation mark swallow the rows after it. This one is strict.
    reader = csv.reader(islice(lines_of(text), above, None), strict=True, **dialect)
    cells: list[Any] = []
    try:
        for row in reader:
            if len(row) != width:
                if any(cell.strip(" ") for cell in row[width:]):
                    raise InputError(
                        f"{path}, row {above + len(cells) // width + 1} has more cells than the header. "
                        "Put a text that holds the separator in quotation marks."
                    )
                cells += [*row, *[None] * width][:width]
            else:
                cells += row
    except csv.Error as error:
        raise InputError(
            f"{path} has an unbalanced quotation mark on or before line {above + reader.line_num}. "
            "Put a text that holds one in quotation marks, and write the inner one twice."
        ) from error
    grid = pd.DataFrame({column: cells[column::width] for column in range(width)}, dtype=object)
    return grid.set_axis(grid.index + above + 1)


def _has_spaces_before_quotes(table: Table) -> bool:
    """Whether a column is written as in `a, "b"`, where the space and the quotation marks are no part of the text."""
    columns = (cells.dropna().tolist() for _, cells in table.frame.head(HEADER_WITHIN).items())
    return any(2 * sum(bool(re.fullmatch(' +".*" *', cell)) for cell in cells) > len(cells) for cells in columns)


def _with_line_breaks(table: Table) -> Iterator[tuple[int, int, str]]:
    for column, (_, cells) in enumerate(table.frame.items()):
        yield from (
            (row, column, cell) for row, cell in enumerate(cells.tolist()) if cell and ("\n" in cell or "\r" in cell)
        )


def _check_quotes(table: Table, text: str, delimiter: str) -> list[str]:
    """Refuse cells that hold rows. That is valid CSV if one text opens with a quotation mark and another ends in one.

    A notice is all that can be given where the file may as well be right: if it has one column, or if a cell is just
    a little like rows and others have line breaks too.
    """
    if not (cells := list(_with_line_breaks(table))):
        return []
    known = [{cell.strip() for cell in set(own) if cell} - {""} for _, own in table.frame.items()]
    spaced = any(found[0][0] != '"' for found in re.finditer(f'"[^"]*"|{re.escape(delimiter)} ', text))
    found = [
        (row, column, count)
        for row, column, cell in cells
        if (count := _rows_held(cell, column, delimiter, known, spaced))
    ]
    if not found:
        return []
    certain = [cell for cell in found if len(known) > 1 and (cell[2] > BY_CHANCE or len(found) == len(cells))]
    row, column, count = min(certain or found)
    more = f" So do {len(found) - 1:,} more cells." if len(found) > 1 else ""
    seen = f'{table.place(row)}: "{table.frame.columns[column]}" holds {count:,} lines that each look like a row.{more}'
    way_out = "Put a text that holds a quotation mark in quotation marks, and write the inner one twice."
    if certain:
        raise InputError(
            f"{seen} A stray quotation mark opens the first, and another closes the last.\n{way_out} If those lines "
            "really are one text, save the table as .xlsx, .jsonl or .parquet."
        )
    return [f"{seen} A stray quotation mark may have swallowed them. {way_out}"]


def _rows_held(cell: str, column: int, delimiter: str, known: list[set[str]], spaced: bool) -> int:
    """How many lines a cell has, if they look like the file's rows. `known` has each column's values.

    Prose has a space after a comma, so that is no separator unless the file is `spaced` so too.
    """
    width = len(known)
    whole = delimiter * column + cell + delimiter * (width - column - 1)
    separator = re.compile(re.escape(delimiter) + ("" if spaced else "(?! )"))
    lines = [separator.split(line) for line in re.split(r"[\r\n]+", whole) if line.strip(f" {delimiter}")]
    familiar = sum(
        any(cells[at - width * (at > column)].strip() in known[at] for at in range(width) if at != column)
        for cells in lines
        if len(cells) >= width
    )
    # The first and the last line have cells outside the quotation marks, which are empty here.
    is_full = all(cell.strip() for cells in lines[1:-1] for cell in cells)
    is_bare = spaced or f"{delimiter} " not in cell
    is_grid = len(lines) > 2 and is_full and is_bare and all(len(cells) == width for cells in lines)
    return len(lines) if len(lines) > 1 and (2 * familiar >= len(lines) or is_grid) else 0
