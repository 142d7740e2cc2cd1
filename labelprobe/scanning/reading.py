"""Any source of data to a Corpus: every column, exactly as it was written, in the splits that the data gives."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from labelprobe.data.gathering import Gathered, answer_spans, gather
from labelprobe.data.labelling import Labelled, label_rows
from labelprobe.data.loading import DataOptions, further_sets, source_name
from labelprobe.data.nesting import REPLY, content, is_chat, role_of, turn_columns, turn_names
from labelprobe.data.sources import Tables
from labelprobe.data.table import INSTRUCTIONS, PREFERENCE, TEXT_NAMES, Columns, Table, find, matching, several
from labelprobe.data.task import Places, Reading, cell_text
from labelprobe.scanning.corpus import UNLABELLED, Corpus, Rows
from labelprobe.scanning.prompts import read_served
from perturbations.errors import InputError, listing

TICKETS = Path(__file__).with_name("tickets.csv")
BEFORE_ANSWER = "{} before the answer"
ScannedPart = tuple[Gathered, Labelled, Rows]  # A source, and those of its rows that are scanned.


@dataclass(frozen=True, eq=False)
class Scanned:
    """A corpus and the way back to its source, whose rows are the corpus's first: `gathered`'s rows `rows`.

    `unread` says what of the source is not in the corpus, and `notices` how the rest was read.
    """

    corpus: Corpus
    gathered: Gathered
    rows: Rows
    unread: list[str]
    notices: list[str]

    def chat(self, row: int) -> list[dict[str, str]]:
        """A row as the conversation that a trainer would make of it, the reply last."""
        if row >= len(self.rows):
            return []
        reading, at = self.gathered.reading, int(self.rows[row])
        for table, spellings in zip(self.gathered.tables, self.gathered.spellings, strict=True):  # noqa: B007
            if at < len(table.frame):
                break
            at -= len(table.frame)
        names = [*reading.text_columns[: -1 if self.corpus.paired else None], *several(reading.label_column)]
        turns: list[dict[str, str]] = []
        for name in names:
            own = spellings.get(name) or next(iter(matching(table.names(), [name])), None)
            whole = table.frame[own].iloc[at] if own in table.frame else ()
            if is_chat(whole):
                said = [{"role": role_of(turn), "content": content(turn)} for turn in whole]
                turns += said[: -1 if turn_names(whole)[-1] == REPLY else None]
            elif own and (text := cell_text(table.cells[own].iloc[at])):
                role = "assistant" if name == names[-1] else "system" if name.casefold() == "system" else "user"
                if turns and turns[-1]["role"] == role == "user":
                    text = f"{turns.pop()['content']}\n{text}"
                turns.append({"role": role, "content": text})
        return turns


def read_corpus(source: Any, options: DataOptions, served: Any = None) -> Scanned:
    """`served` has the prompts that the model will get, without labels."""
    options = replace(options, raw=True)
    tables = options.read(source)
    paired = _is_preference(tables[0][1], options)
    rows, labelled = _preferences(tables, options) if paired else _labelled(tables, options)
    parts: list[ScannedPart] = [(rows, labelled, np.flatnonzero(np.fromiter(map(bool, rows.texts), dtype=bool)))]
    unread, notices = list(rows.unread), [*rows.notices, *labelled.notices]
    if paired and options.also_eval:
        raise InputError("--also-eval needs labels. To scan another file of pairs, give it as DATA.")
    for name, further, own in further_sets(options, rows, labelled):
        parts.append((further, own, own.kept[name].astype(np.intp)))
        unread += [f"{name}: {notice}" for notice in further.unread]
        notices += [f"{name}: {notice}" for notice in (*further.notices, *own.notices)]
    for kind, column in (("group", options.group_column), ("time", options.time_column)):
        if column is not None:
            notices.append(
                f'A scan makes no splits, so "{find(rows.tables[0], kind, column)}" is scanned like any column.'
            )

    inputs, others = _columns(rows)
    if others and not (paired or rows.notices or options.label_column):
        notices.insert(0, f'The label is "{rows.reading.label_column}", and the input is {listing(inputs)}.')
    columns = {
        name: _joined([_texts(part.cells(name)).take(kept) for part, _, kept in parts]) for name in inputs + others
    }
    offered: Sequence[str] = rows.reading.text_columns[-2:] if paired else ()
    if rows.options:
        offered = _option_names(rows.reading, len(labelled.names))
        every = [part.options[row].texts for part, _, kept in parts for row in kept]
        columns |= {name: [own[at] if at < len(own) else "" for own in every] for at, name in enumerate(offered)}
    if options.answer_pattern and not paired:
        before = [_before_answers(part, options.answer_pattern).take(kept) for part, _, kept in parts]
        columns[BEFORE_ANSWER.format(rows.reading.label_column)] = _joined(before)
    columns = {name: cells for name, cells in columns.items() if name in (*inputs, *offered) or _is_filled(cells)}
    if paired and (rest := [name for name in columns if name not in inputs]):
        unread.append(f"Only the two replies are compared, so these columns were not searched: {listing(rest)}.")

    targets, splits = _targets(parts)
    corpus = Corpus(
        columns,
        targets,
        labelled.classes,
        inputs=tuple(inputs),
        multi_label=labelled.multi_label,
        aliases=_aliases(rows, labelled),
        options=tuple(offered),
        paired=paired,
        splits=splits,
        place=_places(parts).describe,
        name=source_name(source),
    )
    if served is not None:
        corpus = replace(corpus, served=read_served(served, corpus, options.encoding, unread))
    return Scanned(corpus, rows, parts[0][2], unread, notices)


def _labelled(tables: Tables, options: DataOptions) -> tuple[Gathered, Labelled]:
    rows = gather(tables, options.columns, options.settings)
    rows.splits = [split or "train" for split in rows.splits]
    # A labelled row without text is scanned too: being empty can follow the class.
    rows.texts = [text or cell_text(label).strip() for text, label in zip(rows.texts, rows.labels, strict=True)]
    return rows, label_rows(rows, options.class_names, partial=options.class_names is not None)


def _is_preference(table: Table, options: DataOptions) -> bool:
    names = table.names()
    return not options.label_column and not matching(names, ["label"]) and len(matching(names, PREFERENCE)) == 2


def _preferences(tables: Tables, options: DataOptions) -> tuple[Gathered, Labelled]:
    """The two replies are a row's options, and the first is always the right one."""
    table = tables[0][1]
    names, sides = table.names("plain", "chat"), [find(table, "text", name) for name in PREFERENCE]
    replies = [f"{side}.{REPLY}" if side in table.names("chat") else side for side in sides]
    asked = [find(table, "text", name) for name in several(options.text_column) if not matching(sides, [name])]
    if not asked:
        asked = matching(names, ["system", *INSTRUCTIONS, "messages", "conversations", *TEXT_NAMES])
        asked = [name for name in asked if name.casefold() != "messages" or len(asked) == 1]
    if not asked and sides[0] != replies[0]:
        asked = sides[:1]
    first = options.settings.model_copy(update={"text_columns": (*asked, *replies), "chat": "completion"})
    rows = gather(tables, Columns(first.text_columns, needs_label=False), first, first)
    rows.splits = [split or "train" for split in rows.splits]
    splits, filled = np.array(rows.splits), np.fromiter(map(bool, rows.texts), dtype=bool)
    if not filled.any():
        raise InputError(f"{table.source} has no pair of replies.")
    kept: dict[str, Any] = {split: np.flatnonzero((splits == split) & filled) for split in dict.fromkeys(rows.splits)}
    return rows, Labelled({side: side for side in PREFERENCE}, False, kept, np.zeros((len(splits), 1), dtype=int), [])


