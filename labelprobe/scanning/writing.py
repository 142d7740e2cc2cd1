"""The mended copy: where it may go, which cells change, and a file or folder like the source."""

import json
import os
import re
import shutil
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa

from labelprobe.data.columns import offered
from labelprobe.data.delimited import HEADER_WITHIN, find_header, under_header
from labelprobe.data.files import numbered, read_file, split_named
from labelprobe.data.loading import DataOptions
from labelprobe.data.nesting import LISTS
from labelprobe.data.table import TEXT_NAMES, Columns, Origin, Table, matching
from labelprobe.data.task import cell_text
from labelprobe.scanning.account import Account, Cells, count_changes
from labelprobe.scanning.mending import Mend
from labelprobe.scanning.reading import Scanned
from labelprobe.scanning.records import CellEdit, edited, edits
from labelprobe.scanning.rewriting import edited_table, rewritten
from perturbations.errors import InputError, listing

FROM_MEMORY = (".csv", ".tsv", ".jsonl", ".parquet")
RowEdits = dict[int, list[CellEdit]]


class Part(NamedTuple):
    """A table of the source. `columns` has its own name for each column to mend, and `name` its split's, if any."""

    table: Table
    columns: Mapping[str, str]
    name: str = ""


def local(source: Any) -> Path | None:
    """The file or folder that a source is, if it is one."""
    path = Path(source).expanduser() if isinstance(source, str | PathLike) else None
    return path if path and path.exists() else None


def check_free(target: Path, option: str, sources: Iterable[Any], overwrite: bool) -> None:
    """Refuse a place where writing would touch what is read or, without `overwrite`, replace anything."""
    place = target.resolve()
    taken = [each for each in (place, *(place.iterdir() if place.is_dir() else ())) if each.exists()]
    for path in filter(None, map(local, sources)):
        if path.resolve() in place.parents:
            raise InputError(f"{option} {target} is inside {path}, which is being read. Choose a place outside it.")
        own = [each for each in (path, *(path.iterdir() if path.is_dir() else ())) if each.exists()]
        if any(one.samefile(other) for one in own for other in taken):
            raise InputError(f"{option} {target} would overwrite {path}, which is being read. Choose another place.")
    if not overwrite and (place.is_file() or len(taken) > 1):
        raise InputError(f"{target} exists. Give {option} another place, or add --overwrite to replace it.")


def check_target(target: Path, source: Any, scanned: Scanned) -> None:
    """Refuse a file for a folder, a folder for a file, another format, and a folder that holds other things."""
    path, place = local(source), target.resolve()
    if not _is_folder(target, source, scanned):
        suffixes = (path.suffix.lower(),) if path else FROM_MEMORY
        if place.is_dir() or target.suffix.lower() not in suffixes:
            raise InputError(
                f"--mend writes a copy in the same format, so it takes a file that ends in {' or '.join(suffixes)}, "
                f"such as mended{suffixes[0]}."
            )
        return
    if place.is_file():
        raise InputError(f"The data is a folder of splits, so --mend takes a folder, and {target} is a file.")
    held = {each.name for each in place.iterdir()} if place.exists() else set()
    ours = {each.name for each in path.iterdir()} if path else {name for name in held if name.endswith(".parquet")}
    if theirs := sorted(held - ours):
        raise InputError(f"--mend {target} already holds {listing(theirs, 3)}. Choose a new or empty folder.")


def _is_folder(target: Path, source: Any, scanned: Scanned) -> bool:
    if path := local(source):
        return path.is_dir()
    is_divided = isinstance(source, str | Mapping)
    return is_divided and (len(scanned.gathered.tables) > 1 or target.suffix.lower() not in FROM_MEMORY)


