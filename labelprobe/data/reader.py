"""The reader: any source to its tables, and those to one run of rows, with a notice for whatever is not read."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike, sep
from os.path import commonprefix
from pathlib import Path
from textwrap import shorten
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from labelprobe.data.columns import choose_columns, follow_columns, is_closed, option_columns, read_options
from labelprobe.data.files import check_downloaded
from labelprobe.data.folders import is_hub_set, read_folder
from labelprobe.data.formats import FileOptions, from_arrow, is_data, read_file
from labelprobe.data.nesting import REPLY, Offered, cell_text
from labelprobe.data.table import (
    CLASS_NAME_COLUMNS,
    LABEL_FROM,
    Columns,
    Table,
    Tables,
    find,
    label_text,
    matching,
    numbered,
    split_named,
)
from labelprobe.data.task import SPLITS, WHOLE_REPLY, Fields, Places, Reading
from labelprobe.notices import Notice
from perturbations.errors import InputError, and_list, listing, option

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
UNDIVIDED = ""
FOUND = ("text_columns", "label_column", "choices_columns", "chat")


def local(source: Any) -> Path | None:
    """The file or folder that a source is, if it is one."""
    path = Path(source).expanduser() if isinstance(source, str | PathLike) else None
    return path if path and path.exists() else None


def read_tables(source: Any, options: FileOptions, config: str | None = None) -> Tables:
    """The tables of a file, a folder, a Hub id or data in memory, raw."""
    path = local(source)
    is_hub_id = isinstance(source, str) and HUB_ID.fullmatch(source) and not is_data(Path(source))
    if not path and not is_hub_id and isinstance(source, str | PathLike):
        raise InputError(f"There is no file or folder {source}.")
    if options.label_from not in (None, *LABEL_FROM):
        raise InputError(f'{option("label_from")} takes "folder" or "file", not "{options.label_from}".')
    if options.label_from and not (path and path.is_dir()):
        raise InputError(
            f"With {option('label_from')}, give the folder that has a {options.label_from} for each class."
        )
    if not path:
        return _from_hub(source, config) if is_hub_id else _in_memory(source, "The data")
    if config and (options.label_from or not is_hub_set(path)):
        raise InputError(f"{option('config')} chooses part of a Hub data set, and {source} is a local path.")
    if not path.is_dir():
        return list(read_file(path, options).items())
    if (path / "dataset_dict.json").exists() or (path / "state.json").exists():
        return _saved_to_disk(path)
    return read_folder(path, options, config)


def _saved_to_disk(folder: Path) -> Tables:
    from datasets import load_from_disk

    try:
        return _in_memory(load_from_disk(str(folder)), str(folder))
    except (OSError, ValueError, KeyError) as error:
        for file in folder.rglob("*.arrow"):
            check_downloaded(file)
        raise InputError(f"{folder} is not a whole save_to_disk folder: {error}") from error


def _from_hub(name: str, config: str | None) -> Tables:
    from datasets import load_dataset

    try:
        dataset = load_dataset(name, config)
    except Exception as error:  # The Hub, the network and each builder have errors of their own.
        cause = shorten(str(error), 200)
        raise InputError(
            f'"{name}" is not a file or folder, and could not be loaded from the Hugging Face Hub: {cause}\n'
            f"Check its spelling and the network. Name a configuration with {option('config')}."
        ) from error
    return _in_memory(dataset, name)


def _in_memory(data: Any, source: str) -> Tables:
    if isinstance(data, pd.DataFrame):
        return [("", Table(numbered(data), source))]
    if hasattr(data, "features") and hasattr(data, "num_rows"):
        table = from_arrow(data.with_format("arrow")[:], source, data.features.to_dict())
        return [("", replace(table, dataset=data))]
    if _are_rows(data):
        return [("", Table(numbered(pd.DataFrame([dict(row) for row in data], dtype=object)), source))]
    if (
        isinstance(data, Mapping)
        and data
        and all(_are_rows(part) or not isinstance(part, list | str) for part in data.values())
    ):
        return [
            (str(name), table) for name, part in data.items() for _, table in _in_memory(part, f"{source} ({name})")
        ]
    raise InputError(
        f"Cannot read data from a {type(data).__name__}. Give a path, a Hub id, a DataFrame, a Dataset, "
        "a list of rows as mappings, or a mapping from split names to any of the last three."
    )


def _are_rows(data: Any) -> bool:
    return isinstance(data, list) and bool(data) and all(isinstance(row, Mapping) for row in data)


@dataclass
class Gathered:
    """Every table's rows, end to end. `spellings` has, for each table, its own name for each column of `cells`.

    `filled` says which rows have a text. `unread` says what was left out of the tables, and `notices` how the rest was
    read. With an answer pattern, `replies` has each reply, and `before_answers` what it says before its label.
    """

    reading: Reading
    tables: list[Table] = field(default_factory=list)
    spellings: list[dict[str, str]] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    filled: list[bool] = field(default_factory=list)
    labels: list[Any] = field(default_factory=list)
    replies: list[str] = field(default_factory=list)
    before_answers: list[str] = field(default_factory=list)
    names: list[Any] = field(default_factory=list)
    options: list[Offered] = field(default_factory=list)
    splits: list[str] = field(default_factory=list)
    class_labels: dict[str, str] = field(default_factory=dict)
    notices: list[Notice] = field(default_factory=list)
    unread: list[Notice] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    name_columns: set[str] = field(default_factory=set)

    @property
    def places(self) -> Places:
        source = np.repeat(np.arange(len(self.tables), dtype=np.int32), [len(table.frame) for table in self.tables])
        rows = np.concatenate([table.frame.index.to_numpy(dtype=np.int32) for table in self.tables])
        files = {table.source: table.files for table in self.tables if table.files}
        return Places(tuple(table.source for table in self.tables), source, rows, files)

    @property
    def folder(self) -> str:
        """What the paths of all the tables start with, up to its last separator."""
        shared = commonprefix([str(table.origin.path) if table.origin else "" for table in self.tables])  # noqa: RUF071
        return shared[: shared.rfind(sep) + 1]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for spellings in self.spellings for name in spellings))

    def by_split(self) -> dict[str, NDArray[np.integer]]:
        """The filled rows of each split, labelled or not."""
        numbers, names = pd.factorize(pd.Series(self.splits, dtype=object))
        filled = np.array(self.filled, dtype=bool)
        return {name: rows for at, name in enumerate(names) if len(rows := np.flatnonzero(filled & (numbers == at)))}

    def cells(self, name: str) -> pd.Series:
        parts = [
            table.cells[spellings[name]] if name in spellings else pd.Series([None] * len(table.frame), dtype=object)
            for table, spellings in zip(self.tables, self.spellings, strict=True)
        ]
        if len({part.dtype for part in parts}) > 1:  # Or whole numbers would gain a ".0".
            parts = [part.astype(object) for part in parts]
        return parts[0] if len(parts) == 1 else pd.concat(parts, ignore_index=True)

    def fields(self, also: Sequence[str] = ()) -> Fields:
        """Every column but the label. Those of `also` that are not there are empty."""
        cells = {name: self.cells(name) for name in dict.fromkeys([*also, *self.columns])}
        if self.replies:
            cells[WHOLE_REPLY] = pd.Series(self.replies, dtype=object)
        return Fields(cells, np.arange(len(self.texts)), self.reading.raw)


def gather(
    tables: Tables, asked: Columns, settings: Reading, first: Reading | None = None, known: Sequence[str] = ()
) -> Gathered:
    """`first` and `known` are the reading and the columns of the data that these tables go with, if any."""
    rows = Gathered(first or settings, unread=[notice for _, table in tables for notice in table.notices])
    others = [name for name, _ in tables if name and not split_named(name)]
    if len(others) == len(tables):
        raise InputError(f"The data has the parts {listing(others)}. Name them train, validation and test.")
    if others:
        rows.unread.append(Notice("parts-unread", parts=others))
    named = [(split_named(name) or UNDIVIDED, table) for name, table in tables if name not in others]
    for split, table in sorted(named, key=lambda part: (UNDIVIDED, *SPLITS).index(part[0])):
        wanted = asked._replace(needs_label=asked.needs_label and (split != "test" or not rows.tables))
        if first:
            reading = follow_columns(table, wanted, first)
        else:
            found = choose_columns(table, wanted, bool(settings.answer_pattern))
            reading = first = rows.reading = settings.model_copy(update={key: getattr(found, key) for key in FOUND})
            rows.notices += _found_notices(table, asked, reading)
        if reading.label_column is None and wanted.needs_label:
            if reading.chat == "messages":
                raise InputError(f"No chat in {table.source} ends with the assistant's reply, which is the label.")
            find(table, "label", first.label_column)
        _add(rows, table, reading, asked, [*known, *rows.columns])
        rows.splits += [split] * len(table.frame) if split else _split_column(table, rows.filled[len(rows.splits) :])
    return rows


def joined_texts(table: Table, columns: Sequence[str]) -> tuple[list[str], list[Notice]]:
    """The text columns, a line each, with notices on those that some rows leave empty."""
    parts = [table.texts(name) for name in columns]
    if len(parts) == 1:
        return parts[0], []
    texts, notices = list(map("\n".join, zip(*parts, strict=True))), []
    for name, part in zip(columns, parts, strict=True):
        if empty := [at for at, cell in enumerate(part) if not cell and texts[at].strip()]:
            place = table.place(empty[0])
            notices.append(Notice("text-column-empty", place=place, column=name, empty=len(empty), rows=len(part)))
    return texts, notices


def answer_spans(pattern: str, replies: Sequence[str]) -> list[tuple[int, int] | None]:
    """Where each reply's answer stands: the pattern's last match, or the first group that took part in it."""
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise InputError(f"{option('answer_pattern')} is not a regular expression: {error}.") from error
    spans: list[tuple[int, int] | None] = []
    for reply in replies:
        found = [match for match in compiled.finditer(reply) if match[0]]
        groups = [found[-1].span(at) for at in (*range(1, compiled.groups + 1), 0)] if found else []
        spans.append(next((span for span in groups if span[0] >= 0), None))
    return spans


def _add(rows: Gathered, table: Table, reading: Reading, asked: Columns, known: Sequence[str]) -> None:
    texts, notices = joined_texts(table, reading.text_columns)
    filled = [text != "" and not text.isspace() for text in texts]
    label = reading.label_column
    usual = () if asked.label else CLASS_NAME_COLUMNS
    beside = matching(table.names("plain"), [f"{label}_text", *usual])[:1] if label else []
    rows.tables.append(table)
    rows.texts += texts
    rows.filled += filled
    rows.notices += notices
    rows.unread += _nameless(table)
    rows.name_columns.update(beside)
    labels = _label_cells(table, label) if label else [None] * len(texts)
    if reading.answer_pattern:
        replies = list(map(cell_text, labels))
        labels, before = _answers(table, reading, replies)
        rows.replies += replies
        rows.before_answers += before
    rows.labels += labels
    rows.names += table.cells[beside[0]].astype("str").tolist() if beside else [None] * len(texts)
    if reading.choices_columns:
        rows.options += read_options(table, reading.choices_columns, filled)
    for at, listed in enumerate(map(label_text, table.class_labels.get(str(label), ()))):
        if rows.class_labels.setdefault(str(at), listed) != listed:
            raise InputError(
                f'{table.source} calls class {at} "{listed}", and another split calls it '
                f'"{rows.class_labels[str(at)]}". Give every split the same ClassLabel.'
            )
    rows.spellings.append(_spellings(table, reading, rows.reading, known))
    rows.unused += [name for name in _unused(table, reading, rows.spellings[-1], beside) if name not in rows.unused]


def _spellings(table: Table, reading: Reading, first: Reading, known: Sequence[str]) -> dict[str, str]:
    """The table's name for each column but the label, by the name that the tables before it have."""
    spelt = {name.strip().casefold(): name for name in known}
    renamed = dict(zip(reading.text_columns, first.text_columns, strict=True))
    spellings = {}
    for name in table.names("plain", "chat", "turn"):
        if name and name != reading.label_column:
            shared = name if name in known else spelt.get(name.strip().casefold(), name)
            if name in renamed or shared not in renamed.values():
                spellings[renamed.get(name, shared)] = name
    return spellings


