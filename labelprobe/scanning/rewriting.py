"""A file's bytes with some cells changed. Text and workbooks are patched in place, so the rest stays as it is."""

import codecs
import csv
import json
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.sax.saxutils import escape
from zipfile import ZipFile

import pandas as pd
import pyarrow as pa

from labelprobe.data.choices import letter
from labelprobe.data.delimited import lines_of
from labelprobe.data.files import BY_COLUMN
from labelprobe.data.table import Origin, Table
from labelprobe.scanning.records import CellEdit, edited
from perturbations.errors import InputError

# For each table of one file, the edits of each row, by its number in the table's index.
Changes = Sequence[tuple[Table, Origin, Mapping[int, list[CellEdit]]]]
BETWEEN = re.compile(r"[ \t\r\n,:]*")


def rewritten(path: Path, changes: Changes, encoding: str | None) -> bytes:
    if not any(rows for _, _, rows in changes):
        return path.read_bytes()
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
        count = 0
        while (at := skip(at)) < len(text) and text[at] not in "]}":
            key, at = decoder.raw_decode(text, at) if keyed else (count, at)
            start, inner, count = skip(at), node.get(key), count + 1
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


def _parquet(path: Path, rows: Mapping[int, list[CellEdit]]) -> bytes:
    from pyarrow import parquet

    table, group = parquet.read_table(path), parquet.read_metadata(path).row_group(0)
    for name in {keys[0] for own in rows.values() for keys, _ in own}:
        cells, field = table[name].to_pylist(), table.field(name)
        for number, own in rows.items():
            for keys, new in own:
                if keys[0] == name:
                    cells[number - 1] = edited(cells[number - 1], keys[1:], new)
        cells = pa.array(cells, field.type)
        field = field.with_nullable(field.nullable or cells.null_count > 0)
        table = table.set_column(table.schema.get_field_index(name), field, cells)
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
        sheets = {files[origin.part]: (table, rows) for table, origin, rows in changes}
        for member in book.infolist():
            data = book.read(member)
            if member.filename in sheets:
                data = _sheet(data.decode(), *sheets[member.filename]).encode()
            copy.writestr(member, data)
    return out.getvalue()


def _sheet(xml: str, table: Table, rows: Mapping[int, list[CellEdit]]) -> str:
    header = list(table.frame.columns)
    waiting = {f"{letter(header.index(keys[0]))}{number}": new for number, own in rows.items() for keys, new in own}

    def cell(found: re.Match[str]) -> str:
        if found["at"] not in waiting or re.search(r"<(\w+:)?f[ >/]", found[0]):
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
