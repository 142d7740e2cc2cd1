"""File formats. Each reads a file's tables as they are written, and patches cells while the rest stays as it is."""

import csv
import json
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from io import BytesIO
from itertools import count, islice
from pathlib import Path, PurePath
from typing import Any, NamedTuple
from xml.etree import ElementTree
from xml.sax.saxutils import escape
from zipfile import ZipFile

import pandas as pd
import pyarrow as pa

from labelprobe.data.files import (
    DOCUMENTATION,
    PACKED,
    check_size,
    is_packed,
    lines_of,
    opened,
    packed_like,
    read_text,
    reading,
    rewritten,
    unpacked_name,
)
from labelprobe.data.nesting import CellEdit, Keys, edited, is_chat
from labelprobe.data.table import (
    CHAT_NAMES,
    FILE_BYTES,
    TEXT_NAMES,
    LabelFrom,
    Origin,
    Table,
    letter,
    numbered,
    split_named,
)
from labelprobe.notices import Notice
from perturbations.errors import InputError, listing

IsHeader = Callable[[Sequence[Any]], bool]
RowEdits = Mapping[int, list[CellEdit]]  # By the row's number in its table's index.
Changes = Sequence[tuple[Table, Origin, RowEdits]]  # For the tables of one file.

DELIMITERS = ",;\t|"
HEADER_WITHIN = 50  # Rows searched for the header.
BY_CHANCE = 3  # Among many texts of several lines, one may have up to this many that all look like rows.
QUOTED = '"[^"]*(?:""[^"]*)*"'
BY_COLUMN = "\0"  # The part of a JSON file that has a list for each column.
BETWEEN = re.compile(r"[ \t\r\n,:]*")
FORMULA = re.compile(r"<(\w+:)?f[ >/]")
OTHER_DATA = (".7z", ".ods", ".pkl", ".tar", ".tgz", ".xls", ".xml")
FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)")
FASTTEXT_LINE = re.compile(r"\s*(?:__label__\S+\s*)*(?P<text>.*?)(?:(?:(?<!\s)\s+__label__\S+)+\s*|[\r\n]*)", re.DOTALL)
PLAIN_LINE = re.compile(r"(?P<text>[^\r\n]*)[\r\n]*")
LINES = {"plain": PLAIN_LINE, "fastText": FASTTEXT_LINE}


class FileOptions(NamedTuple):
    """What is known of a file before it is read. With `label_from` it needs no label, and may be a text a line."""

    is_header: IsHeader
    encoding: str | None = None
    no_header: bool = False
    label_from: LabelFrom | None = None


class Format(NamedTuple):
    """`read` gives every table of a file, by its sheet or key. `patch` takes the encoding last, and gives the file's
    unpacked bytes with some cells changed. Where not every table is data, `choose` keeps those that are.
    """

    suffixes: tuple[str, ...]
    read: Callable[[Path, FileOptions], dict[str, Table]]
    patch: Callable[[Path, Changes, str | None], bytes]
    choose: Callable[[Path, dict[str, Table], FileOptions], dict[str, Table]] | None = None


def format_of(path: Path, options: FileOptions) -> Format:
    suffix = unpacked_name(path).suffix.lower()
    for each in FORMATS:
        if suffix in each.suffixes:
            return each
    if options.label_from and suffix not in OTHER_DATA:
        return TEXT
    raise InputError(
        f"{path} is not of a kind that labelprobe reads: {', '.join((*TABLE_SUFFIXES, '.txt'))}, each also as "
        f"{', '.join(PACKED)}. Unpack an archive of several files, and give the folder."
    )


def read_file(path: Path, options: FileOptions) -> dict[str, Table]:
    """Sheets or JSON keys that are named for splits, or else one table under the name ""."""
    kind = format_of(path, options)
    tables = kind.read(path, options)
    return kind.choose(path, tables, options) if kind.choose else tables


def patched_file(path: Path, changes: Changes, options: FileOptions) -> bytes:
    return packed_like(path, format_of(path, options).patch(path, changes, options.encoding))


def inner_suffix(path: PurePath) -> str:
    """The suffix under that of any compression."""
    return PurePath(path.stem if is_packed(path) else path.name).suffix.lower()