def _unused(table: Table, reading: Reading, spellings: Mapping[str, str], beside: Sequence[str]) -> Iterator[str]:
    """The columns that hold something and have no use. `beside` names the classes."""
    used = [*reading.text_columns, *reading.choices_columns, *beside]
    used += filter(None, (reading.group_column, reading.time_column))
    inside = tuple(f"{name.casefold()}." for name in (*used, "split"))
    replies = {name for name in table.names("turn") if name.endswith(f".{REPLY}") and name not in used}
    for shared, name in spellings.items():
        is_read = f"{name.casefold()}.".startswith(inside) and name not in replies
        if not is_read and not re.fullmatch(r"Unnamed: \d+", name) and any(map(cell_text, table.cells[name])):
            yield shared


def _nameless(table: Table) -> list[Notice]:
    """Columns without a name of their own cannot be asked for. Row numbers are no loss."""
    names = list(map(str, table.frame.columns))
    lost = [
        at + 1
        for at, name in enumerate(names)
        if (not name or name in names[:at])
        and any(cell_text(cell).strip("0123456789 ") for cell in table.frame.iloc[:, at])
    ]
    return [Notice("column-unnamed", source=table.source, number=number) for number in lost]


def _label_cells(table: Table, column: str) -> list[Any]:
    cells = table.cells[column].tolist()
    if column.casefold() == "gold_label":  # As SNLI and MNLI mark a pair on which the annotators disagreed.
        return [None if isinstance(cell, str) and cell.strip() == "-" else cell for cell in cells]
    return cells


