"""Any source of data to its tables: a file, a folder, a Hub id, or a table in memory."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from textwrap import shorten
from typing import Any

import pandas as pd

from labelprobe.data.files import SUFFIXES, as_frame, class_labels, numbered, read_file, split_named
from labelprobe.data.table import Columns, Table
from perturbations import InputError
from perturbations.errors import listing

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
OTHER_DATA = (".arrow", ".feather", ".gz", ".ods", ".pkl", ".xls", ".xml", ".zip", ".zst")
SHARD = re.compile(r"-\d+-of-\d+")

# Tables with the name that the source gives them; "" where it is not divided.
Tables = list[tuple[str, Table]]


def read_source(
    source: Any, columns: Columns, config: str | None = None, encoding: str | None = None, raw: bool = False
) -> Tables:
    if not isinstance(source, str | PathLike):
        return _in_memory(source, "The data")
    path = Path(source).expanduser()
    if path.exists() and config:
        raise InputError(f"--config chooses part of a Hub data set, and {source} is a local path.")
    if path.is_dir():
        return _read_folder(path, columns, encoding, raw)
    if path.exists():
        return list(read_file(path, columns, encoding, raw).items())
    if not isinstance(source, str) or path.suffix.lower() in SUFFIXES or not HUB_ID.fullmatch(source):
        raise InputError(f"There is no file or folder {source}.")
    return _from_hub(source, config)


def _read_folder(folder: Path, columns: Columns, encoding: str | None, raw: bool) -> Tables:
    if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
        from datasets import load_from_disk

        try:
            return _in_memory(load_from_disk(str(folder)), str(folder))
        except (OSError, ValueError, KeyError) as error:
            raise InputError(f"{folder} is not a whole save_to_disk folder: {error}") from error
    found: dict[str, list[Path]] = defaultdict(list)
    unread = []
    for path in sorted(folder.iterdir()):
        splits = {split_named(word) for word in re.split(r"[\W_]+", path.stem)} - {None}
        # Names that start with . or ~ are what editors and Excel leave beside an open file.
        if path.name.startswith((".", "~")):
            continue
        if path.suffix.lower() in SUFFIXES and len(splits) == 1:
            found[str(splits.pop())].append(path)
        elif path.is_dir() or splits or path.suffix.lower() in (*SUFFIXES, *OTHER_DATA):
            unread.append(path.name + "/" * path.is_dir())
    if not found:
        raise InputError(f"{folder} has no split files such as train.csv, validation.csv and test.csv.")
    tables = []
    for split, paths in found.items():
        if len(paths) > 1 and not all(SHARD.search(path.stem) for path in paths):
            raise InputError(f"{folder} has several {split} files: {listing(path.name for path in paths)}. Keep one.")
        for path in paths:
            table, *others = read_file(path, columns, encoding, raw).values()
            if others:
                raise InputError(f"{path} is named for one split but holds several tables. Give the file itself.")
            tables.append((split, table))
    if unread:
        notice = (
            f"In {folder}, these are not read: {listing(unread, 30)}. A split's file has train, validation or test in "
            "its name, and a further test set is given with --also-eval NAME=FILE."
        )
        split, table = tables[0]
        tables[0] = split, replace(table, notices=(notice, *table.notices))
    return tables


def _from_hub(name: str, config: str | None) -> Tables:
    from datasets import load_dataset

    try:
        dataset = load_dataset(name, config)
    except Exception as error:  # The Hub, the network and each builder have errors of their own.
        cause = shorten(str(error), 200)
        raise InputError(
            f'"{name}" is not a file or folder, and could not be loaded from the Hugging Face Hub: {cause}\n'
            "Check its spelling and the network. Name a configuration with --config."
        ) from error
    return _in_memory(dataset, name)


def _in_memory(data: Any, source: str) -> Tables:
    if isinstance(data, pd.DataFrame):
        return [("", Table(numbered(data), source))]
    if hasattr(data, "features") and hasattr(data, "num_rows"):
        return [
            ("", Table(numbered(as_frame(data.with_format("arrow")[:])), source, class_labels(data.features.to_dict())))
        ]
    if _are_rows(data):
        return [("", Table(numbered(pd.DataFrame([dict(row) for row in data], dtype=object)), source))]
    if (
        isinstance(data, Mapping)
        and data
        and all(_are_rows(part) or not isinstance(part, list | str) for part in data.values())
    ):
        return [
            (str(name), table) for name, part in data.items() for _, table in _in_memory(part, f"{source} ({name})")
        ]
    raise InputError(
        f"Cannot read data from a {type(data).__name__}. Give a path, a Hub id, a DataFrame, a Dataset, "
        "a list of rows as mappings, or a mapping from split names to any of the last three."
    )


def _are_rows(data: Any) -> bool:
    return isinstance(data, list) and bool(data) and all(isinstance(row, Mapping) for row in data)
