"""The mended copy: where it may go, a file or folder like the source, and the account of what changed."""

import json
import os
import re
import shutil
import stat
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from difflib import SequenceMatcher
from heapq import nlargest
from itertools import chain, islice, zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from labelprobe.data.files import files_under, lines_of, packed_like, read_text, rewritten
from labelprobe.data.folders import read_texts, splits_in_name
from labelprobe.data.formats import (
    LINES,
    FileOptions,
    IsHeader,
    RowEdits,
    edited_columns,
    edited_table,
    format_of,
    is_data,
    patched_file,
    read_file,
    whole_suffix,
)
from labelprobe.data.loading import Source
from labelprobe.data.nesting import CellEdit, cell_text, edited, edits, offered, plain
from labelprobe.data.reader import local
from labelprobe.data.table import TEXT_NAMES, Table, matching, row_place, split_named
from labelprobe.notices import Notice
from labelprobe.scanning.characters import is_prose_mark, quoted, visible
from labelprobe.scanning.mending import Mend
from perturbations.errors import InputError, listing, option

FROM_MEMORY = (".csv", ".tsv", ".jsonl", ".parquet")
SHOWN = 3
MOST_COMPARED, MOST_WORDINGS = 2000, 30  # Changed cells that are searched for recurring wording, and wordings counted.
RECURRING = 0.02  # The share of those cells that a wording must have gone from.
CONTEXT = 20  # Characters shown on either side of a change.
WORD_PAIR = re.compile(r"(?<!\w)(?=(\w+[^\w\n]{1,2}\w+))")


@dataclass(frozen=True)
class Change:
    """A cell before and after, cut down to where they differ."""

    place: str
    column: str
    deleted: int
    before: str
    after: str


@dataclass(frozen=True)
class Account:
    """What a mend did to the columns that it changes, and what it left.

    `characters` counts those columns in the source, and `deleted` what the copy has fewer. `emptied` has the cells left
    blank, by column. `wording_left` has wording that was deleted from many rows, and how many rows or lines still have
    it. `unmended_files` were copied as they are. `left` names each leak and suspect of the copy.
    """

    rows: int
    rows_changed: int
    characters: int
    deleted: int
    largest: tuple[Change, ...]
    emptied: Mapping[str, int]
    wording_left: Mapping[str, int]
    unmended_files: tuple[str, ...]
    left: tuple[str, ...] = ()

    @property
    def share_deleted(self) -> float:
        return self.deleted / max(self.characters, 1)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"share_deleted": round(self.share_deleted, 6)}

    @property
    def changes(self) -> Notice:
        if not self.rows_changed:
            return Notice("no-row-changed")
        counts = {"changed": self.rows_changed, "rows": self.rows, "deleted": self.deleted}
        return Notice("rows-changed", share=self.share_deleted, **counts)

    def details(self) -> Iterator[Notice]:
        """The largest changes, then what is left."""
        for rank, change in enumerate(self.largest):
            texts = {name: visible(getattr(change, name)) for name in ("place", "column", "before", "after")}
            yield Notice("large-change" if rank else "largest-change", **texts)
        for column, count in self.emptied.items():
            yield Notice("cells-emptied", column=column, rows=count)
        for wording, count in self.wording_left.items():
            yield Notice("wording-left", wording=quoted(wording), rows=count)
        if self.unmended_files:
            yield Notice("files-unmended", files=list(self.unmended_files))
        yield from (Notice("left-in-copy", finding=each) for each in self.left[:SHOWN])
        if self.left[SHOWN:]:
            yield Notice("more-left-in-copy", count=len(self.left) - SHOWN)


class _Part(NamedTuple):
    """A table of the source. `columns` has its own name for each column to mend, and `name` its split's, if any."""

    table: Table
    columns: Mapping[str, str]
    name: str = ""


