"""Rows without labels: those to classify, and the prompts of `eval`. Both are read as the labelled data was."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import compress, repeat
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from labelprobe.data.columns import read_options
from labelprobe.data.files import lines_of, read_text
from labelprobe.data.formats import DELIMITERS, FASTTEXT_LABEL, FileOptions, inner_suffix
from labelprobe.data.nesting import LISTS, cell_text, is_chat
from labelprobe.data.reader import joined_texts, read_tables
from labelprobe.data.table import TEXT_NAMES, Columns, LabelFrom, Table, find, matching, numbered, several
from labelprobe.data.task import Example, Fields, Reading, Task
from labelprobe.notices import Notice, log
from perturbations.errors import InputError, listing, option

PROMPT_NAMES = (*TEXT_NAMES, "prompt")


class Prompts(PathLike[str]):
    """A file of prompts that is read once, though both a scan and a proof ask for it."""

    def __init__(self, path: str) -> None:
        self.path, self.tables = path, list[Table]()

    def __fspath__(self) -> str:
        return self.path

    __str__ = __fspath__


def read_prompts(source: Any, columns: Sequence[str], reading: Reading) -> tuple[dict[str, list[str]], list[Notice]]:
    """The prompts that a model will be served, by column, and what of them was not read.

    They may lack some of the training rows' `columns`, which is itself worth knowing.
    """
    prompts, unread = dict[str, list[str]](), list[Notice]()
    if isinstance(source, Prompts):
        tables = source.tables = source.tables or _prompt_tables(source.path, columns, reading)
    else:
        tables = _prompt_tables(source, columns, reading)
    for table in tables:
        table = table if reading.raw else table.trimmed()
        names = {name: same[0] for name in columns if (same := matching(table.names(), [name]))}
        if not names and len(columns) == 1 and len(usual := matching(table.names(), PROMPT_NAMES)) == 1:
            names = {columns[0]: usual[0]}
        if not names:
            raise InputError(
                f"{table.source}, given as {option('eval')}, has none of the input columns {listing(columns)}. "
                f"Its columns are {listing(table.names(), 30)}. Give it the same columns, under a header row."
            )
        cells = {name: table.texts(column) for name, column in names.items()}
        filled = list(map(any, zip(*cells.values(), strict=True)))
        if not any(filled):
            raise InputError(f"{table.source}, given as {option('eval')}, has no prompt in {listing(names.values())}.")
        for name, texts in cells.items():
            prompts.setdefault(name, []).extend(compress(texts, filled))
        unread += table.notices
    return prompts, unread


def prompts_for(task: Task, source: Any, fields: Sequence[str]) -> dict[str, list[str]]:
    """The prompts in each of these fields, empty where they lack it. A name that is no field stands for the text."""
    texts, known = task.text_columns or ("text",), next(iter(task.splits.values())).fields
    whole = [name for name in fields if name not in known or (name == "text" and len(texts) == 1)]
    columns = list(dict.fromkeys([*texts, *(name for name in fields if name not in whole)]))
    prompts, unread = read_prompts(source, columns, task.reading or Reading())
    for notice in unread:
        log.warning(notice)
    joined = list(map("\n".join, zip(*(prompts[name] for name in texts if name in prompts), strict=False)))
    return {name: (joined if name in whole else prompts.get(name)) or [""] for name in fields}


def _prompt_tables(source: Any, columns: Sequence[str], reading: Reading) -> list[Table]:
    def is_header(cells: Sequence[Any]) -> bool:
        return bool(matching(cells, [*columns, *PROMPT_NAMES]))

    if isinstance(source, str | PathLike) and inner_suffix(Path(source)) == ".txt":
        lines = [line.rstrip("\r\n") for line in lines_of(read_text(Path(source).expanduser(), reading.encoding))]
        is_table = is_header(re.split(f"[{DELIMITERS}]", lines[0])) or FASTTEXT_LABEL.search(lines[0])
        source = source if is_table or (reading.no_header and all("\t" in line for line in lines if line)) else lines
    if not isinstance(source, (*LISTS, pd.Series)):
        return [table for _, table in read_tables(source, FileOptions(is_header, reading.encoding, reading.no_header))]
    if not columns:
        raise InputError(f"{option('eval')} compares prompts, and this data has only replies.")
    name = next((name for name in columns if name.endswith(".user")), columns[0])
    if len(columns) > 1 and not name.endswith(".user") and any(isinstance(row, str) for row in source):
        raise InputError(f"The inputs are {listing(columns)}, so the prompts of {option('eval')} need those columns.")

    def as_row(item: Any) -> dict[str, Any]:
        if isinstance(item, Example):
            return {name: item.text, **item.fields}
        return dict(item) if isinstance(item, Mapping) else {name.split(".")[0] if is_chat(item) else name: item}

    return [Table(numbered(pd.DataFrame(list(map(as_row, source)), dtype=object)), "The prompts")]


def read_examples(
    data: Any,
    reading: Reading | None,
    *,
    fields: Iterable[str] = (),
    text_column: str | Sequence[str] | None = None,
    choices_column: str | Sequence[str] | None = None,
    config: str | None = None,
    encoding: str | None = None,
    no_header: bool = False,
    label_from: LabelFrom | None = None,
) -> tuple[pd.DataFrame, list[Example]]:
    """The rows to classify, and an Example for each, whose text is "" if it has none. A file's blank rows are no rows.

    Examples have `fields`, and the text columns if there are several, under the names that `reading` has.
    """
    known, fields = reading or Reading(), tuple(fields)
    texts = several(text_column) or known.text_columns
    asked = Columns(texts, needs_label=False, choices=several(choices_column) or known.choices_columns)
    if reading and len(texts) != len(known.text_columns) and known.text_columns:
        raise InputError(
            f"The run reads its text from {listing(known.text_columns)}. "
            f"Give {option('text_column')} a column for each, in order."
        )
    if reading and asked.choices and not known.choices_columns:
        raise InputError(f"The run was not trained on multiple choice. Leave out {option('choices_column')}.")
    if isinstance(data, (*LISTS, pd.Series)):
        return _from_list(list(data), known, asked, fields)
    # A file's encoding is its own: reading UTF-8 in the run's encoding would garble it without an error.
    tables = read_tables(data, FileOptions(asked.are_in, encoding, no_header, label_from), config)
    frames, examples = [], []
    for name, table in tables:
        found, frame = _examples(table, known, asked, fields), table.frame
        frame = frame.assign(file=table.files) if table.files else frame
        frame = frame if table.label is None else frame.assign(**{str(table.label.name): table.label})
        if isinstance(data, str | PathLike):
            filled = frame.map(lambda cell: cell_text(cell).strip(" ") != "").any(axis=1).to_numpy()
            found = list(compress(found, filled))
            frame = frame.loc[filled, (frame.columns != "") | frame.notna().any().to_numpy()]
        frames.append(frame.assign(split=name) if len(tables) > 1 and name and "split" not in frame else frame)
        examples += found
    rows = pd.concat(frames, ignore_index=True)
    if not any(example.text for example in examples):
        raise InputError("There is no text to classify.")
    return rows.set_axis(data.index) if isinstance(data, pd.DataFrame) else rows, examples


def _from_list(
    items: list[Any], known: Reading, asked: Columns, fields: tuple[str, ...]
) -> tuple[pd.DataFrame, list[Example]]:
    names = known.text_columns or several(asked.text) or ("text",)
    if items and all(isinstance(item, Mapping) for item in items):
        frame = pd.DataFrame([dict(item) for item in items], dtype=object)
        return frame, _examples(Table(numbered(frame), "The rows"), known, asked, fields)
    if items and all(isinstance(item, Example) for item in items):
        read = [name for name in dict.fromkeys([*fields, *names]) if (name,) != names]
        for row, item in enumerate(items, start=1):
            if lacking := [name for name in read if name not in item.fields]:
                raise InputError(f"Example {row} lacks the fields {listing(lacking)}, which the run reads.")
            if known.choices_columns and item.text and len(item.choices) < 2:
                raise InputError(f"Example {row} needs two choices or more, as the run is one of multiple choice.")
        whole = {name for name in fields if (name,) == names}
        examples = [replace(item, fields={**dict.fromkeys(whole, item.text), **item.fields}) for item in items]
        return pd.DataFrame({"text": [item.text for item in items]}, dtype=object), examples
    if len(needed := list(dict.fromkeys([*names, *fields, *asked.choices]))) > 1 and not any(map(is_chat, items)):
        raise InputError(f"The run reads {listing(needed)}, so texts alone are not enough. Give a table or mappings.")
    cells = pd.Series(items, dtype=object)
    table = Table(numbered(pd.DataFrame({names[0]: cells})), "The texts")
    return pd.DataFrame({"text": cells}), _examples(table, known, asked._replace(text=names), fields)


def _examples(table: Table, known: Reading, asked: Columns, fields: tuple[str, ...]) -> list[Example]:
    table = table if known.raw else table.trimmed()
    if asked.text:
        columns = [_column(table, "text", name, known.text_columns) for name in several(asked.text)]
    else:
        columns = [find(table, "text", usual=TEXT_NAMES)]
        if others := [name for name in table.names("plain") if name not in columns and _has_prose(table, name)]:
            log.warning(Notice("text-column-guessed", column=columns[0], others=others))
    texts, notices = joined_texts(table, columns)
    texts = ["" if text.isspace() else text for text in texts]
    for notice in (*table.notices, *notices):
        log.warning(notice)
    renamed = dict(zip(known.text_columns or columns, columns, strict=True))
    wanted = {name: renamed.get(name) or _column(table, "", name, fields) for name in fields}
    cells = {name: table.cells[column] for name, column in ((renamed if len(renamed) > 1 else {}) | wanted).items()}
    read = Fields(cells, np.arange(len(texts)), known.raw)
    for name in fields:
        if empty := [at for at, cell in enumerate(read[name]) if texts[at] and not cell]:
            raise InputError(f'{table.place(empty[0])}: "{name}" is empty, and the run\'s template needs it.')
    options = [_column(table, "choices", name, known.choices_columns) for name in asked.choices]
    choices = [row.texts for row in read_options(table, options, texts)] if options else repeat(())
    return [
        Example(text, dict(zip(read, row, strict=True)), choices=offered)
        for text, offered, *row in zip(texts, choices, *read.values(), strict=False)
    ]


def _column(table: Table, kind: str, name: str, remembered: Sequence[str]) -> str:
    if name in remembered and not matching(table.names(), [name]):
        way_out = f"Name the one to read with {option(f'{kind}_column')}" if kind else "Add it, or rename another"
        raise InputError(
            f'The run reads the column "{name}", which {table.source} lacks. Its columns are '
            f"{listing(table.names(), 30)}. {way_out}."
        )
    return find(table, kind or "text", name)


def _has_prose(table: Table, name: str) -> bool:
    cells = table.cells[name].head(100)
    return bool(matching([name], TEXT_NAMES)) or any(
        isinstance(cell, str) and (" " in cell.strip() or not cell.isascii()) for cell in cells
    )