def whole_suffix(path: PurePath) -> str:
    """What a file of the same format ends in, such as ".csv.gz"."""
    is_named_inside = path.suffix.lower() == ".zip"
    return path.suffix.lower() if is_named_inside or not is_packed(path) else inner_suffix(path) + path.suffix.lower()


def bare_name(path: PurePath) -> str:
    """The name without the suffixes that say its format."""
    name = PurePath(path.stem if is_packed(path) else path.name)
    return name.stem if name.suffix.lower() in (*TABLE_SUFFIXES, ".txt") else name.name


def is_readable(path: PurePath) -> bool:
    return inner_suffix(path) in SUFFIXES


def is_data(path: PurePath) -> bool:
    """Whether its name says that it holds data, be that readable or not."""
    has_its_suffix = is_packed(path) or (path.suffix != "" and path.suffix.lower() in (*SUFFIXES, *OTHER_DATA))
    return has_its_suffix and not DOCUMENTATION.fullmatch(path.name)


def _find_header(rows: Sequence[Sequence[Any]], is_header: IsHeader) -> int:
    """The first row that names the columns. Failing that, the first with several cells, to quote in a message."""
    filled = [sum(not pd.isna(cell) and str(cell).strip() != "" for cell in row) for row in rows]
    named = (at for at, row in enumerate(rows) if is_header(row))
    return next(named, next((at for at, cells in enumerate(filled) if cells > 1), 0))


def _under_header(grid: pd.DataFrame, source: str, no_header: bool) -> Table:
    """The rows under a grid's first, less any that repeat it, as joined files do."""
    if no_header:
        return Table(grid.set_axis([str(at + 1) for at in range(grid.shape[1])], axis=1), source, has_header=False)
    header, body = grid.iloc[0].fillna(""), grid.iloc[1:]
    body = body[~(body.fillna("") == header).all(axis=1) | (len(header) == 1)]
    return Table(body.set_axis([str(name).strip() for name in header], axis=1), source)


# Text: a table with separators, fastText's lines, or a text on each line


def _read_text_file(path: Path, options: FileOptions) -> dict[str, Table]:
    text, suffix = read_text(path, options.encoding), unpacked_name(path).suffix.lower()
    csv.field_size_limit(max(csv.field_size_limit(), FILE_BYTES - 1))
    if suffix != ".csv" and not options.no_header:
        first = next(line for line in lines_of(text) if line.strip())
        if FASTTEXT_LABEL.search(first):
            return {"": _read_lines(path, text, "fastText")}
        if options.label_from and suffix != ".tsv" and not any(options.is_header(row) for _, row in _split(first)):
            return {"": _read_lines(path, text, "plain")}
    return _read_delimited(path, text, options)


def _patch_text_file(path: Path, changes: Changes, encoding: str | None) -> bytes:
    patch = _patch_lines if changes[0][1].part in LINES else _patch_delimited
    return rewritten(path, encoding, lambda text: "".join(patch(text, changes)))


def _text_span(line: str, kind: str) -> slice:
    found = LINES[kind].fullmatch(line)
    assert found  # Both patterns match any line.
    return slice(*found.span("text"))


def _read_lines(path: Path, text: str, kind: str) -> Table:
    lines = {number: line for number, line in enumerate(lines_of(text), start=1) if line.strip()}
    columns: dict[str, list[Any]] = {TEXT_NAMES[0]: [line[_text_span(line, kind)] for line in lines.values()]}
    if kind == "fastText":
        columns["label"] = [FASTTEXT_LABEL.findall(line) or None for line in lines.values()]
        for number, cell in zip(lines, columns[TEXT_NAMES[0]], strict=True):
            if "__label__" in cell and FASTTEXT_LABEL.search(cell):
                raise InputError(f"{path}, row {number} has a __label__ inside its text. Move it to the line's start.")
    return Table(pd.DataFrame(columns, index=list(lines), dtype=object), str(path), origin=Origin(path, kind))


def _patch_lines(text: str, changes: Changes) -> Iterator[str]:
    ((_, origin, rows),) = changes
    for number, line in enumerate(lines_of(text), start=1):
        for _, new in rows.get(number, ()):
            span = _text_span(line, str(origin.part))
            line = line[: span.start] + new + line[span.stop :]
        yield line