def check_free(target: Path, name: str, sources: Iterable[Any], overwrite: bool) -> None:
    """Refuse a place where writing would touch what is read or, without `overwrite`, replace anything."""
    place, given = target.resolve(), option(name, str(target))
    taken = [each for each in (place, *(place.iterdir() if place.is_dir() else ())) if each.exists()]
    for path in filter(None, map(local, sources)):
        if path.resolve() in place.parents:
            raise InputError(f"{given} is inside {path}, which is being read. Choose a place outside it.")
        read = [each for each in (path, *(path.iterdir() if path.is_dir() else ())) if each.exists()]
        if any(one.samefile(other) for one in read for other in taken):
            raise InputError(f"{given} would overwrite {path}, which is being read. Choose another place.")
    if not overwrite and (place.is_file() or len(taken) > 1):
        raise InputError(
            f"{target} exists. Give {option(name)} another place, or add {option('overwrite', True)} to replace it."
        )


def check_target(target: Path, source: Source) -> None:
    """Refuse a file for a folder, a folder for a file, another format, and a folder that holds other things."""
    path, place = local(source.data), target.resolve()
    if not _is_folder(target, source):
        suffixes = (whole_suffix(path),) if path else FROM_MEMORY
        if place.is_dir() or whole_suffix(target) not in suffixes:
            raise InputError(
                f"{option('mend')} writes a copy in the same format, so it takes a file with a name such as "
                f"{' or '.join(f'mended{suffix}' for suffix in suffixes)}."
            )
        return
    if place.is_file():
        raise InputError(f"The data is a folder, so {option('mend')} takes a folder, and {target} is a file.")
    if not place.exists():
        return
    held = list(place.iterdir())
    ours = {each.name for each in (path.iterdir() if path else place.glob("*.parquet"))}
    theirs = sorted(each.name for each in held if each.name not in ours)
    if path and not theirs and source.rows.tables[0].origin:  # A stale file in a class's folder would be a row.
        names = [each.relative_to(place) for each in files_under(place)]
        theirs = [str(name) for name in names if not (path / name).exists() or (path / name).samefile(place / name)]
    if theirs:
        raise InputError(f"{target} already holds {listing(theirs, 3)}. Give {option('mend')} a new or empty folder.")


def _is_folder(target: Path, source: Source) -> bool:
    if path := local(source.data):
        return path.is_dir()
    is_divided = isinstance(source.data, str | Mapping)
    return is_divided and (len(source.rows.tables) > 1 or target.suffix.lower() not in FROM_MEMORY)


def write_copy(source: Source, mend: Mend, target: Path) -> Account:
    """Write the source with every table mended, whole or not at all, and compare what was written with it."""
    path, place, writer = local(source.data), target.resolve(), _Writer(source, mend)
    place.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=place.parent, prefix=".mend-") as folder:
        draft = Path(folder) / place.name
        if _is_folder(target, source):
            draft.mkdir()
        if path and source.rows.tables[0].origin:
            writer.files(path, draft)
        else:
            writer.data_sets(draft)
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
        for like in islice(filter(Path.exists, chain([source / each.name], source.glob(f"*{each.suffix}"))), 1):
            _copy_permissions(like, each)
    copy.chmod(stat.S_IMODE(source.stat().st_mode) | stat.S_IRWXU)