def _columns(rows: Gathered) -> tuple[list[str], list[str]]:
    """The inputs and the other columns. A chat is scanned turn by turn, or whole if its rows differ in their turns."""
    table, reading = rows.tables[0], rows.reading
    names, inputs = rows.columns, list(reading.text_columns)
    for chat in table.names("chat"):
        turns = [name for name in names if name.startswith(f"{chat}.") and name != f"{chat}.{REPLY}"]
        if chat in inputs and turn_columns(chat, turns) == turns:
            inputs[inputs.index(chat) : inputs.index(chat) + 1] = turns
        hidden = [chat] if chat not in inputs and (set(turns) & set(inputs) or not turns) else turns
        names = [name for name in names if name not in hidden]
    inside = tuple(f"{name}." for name in reading.choices_columns)
    others = [
        name
        for name in names
        if name not in (*inputs, *rows.name_columns)
        and not f"{name}.".startswith(inside)
        and not matching([name], ["split"])
    ]
    return list(dict.fromkeys(inputs)), others


def _option_names(reading: Reading, count: int) -> Sequence[str]:
    own = reading.choices_columns
    return own[:count] if len(own) > 1 else [f"{own[0]}[{at}]" for at in range(count)]


def _texts(cells: pd.Series) -> pa.Array:
    try:
        if cells.dtype == object or pd.api.types.is_string_dtype(cells.dtype):
            texts = pa.array(cells, from_pandas=True)
            if pa.types.is_string(texts.type) or pa.types.is_large_string(texts.type):
                return texts.cast(pa.large_string())
    except (pa.ArrowException, UnicodeError, OverflowError):  # Cells of several kinds, which are spelt one by one.
        pass
    return pa.array(list(map(cell_text, cells.tolist())), pa.large_string())


