"""Trial: one column against one label, on the rows of one part of the data, with each copy counted once."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from labelprobe.data.task import class_names
from labelprobe.scanning.corpus import Corpus
from labelprobe.scanning.evidence import Labels, deal
from labelprobe.scanning.markers import ABSENT, Marker
from labelprobe.scanning.patterns import PatternMarker
from labelprobe.scanning.tokens import Ints

SAMPLE, FEWEST_OF_A_CLASS, MOST_BYTES, FEWEST = 3000, 30, 2_000_000, 200
CHUNK_BYTES = 1 << 24


@dataclass(frozen=True, eq=False)
class Trial:
    """`cells` and `targets` cover all splits, and the other arrays index them. `sample` is a part of `judged`.

    Where the cells are options, `rows` has the corpus row of each.
    """

    corpus: Corpus
    column: str
    cells: pa.Array
    targets: np.ndarray
    names: tuple[str, ...]
    splits: Mapping[str, Ints]
    part: str
    judged: Ints
    sample: Ints
    risk: float
    weight: float = 1.0
    slot: int = 0
    rows: Ints | None = None
    spellings: tuple[tuple[str, ...], ...] = ()
    _stripped: dict[tuple[Marker, ...], pa.Array] = field(default_factory=dict, init=False)

    @property
    def is_input(self) -> bool:
        return self.rows is not None or self.column in self.corpus.inputs

    def labels_of(self, cells: Ints) -> Labels:
        own = self.targets[cells].astype(np.int64)
        folds = deal(own) if self.rows is None else deal(np.zeros(len(self.corpus), dtype=int))[self.rows[cells]]
        return Labels(own, self.names, folds, self.risk, self.weight)

    @cached_property
    def labels(self) -> Labels:
        return self.labels_of(self.judged)

    def texts(self, cells: Sequence[int] | Ints) -> list[str]:
        return self.cells.take(np.asarray(cells, dtype=np.int64)).to_pylist()

    def cells_after(self, markers: tuple[Marker, ...]) -> pa.Array:
        """The cells with these markers out. Each finding needs one more out than the last, so the last is kept."""
        start = next((done for done in self._stripped if markers[: len(done)] == done), ())
        cells = self._stripped.get(start, self.cells)
        for marker in markers[len(start) :]:
            cells = without(marker, cells)
        if markers:
            self._stripped.clear()
            self._stripped[markers] = cells
        return cells

    def own(self, marker: Marker) -> Marker:
        return replace(marker, column=self.column, slot=self.slot, on_options=self.rows is not None)


def read_all(marker: Marker, cells: pa.Array) -> tuple[Ints, list[str]]:
    """Every cell's reading, numbered. Cells with the same gist are read once."""
    numbering, reading, codes = dict[str, int](), cache(marker.reading), []
    for chunk in _chunks(cells):
        distinct = marker.gist(chunk).dictionary_encode()
        values = map(marker.value, distinct.dictionary.to_pylist())
        found = [numbering.setdefault(reading(value), len(numbering)) for value in values]
        codes.append(np.array(found, dtype=np.int64)[distinct.indices.to_numpy()])
    return np.concatenate(codes), list(numbering)


def without(marker: Marker, cells: pa.Array) -> pa.Array:
    chunks = []
    for chunk in _chunks(cells):
        has = np.ones(len(chunk), dtype=bool)
        if isinstance(marker, PatternMarker) and (marker.needles or marker.reach):
            codes, readings = read_all(marker, chunk)
            has = np.array([reading != ABSENT for reading in readings])[codes]
        rest = pa.array([marker.remove(text) for text in chunk.filter(has).to_pylist()], pa.large_string())
        chunks.append(pc.replace_with_mask(chunk, has, rest))
    return pa.concat_arrays(chunks)


def _chunks(cells: pa.Array) -> Iterator[pa.Array]:
    size = max(1, len(cells) * CHUNK_BYTES // max(cells.nbytes, 1))
    return (cells[start : start + size] for start in range(0, len(cells), size))


def once_each(rows: Ints, *keys: Ints) -> Ints:
    """The first of the rows for each combination of keys."""
    return rows[~pd.DataFrame({at: key[rows] for at, key in enumerate(keys)}).duplicated().to_numpy()]


def sample_of(rows: Ints, targets: np.ndarray, width: float = 1, most: int = SAMPLE) -> Ints:
    """Some of the rows, with as many of each class as it has, up to an equal share. `width` is their mean length."""
    most = min(most, max(FEWEST, int(MOST_BYTES / max(width, 1))))
    if len(rows) <= most:
        return rows
    rows = np.random.default_rng(0).permutation(rows)
    if targets.ndim > 1:
        share = max(FEWEST_OF_A_CLASS, most // (2 * targets.shape[1]))
        return np.unique(np.concatenate([rows[: most // 2], *(rows[has[rows] == 1][:share] for has in targets.T)]))
    rank = pd.Series(targets[rows]).groupby(targets[rows]).cumcount().to_numpy()
    return np.sort(
        rows[rank < max(np.partition(rank, most)[most], min(FEWEST_OF_A_CLASS, 7 * most // (rank == 0).sum() + 2))]
    )


def label_of(corpus: Corpus, row: int) -> str:
    if corpus.options:
        return corpus.options[corpus.targets[row, 0]] if corpus.paired else corpus.classes[corpus.targets[row, 0]]
    names = class_names(corpus.targets[row].tolist(), corpus.classes, corpus.multi_label)
    return names if isinstance(names, str) else ", ".join(names) or "none"
