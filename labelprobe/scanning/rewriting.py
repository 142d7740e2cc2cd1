"""A file's bytes with some cells changed. Text and workbooks are patched in place, so the rest stays as it is."""

import codecs
import csv
import json
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from io import BytesIO
from itertools import count, islice
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.sax.saxutils import escape
from zipfile import ZipFile

import pandas as pd
import pyarrow as pa

from labelprobe.data.columns import letter
from labelprobe.data.delimited import lines_of
from labelprobe.data.files import BY_COLUMN
from labelprobe.data.table import Origin, Table
from labelprobe.scanning.records import CellEdit, edited
from perturbations.errors import InputError

# For each table of one file, the edits of each row, by its number in the table's index.
Changes = Sequence[tuple[Table, Origin, Mapping[int, list[CellEdit]]]]
BETWEEN = re.compile(r"[ \t\r\n,:]*")
FORMULA = re.compile(r"<(\w+:)?f[ >/]")


def rewritten(path: Path, changes: Changes, encoding: str | None) -> bytes:
    if path.suffix.lower() == ".parquet":
        return _parquet(path, changes[0][2])
    if path.suffix.lower() == ".xlsx":
        return _workbook(path, changes)
    data = path.read_bytes()
    # These codecs would choose a byte-order mark and an order of their own. Plain ones leave the file's.
    codec = codecs.lookup(encoding or "utf-8").name.removesuffix("-sig")
    if codec in ("utf-16", "utf-32"):
        codec += "-be" if data.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)) else "-le"
    text = data.decode(codec)
    mark, text = "\ufeff" * text.startswith("\ufeff"), text.removeprefix("\ufeff")
    table, origin, rows = changes[0]
    pieces = _delimited(text, table, origin.dialect, rows) if origin.dialect else _json(text, changes)
    return (mark + "".join(pieces)).encode(codec)


def _delimited(
    text: str, table: Table, dialect: Mapping[str, Any], rows: Mapping[int, list[CellEdit]]
) -> Iterator[str]:
    dialect = dict(dialect)
    above, lines, record = dialect.pop("above"), lines_of(text), list[str]()
    header, delimiter, quotes = list(table.frame.columns), dialect["delimiter"], dialect["quoting"] != csv.QUOTE_NONE
    quoted = r'(?P<quoted>"[^"]*(?:""[^"]*)*")|' * quotes
    cell = re.compile(rf"{' *' * dialect['skipinitialspace']}(?P<cell>{quoted}[^{re.escape(delimiter)}\r\n]*)")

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


def _json(text: str, changes: Changes) -> Iterator[str]:
    decoder = json.JSONDecoder()
    tree: dict[Any, Any] = {}  # Nested keys, down to a tuple that holds the new value.
    for _, origin, rows in changes:
        is_array = re.match(r"\s*\[", text) is not None
        columns = json.loads(text) if origin.part == BY_COLUMN else {}
        index = pd.DataFrame(columns, dtype=object).index
        for number, own in rows.items():
            for keys, new in own:
                if origin.part == BY_COLUMN:
                    keys = (
                        0,
                        keys[0],
                        index[number - 1] if isinstance(columns[keys[0]], dict) else number - 1,
                        *keys[1:],
                    )
                else:
                    keys = (*((0, origin.part) if origin.part is not None else (0,) * is_array), number - 1, *keys)
                node = tree
                for key in keys[:-1]:
                    node = node.setdefault(key, {})
                node[keys[-1]] = (new,)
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

    members(0, tree, False)
    done = 0
    for start, end, new in patches:
        yield text[done:start] + new
        done = end
    yield text[done:]


def edited_table(table: pa.Table, rows: Mapping[int, list[CellEdit]]) -> pa.Table:
    """The columns that have no edit are the same arrays."""
    for name in {keys[0] for own in rows.values() for keys, _ in own}:
        cells, field = table[name].to_pylist(), table.field(name)
        for number, own in rows.items():
            for keys, new in own:
                if keys[0] == name:
                    cells[number - 1] = edited(cells[number - 1], keys[1:], new)
        cells = pa.array(cells, field.type)
        field = field.with_nullable(field.nullable or cells.null_count > 0)
        table = table.set_column(table.schema.get_field_index(name), field, cells)
    return table


def _parquet(path: Path, rows: Mapping[int, list[CellEdit]]) -> bytes:
    from pyarrow import parquet

    table, group = edited_table(parquet.read_table(path), rows), parquet.read_metadata(path).row_group(0)
    out, packing = BytesIO(), group.column(0).compression.replace("UNCOMPRESSED", "NONE")
    parquet.write_table(table, out, row_group_size=group.num_rows or None, compression=packing)
    return out.getvalue()


def _workbook(path: Path, changes: Changes) -> bytes:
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


def _sheet(xml: str, table: Table, rows: Mapping[int, list[CellEdit]]) -> str:
    header = list(table.frame.columns)
    waiting = {f"{letter(header.index(keys[0]))}{number}": new for number, own in rows.items() for keys, new in own}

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