def _answers(table: Table, reading: Reading, replies: list[str]) -> tuple[list[Any], list[str]]:
    """Each reply's answer, and what stands before it."""
    found = list(zip(replies, answer_spans(str(reading.answer_pattern), replies), strict=True))
    if any(replies) and not any(span for _, span in found):
        raise InputError(
            f'{option("answer_pattern")} matches nothing in "{reading.label_column}" of {table.source}, which has '
            f"texts such as {listing([next(filter(None, replies))])}."
        )
    answers = [span and reply[slice(*span)] for reply, span in found]
    return answers, [reply[: span[0]] if span else "" for reply, span in found]


def _found_notices(table: Table, asked: Columns, reading: Reading) -> list[Notice]:
    texts, label, notices = reading.text_columns, reading.label_column, []
    if reading.chat and label and asked.needs_label and not asked.label:
        is_reply = not matching([label], ("label", "labels")) and label not in texts
        if is_reply and not reading.answer_pattern and len(table.frame) > 20 and not is_closed(table, label):
            raise InputError(
                f'The replies in {table.source} ("{label}") are not a closed set: most occur once. Pick the answer '
                f"out of each with a regular expression as {option('answer_pattern')}, or choose a column with "
                f"{option('label_column')}."
            )
    found = {} if asked.text else {"text": texts}
    if reading.choices_columns and not asked.choices:
        found["options"] = reading.choices_columns
    if found and (reading.chat or len(texts) > 1 or "." in texts[0] or reading.choices_columns):
        if label:
            found["label"] = (label,)
        uses = [f"the {use} from {and_list(listing([name]) for name in names)}" for use, names in found.items()]
        notices.append(Notice("columns-found", columns=", ".join(uses)))
    if not reading.choices_columns and (options := option_columns(table)):
        notices.append(Notice("options-unused", column=options[0]))
    return notices


def _split_column(table: Table, filled: list[bool]) -> list[str]:
    """The split of each row in an undivided table, where a `split` column says."""
    column = matching(table.names("plain"), ["split"])
    if not column:
        return [UNDIVIDED] * len(filled)
    cells = list(map(str, table.cells[column[0]].tolist()))
    named = {cell: split_named(cell) for cell in set(cells)}
    for at, (cell, has_text) in enumerate(zip(cells, filled, strict=True) if None in named.values() else ()):
        if has_text and not named[cell]:
            raise InputError(
                f'{table.place(at)}: the split "{cell}" is not train, validation or test. '
                "Correct it, or rename the column."
            )
    return [named[cell] or "train" for cell in cells]
