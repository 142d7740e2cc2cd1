"""File formats. Each reads a file's tables as they are written, and patches cells while the rest stays as it is."""

import codecs
import csv
import json
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from io import BytesIO, TextIOWrapper
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree
from xml.sax.saxutils import escape
from zipfile import ZipFile

import pandas as pd
import pyarrow as pa

from labelprobe.data.nesting import CellEdit, Keys, edited, is_chat
from labelprobe.data.table import CHAT_NAMES, FILE_BYTES, Origin, Table, letter, numbered, split_named
from labelprobe.notices import Notice
from perturbations.errors import InputError, listing, option

IsHeader = Callable[[Sequence[Any]], bool]
RowEdits = Mapping[int, list[CellEdit]]  # By the row's number in its table's index.
Changes = Sequence[tuple[Table, Origin, RowEdits]]  # For the tables of one file.
Patch = Callable[[Path, Changes, str | None], bytes]

DELIMITERS = ",;\t|"
HEADER_WITHIN = 50  # Rows searched for the header.
BY_CHANCE = 3  # Among many texts of several lines, one may have up to this many that all look like rows.
QUOTED = '"[^"]*(?:""[^"]*)*"'
BY_COLUMN = "\0"  # The part of a JSON file that has a list for each column.
BETWEEN = re.compile(r"[ \t\r\n,:]*")
FORMULA = re.compile(r"<(\w+:)?f[ >/]")


class Format(NamedTuple):
    """`read` gives every table of a file, by its sheet or key, and `patch` the file's bytes with some cells changed.

    Both take the encoding last. Where not every table is data, `choose` keeps those that are.
    """

    suffixes: tuple[str, ...]
    read: Callable[[Path, IsHeader, str | None], dict[str, Table]]
    patch: Patch
    choose: Callable[[Path, dict[str, Table], IsHeader], dict[str, Table]] | None = None


def format_of(path: Path) -> Format:
    for each in FORMATS:
        if path.suffix.lower() in each.suffixes:
            return each
    raise InputError(f"{path} is not of a kind that labelprobe reads: {', '.join(SUFFIXES)}.")


def read_file(path: Path, is_header: IsHeader, encoding: str | None) -> dict[str, Table]:
    """Sheets or JSON keys that are named for splits, or else one table under the name ""."""
    kind = format_of(path)
    tables = kind.read(path, is_header, encoding)
    return kind.choose(path, tables, is_header) if kind.choose else tables


def read_text(path: Path, encoding: str | None) -> str:
    """Line endings stay as they are."""
    try:
        _check_size(path, path.stat().st_size)
        with path.open(encoding=encoding or "utf-8-sig", newline="") as file:
            text = file.read()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except LookupError as error:
        raise InputError(
            f"{option('encoding', encoding)} is unknown. Examples are cp1252, utf-16 and gb18030."
        ) from error
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {encoding or 'UTF-8'} text. Name its encoding with {option('encoding')}, "
            "such as cp1252, utf-16 or gb18030."
        ) from error
    if not text or text.isspace():
        raise InputError(f"{path} is empty.")
    if "\0" in text:
        raise InputError(
            f"{path} holds NUL characters, so it is not {encoding or 'UTF-8'} text. Check {option('encoding')}."
        )
    return text


def lines_of(text: str) -> Iterator[str]:
    """Lines with their endings, as a CSV reader wants them. StringIO would hold four bytes for each character."""
    return TextIOWrapper(BytesIO(text.encode(errors="surrogatepass")), "utf-8", "surrogatepass", newline="")


def _check_size(path: Path, size: int) -> None:
    if size > FILE_BYTES:
        raise InputError(
            f"{path} holds {size / 1024**3:.1f} GiB, and the limit is {FILE_BYTES // 1024**3} GiB. Give a sample of it."
        )


@contextmanager
def _reading_binary(path: Path) -> Iterator[None]:
    try:
        _check_size(path, path.stat().st_size)
        yield
    except InputError:
        raise
    except Exception as error:  # Each library has many kinds of error for a damaged file.
        raise InputError(f"{path} is not a readable {path.suffix} file: {error}") from error


def _in_its_encoding(patch_text: Callable[[str, Changes], Iterator[str]]) -> Patch:
    def patch(path: Path, changes: Changes, encoding: str | None) -> bytes:
        data = path.read_bytes()
        # These codecs would choose a byte-order mark and an order of their own. Plain ones leave the file's.
        codec = codecs.lookup(encoding or "utf-8").name.removesuffix("-sig")
        if codec in ("utf-16", "utf-32"):
            codec += "-be" if data.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)) else "-le"
        text = data.decode(codec)
        mark = "\ufeff" if text.startswith("\ufeff") else ""
        return (mark + "".join(patch_text(text.removeprefix(mark), changes))).encode(codec)

    return patch


def _find_header(rows: Sequence[Sequence[Any]], is_header: IsHeader) -> int:
    """The first row that names the columns. Failing that, the first with several cells, to quote in a message."""
    filled = [sum(not pd.isna(cell) and str(cell).strip() != "" for cell in row) for row in rows]
    named = (at for at, row in enumerate(rows) if is_header(row))
    return next(named, next((at for at, cells in enumerate(filled) if cells > 1), 0))


