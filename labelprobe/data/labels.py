"""Label cells, however they were typed, to tuples of label values."""

import ast
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from labelprobe.data.table import is_unicode
from perturbations import InputError
from perturbations.errors import listing

NO_SEPARATOR = "none"
Values = tuple[str, ...] | None  # None where a row has no label.


def label_text(cell: Any) -> str:
    """One spelling for a value: 1, 1.0 and " 1 " are all "1". Empty where the cell is."""
    if not pd.api.types.is_scalar(cell):
        raise InputError(f"The label {str(cell)[:60]} is not a name or a number. Choose another --label-column.")
    if pd.isna(cell):
        return ""
    if not is_unicode(str(cell)):
        raise InputError(f"The label {cell!a} holds half of a Unicode surrogate pair.")
    text = " ".join(unicodedata.normalize("NFC", re.sub("[\u200b\ufeff]", "", str(cell))).split())
    whole = re.fullmatch(r"\+?(-?\d+)(?:\.0+|,00?)?", text.replace("\u2212", "-"))
    return whole[1] if whole else text


def read_labels(cells: Sequence[Any], separator: str | None) -> tuple[list[Values], bool]:
    """Each row's values, and whether the task is multi-label."""
    kinds = set(map(type, cells)) - {type(None)}
    if kinds <= {str, int} or kinds == {bool}:  # Each distinct cell is read once. True and 1 would be one key.
        distinct = list(dict.fromkeys(cells))
        rows, multi_label = _read_cells(distinct, separator)
        return list(map(dict(zip(distinct, rows, strict=True)).__getitem__, cells)), multi_label
    return _read_cells(cells, separator)


def _read_cells(cells: Sequence[Any], separator: str | None) -> tuple[list[Values], bool]:
    spelled = cache(label_text)

    def values(parts: Any) -> tuple[str, ...]:
        texts = (spelled(part) if isinstance(part, str) else label_text(part) for part in parts)
        return tuple(filter(None, texts))

    cells = _with_written_lists(cells)
    if any(isinstance(cell, list | tuple | set | np.ndarray) for cell in cells):
        rows = [values(cell) if pd.api.types.is_list_like(cell) else values([cell]) or None for cell in cells]
        lists = [row for row in rows if row is not None]
        if _are_indicators(lists):
            rows = [row and tuple(str(at) for at, value in enumerate(row) if value in ("1", "True")) for row in rows]
        return rows, any(row is not None and len(row) != 1 for row in rows)
    if separator and separator != NO_SEPARATOR:
        return [values(cell.split(separator) if isinstance(cell, str) else [cell]) for cell in cells], True
    rows = [values([cell]) or None for cell in cells]
    if separator is None:
        _refuse_joined({row[0] for row in rows if row})
    return rows, False


def count_values(rows: Iterable[Values]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for row, times in Counter(rows).items():
        for value in row or ():
            counts[value] += times
    return counts


def merge_letter_case(rows: list[Values]) -> tuple[list[Values], list[str]]:
    """Values that differ only in letter case take their commonest spelling."""
    counts = count_values(rows)
    spellings: dict[str, list[str]] = defaultdict(list)
    for value in sorted(counts, key=lambda value: (-counts[value], value)):
        spellings[value.casefold()].append(value)
    merged = [group for group in spellings.values() if len(group) > 1]
    if not merged:
        return rows, []
    rows = [row and tuple(spellings[value.casefold()][0] for value in row) for row in rows]
    groups = "; ".join(f'{listing(group[1:])} into "{group[0]}"' for group in merged[:10])
    return rows, [f"Labels that differ only in letter case are merged: {groups}{'; and more' * (len(merged) > 10)}."]


def _with_written_lists(cells: Sequence[Any]) -> Sequence[Any]:
    """A list saved to CSV comes back as its text, such as "['a', 'b']"."""
    if not all(cell.strip()[:1] in ("[", "") if isinstance(cell, str) else pd.isna(cell) is True for cell in cells):
        return cells
    try:
        # NumPy writes its arrays without commas, and Python would join ['a' 'b'] into one string.
        lists = {
            cell: ast.literal_eval(re.sub(r"(?<=['\"\d.])\s+(?=['\"\d])", ",", cell) if "," not in cell else cell)
            for cell in set(cells)
            if isinstance(cell, str) and cell.strip()
        }
    except (ValueError, SyntaxError, TypeError, RecursionError):
        return cells
    return [lists.get(cell) for cell in cells]


def _are_indicators(rows: list[tuple[str, ...]]) -> bool:
    """Rows of 0 and 1, one for each class, as against lists of the class numbers 0 and 1."""
    distinct = set(rows)
    binary = {value for row in distinct for value in row} <= {"0", "1", "False", "True"}
    return binary and len({len(row) for row in distinct}) == 1 and len(rows[0]) > 1


def _refuse_joined(labels: set[str]) -> None:
    for separator in "|;,+/ ":
        for label in sorted(label for label in labels if separator in label):
            parts = [part.strip() for part in label.split(separator)]
            alone = [part in labels and (separator != " " or part.isdigit()) for part in parts]
            if all(alone) or (separator in "|;" and any(alone)):
                raise InputError(
                    f'The label "{label}" looks like several joined by "{separator}". For a multi-label task, give '
                    f"--label-separator '{separator}'. If it is one class, give --label-separator {NO_SEPARATOR}."
                )