def _split(line: str) -> Iterator[tuple[str, list[str]]]:
    """A line's cells by each separator, the commonest first."""
    for delimiter in sorted(DELIMITERS, key=line.count, reverse=True):
        yield delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _separator(text: str, suffix: str) -> tuple[str, int]:
    """Without a header: the separator that gives most of the first rows one number of cells, and that number."""
    found = []
    for delimiter in "\t" if suffix == ".tsv" else "\t,;|":
        for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE) if delimiter == "\t" else (csv.QUOTE_MINIMAL,):
            rows = csv.reader(lines_of(text), delimiter=delimiter, quoting=quoting, skipinitialspace=True)
            widths = Counter(map(len, islice(filter(None, rows), HEADER_WITHIN)))
            width, times = widths.most_common(1)[0]
            found.append((width > 1, times / widths.total(), delimiter, width))
    return max(found, key=lambda each: each[:2])[2:]


def _read_delimited(path: Path, text: str, options: FileOptions) -> dict[str, Table]:
    if options.no_header:
        at, (delimiter, width) = 0, _separator(text, unpacked_name(path).suffix.lower())
    else:
        lines = enumerate(islice(lines_of(text), HEADER_WITHIN))
        candidates = [(at, delimiter, cells) for at, line in lines for delimiter, cells in _split(line)]
        at, delimiter, header = candidates[_find_header([cells for _, _, cells in candidates], options.is_header)]
        if not options.is_header(header):  # The caller says which column is missing.
            return {"": Table(pd.DataFrame(columns=[cell.strip() for cell in header]), str(path))}
        width = len(header)

    def parse(quoting: int, spaced: bool = False) -> Table:
        dialect = {"delimiter": delimiter, "quoting": quoting, "skipinitialspace": spaced}
        table = _under_header(_grid(text, at, width, dialect, path), str(path), options.no_header)
        notices = (Notice("spaces-after-separators", path=str(path)),) if spaced else ()
        return replace(table, notices=notices, origin=Origin(path, dialect={**dialect, "above": at}))

    # Many TSV files never quote, and then a text may open with a quotation mark.
    body = islice(lines_of(text), at, None) if delimiter == "\t" else ()
    row_per_line = {line.count("\t") for line in body if line.strip()} == {width - 1}
    try:
        table = parse(csv.QUOTE_MINIMAL, _has_spaces_before_quotes(text, delimiter, at))
    except InputError:
        if not row_per_line:
            raise
        return {"": parse(csv.QUOTE_NONE)}
    if row_per_line and any(_with_line_breaks(table)):
        return {"": parse(csv.QUOTE_NONE)}
    return {"": replace(table, notices=(*table.notices, *_check_quotes(table, text, delimiter)))}


def _patch_delimited(text: str, changes: Changes) -> Iterator[str]:
    ((table, origin, rows),) = changes
    dialect = dict(origin.dialect or {})
    above, lines, record = dialect.pop("above"), lines_of(text), list[str]()
    header, delimiter, quotes = list(table.frame.columns), dialect["delimiter"], dialect["quoting"] != csv.QUOTE_NONE
    quoted = f"(?P<quoted>{QUOTED})|" if quotes else ""
    spaces = " *" if dialect["skipinitialspace"] else ""
    cell = re.compile(rf"{spaces}(?P<cell>{quoted}[^{re.escape(delimiter)}\r\n]*)")

    def recorded() -> Iterator[str]:
        for line in lines:
            record.append(line)
            yield line

    yield from islice(lines, above)
    for number, _ in enumerate(csv.reader(recorded(), strict=True, **dialect), start=above + 1):
        written = "".join(record)
        record.clear()
        for (name,), new in rows.get(number, ()):
            found, start = None, 0
            for _ in range(header.index(name) + 1):
                found = cell.match(written, start)
                start = found.end() + 1 if found else start
            assert found  # The pattern matches an empty cell too.
            new = new or ""
            if quotes and (found["quoted"] or new.startswith('"') or re.search(f"[{re.escape(delimiter)}\r\n]", new)):
                new = '"' + new.replace('"', '""') + '"'
            written = written[: found.start("cell")] + new + written[found.end() :]
        yield written


