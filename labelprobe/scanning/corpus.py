"""Corpus: the rows that the detector looks at, by column and exactly as they were written."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from labelprobe.data.labels import Labelled
from labelprobe.data.loading import TICKETS, DataKeywords, Part, Source
from labelprobe.data.nesting import REPLY, cell_text, content, is_chat, role_of, turn_columns, turn_names
from labelprobe.data.reader import Gathered
from labelprobe.data.table import matching, several
from labelprobe.data.task import WHOLE_REPLY, Fields, Reading, Split, Task
from labelprobe.data.unlabelled import read_prompts
from labelprobe.notices import Notice
from perturbations.errors import InputError, listing

Rows = NDArray[np.intp]
Chat = list[dict[str, str]]


def _by_number(row: int) -> str:
    return f"row {row + 1}"


@dataclass(frozen=True, eq=False, repr=False)
class Corpus:
    """Columns of raw text and their labels.

    `columns` takes lists, pandas or Arrow, and holds Arrow strings, with "" for a missing cell. Those not named in
    `inputs` are judged as "would leak if used"; with no `inputs`, all are inputs. `targets` is `[row, slot]`: one class
    index, or a 0 or 1 for each class. Rows with -1 are mended, but not searched. `aliases` has other
    spellings of each class, such as its code.

    For multiple choice, `options` names the columns that hold each row's options, in order, and the target is the
    place of the right one. `paired` says that a model never sees that order, as with chosen and rejected replies.

    `splits` has the rows of each split; with none, all rows are for training. `served` has unlabelled prompts, by
    column. `place` names a row as its owner counts it.
    """

    columns: Mapping[str, Any]
    targets: NDArray[np.integer]
    classes: tuple[str, ...]
    inputs: tuple[str, ...] = ()
    multi_label: bool = False
    aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)
    options: tuple[str, ...] = ()
    paired: bool = False
    splits: Mapping[str, Rows] = field(default_factory=dict)
    served: Mapping[str, Any] = field(default_factory=dict)
    place: Callable[[int], str] = _by_number
    name: str = "the data"

    def __post_init__(self) -> None:
        targets = np.asarray(self.targets, dtype=np.int8 if self.multi_label else np.int32)
        settled = {
            "columns": {name: _strings(cells) for name, cells in self.columns.items()},
            "served": {name: _strings(cells) for name, cells in self.served.items()},
            "targets": targets[:, None] if targets.ndim == 1 else targets,
            "classes": tuple(self.classes),
            "inputs": tuple(dict.fromkeys([*(self.inputs or self.columns), *self.options])),
            "splits": {name: np.asarray(rows, dtype=np.intp) for name, rows in self.splits.items()}
            or {"train": np.arange(len(targets))},
        }
        for name, value in settled.items():
            object.__setattr__(self, name, value)
        if missing := [name for name in self.inputs if name not in self.columns]:
            raise InputError(f"{self.name} has no column {listing(missing)}. Its columns are: {listing(self.columns)}.")
        if uneven := [name for name, cells in self.columns.items() if len(cells) != len(self)]:
            raise InputError(f"{self.name} has {len(self):,} labels, but {listing(uneven)} has another number of rows.")

    @classmethod
    def of(
        cls, task: Task, fields: Sequence[str] = (), others: Sequence[str] = (), options: Sequence[str] = ()
    ) -> "Corpus":
        """A task's rows, split by split, with `fields` as the inputs and `others` beside them.

        The input "text", which is the default, is the whole text, unless it is one of several text columns.
        `options` names the places of multiple choice.
        """
        parts, inputs = list(task.splits.values()), list(fields or ["text"])
        columns = {}
        for name in (*inputs, *others):
            if name == "text" and name in inputs and not (len(task.text_columns) > 1 and name in task.text_columns):
                columns[name] = _joined(pa.array(part.texts, pa.large_string()) for part in parts)
            elif name in parts[0].fields:
                columns[name] = _joined(_field(part, name) for part in parts)
            else:
                raise InputError(f'{task.name} has no field "{name}". Its fields are: {listing(parts[0].fields)}.')
        choices = [row for part in parts for row in part.choices]
        options = options or [f"choice {at + 1}" for at in range(max(map(len, choices), default=0))]
        columns |= {name: [row[at] if at < len(row) else "" for row in choices] for at, name in enumerate(options)}
        starts = np.cumsum([0, *map(len, parts)])
        splits = {name: np.arange(starts[at], starts[at + 1]) for at, name in enumerate(task.splits)}
        origins = [(name, split.places) for name, split in task.splits.items()]

        def place(row: int) -> str:
            at = int(np.searchsorted(starts, row, side="right")) - 1
            (name, places), row = origins[at], row - starts[at]
            return places.describe(row) if places else f"{name} example {row + 1}"

        return cls(
            columns,
            np.concatenate([part.targets for part in parts]),
            task.classes,
            inputs=tuple(inputs),
            multi_label=task.multi_label,
            options=tuple(options),
            splits=splits,
            place=place,
            name=task.name,
        )

    def __len__(self) -> int:
        return len(self.targets)

    def __repr__(self) -> str:
        return f"Corpus({self.name!r}: {len(self):,} rows; {listing(self.columns)})"

    def texts(self, column: str, rows: Rows | None = None) -> list[str]:
        cells = self.columns[column]
        return (cells if rows is None else cells.take(rows)).to_pylist()

    def choices(self, rows: Rows) -> list[tuple[str, ...]]:
        """Each row's options; none where the task has none."""
        if not self.options:
            return [()] * len(rows)
        return list(zip(*(self.texts(column, rows) for column in self.options), strict=True))


