"""A source's tables to one run of rows, with a notice for whatever is not read."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from shlex import quote
from typing import Any

import numpy as np
import pandas as pd

from labelprobe.data.columns import Offered, choose_columns, follow_columns, is_closed, option_columns, read_options
from labelprobe.data.files import split_named
from labelprobe.data.labels import label_text
from labelprobe.data.sources import Tables
from labelprobe.data.table import CLASS_NAME_COLUMNS, Columns, Table, find, matching, several
from labelprobe.data.task import SPLITS, Fields, Places, Reading, cell_text
from perturbations import InputError
from perturbations.errors import listing

UNDIVIDED = ""
FOUND = ("text_columns", "label_column", "choices_columns", "chat")


@dataclass
class Gathered:
    """Every table's rows, end to end. `spellings` has, for each table, its own name for each column of `cells`.

    `unread` says what was left out of the tables, and `notices` how the rest was read.
    """

    reading: Reading
    tables: list[Table] = field(default_factory=list)
    spellings: list[dict[str, str]] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    labels: list[Any] = field(default_factory=list)
    names: list[Any] = field(default_factory=list)
    options: list[Offered] = field(default_factory=list)
    splits: list[str] = field(default_factory=list)
    class_labels: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    name_columns: set[str] = field(default_factory=set)

    @property
    def places(self) -> Places:
        source = np.repeat(np.arange(len(self.tables), dtype=np.int32), [len(table.frame) for table in self.tables])
        rows = np.concatenate([table.frame.index.to_numpy(dtype=np.int32) for table in self.tables])
        return Places(tuple(table.source for table in self.tables), source, rows)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for spellings in self.spellings for name in spellings))

    def cells(self, name: str) -> pd.Series:
        parts = [
            table.cells[own[name]] if name in own else pd.Series([None] * len(table.frame), dtype=object)
            for table, own in zip(self.tables, self.spellings, strict=True)
        ]
        if len({part.dtype for part in parts}) > 1:  # Or whole numbers would gain a ".0".
            parts = [part.astype(object) for part in parts]
        return parts[0] if len(parts) == 1 else pd.concat(parts, ignore_index=True)

    def fields(self, also: Sequence[str] = ()) -> Fields:
        """Every column but the label. Those of `also` that are not there are empty."""
        cells = {name: self.cells(name) for name in dict.fromkeys([*also, *self.columns])}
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
        rows.unread.append(f"Only train, validation and test are used, not {listing(others)}.")
    named = [(split_named(name) or UNDIVIDED, table) for name, table in tables if name not in others]
    for split, table in sorted(named, key=lambda part: (UNDIVIDED, *SPLITS).index(part[0])):
        wanted = asked._replace(needs_label=asked.needs_label and (split != "test" or not rows.tables))
        if first:
            own = follow_columns(table, wanted, first)
        else:
            found = choose_columns(table, wanted, bool(settings.answer_pattern))
            own = first = rows.reading = settings.model_copy(update={key: getattr(found, key) for key in FOUND})
            rows.notices += _found_notices(table, asked, own)
        if own.label_column is None and wanted.needs_label:
            if own.chat == "messages":
                raise InputError(f"No chat in {table.source} ends with the assistant's reply, which is the label.")
            find(table, "label", first.label_column)
        _add(rows, table, own, asked, [*known, *rows.columns])
        rows.splits += [split] * len(table.frame) if split else _split_column(table, rows.texts[len(rows.splits) :])
    return rows


def joined_texts(table: Table, columns: Sequence[str], raw: bool) -> tuple[list[str], list[str]]:
    """The text columns, a line each, with notices on those that some rows leave empty. A blank row is ""."""
    parts = [table.texts(name, raw) for name in columns]
    texts = parts[0] if len(parts) == 1 else list(map("\n".join, zip(*parts, strict=True)))
    if raw or len(parts) > 1:
        texts = ["" if text.isspace() else text for text in texts]
    notices = []
    for name, part in zip(columns, parts if len(parts) > 1 else (), strict=False):
        if empty := [at for at, cell in enumerate(part) if not cell and texts[at]]:
            notices.append(
                f'{table.place(empty[0])}: "{name}" is empty, as in {len(empty):,} of {len(part):,} rows. '
                "Their other text columns are read."
            )
    return texts, notices


def answer_spans(pattern: str, replies: Sequence[str]) -> list[tuple[int, int] | None]:
    """Where each reply's answer stands: the pattern's last match, or the first group that took part in it."""
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise InputError(f"--answer-pattern is not a regular expression: {error}.") from error
    spans: list[tuple[int, int] | None] = []
    for reply in replies:
        found = [match for match in compiled.finditer(reply) if match[0]]
        groups = [found[-1].span(at) for at in (*range(1, compiled.groups + 1), 0)] if found else []
        spans.append(next((span for span in groups if span[0] >= 0), None))
    return spans


def _add(rows: Gathered, table: Table, own: Reading, asked: Columns, known: Sequence[str]) -> None:
    texts, notices = joined_texts(table, own.text_columns, own.raw)
    label = own.label_column
    usual = () if asked.label else CLASS_NAME_COLUMNS
    beside = matching(table.names("plain"), [f"{label}_text", *usual])[:1] if label else []
    rows.tables.append(table)
    rows.texts += texts
    rows.notices += notices
    rows.unread += _nameless(table)
    rows.name_columns.update(beside)
    rows.labels += _label_cells(table, own) if label else [None] * len(texts)
    rows.names += table.cells[beside[0]].astype("str").tolist() if beside else [None] * len(texts)
    if own.choices_columns:
        rows.options += read_options(table, own.choices_columns, texts, own.raw)
    for at, listed in enumerate(map(label_text, table.class_labels.get(str(label), ()))):
        if rows.class_labels.setdefault(str(at), listed) != listed:
            raise InputError(
                f'{table.source} calls class {at} "{listed}", and another split calls it '
                f'"{rows.class_labels[str(at)]}". Give every split the same ClassLabel.'
            )
    spelt = {name.strip().casefold(): name for name in known}
    renamed = dict(zip(own.text_columns, rows.reading.text_columns, strict=True))
    spellings = {}
    for name in table.names("plain", "chat", "turn"):
        if name and name != label:
            shared = name if name in known else spelt.get(name.strip().casefold(), name)
            if name in renamed or shared not in renamed.values():
                spellings[renamed.get(name, shared)] = name
    rows.spellings.append(spellings)
    used = [*own.text_columns, *own.choices_columns, *beside, *several(own.group_column), *several(own.time_column)]
    inside = tuple(f"{name.casefold()}." for name in (*used, "split"))
    turns = set(table.names("turn"))
    for shared, name in spellings.items():
        is_read = f"{name.casefold()}.".startswith(inside) and not (
            name in turns and name.endswith(".reply") and name not in used
        )
        if not is_read and shared not in rows.unused and not re.fullmatch(r"Unnamed: \d+", name):
            rows.unused += [shared] * any(map(cell_text, table.cells[name]))


def _nameless(table: Table) -> list[str]:
    """Columns without a name of their own cannot be asked for. Row numbers are no loss."""
    names = list(map(str, table.frame.columns))
    lost = [
        str(at + 1)
        for at, name in enumerate(names)
        if (not name or name in names[:at])
        and any(cell_text(cell).strip("0123456789 ") for cell in table.frame.iloc[:, at])
    ]
    return [f"{table.source}: column {' and '.join(lost)} has no name of its own, and is not read."] * bool(lost)


def _label_cells(table: Table, own: Reading) -> list[Any]:
    column = str(own.label_column)
    cells = table.cells[column].tolist()
    if own.answer_pattern:
        replies = list(map(cell_text, cells))
        spans = answer_spans(own.answer_pattern, replies)
        if any(replies) and not any(spans):
            raise InputError(
                f'--answer-pattern matches nothing in "{column}" of {table.source}, which has texts such as '
                f"{listing([next(filter(None, replies))])}."
            )
        return [span and reply[slice(*span)] for reply, span in zip(replies, spans, strict=True)]
    if column.casefold() == "gold_label":  # As SNLI and MNLI mark a pair on which the annotators disagreed.
        return [None if isinstance(cell, str) and cell == "-" else cell for cell in cells]
    return cells


def _found_notices(table: Table, asked: Columns, own: Reading) -> list[str]:
    texts, label, notices = own.text_columns, own.label_column, []
    if own.chat and label and asked.needs_label and not asked.label:
        is_reply = not matching([label], ("label", "labels")) and label not in texts
        if is_reply and not own.answer_pattern and len(table.frame) > 20 and not is_closed(table, label):
            raise InputError(
                f'The replies in {table.source} ("{label}") are not a closed set: most occur once. Pick the answer '
                "out of each with --answer-pattern REGEX, or choose a column with --label-column."
            )
    found = [f"the text from {' and '.join(listing([name]) for name in texts)}"] * (not asked.text)
    found += [f"the options from {listing(own.choices_columns)}"] * bool(own.choices_columns and not asked.choices)
    if found and (own.chat or len(texts) > 1 or "." in texts[0] or own.choices_columns):
        found += [f'the label from "{label}"'] * bool(label)
        notices.append(f"Read {', '.join(found)}. Choose others with --text-column and --label-column.")
    if not own.choices_columns and (options := option_columns(table)):
        way = f"--choices-column {quote(options[0])}"
        notices.append(f'"{options[0]}" looks like options. For multiple choice, give {way}.')
    return notices


def _split_column(table: Table, texts: list[str]) -> list[str]:
    """The split of each row in an undivided table, where a `split` column says."""
    column = matching(table.names("plain"), ["split"])
    if not column:
        return [UNDIVIDED] * len(texts)
    cells = list(map(str, table.cells[column[0]].tolist()))
    named = {cell: split_named(cell) for cell in set(cells)}
    for at, (cell, text) in enumerate(zip(cells, texts, strict=True) if None in named.values() else ()):
        if text and not named[cell]:
            raise InputError(
                f'{table.place(at)}: the split "{cell}" is not train, validation or test. '
                "Correct it, or rename the column."
            )
    return [named[cell] or "train" for cell in cells]
