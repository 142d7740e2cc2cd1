"""CSV and TSV as people save them, and the search for a header that spreadsheets share."""

import csv
from collections.abc import Sequence
from io import StringIO
from itertools import islice
from typing import Any

import pandas as pd

from labelprobe.data import limits
from labelprobe.data.table import Columns, Table
from perturbations import InputError

DELIMITERS = ",;\t|"
HEADER_WITHIN = 50  # Rows searched for the header.
SPARE_COLUMNS = 4  # Room for the empty cells that spreadsheets leave after a row.


def read_delimited(text: str, source: str, columns: Columns) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), limits.FILE_BYTES - 1))
    stream = StringIO(text)
    lines = list(islice(stream, HEADER_WITHIN))
    candidates = [
        (at, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
        for at, line in enumerate(lines)
        for delimiter in sorted(DELIMITERS, key=line.count, reverse=True)
    ]
    at, delimiter, header = candidates[find_header([cells for _, _, cells in candidates], columns)]
    start = sum(map(len, lines[:at]))
    if not columns.are_in(header):  # The caller says which column is missing.
        return Table(pd.DataFrame(columns=[cell.strip() for cell in header]), source)

    def parse(quoting: int) -> pd.DataFrame:
        stream.seek(start)
        # The Python engine is strict about quotes. The C engine lets a stray one swallow the rows after it.
        return pd.read_csv(
            stream,
            sep=delimiter,
            names=range(len(header) + SPARE_COLUMNS),
            dtype=object,
            keep_default_na=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            quoting=quoting,
            engine="python",
        )

    # Many TSV files never quote, and then a text may open with a quotation mark.
    body = text[start:].strip("\n").split("\n") if delimiter == "\t" else []
    row_per_line = {line.count("\t") for line in body if line.strip()} == {len(header) - 1}
    try:
        grid = parse(csv.QUOTE_MINIMAL)
        if row_per_line and grid.map(lambda cell: isinstance(cell, str) and "\n" in cell).any(axis=None):
            grid = parse(csv.QUOTE_NONE)
    except (pd.errors.ParserError, csv.Error) as error:
        if not row_per_line:
            raise _unparsable(source, error, text.count("\n", 0, stream.tell() - 1) + 1, at) from error
        grid = parse(csv.QUOTE_NONE)
    grid.index += at + 1
    beyond = grid.iloc[:, len(header) :].dropna(how="all")
    if len(overfull := beyond.index[(beyond.fillna("") != "").any(axis=1)]):
        raise _too_many_cells(f"{source}, row {overfull[0]}")
    return under_header(grid.iloc[:, : len(header)], source)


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


def _unparsable(source: str, error: Exception, line: int, above: int) -> InputError:
    words = str(error).split()
    if words[0] == "Expected" and "line" in words:
        return _too_many_cells(f"{source}, row {int(words[words.index('line') + 1].rstrip(',')) + above}")
    return InputError(
        f"{source} has an unbalanced quotation mark on or before line {line}. "
        "Put a text that holds one in quotation marks, and write the inner one twice."
    )


def _too_many_cells(place: str) -> InputError:
    return InputError(
        f"{place} has more cells than the header. Put a text that holds the separator in quotation marks."
    )