def _strings(cells: Any) -> pa.Array:
    if not isinstance(cells, pa.Array | pa.ChunkedArray):
        cells = pa.array(cells, pa.large_string(), from_pandas=True)
    cells = cells.cast(pa.large_string())
    if isinstance(cells, pa.ChunkedArray):
        cells = cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()
    return cells.fill_null("") if cells.null_count else cells


def _field(split: Split, name: str) -> pa.Array | pa.ChunkedArray:
    return split.fields.array(name) if isinstance(split.fields, Fields) else _strings(split.fields[name])


def _joined(parts: Iterable[Any]) -> pa.Array:
    chunks = [chunk for part in parts for chunk in getattr(part, "chunks", [part])]
    return _strings(pa.chunked_array(chunks, pa.large_string()))


@dataclass(frozen=True, eq=False)
class Scanned:
    """A corpus, with what of the data is not in it, `unread`, and `notices` on how the rest was read.

    Its first rows are the `rows` of `source`. A Task has no source.
    """

    corpus: Corpus
    unread: list[Notice]
    notices: list[Notice] = field(default_factory=list)
    source: Source | None = None
    rows: NDArray[np.integer] = field(default_factory=lambda: np.arange(0))

    def chat(self, row: int) -> Chat:
        """A row as the conversation that a trainer would make of it, the reply last. Other data has no turns."""
        if self.source is None or row >= len(self.rows):
            return []
        gathered, at, number = self.source.rows, int(self.rows[row]), 0
        while at >= len(gathered.tables[number].frame):
            at, number = at - len(gathered.tables[number].frame), number + 1
        table, reading = gathered.tables[number], gathered.reading
        names = [*reading.text_columns[: -1 if self.corpus.paired else None], *several(reading.label_column)]
        turns: Chat = []
        for name in names:
            column = gathered.spellings[number].get(name) or next(iter(matching(table.names(), [name])), None)
            whole = table.frame[column].iloc[at] if column in table.frame else ()
            if is_chat(whole):
                before = whole[: -1 if turn_names(whole)[-1] == REPLY else None]
                turns += [{"role": role_of(turn), "content": content(turn)} for turn in before]
            elif column and (text := cell_text(table.cells[column].iloc[at])):
                role = "assistant" if name == names[-1] else "system" if name.casefold() == "system" else "user"
                if turns and turns[-1]["role"] == role == "user":
                    text = f"{turns.pop()['content']}\n{text}"
                turns.append({"role": role, "content": text})
        return turns