def write_copy(source: Any, options: DataOptions, scanned: Scanned, mend: Mend, target: Path) -> Account:
    """Write the source with every table mended, whole or not at all, and compare what was written with it."""
    path, place, writer = local(source), target.resolve(), _Writer(options, scanned, mend)
    place.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=place.parent, prefix=".mend-") as folder:
        draft = Path(folder) / place.name
        if _is_folder(target, source, scanned):
            draft.mkdir()
        if path and scanned.gathered.tables[0].origin:
            writer.files(path, draft)
        else:
            writer.data_sets(source, draft)
        if path:
            _copy_permissions(path, draft)
        account = count_changes(writer.compared, writer.rows, writer.unmended)
        if draft.is_dir():
            shutil.copytree(draft, place, dirs_exist_ok=True, copy_function=os.replace)
        else:
            draft.replace(place)
    return account


def _copy_permissions(source: Path, copy: Path) -> None:
    """A folder stays open to its owner. A file that the source lacks, as a new shard, goes by one of its kind."""
    if copy.is_file():
        shutil.copymode(source, copy)
        return
    for each in copy.iterdir():
        for like in [own for own in (source / each.name, *source.glob(f"*{each.suffix}")) if own.exists()][:1]:
            _copy_permissions(like, each)
    copy.chmod(stat.S_IMODE(source.stat().st_mode) | stat.S_IRWXU)


