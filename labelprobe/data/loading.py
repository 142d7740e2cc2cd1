"""load_task: tables to a Task, with a notice for everything that was left out or changed."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from labelprobe.data.classes import ClassNames, check_values, name_classes, names_from_column, odd_values
from labelprobe.data.files import split_named
from labelprobe.data.labels import Values, label_text, merge_letter_case, read_labels
from labelprobe.data.sources import Tables, read_source
from labelprobe.data.splitting import check_splits, complete_splits
from labelprobe.data.table import CLASS_NAME_COLUMNS, Columns, Table, matching
from labelprobe.data.task import SPLITS, Split, Task
from perturbations import InputError
from perturbations.errors import listing

log = logging.getLogger("labelprobe")

BUILT_IN = Path(__file__).with_name("everyday.csv")
UNLABELLED = "-1"


def load_task(
    source: Any = None,
    *,
    text_column: str | None = None,
    label_column: str | None = None,
    class_names: ClassNames | None = None,
    label_separator: str | None = None,
    config: str | None = None,
    encoding: str | None = None,
) -> Task:
    """Read a file, a folder, a Hub id, a DataFrame, a Dataset or a DatasetDict.

    Without a source it is the built-in set, whose texts are model-written and model-labelled.
    """
    if isinstance(class_names, str):
        raise InputError("class_names takes a list of names, or a mapping from label to name.")
    source = BUILT_IN if source is None else source
    columns = Columns(text_column, label_column)
    cells = _gather(read_source(source, columns, config, encoding), columns)
    labels, multi_label = read_labels(cells.labels, label_separator)
    labels, merged = merge_letter_case(labels)
    keeps_minus_one = isinstance(class_names, Mapping) and UNLABELLED in map(label_text, class_names)
    kept, left_out = _usable_rows(cells, labels, keeps_minus_one)

    values = Counter(value for rows in kept.values() for row in rows for value in labels[row] or ())
    check_values(values, sum(map(len, kept.values())))
    if "train" not in kept:
        raise InputError(f"There are no labelled training rows, only {' and '.join(kept)}.")
    known = cells.class_labels
    if class_names is None and not known and not multi_label:
        pairs = ((row[0], name) for row, name in zip(labels, cells.names, strict=True) if row)
        known = names_from_column(((value, label_text(name)) for value, name in set(pairs)), "label_text")
    names = name_classes(values, class_names, known)

    index = {value: at for at, value in enumerate(names)}
    given = {
        split: Split([cells.texts[row] for row in rows], _targets([labels[row] for row in rows], index, multi_label))
        for split, rows in kept.items()
    }
    splits, made = complete_splits(given, unlabelled_test="test" in cells.splits and "test" not in kept)
    task = Task(_name(source), tuple(names.values()), splits, multi_label)
    task = replace(task, notices=(*cells.notices, *merged, *odd_values(values), *left_out, *made, *check_splits(task)))
    for notice in task.notices:
        log.warning(notice)
    return task


@dataclass
class _Cells:
    """Every table's rows, end to end."""

    texts: list[str] = field(default_factory=list)
    labels: list[Any] = field(default_factory=list)
    names: list[Any] = field(default_factory=list)
    splits: list[str] = field(default_factory=list)
    class_labels: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)


def _gather(tables: Tables, columns: Columns) -> _Cells:
    cells = _Cells()
    others = [name for name, _ in tables if name and not split_named(name)]
    if len(others) == len(tables):
        raise InputError(f"The data has the parts {listing(others)}. Name them train, validation and test.")
    if others:
        cells.notices.append(f"Only train, validation and test are used, not {listing(others)}.")
    for name, table in tables:
        if name in others:
            continue
        frame, text = table.frame, columns.text_in(table)
        if split_named(name) == "test" and not columns.are_in(list(frame.columns)):
            labels = names = [None] * len(frame)
        else:
            label = columns.label_in(table)
            if label == text:
                raise InputError(f'The column "{text}" cannot be both the text and the label.')
            beside = matching(frame.columns, [f"{label}_text", *(() if columns.label else CLASS_NAME_COLUMNS)])
            labels = frame[label].tolist()
            names = frame[beside[:1]].iloc[:, 0].astype("str").tolist() if beside else [None] * len(frame)
            for at, listed in enumerate(map(label_text, table.class_labels.get(str(label), ()))):
                if cells.class_labels.setdefault(str(at), listed) != listed:
                    raise InputError(
                        f'{table.source} calls class {at} "{listed}", and another split calls it '
                        f'"{cells.class_labels[str(at)]}". Give every split the same ClassLabel.'
                    )
        texts = table.texts(text)
        cells.texts += texts
        cells.labels += labels
        cells.names += names
        split = split_named(name)
        cells.splits += [split] * len(frame) if split else _split_column(table, texts)
    return cells


def _split_column(table: Table, texts: list[str]) -> list[str]:
    """The split of each row in an undivided table: what a `split` column says, or else train."""
    column = matching(table.frame.columns, ["split"])
    if not column:
        return ["train"] * len(texts)
    cells = table.frame[column].iloc[:, 0].tolist()
    for row, cell, text in zip(table.frame.index, cells, texts, strict=True):
        if text and not split_named(cell):
            raise InputError(
                f'{table.source}, row {row}: the split "{cell}" is not train, validation or test. '
                "Correct it, or rename the column."
            )
    return [split_named(cell) or "train" for cell in cells]


def _usable_rows(cells: _Cells, labels: list[Values], keeps_minus_one: bool) -> tuple[dict[str, list[int]], list[str]]:
    kept: dict[str, list[int]] = {split: [] for split in SPLITS}
    left_out: Counter[tuple[str, str]] = Counter()
    labelled = {split for split, values in zip(cells.splits, labels, strict=True) if values}
    for row, (text, values, split) in enumerate(zip(cells.texts, labels, cells.splits, strict=True)):
        if not text:
            left_out[split, "no text"] += bool(values)  # A wholly blank row is no loss.
        elif values is None or split not in labelled:
            left_out[split, "no label"] += 1
        elif UNLABELLED in values and not keeps_minus_one:
            left_out[split, "the label -1"] += 1
        else:
            kept[split].append(row)
    hints = {("train", "the label -1"): " If -1 is a class, name it: --class-names='-1=negative,1=positive'."}
    notices = [
        f"{count:,} {split} {'row has' if count == 1 else 'rows have'} {fault} and "
        f"{'is' if count == 1 else 'are'} left out.{hints.get((split, fault), '')}"
        for (split, fault), count in left_out.items()
        if count
    ]
    return {split: rows for split, rows in kept.items() if rows}, notices


def _targets(labels: list[Values], index: dict[str, int], multi_label: bool) -> np.ndarray:
    if not multi_label:
        return np.array([index[values[0]] for values in labels if values])[:, None]
    targets = np.zeros((len(labels), len(index)), dtype=np.int8)
    for row, values in enumerate(labels):
        targets[row, [index[value] for value in values or ()]] = 1
    return targets


def _name(source: Any) -> str:
    if not isinstance(source, str | PathLike):
        return "data"
    path = Path(source).expanduser()
    return path.resolve().stem if path.exists() else str(source)