class _Writer:
    """As it writes, it gathers the cells of the source and of the copy, and the files that it could not mend."""

    def __init__(self, source: Source, mend: Mend) -> None:
        self.source, self.gathered, self.mend, self.options = source, source.rows, mend, source.file_options
        self.rows, self.compared, self.unmended = 0, list[Cells](), dict[str, list[str]]()

    def files(self, path: Path, draft: Path) -> None:
        """Copy every file, then write anew those that change."""
        names = {file: file.relative_to(path) for file in files_under(path)} if path.is_dir() else {path: Path()}
        for file, name in names.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, draft / name)
        scanned = defaultdict[Path, list[_Part]](list)
        for table, spellings in zip(self.gathered.tables, self.gathered.spellings, strict=True):
            part = _Part(table, self._columns(table, spellings))
            if table.origin and table.files:
                folder = table.origin.path.relative_to(path)
                self._text_files(part, table.origin.path, draft / folder, folder.as_posix())
                for text_file in table.files:
                    del names[table.origin.path / text_file]
            elif table.origin:
                scanned[table.origin.path].append(part)
        for file, name in names.items():
            self._file(file, draft / name, name.as_posix() if name.name else file.name, scanned[file])

    def _text_files(self, part: _Part, folder: Path, copy: Path, name: str) -> None:
        files, encoding = part.table.files, self.options.encoding
        for number, ((_, text),) in self._edits(part).items():
            file = files[number - 1]
            data = rewritten(folder / file, encoding, lambda _, text=text: text)  # type: ignore[misc]
            (copy / file).write_bytes(packed_like(folder / file, data))
        self._compare(part, read_texts(copy, files, encoding), name)

    def _file(self, file: Path, copy: Path, name: str, scanned: list[_Part]) -> None:
        # What the user said of the data's layout need not hold for a file that was not taken for data.
        options = self.options if scanned else FileOptions(self.options.is_header, self.options.encoding)
        parts = self._parts(file, scanned, options)
        changes = [(part.table, part.table.origin, self._edits(part)) for part in parts if part.table.origin]
        written = {origin.part: table for table, origin, _ in changes}
        if any(rows for _, _, rows in changes):
            copy.write_bytes(patched_file(file, changes, options))
            tables = format_of(copy, options).read(copy, options._replace(is_header=_header_of(parts))).values()
            written = {table.origin.part: table for table in tables if table.origin}
        for part, (table, origin, _) in zip(parts, changes, strict=True):
            after = written[origin.part]
            after = replace(after, frame=after.frame.reindex(table.frame.index))  # An emptied line is no row.
            self._compare(part, after, table.source.replace(str(file), name, 1))
        if self.mend and not any(part.columns for part in parts):
            self.unmended[name] = _lines(copy, options.encoding)

    def _parts(self, file: Path, scanned: list[_Part], options: FileOptions) -> list[_Part]:
        """Every table of a file that the scan read, or that has a column to mend."""
        parts = {part.table.origin.part: part for part in scanned if part.table.origin}
        is_whole = None in parts or parts.keys() & LINES  # Only a file of sheets or keys may hold more tables.
        if not self.mend or is_whole or (not scanned and not is_data(file)):
            return scanned
        is_split = bool(splits_in_name(file))
        with suppress(InputError):  # It is no table, and the account says that it was not mended.
            for table in format_of(file, options).read(file, options._replace(is_header=self._has_a_column)).values():
                part = table.origin and table.origin.part
                if table.origin and (columns := self._columns(table, {}, is_split or bool(split_named(part)))):
                    parts.setdefault(table.origin.part, _Part(table, columns))
        return list(parts.values())

    def _has_a_column(self, header: Sequence[Any]) -> bool:
        """A file that the scan did not read may have only some of the columns to mend, or a usual name for its text."""
        outer = [name.partition(".")[0].partition("[")[0] for name in self.mend.columns]
        return bool(matching(header, [*self.mend.columns, *outer, *TEXT_NAMES]))

    def _columns(self, table: Table, spellings: Mapping[str, str], is_split: bool = False) -> dict[str, str]:
        """In a split's table, a lone text may go by another usual name."""
        found, names = {}, table.names()
        for column in self.mend.columns:
            stem, bracket, place = (
                column.rpartition("[") if _is_item(column, [*spellings, *names]) else (column, "", "")
            )
            same = [spellings[stem]] if stem in spellings else matching(names, [stem])
            if not same and is_split and self.gathered.reading.text_columns == (column,):
                same = usual if len(usual := matching(names, TEXT_NAMES)) == 1 else []
            if same:
                found[column] = same[0] + bracket + place
        return found

    def _edits(self, part: _Part) -> RowEdits:
        """The edits of each changed row, by that row's number."""
        frame, changes = part.table.frame, defaultdict[int, list[CellEdit]](list)
        numbers = frame.index.tolist()
        for column, spelling in part.columns.items():
            holders = {
                name: cells.tolist() for name, cells in list(frame.items())[::-1] if spelling.startswith(str(name))
            }
            for row, old in enumerate(_texts(part.table, spelling)):
                if (text := self.mend.cell(column, old)) == old:
                    continue
                record = {name: cells[row] for name, cells in holders.items()}
                for keys, new in changes[numbers[row]]:  # Options that share a cell are changed in turn.
                    record = edited(record, keys, new) if keys[0] in record else record
                changes[numbers[row]] += edits(record, spelling, text)
        return changes

    def _compare(self, part: _Part, written: Table, name: str) -> None:
        self.rows += len(part.table.frame)
        for column in part.columns.values():
            rows = part.table.frame.index.tolist()
            before, after = _texts(part.table, column), _texts(written, column)
            self.compared.append(Cells(name, column, rows, before, after, part.table.files))

    def data_sets(self, draft: Path) -> None:
        """A save_to_disk folder stays one. Other data that has no file goes by the target's suffix, or to Parquet."""
        known = dict(zip((table.source for table in self.gathered.tables), self.gathered.spellings, strict=True))
        parts = [
            _Part(table, self._columns(table, known.get(table.source, {}), is_split=True), name)
            for name, table in self.source.tables
        ]
        mended = [(part, _edited(part.table, self._edits(part))) for part in parts]
        if local(self.source.data):
            from datasets import Dataset, DatasetDict

            sets = {
                part.name: Dataset(rows, part.table.dataset.info, part.table.dataset.split) for part, rows in mended
            }
            (sets[""] if "" in sets else DatasetDict(sets)).save_to_disk(draft)
            written = [table for _, table in self.source.read(draft)]
        elif len(parts) > 1 and not draft.is_dir():
            names = listing(part.name for part in parts)
            raise InputError(f"The data has the parts {names}, so {option('mend')} takes a folder, such as mended.")
        else:
            written = []
            for part, rows in mended:
                name = split_named(part.name) or re.sub(r"[^\w-]", "_", part.name)
                _write(rows, file := draft / f"{name}.parquet" if draft.is_dir() else draft)
                written.append(read_file(file, FileOptions(_header_of([part])))[""])
        for part, table in zip(parts, written, strict=True):
            self._compare(part, table, part.table.source)