def scan_source(data: Any, keywords: DataKeywords) -> Source:
    """Data as a scan reads it: raw, and by default the built-in tickets."""
    if isinstance(data, Source):
        return data
    return Source(TICKETS if data is None else data, {**keywords, "raw": True}, allow_pairs=True)


def read_corpus(source: Source, served: Any = None) -> Scanned:
    """Every column of every row, labelled or not. `served` has the prompts that the model will get."""
    # A labelled row without text is scanned too: being empty can follow the class.
    parts = source.parts(partial=source.keywords.get("class_names") is not None, keep_empty=True)
    (rows, labelled, _), kept = parts[0], parts[0].rows.by_split()
    parts[0] = Part(rows, replace(labelled, kept=kept))
    unread = [notice for part in parts for notice in part.named(part.rows.unread)]
    notices = [notice for part in parts for notice in part.named([*part.rows.notices, *part.labelled.notices])]
    notices += [Notice("scan-makes-no-splits", column=column) for _, column in source.splitting_columns()]

    inputs, others = _columns(rows)
    if others and not (source.pairs or rows.notices or source.columns.label):
        notices.insert(0, Notice("scan-columns", label=rows.reading.label_column, inputs=inputs))
    options = _option_names(rows.reading, len(labelled.names)) if rows.options else ()
    corpus = Corpus.of(source.task(parts), inputs, others, options)

    others = [name for name in others if pc.max(pc.binary_length(corpus.columns[name])).as_py()]
    columns = {name: cells for name, cells in corpus.columns.items() if name in (*corpus.inputs, *others)}
    if len(set(rows.before_answers) - {""}) > 1:  # The model has this in front of it when it learns the answer.
        before = [
            part.rows.before_answers[row] for part in parts for split in part.labelled.kept.values() for row in split
        ]
        columns[f"{rows.reading.label_column} before the answer"] = before
    corpus = replace(
        corpus, columns=columns, aliases=_aliases(rows, labelled), place=_by_file_name(corpus.place, parts)
    )
    if source.pairs:
        corpus = replace(corpus, options=rows.reading.text_columns[-2:], paired=True)
        unread += [Notice("only-replies-compared", columns=others)] if others else []
    if served is not None:
        prompts, skipped = read_prompts(served, [name for name in inputs if name not in corpus.options], rows.reading)
        corpus, unread = replace(corpus, served=prompts), unread + skipped
    return Scanned(corpus, unread, notices, source, np.concatenate(list(kept.values())))


def task_corpus(task: Task) -> Scanned:
    """Only a task's text and options."""
    used = [*task.text_columns, *(task.reading.choices_columns if task.reading else ()), "split", WHOLE_REPLY]
    inside = tuple(f"{name}." for name in used)
    others = [name for name in next(iter(task.splits.values())).fields if not f"{name}.".startswith(inside)]
    unread = [Notice("task-fields-unscanned", fields=others)] if others else []
    if not (task.reading and task.reading.raw):
        unread.append(Notice("task-trimmed"))
    return Scanned(Corpus.of(task, task.text_columns if len(task.text_columns) > 1 else ()), unread)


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
    columns = reading.choices_columns
    return columns[:count] if len(columns) > 1 else [f"{columns[0]}[{at}]" for at in range(count)]


def _by_file_name(place: Callable[[int], str], parts: Sequence[Part]) -> Callable[[int], str]:
    """Rows that are all from one folder need not name it."""
    folder = parts[0].rows.folder if len(parts) == 1 else ""
    return lambda row: place(row).removeprefix(folder)


def _aliases(rows: Gathered, labelled: Labelled) -> dict[str, list[str]]:
    """A class's value in the file and the name that the file gives it, beside the name that it goes by."""
    return {
        name: [other for other in dict.fromkeys((value, rows.class_labels.get(value, value))) if other != name]
        for value, name in labelled.names.items()
    }
