"""Label cells, however they were typed, to an ordered list of named classes."""

import ast
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from labelprobe.data import table as limits
from labelprobe.data.table import is_unicode
from perturbations import InputError
from perturbations.errors import listing
from perturbations.forms import is_number

NO_SEPARATOR = "none"
Values = tuple[str, ...] | None  # None where a row has no label.

ClassNames = Sequence[str] | Mapping[Any, str]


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


def check_values(counts: Counter[str], rows: int) -> None:
    """Refuse labels that cannot be classes."""
    values = list(counts)
    if not values:
        raise InputError("No row has both a text and a label. Check --text-column and --label-column.")
    if len(values) == 1:
        raise InputError(f'There is only one class, "{values[0]}". Classification needs at least two.')
    numbers = [value.replace(",", ".") for value in values]
    numeric = sum(is_number(value.partition("e")[0]) for value in numbers) > 0.9 * len(values)
    fractional = numeric and any("." in value for value in numbers)
    mostly_distinct = len(values) > rows / 2
    if (fractional and (len(values) > 12 or mostly_distinct)) or (numeric and mostly_distinct and len(values) > 20):
        raise InputError(
            f"The labels look continuous: {len(values):,} different numbers in {rows:,} rows, such as "
            f"{listing(values[:3])}. Bin them into classes, or choose another --label-column."
        )
    if len(values) > max(20, 0.9 * rows):
        raise InputError(
            f"Nearly every row has a label of its own ({len(values):,} in {rows:,} rows), such as "
            f"{listing(values[:2])}. Choose another --label-column."
        )
    if len(values) > limits.CLASSES:
        raise InputError(f"There are {len(values):,} classes, and the limit is {limits.CLASSES:,}.")
    for value in values:
        if value.isdecimal() and (bare := value.lstrip("0") or "0") != value and bare in counts:
            raise InputError(f'The labels "{value}" and "{bare}" may be one class or two. Spell each class one way.')


def odd_values(counts: Counter[str]) -> list[str]:
    """Notices on labels that may be slips. They stay classes, since only the user can tell."""
    notices = []
    words = [value for value in counts if not is_number(value)]
    if 0 < len(words) < len(counts) / 2:
        notices.append(f"Most labels are numbers, but not {listing(words)}. Each counts as a class.")
    alike: dict[str, list[str]] = defaultdict(list)
    for value in words:
        alike[unicodedata.normalize("NFKC", value).casefold().strip(" .。!\"'*`")].append(value)
    if twins := [value for group in alike.values() if len(group) > 1 for value in group]:
        notices.append(f"These labels differ only in punctuation or width, and each is a class: {listing(twins)}.")
    if single := [value for value, rows in counts.items() if rows == 1]:
        notices.append(f"These labels are on one row only: {listing(single)}. Check their spelling.")
    return notices


def name_classes(values: Iterable[str], given: ClassNames | None, known: Mapping[str, str]) -> dict[str, str]:
    """Each value's class name, in class order. `known` has the names that the data itself gives."""
    ordered = sorted(values, key=lambda v: (not is_number(v), float(v) if is_number(v) else 0, v.casefold()))
    if given is None:
        names = {value: known.get(value, value) for value in ordered}
    elif isinstance(given, Mapping):
        names = _by_value(ordered, {label_text(value): label_text(name) for value, name in given.items()})
    else:
        names = _by_position(ordered, [label_text(name) for name in given])
    if repeated := [name for name, uses in Counter(names.values()).items() if uses > 1 or not name]:
        raise InputError(f"Class names must be distinct and not empty: {listing(repeated)}. Give --class-names.")
    return names


def names_from_column(pairs: Iterable[tuple[str, str]], column: str) -> dict[str, str]:
    """Names from a column beside the label, which must give each value one name."""
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for value, name in sorted(set(pairs)):
        if name:
            found[value].setdefault(name.casefold(), name)
    for value, names in found.items():
        if len(names) > 1:
            raise InputError(
                f'The label "{value}" has several names in {column}: {listing(names.values())}. '
                "Correct the file, or give --class-names."
            )
    return {value: next(iter(names.values())) for value, names in found.items()}


def _by_value(ordered: list[str], given: dict[str, str]) -> dict[str, str]:
    folded = {value.casefold(): name for value, name in given.items()}
    if unnamed := [value for value in ordered if value.casefold() not in folded]:
        raise InputError(f"--class-names gives no name for {listing(unnamed)}.")
    return {value: folded[value.casefold()] for value in ordered}


def _by_position(ordered: list[str], given: list[str]) -> dict[str, str]:
    if sorted(given) == sorted(ordered):
        return {name: name for name in given}
    if not all(map(is_number, ordered)) or len(given) != len(ordered):
        raise InputError(
            f"--class-names has {len(given)} names, and the labels are {listing(ordered)}. Give one name for each "
            f"number in rising order, or pair them up, as in --class-names '{ordered[0]}=first,{ordered[1]}=second'."
        )
    return dict(zip(ordered, given, strict=True))
