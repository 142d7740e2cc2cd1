"""Corpus: the rows that the detector looks at, exactly as they were written."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from labelprobe.data.task import Task
from perturbations.errors import InputError, listing

Rows = NDArray[np.intp]
UNLABELLED = -1


def _by_number(row: int) -> str:
    return f"row {row + 1}"


@dataclass(frozen=True, eq=False, repr=False)
class Corpus:
    """Columns of raw text and their labels.

    `columns` takes lists, pandas or Arrow, and holds Arrow strings, with "" for a missing cell. Those not named in
    `inputs` are judged as "would leak if used"; with no `inputs`, all are inputs. `targets` is `[row, slot]`: one class
    index, or a 0 or 1 for each class. Rows with `UNLABELLED` are mended, but not searched. `aliases` has other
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
    def of(cls, task: Task, fields: Sequence[str] = ()) -> "Corpus":
        """A task's rows, with `fields` as the inputs. "text" is its whole text, which is also the default."""
        parts = list(task.splits.values())
        columns = {}
        for name in fields or ["text"]:
            if name != "text" and name not in parts[0].fields:
                raise InputError(f'{task.name} has no field "{name}". Its fields are: {listing(parts[0].fields)}.')
            columns[name] = [cell for part in parts for cell in (part.texts if name == "text" else part.fields[name])]
        choices = [own for part in parts for own in part.choices]
        options = {
            f"choice {at + 1}": [own[at] if at < len(own) else "" for own in choices]
            for at in range(max(map(len, choices), default=0))
        }
        ends = np.cumsum([len(part) for part in parts])
        splits = {
            name: np.arange(end - len(task.splits[name]), end) for name, end in zip(task.splits, ends, strict=True)
        }

        def place(row: int) -> str:
            name = list(splits)[int(np.searchsorted(ends, row, side="right"))]
            return f"{name} example {row - splits[name][0] + 1}"

        return cls(
            columns | options,
            np.concatenate([part.targets for part in parts]),
            task.classes,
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