class _Writer:
    """As it writes, it gathers the cells of the source and of the copy, and the files that it could not mend."""

    def __init__(self, options: DataOptions, scanned: Scanned, mend: Mend) -> None:
        self.options, self.gathered, self.mend = replace(options, raw=True), scanned.gathered, mend
        self.rows, self.compared, self.unmended = 0, list[Cells](), dict[str, list[str]]()

    def files(self, path: Path, draft: Path) -> None:
        for file in sorted(each for each in path.iterdir() if each.is_file()) if path.is_dir() else [path]:
            copy, parts = draft / file.name if path.is_dir() else draft, self._parts(file)
            changes = [(part.table, part.table.origin, self._edits(part)) for part in parts if part.table.origin]
            if any(rows for _, _, rows in changes):
                copy.write_bytes(rewritten(file, changes, self.options.encoding))
                written = {table.origin.part: table for table in self._read(copy, parts) if table.origin}
            else:
                shutil.copyfile(file, copy)
                written = {origin.part: table for table, origin, _ in changes}
            for part, (_, origin, _) in zip(parts, changes, strict=True):
                name = part.table.source.replace(str(file), file.name, 1)
                self._compare(part, written[origin.part], name)
            if self.mend and not any(part.columns for part in parts):
                self.unmended[file.name] = _lines(copy, self.options.encoding)

    def _parts(self, file: Path) -> list[Part]:
        """Every table of a file that the scan read, or that has a column to mend."""
        parts = {
            table.origin.part: Part(table, self._columns(table, spellings))
            for table, spellings in zip(self.gathered.tables, self.gathered.spellings, strict=True)
            if table.origin and table.origin.path == file
        }
        if not self.mend or (parts and file.suffix.lower() not in (".xlsx", ".json")):
            return list(parts.values())
        is_split = any(map(split_named, re.split(r"[\W_]+", file.stem)))
        with suppress(InputError):  # It is no table, and the account says that it was not mended.
            for table in self._read(file):
                if table.origin and (
                    columns := self._columns(table, {}, is_split or bool(split_named(table.origin.part)))
                ):
                    parts.setdefault(table.origin.part, Part(table, columns))
        return list(parts.values())

    def _read(self, file: Path, like: Sequence[Part] = ()) -> list[Table]:
        """All of its tables, labelled or not."""
        names = [str(name) for part in like for name in part.table.frame.columns]
        columns = (
            _Header(tuple(names), needs_label=False)
            if like
            else _AnyColumn(tuple(self.mend.columns), needs_label=False)
        )
        if file.suffix.lower() != ".xlsx":
            return list(read_file(file, columns, self.options.encoding, raw=True).values())
        try:
            sheets = pd.read_excel(file, sheet_name=None, header=None, dtype=object, keep_default_na=False)
        except Exception as error:  # The library has many kinds of error for a damaged file.
            raise InputError(f"{file} is not a readable workbook: {error}") from error
        tables, headers = [], {part.table.origin.part: part.table for part in like if part.table.origin}
        for name, grid in sheets.items():
            if len(grid):
                own = _Header(tuple(map(str, headers[name].frame.columns))) if name in headers else columns
                at = find_header(grid.head(HEADER_WITHIN).to_numpy().tolist(), own)
                table = under_header(numbered(grid).iloc[at:], f'{file}, sheet "{name}"')
                tables.append(replace(table, origin=Origin(file, name)))
        return tables

    def _columns(self, table: Table, spellings: Mapping[str, str], is_split: bool = False) -> dict[str, str]:
        """In a split's table, a lone text may go by another usual name."""
        found, names = {}, table.names()
        for column in self.mend.columns:
            stem, bracket, place = (
                column.rpartition("[") if _is_item(column, [*spellings, *names]) else (column, "", "")
            )
            own = [spellings[stem]] if stem in spellings else matching(names, [stem])
            if not own and is_split and self.gathered.reading.text_columns == (column,):
                own = usual if len(usual := matching(names, TEXT_NAMES)) == 1 else []
            if own:
                found[column] = own[0] + bracket + place
        return found

    def _edits(self, part: Part) -> RowEdits:
        """The edits of each changed row, by that row's number."""
        frame, changes = part.table.frame, defaultdict[int, list[CellEdit]](list)
        numbers = frame.index.tolist()
        for column, own in part.columns.items():
            holders = {name: cells.tolist() for name, cells in list(frame.items())[::-1] if own.startswith(str(name))}
            for row, old in enumerate(_texts(part.table, own)):
                if (text := self.mend.cell(column, old)) == old:
                    continue
                record = {name: cells[row] for name, cells in holders.items()}
                for keys, new in changes[numbers[row]]:  # Options that share a cell are changed in turn.
                    record = edited(record, keys, new) if keys[0] in record else record
                changes[numbers[row]] += edits(record, own, text)
        return changes

    def _compare(self, part: Part, written: Table, name: str) -> None:
        self.rows += len(part.table.frame)
        for own in part.columns.values():
            rows = part.table.frame.index.tolist()
            self.compared.append(Cells(name, own, rows, _texts(part.table, own), _texts(written, own)))

    def data_sets(self, source: Any, draft: Path) -> None:
        """A save_to_disk folder stays one. Other data that has no file goes by the target's suffix, or to Parquet."""
        known = {table.source: own for table, own in zip(self.gathered.tables, self.gathered.spellings, strict=True)}
        parts = [
            Part(table, self._columns(table, known.get(table.source, {}), is_split=True), name)
            for name, table in self.options.read(source)
        ]
        data = _loaded(source, self.options.config)
        originals = [data[part.name] for part in parts] if isinstance(data, Mapping) else [data]
        mended = [_edited(part.table, own, self._edits(part)) for part, own in zip(parts, originals, strict=True)]
        if local(source):
            from datasets import Dataset, DatasetDict

            sets = [Dataset(table, old.info, old.split) for table, old in zip(mended, originals, strict=True)]
            whole = DatasetDict(zip(data, sets, strict=True)) if isinstance(data, Mapping) else sets[0]
            whole.save_to_disk(draft)
            written = [table for _, table in self.options.read(draft)]
        else:
            written = []
            if len(parts) > 1 and not draft.is_dir():
                raise InputError(f"The data has the parts {listing(data)}, so --mend takes a folder, such as mended.")
            for part, rows in zip(parts, mended, strict=True):
                name = split_named(part.name) or re.sub(r"[^\w-]", "_", part.name)
                _write(rows, file := draft / f"{name}.parquet" if draft.is_dir() else draft)
                columns = _Header(tuple(map(str, part.table.frame.columns)), needs_label=False)
                written.append(read_file(file, columns, None, raw=True)[""])
        for part, table in zip(parts, written, strict=True):
            self._compare(part, table, part.table.source)


