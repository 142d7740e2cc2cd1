"""Stored tables and records, read with errors that name the file. And a split as a table."""

import json
from io import BytesIO
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from pydantic import BaseModel

from labelprobe.data.task import Split
from labelprobe.store.record import FORMAT
from perturbations import InputError

Schema = TypeVar("Schema", bound=BaseModel)
FIELD = "field:"


def split_table(split: Split) -> pd.DataFrame:
    fields = {FIELD + name: list(cells) for name, cells in split.fields.items()}
    choices = {"choices": list(map(list, split.choices))} if split.choices else {}
    return pd.DataFrame({"text": split.texts, "target": list(split.targets), **fields, **choices})


def table_split(table: pd.DataFrame) -> Split:
    fields = {name.removeprefix(FIELD): table[name].tolist() for name in table if name.startswith(FIELD)}
    choices = list(map(tuple, table.choices)) if "choices" in table else ()
    return Split(table.text.tolist(), np.stack(table.target.tolist()), fields, choices)


def table_bytes(table: pd.DataFrame) -> bytes:
    buffer = BytesIO()
    table.to_parquet(buffer, index=False)
    return buffer.getvalue()


def read_table(path: Path, columns: list[str] | None = None) -> pd.DataFrame:
    try:
        table = pd.read_parquet(path, columns=columns)
    except (OSError, ValueError) as error:
        raise _damaged(path) from error
    _check_format(path, table.attrs.get("format", 1))
    return table


def read_record(path: Path, schema: type[Schema]) -> Schema:
    stored = read_versioned(path)
    try:
        return schema.model_validate(stored)
    except ValueError as error:
        raise _damaged(path) from error


def read_versioned(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_bytes())
        found = stored["format"] + 0
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(path) from error
    _check_format(path, found)
    return stored


def _check_format(path: Path, found: int) -> None:
    if found > FORMAT:
        raise InputError(f"{path} has format {found}, and this labelprobe reads up to {FORMAT}. Upgrade labelprobe.")


def _damaged(path: Path) -> InputError:
    return InputError(
        f"{path} is missing or damaged. Restore it from a copy, or delete it (for a run, its whole folder) "
        "and repeat the command that made it."
    )
