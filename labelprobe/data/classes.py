"""From the label values found to an ordered list of named classes."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from labelprobe.data import limits
from labelprobe.data.labels import label_text
from perturbations import InputError
from perturbations.errors import listing
from perturbations.forms import is_number

ClassNames = Sequence[str] | Mapping[Any, str]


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
