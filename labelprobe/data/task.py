"""Task: classes, and labelled examples in splits, with how they were read."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import repeat
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from labelprobe.data.nesting import cell_text
from labelprobe.data.table import LabelFrom, cleaned, row_place
from labelprobe.notices import Notice
from labelprobe.spec import digest
from perturbations.errors import InputError, listing
from perturbations.wording import Language, detect_language

ChatForm = Literal["messages", "completion", "alpaca"]
GoldForm = Literal["key", "letter", "text", "from-0", "from-1"]
SPLITS = ("train", "validation", "test")
WHOLE_REPLY = "reply.whole"  # The field that has the reply from which an answer pattern picked the label.


class Reading(BaseModel):
    """Columns are those that were used, whether they were named or found, in the first split's spelling."""

    model_config = ConfigDict(frozen=True)

    text_columns: tuple[str, ...] = ()
    label_column: str | None = None
    choices_columns: tuple[str, ...] = ()
    gold_form: GoldForm | None = None
    chat: ChatForm | None = None
    answer_pattern: str | None = None
    label_separator: str | None = None
    group_column: str | None = None
    time_column: str | None = None
    config: str | None = None
    encoding: str | None = None
    raw: bool = False
    no_header: bool = False
    label_from: LabelFrom | None = None


class Fields(Mapping[str, list[str]]):
    """Columns by name. One becomes text only when it is asked for, as most never are."""

    def __init__(self, cells: Mapping[str, pd.Series], rows: NDArray[np.integer], raw: bool) -> None:
        self._cells, self._rows, self._raw = cells, rows, raw
        self._texts: dict[str, list[str]] = {}

    def __getitem__(self, name: str) -> list[str]:
        if name not in self._texts:
            texts = map(cell_text, self._cells[name].iloc[self._rows].tolist())
            self._texts[name] = list(texts if self._raw else map(cleaned, texts))
        return self._texts[name]

    def __contains__(self, name: object) -> bool:
        return name in self._cells

    def __iter__(self) -> Iterator[str]:
        return iter(self._cells)

    def __len__(self) -> int:
        return len(self._cells)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # A worker gets these rows, not the whole table.

    def take(self, rows: NDArray[np.integer]) -> "Fields":
        return Fields(self._cells, self._rows[rows], self._raw)

    def array(self, name: str) -> pa.Array | pa.ChunkedArray:
        """A column as Arrow strings. Raw cells that are all text go there without becoming a list."""
        cells = self._cells[name]
        if self._raw and (cells.dtype == object or pd.api.types.is_string_dtype(cells.dtype)):
            with suppress(pa.ArrowException, UnicodeError, OverflowError):  # The cells are of several kinds.
                texts = pa.array(cells.iloc[self._rows], from_pandas=True)
                if pa.types.is_string(texts.type) or pa.types.is_large_string(texts.type):
                    return texts.cast(pa.large_string())
        return pa.array(self[name], pa.large_string())


@dataclass(frozen=True, eq=False)
class Places:
    """For each row, which of the `sources` it is from and its number there, as a user counts.

    `files` has, by source, the name of each row that is a file.
    """

    sources: tuple[str, ...]
    source: NDArray[np.integer]
    row: NDArray[np.integer]
    files: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def take(self, rows: NDArray[np.integer]) -> "Places":
        return replace(self, source=self.source[rows], row=self.row[rows])

    def describe(self, at: int) -> str:
        source = self.sources[self.source[at]]
        return row_place(source, self.row[at], self.files.get(source, ()))


