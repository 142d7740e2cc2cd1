"""The mended copy: where it may go, which cells change, and a file or folder like the source."""

import json
import os
import shutil
from collections import defaultdict
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from labelprobe.data.table import Table
from labelprobe.scanning.corpus import Corpus
from labelprobe.scanning.reading import Scanned
from labelprobe.scanning.records import CellEdit, edited, edits
from labelprobe.scanning.rewriting import rewritten
from perturbations.errors import InputError, listing

FROM_MEMORY = (".csv", ".tsv", ".jsonl", ".parquet")
RowEdits = dict[int, list[CellEdit]]


def local(source: Any) -> Path | None:
    """The file or folder that a source is, if it is one."""
    path = Path(source).expanduser() if isinstance(source, str | PathLike) else None
    return path if path and path.exists() else None


def check_apart(target: Path, option: str, sources: Iterable[Any]) -> None:
    """Refuse a place where writing would touch what is read."""
    for path in filter(None, map(local, sources)):
        own = [path, *path.iterdir()] if path.is_dir() else [path]
        taken = [target, *target.iterdir()] if target.is_dir() else [target]
        if any(
            one.exists() and other.exists() and one.samefile(other)
            for one in own
            for other in taken
            if other.is_file() or other is target
        ):
            raise InputError(f"{option} {target} would overwrite {path}, which is being read. Choose another place.")


def check_target(target: Path, source: Any, scanned: Scanned) -> None:
    path = local(source)
    if not (path.is_dir() if path else len(scanned.gathered.tables) > 1):
        suffixes = (path.suffix.lower(),) if path else FROM_MEMORY
        if target.is_dir() or target.suffix.lower() not in suffixes:
            raise InputError(
                f"--mend writes a copy in the same format, so it takes a file that ends in {' or '.join(suffixes)}, "
                f"such as mended{suffixes[0]}."
            )
        return
    if target.is_file():
        raise InputError(f"The data is a folder of splits, so --mend takes a folder, and {target} is a file.")
    if path and path.resolve() in target.resolve().parents:
        raise InputError(f"--mend {target} is inside {path}, which is being read. Choose a folder outside it.")
    ours = {each.name for each in path.iterdir()} if path else {f"{name}.parquet" for name in scanned.gathered.splits}
    if target.exists() and (theirs := sorted({each.name for each in target.iterdir()} - ours)):
        raise InputError(f"--mend {target} already holds {listing(theirs, 3)}. Choose a new or empty folder.")


def write_copy(source: Any, scanned: Scanned, mended: Corpus, target: Path) -> int:
    """Write the source with the cells of `mended`, whole or not at all. Returns how many rows changed."""
    tables, changes, path = scanned.gathered.tables, _changes(scanned, mended), local(source)
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=target.parent, prefix=".mend-") as folder:
        draft = Path(folder) / "copy"
        if path and tables[0].origin:
            by_file = defaultdict(list)
            for table, rows in zip(tables, changes, strict=True):
                if table.origin:
                    by_file[table.origin.path].append((table, table.origin, rows))
            for file in [each for each in path.iterdir() if each.is_file()] if path.is_dir() else [path]:
                copy = draft / file.name if path.is_dir() else draft
                copy.parent.mkdir(exist_ok=True)
                if file in by_file:
                    copy.write_bytes(rewritten(file, by_file[file], scanned.gathered.reading.encoding))
                else:
                    shutil.copyfile(file, copy)
        else:
            _from_memory(scanned, changes, path, draft, target.suffix.lower())
        if draft.is_dir():
            shutil.copytree(draft, target, dirs_exist_ok=True, copy_function=os.replace)
        else:
            draft.replace(target)
    return sum(map(len, changes))


def emptied(corpus: Corpus, mended: Corpus) -> dict[str, int]:
    """The columns in which a mend leaves nothing of some cells, and how many those are."""

    def blank(cells: pa.Array) -> int:
        return pc.sum(pc.equal(pc.utf8_trim_whitespace(cells), "")).as_py() or 0

    changed = {name: cells for name, cells in mended.columns.items() if cells is not corpus.columns[name]}
    return {name: lost for name, cells in changed.items() if (lost := blank(cells) - blank(corpus.columns[name]))}