def _under_header(grid: pd.DataFrame, source: str) -> Table:
    """The rows under a grid's first, less any that repeat it, as joined files do."""
    header, body = grid.iloc[0].fillna(""), grid.iloc[1:]
    body = body[~(body.fillna("") == header).all(axis=1) | (len(header) == 1)]
    return Table(body.set_axis([str(name).strip() for name in header], axis=1), source)


# CSV and TSV


def _read_delimited(path: Path, is_header: IsHeader, encoding: str | None) -> dict[str, Table]:
    text = read_text(path, encoding)
    csv.field_size_limit(max(csv.field_size_limit(), FILE_BYTES - 1))
    candidates = [
        (at, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
        for at, line in enumerate(islice(lines_of(text), HEADER_WITHIN))
        for delimiter in sorted(DELIMITERS, key=line.count, reverse=True)
    ]
    at, delimiter, header = candidates[_find_header([cells for _, _, cells in candidates], is_header)]
    if not is_header(header):  # The caller says which column is missing.
        return {"": Table(pd.DataFrame(columns=[cell.strip() for cell in header]), str(path))}

    def parse(quoting: int, spaced: bool = False) -> Table:
        dialect = {"delimiter": delimiter, "quoting": quoting, "skipinitialspace": spaced}
        table = _under_header(_grid(text, at, len(header), dialect, path), str(path))
        notices = (Notice("spaces-after-separators", path=str(path)),) if spaced else ()
        return replace(table, notices=notices, origin=Origin(path, dialect={**dialect, "above": at}))

    # Many TSV files never quote, and then a text may open with a quotation mark.
    body = islice(lines_of(text), at, None) if delimiter == "\t" else ()
    row_per_line = {line.count("\t") for line in body if line.strip()} == {len(header) - 1}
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


def _read_json(path: Path, is_header: IsHeader, encoding: str | None) -> dict[str, Table]:
    """JSON and JSON Lines are both one value after another, whichever suffix the file has."""
    text = read_text(path, encoding)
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
    if is_header(list(whole)) and all(isinstance(cells, list | dict) for cells in whole.values()):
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


def _patch_json(text: str, changes: Changes) -> Iterator[str]:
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


# Parquet


def _read_parquet(path: Path, _is_header: IsHeader, _encoding: str | None) -> dict[str, Table]:
    from pyarrow import parquet

    with _reading_binary(path):
        layout = parquet.read_metadata(path)
        _check_size(path, sum(layout.row_group(at).total_byte_size for at in range(layout.num_row_groups)))
        about = json.loads((layout.metadata or {}).get(b"huggingface", "{}"))
        table = from_arrow(parquet.read_table(path), str(path), about.get("info", {}).get("features", {}))
    return {"": replace(table, origin=Origin(path))}


def _patch_parquet(path: Path, changes: Changes, _encoding: str | None) -> bytes:
    from pyarrow import parquet

    ((_, _, rows),) = changes
    table, group = edited_table(parquet.read_table(path), rows), parquet.read_metadata(path).row_group(0)
    out, packing = BytesIO(), group.column(0).compression.replace("UNCOMPRESSED", "NONE")
    parquet.write_table(table, out, row_group_size=group.num_rows or None, compression=packing)
    return out.getvalue()


def from_arrow(rows: pa.Table, source: str, features: Mapping[str, Any]) -> Table:
    """`features` are Hugging Face's, in their JSON form. They have the names of each `ClassLabel` column."""
    inner = {name: each.get("feature", each) for name, each in features.items() if isinstance(each, dict)}
    class_labels = {name: each["names"] for name, each in inner.items() if each.get("_type") == "ClassLabel"}
    # Whole numbers beside a gap stay whole, as floats would round a long id.
    return Table(numbered(rows.to_pandas(integer_object_nulls=True)), source, class_labels)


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


def _read_workbook(path: Path, is_header: IsHeader, _encoding: str | None) -> dict[str, Table]:
    with _reading_binary(path):
        with ZipFile(path) as archive:
            _check_size(path, sum(member.file_size for member in archive.infolist()))
        sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=object, keep_default_na=False)
    tables = {}
    for name, grid in sheets.items():
        if len(grid):
            at = _find_header(grid.head(HEADER_WITHIN).to_numpy().tolist(), is_header)
            table = _under_header(numbered(grid).iloc[at:], f'{path}, sheet "{name}"')
            tables[name] = replace(table, origin=Origin(path, name))
    if not tables:
        raise InputError(f"{path} is empty.")
    return tables


def _data_sheets(path: Path, tables: dict[str, Table], is_header: IsHeader) -> dict[str, Table]:
    usable = {name: table for name, table in tables.items() if is_header(list(table.frame.columns))}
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
    out = BytesIO()
    with ZipFile(path) as book, ZipFile(out, "w") as copy:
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


FORMATS = (
    Format((".csv", ".tsv", ".txt"), _read_delimited, _in_its_encoding(_patch_delimited)),
    Format((".json", ".jsonl", ".ndjson"), _read_json, _in_its_encoding(_patch_json)),
    Format((".parquet",), _read_parquet, _patch_parquet),
    Format((".xlsx",), _read_workbook, _patch_workbook, _data_sheets),
)
SUFFIXES = tuple(suffix for each in FORMATS for suffix in each.suffixes)
