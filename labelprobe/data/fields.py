"""What a split knows of its rows besides their texts: the other columns, and where each row came from."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from labelprobe.data.nesting import LISTS
from labelprobe.data.table import cleaned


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


@dataclass(frozen=True, eq=False)
class Places:
    """For each row, which of the `sources` it is from and its number there, as a user counts."""

    sources: tuple[str, ...]
    source: NDArray[np.integer]
    row: NDArray[np.integer]

    def take(self, rows: NDArray[np.integer]) -> "Places":
        return Places(self.sources, self.source[rows], self.row[rows])

    def describe(self, at: int) -> str:
        return f"{self.sources[self.source[at]]}, row {self.row[at]}"


def cell_text(cell: Any) -> str:
    """Any cell as text: a list has a line for each item, an object is JSON, and bytes are nothing."""
    if isinstance(cell, str):
        return cell if cell.isascii() else cell.encode(errors="replace").decode()
    if isinstance(cell, LISTS):
        return "\n".join(map(cell_text, cell))
    if isinstance(cell, dict) and cell.keys() == {"label", "text"}:  # An option.
        return cell_text(cell["text"])
    if isinstance(cell, dict):
        return cell_text(
            json.dumps({str(key): value for key, value in cell.items()}, ensure_ascii=False, default=cell_text)
        )
    return "" if isinstance(cell, bytes) or pd.isna(cell) is True else str(cell)