@dataclass(frozen=True)
class Example:
    """One row. `text` is its text columns, a line each; `fields` has columns by name, and `choices` its own options."""

    text: str
    fields: Mapping[str, str] = field(default_factory=dict)
    target: tuple[int, ...] = ()
    choices: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Split:
    """Examples, by column. `targets` is `[example, slot]`: one class index, or a 0 or 1 for each class."""

    texts: list[str]
    targets: NDArray[np.integer]
    fields: Mapping[str, Sequence[str]] = field(default_factory=dict)
    choices: Sequence[tuple[str, ...]] = ()
    places: Places | None = None

    def __len__(self) -> int:
        return len(self.texts)

    @cached_property
    def examples(self) -> list[Example]:
        rows = zip(self.texts, self.targets.tolist(), self.choices or repeat(()), *self.fields.values(), strict=False)
        return [
            Example(text, dict(zip(self.fields, cells, strict=True)), tuple(target), choices)
            for text, target, choices, *cells in rows
        ]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that the split holds."""
        fields = {name: list(cells) for name, cells in self.fields.items()}
        return digest(self.texts, self.targets.tolist(), fields, list(self.choices))

    def take(self, rows: Sequence[int] | NDArray[np.integer]) -> "Split":
        rows = np.asarray(rows, dtype=int)
        listed = rows.tolist()
        fields: Mapping[str, Sequence[str]]
        if isinstance(self.fields, Fields):
            fields = self.fields.take(rows)
        else:
            fields = {name: [cells[row] for row in listed] for name, cells in self.fields.items()}
        choices = [self.choices[row] for row in listed] if self.choices else ()
        places = self.places.take(rows) if self.places else None
        return Split([self.texts[row] for row in listed], self.targets[rows], fields, choices, places)


@dataclass(frozen=True, eq=False, repr=False)
class Task:
    """A classification task. From `load_task` it has train and validation, and test where there are test labels.

    Further test sets are more `splits`. `made` names those that were cut out of train.
    """

    name: str
    classes: tuple[str, ...]
    splits: dict[str, Split]
    multi_label: bool = False
    notices: tuple[Notice, ...] = ()
    text_columns: tuple[str, ...] = ()
    reading: Reading | None = None
    made: tuple[str, ...] = ()

    @property
    def held_out(self) -> list[str]:
        usual = [name for name in SPLITS[1:] if name in self.splits]
        return usual + [name for name in self.splits if name not in SPLITS]

    @property
    def has_choices(self) -> bool:
        return any(split.choices for split in self.splits.values())

    @cached_property
    def language(self) -> Language:
        texts = self.splits["train" if "train" in self.splits else self.held_out[0]].texts
        return detect_language(text[:500] for text in texts[:: max(1, len(texts) // 1000)])

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the content, whatever file it came from. Other fields and further test sets are not in it."""
        hasher = hashlib.sha256(json.dumps([self.classes, self.multi_label]).encode())
        for name in sorted(self.splits.keys() & SPLITS):
            split = self.splits[name]
            hasher.update(json.dumps([name, split.texts]).encode())
            hasher.update(split.targets.astype("<i4").tobytes())
            if len(self.text_columns) > 1:
                hasher.update(json.dumps([list(split.fields[column]) for column in self.text_columns]).encode())
            if split.choices:
                hasher.update(json.dumps(["choices", list(split.choices)]).encode())
        return hasher.hexdigest()[:16]

    def keeping(self, fields: Iterable[str]) -> "Task":
        """The task with only these fields, which every row must fill, and its text columns if there are several."""
        wanted = list(dict.fromkeys(fields))
        kept = dict.fromkeys([*(self.text_columns if len(self.text_columns) > 1 else ()), *wanted])
        splits = {}
        for name, split in self.splits.items():
            for column in wanted:
                self._check_filled(name, column)
            splits[name] = replace(split, fields={column: split.fields[column] for column in kept})
        return replace(self, splits=splits)

    def _check_filled(self, name: str, column: str) -> None:
        split = self.splits[name]
        if column not in split.fields:
            if self.reading and column.casefold() == (self.reading.label_column or "").casefold():
                raise InputError(f'"{column}" is the label column. In a template, write {{label}} for it.')
            known = f"Its columns are {listing(split.fields, 30)}." if split.fields else "It has only {text}."
            raise InputError(f'The data has no column "{column}". {known}')
        if empty := [row for row, cell in enumerate(split.fields[column]) if not cell]:
            place = split.places.describe(empty[0]) if split.places else f"The {name} split, row {empty[0] + 1}"
            raise InputError(
                f'{place}: "{column}" is empty or missing, as in {len(empty):,} of the {len(split):,} {name} rows. '
                "Fill it in, remove those rows, or leave the column out of the template."
            )

    def counts(self) -> pd.DataFrame:
        """Rows by class and split."""
        counts = {
            name: split.targets.sum(axis=0)
            if self.multi_label
            else np.bincount(split.targets[:, 0], minlength=len(self.classes))
            for name, split in self.splits.items()
        }
        return pd.DataFrame(counts, index=pd.Index(self.classes, name="class"))

    def __repr__(self) -> str:
        sizes = ", ".join(f"{len(split):,} {name}" for name, split in self.splits.items())
        kind = "options" if self.has_choices else "multi-label classes" if self.multi_label else "classes"
        return f"Task({self.name!r}: {len(self.classes)} {kind}; {sizes})"

    def _repr_html_(self) -> str:
        return self.counts().to_html(max_rows=30)


def class_names(target: Sequence[int], classes: Sequence[str], multi_label: bool) -> str | list[str]:
    """One example's target as a class name, or as the names of the classes it has."""
    if multi_label:
        return [name for name, value in zip(classes, target, strict=True) if value]
    return classes[target[0]]
