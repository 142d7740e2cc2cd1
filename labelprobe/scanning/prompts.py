"""The prompts that a model will be served, to hold against its training rows."""

import re
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from labelprobe.data.delimited import DELIMITERS, lines_of
from labelprobe.data.files import numbered, read_text
from labelprobe.data.nesting import LISTS, is_chat
from labelprobe.data.sources import read_source
from labelprobe.data.table import TEXT_NAMES, Columns, Table, matching, several
from labelprobe.scanning.corpus import Corpus
from perturbations.errors import InputError, listing


def read_served(source: Any, corpus: Corpus, encoding: str | None, unread: list[str]) -> dict[str, pa.ChunkedArray]:
    """The prompts, under the corpus's own column names. What could not be read is added to `unread`."""
    inputs = [name for name in corpus.inputs if name not in corpus.options]
    found: dict[str, list[pa.Array]] = {}
    for table in _served_tables(source, inputs, encoding):
        own = {name: same[0] for name in inputs if (same := matching(table.names(), [name]))}
        if not own and len(inputs) == 1 and len(usual := matching(table.names(), [*TEXT_NAMES, "prompt"])) == 1:
            own = {inputs[0]: usual[0]}
        if not own:
            raise InputError(
                f"--eval: {table.source} has none of the input columns {listing(inputs)}. "
                f"Its columns are {listing(table.names(), 30)}. Give it the same columns, under a header row."
            )
        cells = {name: table.texts(column, raw=True) for name, column in own.items()}
        filled = [at for at, row in enumerate(zip(*cells.values(), strict=True)) if any(row)]
        if not filled:
            raise InputError(f"--eval: {table.source} has no prompt in {listing(own.values())}.")
        for name, texts in cells.items():
            found.setdefault(name, []).append(pa.array(texts, pa.large_string()).take(filled))
        unread += table.notices
    return {name: pa.chunked_array(parts) for name, parts in found.items()}


def _served_tables(source: Any, inputs: list[str], encoding: str | None) -> Iterator[Table]:
    columns = _AnyOf(tuple(inputs), needs_label=False)
    if isinstance(source, str | PathLike) and Path(source).suffix.lower() == ".txt":
        lines = [line.rstrip("\r\n") for line in lines_of(read_text(Path(source).expanduser(), encoding, raw=True))]
        source = source if columns.are_in(re.split(f"[{DELIMITERS}]", lines[0])) else lines
    if not isinstance(source, (*LISTS, pd.Series)):
        yield from (table for _, table in read_source(source, columns, None, encoding, raw=True))
        return
    if not inputs:
        raise InputError("--eval compares prompts, and this data has only replies.")
    name = next((name for name in inputs if name.endswith(".user")), inputs[0])
    rows = [row if isinstance(row, dict) else {name.split(".")[0] if is_chat(row) else name: row} for row in source]
    if len(inputs) > 1 and not name.endswith(".user") and any(isinstance(row, str) for row in source):
        raise InputError(f"--eval: the inputs are {listing(inputs)}, so the prompts need those columns too.")
    yield Table(numbered(pd.DataFrame(rows, dtype=object)), "The prompts")


class _AnyOf(Columns):
    """Prompts may lack some of the training rows' columns, which is itself worth knowing."""

    def are_in(self, header: Sequence[Any]) -> bool:
        return bool(matching(header, [*several(self.text), *TEXT_NAMES, "prompt"]))
