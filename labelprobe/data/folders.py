"""Folders: a file for each split, a cloned Hub set, or a folder or a file for each class."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import shorten

import pandas as pd

from labelprobe.data.files import DOCUMENTATION, files_under, is_clutter, is_packed, read_text
from labelprobe.data.formats import (
    TABLE_SUFFIXES,
    FileOptions,
    bare_name,
    class_labels_of,
    inner_suffix,
    is_data,
    is_readable,
    read_file,
)
from labelprobe.data.table import LABEL_FROM, TEXT_NAMES, Origin, Table, Tables, numbered, split_named
from labelprobe.notices import Notice
from perturbations.errors import InputError, listing, option

SHARD = re.compile(r"-\d+-of-\d+")
NAME_JOINTS = re.compile(r"([\W_]+)")
NO_CLASS = ("unsup", "unsupervised", "unlabeled", "unlabelled")  # What a folder or a file without labels is called.


def splits_in_name(path: Path) -> set[str]:
    return set(filter(None, map(split_named, NAME_JOINTS.split(path.name))))


def read_folder(folder: Path, options: FileOptions, config: str | None) -> Tables:
    if options.label_from:
        return _by_class(folder, options)
    entries = _entries(folder)
    files = [path for path in entries if path.is_file() and is_readable(path) and len(splits_in_name(path)) == 1]
    if config or (not files and is_hub_set(folder)):
        return _cloned(folder, options, config)
    if not files:
        raise _without_splits(folder)
    found: dict[str, list[Path]] = defaultdict(list)
    for path in files:
        found[splits_in_name(path).pop()].append(path)
    tables = []
    for split, paths in found.items():
        # An archive is often left beside what was unpacked from it.
        paths = [path for path in paths if path.suffix.lower() in (*TABLE_SUFFIXES, ".txt")] or paths
        if len(paths) > 1 and not all(SHARD.search(path.stem) for path in paths):
            raise InputError(f"{folder} has several {split} files: {listing(path.name for path in paths)}. Keep one.")
        for path in paths:
            table = _one_table(path, options)
            if not table.origin:  # No row of it is a header with the columns.
                table = replace(table, notices=(Notice("split-file-unread", path=str(path)),))
            tables.append((split, table))
            entries.remove(path)
    return _noting_unread(tables, folder, entries, "files-unread")


def _entries(folder: Path) -> list[Path]:
    paths = (path for path in sorted(folder.iterdir()) if not is_clutter(path.name))
    return [path for path in paths if path.is_dir() or not DOCUMENTATION.fullmatch(path.name)]


def _without_splits(folder: Path) -> InputError:
    entries = _entries(folder)
    if (splits := _split_folders(entries)) and not any(map(is_data, entries)):
        entries = _entries(splits[0])
    folders, files = [path for path in entries if path.is_dir()], [path for path in entries if is_data(path)]
    message = f"{folder} has no split files such as train.csv, validation.csv and test.csv."
    for kind, paths in (("folder", folders), ("file", files)):
        if len(paths) > 1:
            names = listing((path.name for path in paths), 4)
            message += f"\nIf each of {names} holds one class, give {option('label_from', kind)}."
    return InputError(f"{message}\nTo read one file, give its path." if files else message)


def _one_table(path: Path, options: FileOptions) -> Table:
    table, *others = read_file(path, options).values()
    if others:
        raise InputError(f"{path} is one part of a folder but holds several tables. Give the file itself.")
    return table


def _noting_unread(tables: Tables, folder: Path, entries: Sequence[Path], code: str) -> Tables:
    """The tables, with a notice on those of `entries` that may be data, and that none of them comes from."""
    read = {path for _, table in tables if table.origin for path in (table.origin.path, *table.origin.path.parents)}
    unread = [
        path.relative_to(folder).as_posix() + ("/" if path.is_dir() else "")
        for path in entries
        if path not in read and (path.is_dir() or is_data(path) or splits_in_name(path))
    ]
    if not unread:
        return tables
    (split, table), notice = tables[0], Notice(code, folder=str(folder), files=unread)
    return [(split, replace(table, notices=(notice, *table.notices))), *tables[1:]]


# A cloned Hub set


def is_hub_set(folder: Path) -> bool:
    """Whether it has what every repository on the Hub has, or a card with metadata."""
    card = folder / "README.md"
    return (folder / ".gitattributes").is_file() or (card.is_file() and card.read_bytes().lstrip().startswith(b"---"))


def _cloned(folder: Path, options: FileOptions, config: str | None) -> Tables:
    """`datasets` says which files make each split. They are read as any file is, so that they can be mended."""
    from datasets import load_dataset_builder

    root = folder.resolve()
    try:
        with TemporaryDirectory() as cache:
            builder = load_dataset_builder(str(root), config, cache_dir=cache)
        files = {
            str(split): [folder / Path(file).relative_to(root) for file in paths]
            for split, paths in builder.config.data_files.items()
        }
    except Exception as error:  # The card, its patterns and each builder have errors of their own.
        raise InputError(
            f"{folder} cannot be read as a Hub data set: {shorten(str(error), 200)}\n"
            f"Name a configuration with {option('config')}, or give one of its files."
        ) from error
    if builder.name == "text" and not builder.builder_configs.keys() - {"default"}:
        raise _without_splits(folder)
    names = class_labels_of(builder.info.features.to_dict()) if builder.info.features else {}
    tables = [(split, _one_table(path, options)) for split, paths in files.items() for path in paths]
    tables = [(split, replace(table, class_labels={**names, **table.class_labels})) for split, table in tables]
    return _noting_unread(tables, folder, list(filter(is_data, files_under(folder))), "hub-files-unread")


# A folder or a file for each class


def _split_folders(entries: Sequence[Path]) -> list[Path]:
    return [path for path in entries if path.is_dir() and len(splits_in_name(path)) == 1]


def _by_class(folder: Path, options: FileOptions) -> Tables:
    kind, entries = str(options.label_from), _entries(folder)
    classes_in = _class_folders if kind == "folder" else _class_files
    # A class may be called "train" too, but then it holds no classes.
    parts = [(splits_in_name(path).pop(), path) for path in _split_folders(entries) if classes_in(path)]
    tables = []
    for split, part in parts or [("", folder)]:
        paths = classes_in(part)
        names = [path.name if path.is_dir() else bare_name(path) for path in paths]
        for path, (named_split, name) in zip(paths, _splits_and_classes(names), strict=True):
            for table in _of_class(path, options):
                label = None if name.casefold() in NO_CLASS else name
                cells = pd.Series(label, table.frame.index, dtype=object, name=LABEL_FROM[kind])
                tables.append((split or named_split, replace(table, label=cells)))
        entries += _entries(part) if split else []
    if len(tables) < 2:
        raise InputError(f"{option('label_from', kind)} needs a {kind} for each class, and {folder} has not two.")
    return _noting_unread(tables, folder, entries, "class-files-unread")


def _class_folders(folder: Path) -> list[Path]:
    return [path for path in _entries(folder) if path.is_dir()]


def _class_files(folder: Path) -> list[Path]:
    """Tables if there are some, or else files of lines. Those may have any suffix, as in "reviews.pos"."""
    files = [path for path in _entries(folder) if path.is_file()]
    tables = [path for path in files if inner_suffix(path) in TABLE_SUFFIXES]
    lines = [path for path in files if inner_suffix(path) == ".txt" or is_packed(path)]
    return next((found for found in (tables, lines) if len(found) > 1), files)


def _splits_and_classes(names: Sequence[str]) -> list[tuple[str, str]]:
    """Names such as "train_pos" give both, if every name does."""
    found = []
    for name in names:
        words = NAME_JOINTS.split(name)
        places = [at for at, word in enumerate(words) if split_named(word)]
        if len(places) != 1 or len(words) < 3:
            return [("", name) for name in names]
        at = places[0]
        found.append((str(split_named(words[at])), "".join(words[: at - 1] + words[at + 1 :] if at else words[2:])))
    return found


def _of_class(path: Path, options: FileOptions) -> Iterator[Table]:
    if path.is_file():
        yield _one_table(path, options)
        return
    files = [file for file in files_under(path) if not is_clutter(file.name)]
    tables = {file for file in files if inner_suffix(file) in TABLE_SUFFIXES}
    yield from (_one_table(file, options) for file in sorted(tables))
    if texts := [file.relative_to(path).as_posix() for file in files if file not in tables]:
        yield read_texts(path, texts, options.encoding)


def read_texts(folder: Path, files: Sequence[str], encoding: str | None) -> Table:
    """A row for each of these files."""
    texts = [read_text(folder / name, encoding, may_be_empty=True) for name in files]
    frame = numbered(pd.DataFrame({TEXT_NAMES[0]: texts}, dtype=object))
    return Table(frame, str(folder), origin=Origin(folder), files=files)