class _AnyColumn(Columns):
    """A file that the scan did not read may have only some of the columns to mend, or a usual name for its text."""

    def are_in(self, header: Sequence[Any]) -> bool:
        names = [name.partition(".")[0].partition("[")[0] for name in self.text or ()]
        return bool(matching(header, [*(self.text or ()), *names, *TEXT_NAMES]))


class _Header(Columns):
    """The columns of a table that was read before."""

    def are_in(self, header: Sequence[Any]) -> bool:
        return {str(name).strip() for name in self.text or ()} - {""} <= {str(name).strip() for name in header}


def _is_item(column: str, names: Sequence[str]) -> bool:
    """Whether it is a place in a list of options, as "choices[2]" is."""
    return column not in names and bool(re.search(r"\[\d+\]$", column))


def _texts(table: Table, column: str) -> list[str]:
    if not _is_item(column, table.names()):
        return list(map(cell_text, table.cells[column].tolist())) if column in table.cells else []
    stem, _, place = column[:-1].rpartition("[")
    options = map(offered, table.cells[stem].tolist() if stem in table.cells else ())
    return [own.texts[int(place)] if own and int(place) < len(own.texts) else "" for own in options]


def _lines(file: Path, encoding: str | None) -> list[str]:
    """None of a file that is not text."""
    try:
        with file.open(encoding=encoding or "utf-8") as lines:
            return list(lines)
    except UnicodeError:
        return []


def _loaded(source: Any, config: str | None) -> Any:
    if not isinstance(source, str | PathLike):
        return source
    from datasets import load_dataset, load_from_disk

    return load_from_disk(str(path)) if (path := local(source)) else load_dataset(source, config)


def _edited(table: Table, original: Any, rows: RowEdits) -> pa.Table | pd.DataFrame:
    """A Dataset is changed in Arrow, since pandas turns whole numbers with a gap among them into rounded floats."""
    if hasattr(original, "features") and hasattr(original, "num_rows"):
        about = {b"huggingface": json.dumps({"info": {"features": original.features.to_dict()}})}
        return edited_table(original.with_format("arrow")[:], rows).replace_schema_metadata(about)
    frame = table.frame.copy()
    for name in {keys[0] for own in rows.values() for keys, _ in own}:
        cells = frame[name].tolist()
        for number, own in rows.items():
            for keys, new in own:
                if keys[0] == name:
                    cells[number - 1] = edited(cells[number - 1], keys[1:], new)
        frame[name] = pd.Series(cells, index=frame.index, dtype=object)
    return frame


def _write(rows: pa.Table | pd.DataFrame, path: Path) -> None:
    from pyarrow import parquet

    suffix = path.suffix.lower()
    if suffix == ".parquet":
        parquet.write_table(
            rows if isinstance(rows, pa.Table) else pa.Table.from_pandas(rows, preserve_index=False), path
        )
        return
    frame = pd.DataFrame(rows.to_pydict(), dtype=object) if isinstance(rows, pa.Table) else rows
    if suffix == ".jsonl":
        with path.open("w", encoding="utf-8") as file:
            file.writelines(_json_lines(frame))
    else:
        frame.to_csv(path, sep="\t" if suffix == ".tsv" else ",", index=False)


def _json_lines(frame: pd.DataFrame) -> Iterator[str]:
    """pandas' own writer keeps 15 digits of a float at most."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {str(key): plain(each) for key, each in value.items()}
        if isinstance(value, LISTS):
            return list(map(plain, value))
        if pd.isna(value):
            return None
        return value.isoformat() if hasattr(value, "isoformat") else value.item() if hasattr(value, "item") else value

    for record in frame.to_dict("records"):
        yield json.dumps(plain(record), ensure_ascii=False, default=str) + "\n"
