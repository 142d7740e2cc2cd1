"""Rows to classify, read as a run's own data was."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import repeat
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from labelprobe.data.columns import read_options
from labelprobe.data.files import numbered
from labelprobe.data.gathering import joined_texts
from labelprobe.data.nesting import is_chat
from labelprobe.data.sources import read_source
from labelprobe.data.table import TEXT_NAMES, Columns, Table, find, matching, several
from labelprobe.data.task import Example, Fields, Reading
from perturbations import InputError
from perturbations.errors import listing

log = logging.getLogger("labelprobe")


def read_examples(
    data: Any,
    reading: Reading | None,
    *,
    fields: Iterable[str] = (),
    text_column: str | Sequence[str] | None = None,
    choices_column: str | Sequence[str] | None = None,
    config: str | None = None,
    encoding: str | None = None,
) -> tuple[pd.DataFrame, list[Example]]:
    """The rows to classify, and an Example for each, whose text is "" if it has none. A file's blank rows are no rows.

    Examples have `fields`, and the text columns if there are several, under the names that `reading` has.
    """
    known, fields = reading or Reading(), tuple(fields)
    texts = several(text_column) or known.text_columns
    asked = Columns(texts, needs_label=False, choices=several(choices_column) or known.choices_columns)
    if reading and len(texts) != len(known.text_columns) and known.text_columns:
        raise InputError(
            f"The run reads its text from {listing(known.text_columns)}. Give one --text-column for each, in order."
        )
    if reading and asked.choices and not known.choices_columns:
        raise InputError("The run was not trained on multiple choice. Leave out --choices-column.")
    if isinstance(data, list | tuple | pd.Series | np.ndarray):
        frame, examples = _from_list(list(data), known, asked, fields)
        return frame, examples
    # A file's encoding is its own: reading UTF-8 in the run's encoding would garble it without an error.
    tables = read_source(data, asked, config, encoding, known.raw)
    frames, examples = [], []
    for name, table in tables:
        found, frame = _examples(table, known, asked, fields), table.frame
        if isinstance(data, str | PathLike):
            filled = (frame.notna() & (frame.astype("str") != "")).any(axis=1).to_numpy()
            found = [example for example, is_row in zip(found, filled, strict=True) if is_row]
            frame = frame.loc[filled, (frame.columns != "") | frame.notna().any().to_numpy()]
        frames.append(frame.assign(split=name) if len(tables) > 1 and "split" not in frame else frame)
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
        for row, item in enumerate(items, start=1):
            if lacking := [
                name
                for name in (*fields, *names[: len(names) * (len(names) > 1)])
                if name not in item.fields and (name,) != names
            ]:
                raise InputError(f"Example {row} lacks the fields {listing(lacking)}, which the run reads.")
            if known.choices_columns and item.text and len(item.choices) < 2:
                raise InputError(f"Example {row} needs two choices or more, as the run is one of multiple choice.")
        own = {name for name in fields if (name,) == names}
        examples = [replace(item, fields={**dict.fromkeys(own, item.text), **item.fields}) for item in items]
        return pd.DataFrame({"text": [item.text for item in items]}, dtype=object), examples
    if len(needed := list(dict.fromkeys([*names, *fields, *asked.choices]))) > 1 and not any(map(is_chat, items)):
        raise InputError(f"The run reads {listing(needed)}, so texts alone are not enough. Give a table or mappings.")
    cells = pd.Series(items, dtype=object)
    table = Table(numbered(pd.DataFrame({names[0]: cells})), "The texts")
    return pd.DataFrame({"text": cells}), _examples(table, known, asked._replace(text=names), fields)


def _examples(table: Table, known: Reading, asked: Columns, fields: tuple[str, ...]) -> list[Example]:
    if asked.text:
        columns = [_column(table, "text", name, known.text_columns) for name in several(asked.text)]
    else:
        columns = [find(table, "text", usual=TEXT_NAMES)]
        if others := [name for name in table.names("plain") if name not in columns and _has_prose(table, name)]:
            log.warning(
                f'The text is read from "{columns[0]}", not {listing(others)}. This run does not record which column '
                "it was trained on. Choose another with --text-column."
            )
    texts, notices = joined_texts(table, columns, known.raw)
    for notice in (*table.notices, *notices):
        log.warning(notice)
    own = dict(zip(known.text_columns or columns, columns, strict=True))
    wanted = {name: own.get(name) or _column(table, "", name, fields) for name in fields}
    cells = {name: table.cells[column] for name, column in ((own if len(own) > 1 else {}) | wanted).items()}
    read = Fields(cells, np.arange(len(texts)), known.raw)
    for name in fields:
        if empty := [at for at, cell in enumerate(read[name]) if texts[at] and not cell]:
            raise InputError(f'{table.place(empty[0])}: "{name}" is empty, and the run\'s template needs it.')
    options = [_column(table, "choices", name, known.choices_columns) for name in asked.choices]
    choices = [row.texts for row in read_options(table, options, texts, known.raw)] if options else repeat(())
    return [
        Example(text, dict(zip(read, row, strict=True)), choices=offered)
        for text, offered, *row in zip(texts, choices, *read.values(), strict=False)
    ]


def _column(table: Table, kind: str, name: str, remembered: Sequence[str]) -> str:
    if name in remembered and not matching(table.names(), [name]):
        way_out = f"Name the one to read with --{kind}-column" if kind else "Add it, or rename another"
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