def _grid(text: str, above: int, width: int, dialect: dict[str, Any], path: Path) -> pd.DataFrame:
    # Arrow's and pandas' fast readers let an unbalanced quotation mark swallow the rows after it. This one is strict.
    reader = csv.reader(islice(lines_of(text), above, None), strict=True, **dialect)
    cells: list[Any] = []
    try:
        for row in reader:
            if len(row) != width:
                if any(cell.strip(" ") for cell in row[width:]):
                    raise InputError(
                        f"{path}, row {above + len(cells) // width + 1} has more cells than the table has columns. "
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


def _has_spaces_before_quotes(text: str, delimiter: str, above: int) -> bool:
    """Whether a cell is written as in `a, "b"`, where the space and the quotation marks are no part of the text."""
    if ' "' not in text:
        return False
    start = sum(map(len, islice(lines_of(text), above)))
    openings = re.compile(f'[{re.escape(delimiter)}\r\n](?:{QUOTED}|( +"))')
    return any(found[1] for found in openings.finditer(text, max(start - 1, 0)))


def _with_line_breaks(table: Table) -> Iterator[tuple[int, int, str]]:
    for column, (_, cells) in enumerate(table.frame.items()):
        yield from (
            (row, column, cell) for row, cell in enumerate(cells.tolist()) if cell and ("\n" in cell or "\r" in cell)
        )


def _check_quotes(table: Table, text: str, delimiter: str) -> list[Notice]:
    """Refuse cells that hold rows. That is valid CSV if one text opens with a quotation mark and another ends in one.

    A notice is all that can be given where the file may as well be right: if it has one column, or if a cell is just
    a little like rows and others have line breaks too.
    """
    if not (cells := list(_with_line_breaks(table))):
        return []
    known = [{cell.strip() for cell in set(column) if cell} - {""} for _, column in table.frame.items()]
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
    place, name = table.place(row), str(table.frame.columns[column])
    if certain:
        more = f" So do {len(found) - 1:,} more cells." if len(found) > 1 else ""
        raise InputError(
            f'{place}: "{name}" holds {count:,} lines that each look like a row.{more} A stray quotation mark opens '
            "the first, and another closes the last.\nPut a text that holds a quotation mark in quotation marks, and "
            "write the inner one twice. If those lines really are one text, save the table as .xlsx, .jsonl or "
            ".parquet."
        )
    code = "cells-like-rows" if len(found) > 1 else "cell-like-rows"
    return [Notice(code, place=place, column=name, lines=count, cells=len(found))]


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


# JSON and JSON Lines


def _read_json(path: Path, options: FileOptions) -> dict[str, Table]:
    """JSON and JSON Lines are both one value after another, whichever suffix the file has."""
    text = read_text(path, options.encoding)
    source, decoder, values, at = str(path), json.JSONDecoder(), [], 0
    try:
        while (at := json.decoder.WHITESPACE.match(text, at).end()) < len(text):  # type: ignore[attr-defined]
            value, at = decoder.raw_decode(text, at)
            values.append(value)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is not valid JSON: {error}.") from error
    whole = values[0]
    if len(values) > 1 or not isinstance(whole, dict):
        return {"": _records(values if len(values) > 1 else whole, source, Origin(path))}
    if options.is_header(list(whole)) and all(isinstance(cells, list | dict) for cells in whole.values()):
        try:
            return {"": Table(numbered(pd.DataFrame(whole, dtype=object)), source, origin=Origin(path, BY_COLUMN))}
        except ValueError as error:
            raise InputError(f"The columns of {source} differ in length.") from error
    lists = {
        key: rows
        for key, rows in whole.items()
        if isinstance(rows, list) and rows and isinstance(rows[0], dict) and not (key in CHAT_NAMES and is_chat(rows))
    }
    if len(lists) > 1:
        return {key: _records(rows, f'{source}, "{key}"', Origin(path, key)) for key, rows in lists.items()}
    key = next(iter(lists), None)
    return {"": _records([whole] if key is None else lists[key], source, Origin(path, key))}


def _records(rows: Any, source: str, origin: Origin) -> Table:
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise InputError(f'{source} must hold one object for each example, such as {{"text": "...", "label": "..."}}.')
    return Table(numbered(pd.DataFrame(rows, dtype=object)), source, origin=origin)


def _patch_json(path: Path, changes: Changes, encoding: str | None) -> bytes:
    return rewritten(path, encoding, lambda text: "".join(_patched_json(text, changes)))


def _patched_json(text: str, changes: Changes) -> Iterator[str]:
    decoder = json.JSONDecoder()
    patches: list[tuple[int, int, str]] = []

    def skip(at: int) -> int:
        return BETWEEN.match(text, at).end()  # type: ignore[union-attr]

    def members(at: int, node: dict[Any, Any], keyed: bool) -> int:
        """Walk an object's or an array's members from `at`, and return where it ends."""
        place = 0
        while (at := skip(at)) < len(text) and text[at] not in "]}":
            key, at = decoder.raw_decode(text, at) if keyed else (place, at)
            start, inner, place = skip(at), node.get(key), place + 1
            if isinstance(inner, dict):
                at = members(start + 1, inner, text[start] == "{")
                continue
            at = decoder.raw_decode(text, start)[1]
            if inner:
                patches.append((start, at, json.dumps(inner[0], ensure_ascii=text[start:at].isascii())))
        return at + 1

    members(0, _edit_tree(text, changes), False)
    done = 0
    for start, end, new in patches:
        yield text[done:start] + new
        done = end
    yield text[done:]


def _edit_tree(text: str, changes: Changes) -> dict[Any, Any]:
    """Nested keys from the file's first value on, down to a tuple that holds each new value."""
    tree: dict[Any, Any] = {}
    for _, origin, rows in changes:
        columns = json.loads(text) if origin.part == BY_COLUMN else {}
        index = pd.DataFrame(columns, dtype=object).index
        above: Keys = (0,) if re.match(r"\s*\[", text) else () if origin.part is None else (0, origin.part)
        for number, edits in rows.items():
            for (name, *inside), new in edits:
                if origin.part == BY_COLUMN:
                    row = index[number - 1] if isinstance(columns[name], dict) else number - 1
                    keys = (0, name, row, *inside)
                else:
                    keys = (*above, number - 1, name, *inside)
                node = tree
                for key in keys[:-1]:
                    node = node.setdefault(key, {})
                node[keys[-1]] = (new,)
    return tree


# Parquet and Arrow


def _read_parquet(path: Path, _options: FileOptions) -> dict[str, Table]:
    from pyarrow import parquet

    with opened(path) as file:
        layout = parquet.read_metadata(file)
        check_size(path, sum(layout.row_group(at).total_byte_size for at in range(layout.num_row_groups)))
        return _stored(parquet.ParquetFile(file).read(), layout.metadata, path)


def _patch_parquet(path: Path, changes: Changes, _encoding: str | None) -> bytes:
    from pyarrow import parquet

    ((_, _, rows),) = changes
    with opened(path) as file:
        table, group = parquet.ParquetFile(file).read(), parquet.read_metadata(file).row_group(0)
    out, packing = BytesIO(), group.column(0).compression.replace("UNCOMPRESSED", "NONE")
    parquet.write_table(edited_table(table, rows), out, row_group_size=group.num_rows or None, compression=packing)
    return out.getvalue()


def _arrow_rows(path: Path) -> tuple[pa.Table, bool]:
    """And whether the file is a stream, as `datasets` writes it, and not Feather."""
    with opened(path) as file:
        is_stream = file.read(6) != b"ARROW1"
        file.seek(0)
        return (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(file).read_all(), is_stream


def _read_arrow(path: Path, _options: FileOptions) -> dict[str, Table]:
    rows, _ = _arrow_rows(path)
    with reading(path):
        return _stored(rows, rows.schema.metadata, path)


def _patch_arrow(path: Path, changes: Changes, _encoding: str | None) -> bytes:
    (table, is_stream), out = _arrow_rows(path), BytesIO()
    table = edited_table(table, changes[0][2])
    with (pa.ipc.new_stream if is_stream else pa.ipc.new_file)(out, table.schema) as writer:
        writer.write_table(table)
    return out.getvalue()


def _stored(rows: pa.Table, metadata: Mapping[bytes, bytes] | None, path: Path) -> dict[str, Table]:
    about = json.loads((metadata or {}).get(b"huggingface", "{}"))
    return {"": replace(from_arrow(rows, str(path), about.get("info", {}).get("features", {})), origin=Origin(path))}


def class_labels_of(features: Mapping[str, Any]) -> dict[str, Sequence[str]]:
    """The names of each `ClassLabel` column, from Hugging Face's features in their JSON form."""
    inner = {name: each.get("feature", each) for name, each in features.items() if isinstance(each, dict)}
    return {name: each["names"] for name, each in inner.items() if each.get("_type") == "ClassLabel"}


def from_arrow(rows: pa.Table, source: str, features: Mapping[str, Any]) -> Table:
    # Whole numbers beside a gap stay whole, as floats would round a long id.
    return Table(numbered(rows.to_pandas(integer_object_nulls=True)), source, class_labels_of(features))


def edited_table(table: pa.Table, rows: RowEdits) -> pa.Table:
    """The columns that have no edit are the same arrays."""
    columns = edited_columns(lambda name: table[name].to_pylist(), rows)
    for name, values in columns.items():
        field = table.field(name)
        cells = pa.array(values, field.type)
        field = field.with_nullable(field.nullable or cells.null_count > 0)
        table = table.set_column(table.schema.get_field_index(name), field, cells)
    return table


def edited_columns(cells_of: Callable[[Any], list[Any]], rows: RowEdits) -> dict[Any, list[Any]]:
    """The cells of each column that has an edit, in a table whose rows are numbered from 1."""
    columns = {name: cells_of(name) for name in {keys[0] for edits in rows.values() for keys, _ in edits}}
    for number, edits in rows.items():
        for keys, new in edits:
            columns[keys[0]][number - 1] = edited(columns[keys[0]][number - 1], keys[1:], new)
    return columns


# Excel workbooks


def _read_workbook(path: Path, options: FileOptions) -> dict[str, Table]:
    with opened(path) as file:
        with ZipFile(file) as archive:
            check_size(path, sum(member.file_size for member in archive.infolist()))
        sheets = pd.read_excel(file, sheet_name=None, header=None, dtype=object, keep_default_na=False)
    tables = {}
    for name, grid in sheets.items():
        if len(grid):
            at = (
                0
                if options.no_header
                else _find_header(grid.head(HEADER_WITHIN).to_numpy().tolist(), options.is_header)
            )
            table = _under_header(numbered(grid).iloc[at:], f'{path}, sheet "{name}"', options.no_header)
            tables[name] = replace(table, origin=Origin(path, name))
    if not tables:
        raise InputError(f"{path} is empty.")
    return tables


def _data_sheets(path: Path, tables: dict[str, Table], options: FileOptions) -> dict[str, Table]:
    usable = {name: table for name, table in tables.items() if options.is_header(list(table.frame.columns))}
    usable = usable or dict([next(iter(tables.items()))])
    if len(usable) > 1 and not all(map(split_named, usable)):
        raise InputError(
            f"{path} has data on several sheets: {listing(usable)}. Keep one, or name them train, validation and test."
        )
    first, table = next(iter(usable.items()))
    if others := [name for name in tables if name not in usable]:
        usable[first] = replace(table, notices=(Notice("sheets-unread", path=str(path), sheets=others),))
    return usable if len(usable) > 1 else {"": usable[first]}


def _patch_workbook(path: Path, changes: Changes, _encoding: str | None) -> bytes:
    """openpyxl would drop charts and the values of formulas, so the sheets' own XML is changed."""
    with opened(path) as stream:
        source, out = BytesIO(stream.read()), BytesIO()
    with ZipFile(source) as book, ZipFile(out, "w") as copy:
        links = {
            link.get("Id"): link.get("Target")
            for link in ElementTree.fromstring(book.read("xl/_rels/workbook.xml.rels"))
        }
        files = {
            sheet.get("name"): posixpath.join("/xl", str(links[link])).lstrip("/")
            for sheet in ElementTree.fromstring(book.read("xl/workbook.xml")).iterfind(".//{*}sheet")
            for key, link in sheet.items()
            if key.endswith("}id")
        }
        data = {member.filename: book.read(member) for member in book.infolist()}
        for table, origin, rows in changes:
            data[files[origin.part]] = _sheet(data[files[origin.part]].decode(), table, rows).encode()
        sheets = [data[file].decode() for file in files.values()]
        for link in ElementTree.fromstring(data["xl/_rels/workbook.xml.rels"]):
            if link.get("Type", "").endswith("/sharedStrings"):
                file = posixpath.join("/xl", str(link.get("Target"))).lstrip("/")
                data[file] = _used_strings(data[file].decode(), sheets).encode()
        if any(map(FORMULA.search, sheets)):
            data["xl/workbook.xml"] = _recalculated(data["xl/workbook.xml"].decode()).encode()
        for member in book.infolist():
            copy.writestr(member, data[member.filename])
    return out.getvalue()


def _sheet(xml: str, table: Table, rows: RowEdits) -> str:
    header = list(table.frame.columns)
    waiting = {f"{letter(header.index(keys[0]))}{number}": new for number, edits in rows.items() for keys, new in edits}

    def cell(found: re.Match[str]) -> str:
        if found["at"] not in waiting or FORMULA.search(found[0]):
            return found[0]
        new, tag = waiting.pop(found["at"]), found["prefix"]
        opening = f"<{tag}c" + re.sub(r'\st="\w+"', "", found["attributes"])
        if new is None or new == "":
            return f"{opening}/>"
        if not isinstance(new, str):
            return f"{opening}><{tag}v>{new}</{tag}v></{tag}c>"
        text = escape(new, {"\r": "&#13;"})
        return f'{opening} t="inlineStr"><{tag}is><{tag}t xml:space="preserve">{text}</{tag}t></{tag}is></{tag}c>'

    pattern = r'<(?P<prefix>(?:\w+:)?)c(?P<attributes>(?:\s[^>]*?)?\sr="(?P<at>\w+)"[^>]*?)(?:/>|>.*?</(?P=prefix)c>)'
    xml = re.sub(pattern, cell, xml, flags=re.DOTALL)
    if waiting:
        raise InputError(
            f"{table.source}: cell {next(iter(waiting))} is a formula, or cannot be changed. "
            "Paste the column as values, or save the sheet as CSV."
        )
    return xml


def _used_strings(xml: str, sheets: Sequence[str]) -> str:
    """The shared strings that no cell points to any more are emptied. The others keep their numbers."""
    shared = r"""<(?:\w+:)?c\s[^>]*?\bt=["']s["'][^>]*>\s*<(?:\w+:)?v>\s*(\d+)"""
    used, numbers = {int(number) for sheet in sheets for number in re.findall(shared, sheet)}, count()

    def string(found: re.Match[str]) -> str:
        tag = found["prefix"]
        return found[0] if next(numbers) in used else f"<{tag}si><{tag}t/></{tag}si>"

    return re.sub(r"<(?P<prefix>(?:\w+:)?)si\s*(?:/>|>.*?</(?P=prefix)si>)", string, xml, flags=re.DOTALL)


def _recalculated(xml: str) -> str:
    """A formula keeps the value that it had with the marker, until a spreadsheet is told to work it out again."""
    xml = re.sub(r"""\sfullCalcOnLoad=["']\w+["']""", "", xml)
    xml, found = re.subn(r"<((?:\w+:)?calcPr)\b", r'<\1 fullCalcOnLoad="1"', xml)
    if found:
        return xml
    # The schema has it after these elements.
    *_, last = re.finditer(
        r"<(?:/(\w+:)?(?:sheets|functionGroups|externalReferences|definedNames)|(\w+:)?definedNames\s*/)>", xml
    )
    return f'{xml[: last.end()]}<{last[1] or last[2] or ""}calcPr fullCalcOnLoad="1"/>{xml[last.end() :]}'


# Plain text has many suffixes, or none. fastText's own examples end in the split's name.
TEXT = Format(
    (".csv", ".tsv", ".txt", "", ".tab", ".data", ".ft", ".train", ".valid", ".dev", ".test"),
    _read_text_file,
    _patch_text_file,
)
FORMATS = (
    TEXT,
    Format((".json", ".jsonl", ".ndjson"), _read_json, _patch_json),
    Format((".parquet",), _read_parquet, _patch_parquet),
    Format((".arrow", ".feather"), _read_arrow, _patch_arrow),
    Format((".xlsx",), _read_workbook, _patch_workbook, _data_sheets),
)
SUFFIXES = tuple(suffix for each in FORMATS for suffix in each.suffixes)
TABLE_SUFFIXES = tuple(suffix for suffix in SUFFIXES if suffix not in TEXT.suffixes[2:])  # Never mere lines of text.