def _header_of(parts: Sequence[_Part]) -> IsHeader:
    """Knows the header of a table that was read before."""
    headers = [{str(name).strip() for name in part.table.frame.columns} - {""} for part in parts]
    return lambda cells: any(header <= {str(cell).strip() for cell in cells} for header in headers)


def _is_item(column: str, names: Sequence[str]) -> bool:
    """Whether it is a place in a list of options, as "choices[2]" is."""
    return column not in names and bool(re.search(r"\[\d+\]$", column))


def _texts(table: Table, column: str) -> list[str]:
    if not _is_item(column, table.names()):
        return list(map(cell_text, table.cells[column].tolist())) if column in table.cells else []
    stem, _, place = column[:-1].rpartition("[")
    options = map(offered, table.cells[stem].tolist() if stem in table.cells else ())
    return [row.texts[int(place)] if row and int(place) < len(row.texts) else "" for row in options]


def _lines(file: Path, encoding: str | None) -> list[str]:
    """None of a file that is not text."""
    try:
        return list(lines_of(read_text(file, encoding)))
    except InputError:
        return []


def _edited(table: Table, rows: RowEdits) -> pa.Table | pd.DataFrame:
    """A Dataset is changed in Arrow, since pandas turns whole numbers with a gap among them into rounded floats."""
    if table.dataset is not None:
        about = {b"huggingface": json.dumps({"info": {"features": table.dataset.features.to_dict()}})}
        return edited_table(table.dataset.with_format("arrow")[:], rows).replace_schema_metadata(about)
    frame = table.frame.copy()
    for name, cells in edited_columns(lambda name: frame[name].tolist(), rows).items():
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
        # pandas' own writer keeps 15 digits of a float at most.
        lines = (json.dumps(plain(row), ensure_ascii=False, default=_iso) + "\n" for row in frame.to_dict("records"))
        path.write_text("".join(lines), encoding="utf-8")
    else:
        frame.to_csv(path, sep="\t" if suffix == ".tsv" else ",", index=False)


def _iso(value: Any) -> str:
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


# The account is counted from the source and from the copy as written, and knows of no marker.


class Cells(NamedTuple):
    """One column of one table, in the source and in the copy. `rows` numbers the source's rows as a user does."""

    table: str
    column: str
    rows: Sequence[int]
    before: Sequence[str]
    after: Sequence[str]
    files: Sequence[str] = ()