def _joined(parts: list[Any]) -> pa.ChunkedArray:
    return pa.chunked_array([chunk for part in parts for chunk in getattr(part, "chunks", [part])], pa.large_string())


def _is_filled(cells: pa.ChunkedArray) -> bool:
    return any(cell.as_py() for cell in cells)


def _before_answers(rows: Gathered, pattern: str) -> pa.Array:
    """What a reply says before its answer, which the model has in front of it when it learns that answer."""
    replies = []
    for table in rows.tables:
        found = matching(table.names(), several(rows.reading.label_column))
        replies += list(map(cell_text, table.cells[found[0]].tolist())) if found else [""] * len(table.frame)
    spans = answer_spans(pattern, replies)
    before = [reply[: span[0]] if span else "" for reply, span in zip(replies, spans, strict=True)]
    return pa.array(before if len(set(before) - {""}) > 1 else [""] * len(before), pa.large_string())


def _targets(parts: list[ScannedPart]) -> tuple[np.ndarray, dict[str, Rows]]:
    targets, splits, start = [], dict[str, Rows](), 0
    for rows, labelled, kept in parts:
        own = np.full_like(labelled.targets, UNLABELLED)
        for usable in labelled.kept.values():
            own[usable] = labelled.targets[usable]
        targets.append(own[kept])
        names = (
            pd.Series(rows.splits, dtype=object).iloc[kept] if not start else pd.Series([*labelled.kept] * len(kept))
        )
        splits |= {name: start + np.flatnonzero(names == name) for name in names.unique()}
        start += len(kept)
    return np.concatenate(targets), splits


def _places(parts: list[ScannedPart]) -> Places:
    every = [rows.places.take(kept) for rows, _, kept in parts]
    starts = np.cumsum([0, *(len(places.sources) for places in every)])
    sources = [
        table.source.replace(str(table.origin.path), table.origin.path.name, 1)
        if table.origin and len(parts) == 1
        else table.source
        for rows, _, _ in parts
        for table in rows.tables
    ]
    source = np.concatenate([places.source + start for places, start in zip(every, starts, strict=False)])
    return Places(tuple(sources), source, np.concatenate([places.row for places in every]))


def _aliases(rows: Gathered, labelled: Labelled) -> dict[str, list[str]]:
    """A class's value in the file and the name that the file gives it, beside the name that it goes by."""
    return {
        name: [other for other in dict.fromkeys((value, rows.class_labels.get(value, value))) if other != name]
        for value, name in labelled.names.items()
    }