def _changes(scanned: Scanned, mended: Corpus) -> list[RowEdits]:
    """For each table, the edits of each changed row, by that row's number."""
    gathered, count = scanned.gathered, len(scanned.rows)
    places = gathered.places.take(scanned.rows)
    starts = np.cumsum([0, *(len(table.frame) for table in gathered.tables)])
    changes: list[RowEdits] = [defaultdict(list) for _ in gathered.tables]
    for column, cells in mended.columns.items():
        if cells is scanned.corpus.columns[column]:
            continue
        changed = pc.indices_nonzero(pc.not_equal(cells[:count], scanned.corpus.columns[column][:count])).to_numpy()
        for at, (table, spellings) in enumerate(zip(gathered.tables, gathered.spellings, strict=True)):
            rows = changed[places.source[changed] == at]
            stem, bracket, place = column.rpartition("[") if column not in spellings else (column, "", "")
            own = spellings.get(stem, stem) + bracket + place
            holders = {
                name: values.tolist() for name, values in list(table.frame.items())[::-1] if own.startswith(str(name))
            }
            numbers, inside = places.row[rows].tolist(), (scanned.rows[rows] - starts[at]).tolist()
            for number, row, text in zip(numbers, inside, mended.texts(column, rows), strict=True):
                record = {name: values[row] for name, values in holders.items()}
                for keys, new in changes[at].get(number, ()):  # Options that share a cell are changed in turn.
                    record = edited(record, keys, new) if keys[0] in record else record
                changes[at][number] += edits(record, own, text)
    return changes


def _from_memory(scanned: Scanned, changes: list[RowEdits], saved: Path | None, draft: Path, suffix: str) -> None:
    """A save_to_disk folder stays one. Other data that has no file goes by the target's suffix, or to Parquet files."""
    gathered = scanned.gathered
    frames = [_frame(table, rows) for table, rows in zip(gathered.tables, changes, strict=True)]
    if saved:
        from datasets import Dataset, DatasetDict, load_from_disk

        data, by_source = load_from_disk(str(saved)), {table.source: at for at, table in enumerate(gathered.tables)}

        def part(old: Any, source: str) -> Any:
            if source not in by_source:
                return old
            return Dataset.from_pandas(frames[by_source[source]], old.features, old.info, preserve_index=False)

        if isinstance(data, DatasetDict):
            DatasetDict({name: part(old, f"{saved} ({name})") for name, old in data.items()}).save_to_disk(draft)
        else:
            part(data, str(saved)).save_to_disk(draft)
    elif len(frames) > 1:
        draft.mkdir()
        starts = np.cumsum([0, *map(len, frames)])
        for frame, table, start in zip(frames, gathered.tables, starts, strict=False):
            if len(frame):
                _to_parquet(frame, table.class_labels, draft / f"{gathered.splits[start]}.parquet")
    elif suffix == ".parquet":
        _to_parquet(frames[0], gathered.tables[0].class_labels, draft)
    elif suffix == ".jsonl":
        frames[0].to_json(
            draft, orient="records", lines=True, force_ascii=False, date_format="iso", double_precision=15
        )
    else:
        frames[0].to_csv(draft, sep="\t" if suffix == ".tsv" else ",", index=False)


def _frame(table: Table, rows: RowEdits) -> pd.DataFrame:
    frame = table.frame.copy()
    for name in {keys[0] for own in rows.values() for keys, _ in own}:
        cells = frame[name].tolist()
        for number, own in rows.items():
            for keys, new in own:
                if keys[0] == name:
                    cells[number - 1] = edited(cells[number - 1], keys[1:], new)
        frame[name] = pd.Series(cells, index=frame.index)
    return frame


def _to_parquet(frame: pd.DataFrame, class_labels: Mapping[str, Any], path: Path) -> None:
    from pyarrow import parquet

    table = pa.Table.from_pandas(frame, preserve_index=False)
    features = {
        name: {"names": list(names), "_type": "ClassLabel"}
        for name, names in class_labels.items()
        if pa.types.is_integer(table.field(name).type)
    }
    about = {b"huggingface": json.dumps({"info": {"features": features}})} if features else {}
    parquet.write_table(table.replace_schema_metadata(table.schema.metadata | about), path)