def count_changes(columns: Iterable[Cells], rows: int, unmended: Mapping[str, Sequence[str]]) -> Account:
    """`rows` counts the source's rows, and `unmended` has the lines of each file that was copied as it is."""
    columns = list(columns)
    changed = [
        (cells, row, before, after)
        for cells in columns
        for row, before, after in zip_longest(cells.rows, cells.before, cells.after, fillvalue="")
        if before != after
    ]
    largest = nlargest(SHOWN, changed, key=lambda each: (len(each[2]) - len(each[3]), len(each[2])))
    wordings = _deleted_wording(
        [(before, after) for _, _, before, after in changed[:: len(changed) // MOST_COMPARED + 1]]
    )
    return Account(
        rows=rows,
        rows_changed=len({(cells.table, row) for cells, row, _, _ in changed}),
        characters=sum(len(text) for cells in columns for text in cells.before),
        deleted=sum(max(len(before) - len(after), 0) for _, _, before, after in changed),
        largest=tuple(
            Change(
                row_place(cells.table, int(row), cells.files),
                cells.column,
                len(before) - len(after),
                *_excerpts(before, after),
            )
            for cells, row, before, after in largest
        ),
        emptied=Counter(cells.column for cells, _, before, after in changed if before.strip() and not after.strip()),
        wording_left=_still_there(wordings, [*(cells.after for cells in columns), *unmended.values()]),
        unmended_files=tuple(unmended),
    )


def common_ends(before: str, after: str) -> tuple[int, int]:
    """How many characters two texts share at their start, and then at their end."""
    start = shared_start(before, after)
    return start, shared_start(before[start:][::-1], after[start:][::-1])


def shared_start(one: Sequence[Any], other: Sequence[Any]) -> int:
    """The length of what two texts, or two lists, both begin with."""
    return bisect_left(range(min(len(one), len(other))), True, key=lambda at: one[: at + 1] != other[: at + 1])


def _deleted_wording(changed: Sequence[tuple[str, str]]) -> list[str]:
    """What went from many cells: a whole stretch, or two words that stood side by side."""
    counts = Counter[str]()
    for before, after in changed:
        before, after = before.lower(), after.lower()
        start, end = common_ends(before, after)
        gone = set(Counter(WORD_PAIR.findall(before)) - Counter(WORD_PAIR.findall(after)))
        stretch = before[start : len(before) - end].strip()
        if start + end == len(after) and not all(each.isspace() or is_prose_mark(each) for each in stretch):
            gone.add(stretch)
        counts.update(sorted(gone))
    return [
        wording for wording, count in counts.most_common(MOST_WORDINGS) if count >= max(3, RECURRING * len(changed))
    ]


def _still_there(wordings: Sequence[str], texts: Sequence[Sequence[str]]) -> dict[str, int]:
    """The first few that some texts have, and how many those are."""
    cells, found = pa.chunked_array([pa.array(each, pa.large_string()) for each in texts], pa.large_string()), {}
    for wording in wordings:
        first, last = (r"\b" if each.isascii() and each.isalnum() else "" for each in (wording[0], wording[-1]))
        pattern = first + "".join(f"\\x{{{ord(each):x}}}" for each in wording) + last
        if count := pc.sum(pc.match_substring_regex(cells, pattern, ignore_case=True)).as_py():
            found[wording] = count
        if len(found) == SHOWN:
            break
    return found


def _excerpts(before: str, after: str) -> tuple[str, str]:
    """Both texts round the longest stretch in which they differ."""
    start, end = common_ends(before, after)
    old, new = (re.findall(r"\w+|\W", text[start : len(text) - end]) for text in (before, after))
    edits = [each for each in SequenceMatcher(None, old, new).get_opcodes() if each[0] != "equal"]
    _, *places = max(edits, key=lambda each: len("".join(old[each[1] : each[2]])))
    excerpts = []
    for text, words, span in ((before, old, places[:2]), (after, new, places[2:])):
        first, stop = (start + len("".join(words[:at])) for at in span)
        first, stop = max(first - CONTEXT, 0), stop + CONTEXT
        part = (
            text[first:stop]
            if stop - first < 8 * CONTEXT
            else f"{text[first : first + 5 * CONTEXT]}…{text[stop - 3 * CONTEXT : stop]}"
        )
        excerpts.append(("…" if first else "") + part + ("…" if stop < len(text) else ""))
    return excerpts[0], excerpts[1]
