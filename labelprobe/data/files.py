"""One file to its tables, by split name."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import pandas as pd

from labelprobe.data import table as limits
from labelprobe.data.delimited import HEADER_WITHIN, find_header, read_delimited, under_header
from labelprobe.data.nesting import is_chat
from labelprobe.data.table import CHAT_NAMES, Columns, Origin, Table
from perturbations import InputError
from perturbations.errors import listing

SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx")
BY_COLUMN = "\0"  # The part of a JSON file that has a list for each column.
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def split_named(name: object) -> str | None:
    return SPLIT_NAMES.get(str(name).strip().casefold())


def read_file(path: Path, columns: Columns, encoding: str | None, raw: bool = False) -> dict[str, Table]:
    """Sheets or JSON keys that are named for splits, or else one table under the name ""."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"{path} is not of a kind that labelprobe reads: {', '.join(SUFFIXES)}.")
    if suffix in (".parquet", ".xlsx"):
        return _read_binary(path, columns)
    text = read_text(path, encoding, raw)
    if suffix in (".csv", ".tsv", ".txt"):
        return {"": read_delimited(text, path, columns, raw)}
    return _read_json(text, path, columns)


def read_text(path: Path, encoding: str | None, raw: bool) -> str:
    """With `raw`, line endings stay as they are."""
    try:
        _check_size(path, path.stat().st_size)
        with path.open(encoding=encoding or "utf-8-sig", newline="" if raw else None) as file:
            text = file.read()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except LookupError as error:
        raise InputError(f'--encoding "{encoding}" is unknown. Examples are cp1252, utf-16 and gb18030.') from error
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {encoding or 'UTF-8'} text. Name its encoding with --encoding, "
            "such as cp1252, utf-16 or gb18030."
        ) from error
    if not text or text.isspace():
        raise InputError(f"{path} is empty.")
    if "\0" in text:
        raise InputError(f"{path} holds NUL characters, so it is not {encoding or 'UTF-8'} text. Check --encoding.")
    return text


def numbered(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1))


def as_frame(table: Any) -> pd.DataFrame:
    """An Arrow table's cells. Whole numbers beside a gap stay whole, as floats would round a long id."""
    return table.to_pandas(integer_object_nulls=True)


def class_labels(features: Mapping[str, Any]) -> dict[str, list[str]]:
    """The names of each `ClassLabel` column, from Hugging Face features in their JSON form."""
    inner = {
        column: feature.get("feature", feature) for column, feature in features.items() if isinstance(feature, dict)
    }
    return {column: feature["names"] for column, feature in inner.items() if feature.get("_type") == "ClassLabel"}


def _check_size(path: Path, size: int) -> None:
    if size > limits.FILE_BYTES:
        raise InputError(
            f"{path} holds {size / 1024**3:.1f} GiB, and the limit is {limits.FILE_BYTES // 1024**3} GiB. "
            "Give a sample of it."
        )


def _read_binary(path: Path, columns: Columns) -> dict[str, Table]:
    try:
        _check_size(path, path.stat().st_size)
        return {"": _read_parquet(path)} if path.suffix.lower() == ".parquet" else _read_workbook(path, columns)
    except InputError:
        raise
    except Exception as error:  # Each library has many kinds of error for a damaged file.
        raise InputError(f"{path} is not a readable {path.suffix} file: {error}") from error


def _read_parquet(path: Path) -> Table:
    from pyarrow import parquet

    layout = parquet.read_metadata(path)
    _check_size(path, sum(layout.row_group(at).total_byte_size for at in range(layout.num_row_groups)))
    about = json.loads((layout.metadata or {}).get(b"huggingface", "{}"))
    names = class_labels(about.get("info", {}).get("features", {}))
    return Table(numbered(as_frame(parquet.read_table(path))), str(path), names, origin=Origin(path))


def _read_workbook(path: Path, columns: Columns) -> dict[str, Table]:
    with ZipFile(path) as archive:
        _check_size(path, sum(member.file_size for member in archive.infolist()))
    tables = {}
    for name, grid in pd.read_excel(path, sheet_name=None, header=None, dtype=object, keep_default_na=False).items():
        if len(grid):
            at = find_header(grid.head(HEADER_WITHIN).to_numpy().tolist(), columns)
            table = under_header(numbered(grid).iloc[at:], f'{path}, sheet "{name}"')
            tables[name] = replace(table, origin=Origin(path, name))
    if not tables:
        raise InputError(f"{path} is empty.")
    usable = {name: table for name, table in tables.items() if columns.are_in(list(table.frame.columns))}
    usable = usable or dict([next(iter(tables.items()))])
    if len(usable) > 1 and not all(map(split_named, usable)):
        raise InputError(
            f"{path} has data on several sheets: {listing(usable)}. Keep one, or name them train, validation and test."
        )
    first, table = next(iter(usable.items()))
    if others := [name for name in tables if name not in usable]:
        notice = f"These sheets of {path} lack the text or the label column, and are not read: {listing(others)}."
        usable[first] = replace(table, notices=(notice,))
    return usable if len(usable) > 1 else {"": usable[first]}


def _read_json(text: str, path: Path, columns: Columns) -> dict[str, Table]:
    """JSON and JSON Lines are both one value after another, whichever suffix the file has."""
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
    if columns.are_in(list(whole)) and all(isinstance(cells, list | dict) for cells in whole.values()):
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
