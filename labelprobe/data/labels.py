"""Label cells, however they were typed, to named classes and targets, with a notice for each row that is left out."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import compress
from typing import Any, get_args

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from labelprobe.data.nesting import Offered, unwritten
from labelprobe.data.reader import Gathered
from labelprobe.data.table import CLASSES, label_text, letter
from labelprobe.data.task import SPLITS, GoldForm, Places
from labelprobe.notices import Notice
from perturbations.errors import ON_COMMAND_LINE, InputError, listing, option
from perturbations.forms import is_number

NO_SEPARATOR = "none"
MINUS_ONE = "-1"
UNLABELLED = -1  # The target of a row that cannot be used.
MOST_SHOWN = 100  # Classes that a message spells out.
GOLD_FORMS: dict[GoldForm, str] = {
    "key": "the option's own label",
    "letter": "a letter",
    "text": "the option's text",
    "from-0": "a number from 0",
    "from-1": "a number from 1",
}


Values = tuple[str, ...] | None  # None where a row has no label.
ClassNames = Sequence[str] | Mapping[Any, str]


@dataclass(frozen=True)
class Labelled:
    """`kept` has the usable rows of each split, and `targets` is `[gathered row, slot]`, `UNLABELLED` for the rest."""

    names: dict[str, str]  # Each label value's class, in class order.
    multi_label: bool
    kept: dict[str, NDArray[np.integer]]
    targets: NDArray[np.integer]
    notices: list[Notice]
    gold_form: GoldForm | None = None

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self.names.values())


def label_rows(
    rows: Gathered, class_names: ClassNames | None, *, partial: bool = False, like: Labelled | None = None
) -> Labelled:
    """With `partial`, named classes count though no row has them. `like` has the classes that these rows must have."""
    if isinstance(class_names, str):
        raise InputError("class_names takes a list of names, or a mapping from label to name.")
    if rows.options:
        if class_names is not None or rows.reading.label_separator not in (None, NO_SEPARATOR):
            raise InputError(
                f"Options are named A, B and so on. Leave out {option('class_names')} and {option('label_separator')}."
            )
        return _by_option(rows, like)
    labels, multi_label = read_labels(rows.labels, rows.reading.label_separator)
    labels, merged = merge_letter_case(labels)
    keeps_minus_one = class_names is not None and MINUS_ONE in map(label_text, class_names)
    if not keeps_minus_one:
        _check_minus_one(rows, labels, class_names, like)
    kept, left_out = _usable_rows(rows, labels, keeps_minus_one)
    used = np.concatenate([*kept.values(), np.zeros(0, dtype=int)]).tolist()
    values = count_values(map(labels.__getitem__, used))
    if like:
        index = _places_among(values, rows, labels, used, like)
        if multi_label and not like.multi_label:
            raise InputError(f"{rows.tables[0].source} has several labels to a row, and the training data has one.")
        targets = _targets(labels, used, index, len(like.names) if like.multi_label else None)
        return Labelled(like.names, like.multi_label, kept, targets, [*merged, *left_out])

    every = [*values, *(_unseen(values, class_names, rows.class_labels) if partial and values else ())]
    check_values(Counter(every), len(used) + 2 * (len(every) - len(values)))
    known = rows.class_labels
    if class_names is None and not known and not multi_label and any(rows.names):
        pairs = ((row[0], name) for row, name in zip(labels, rows.names, strict=True) if row)
        known = names_from_column(((value, label_text(name)) for value, name in set(pairs)), "label_text")
    names = name_classes(every, class_names, known)
    index = {value: at for at, value in enumerate(names)}
    targets = _targets(labels, used, index, len(names) if multi_label else None)
    return Labelled(names, multi_label, kept, targets, [*merged, *odd_values(values), *left_out])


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


def merge_letter_case(rows: list[Values]) -> tuple[list[Values], list[Notice]]:
    """Values that differ only in letter case take their commonest spelling."""
    counts = count_values(rows)
    spellings: dict[str, list[str]] = defaultdict(list)
    for value in sorted(counts, key=lambda value: (-counts[value], value)):
        spellings[value.casefold()].append(value)
    merged = [group for group in spellings.values() if len(group) > 1]
    if not merged:
        return rows, []
    rows = [row and tuple(spellings[value.casefold()][0] for value in row) for row in rows]
    groups = [f'{listing(group[1:])} into "{group[0]}"' for group in merged[:10]]
    return rows, [Notice("labels-merged", merges="; ".join([*groups, "and more"] if merged[10:] else groups))]


def _with_written_lists(cells: Sequence[Any]) -> Sequence[Any]:
    """A list saved to CSV comes back as its text, such as "['a', 'b']"."""
    if not all(cell.strip()[:1] in ("[", "") if isinstance(cell, str) else pd.isna(cell) is True for cell in cells):
        return cells
    lists = {cell: unwritten(cell) for cell in set(cells) if isinstance(cell, str) and cell.strip()}
    return list(map(lists.get, cells)) if all(isinstance(each, list) for each in lists.values()) else cells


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
                    f"{option('label_separator', separator)}. If it is one class, give "
                    f"{option('label_separator', NO_SEPARATOR)}."
                )


def check_values(counts: Counter[str], rows: int) -> None:
    """Refuse labels that cannot be classes."""
    values = list(counts)
    if not values:
        raise InputError(
            f"No row has both a text and a label. Check {option('text_column')} and {option('label_column')}."
        )
    if len(values) == 1:
        raise InputError(f'There is only one class, "{values[0]}". Classification needs at least two.')
    numbers = [value.replace(",", ".") for value in values]
    numeric = sum(is_number(value.partition("e")[0]) for value in numbers) > 0.9 * len(values)
    fractional = numeric and any("." in value for value in numbers)
    mostly_distinct = len(values) > rows / 2
    if (fractional and (len(values) > 12 or mostly_distinct)) or (numeric and mostly_distinct and len(values) > 20):
        raise InputError(
            f"The labels look continuous: {len(values):,} different numbers in {rows:,} rows, such as "
            f"{listing(values[:3])}. Bin them into classes, or choose another {option('label_column')}."
        )
    if len(values) > max(20, 0.9 * rows):
        raise InputError(
            f"Nearly every row has a label of its own ({len(values):,} in {rows:,} rows), such as "
            f"{listing(values[:2])}. Choose another {option('label_column')}."
        )
    if len(values) > CLASSES:
        raise InputError(f"There are {len(values):,} classes, and the limit is {CLASSES:,}.")
    for value in values:
        if value.isdecimal() and (bare := value.lstrip("0") or "0") != value and bare in counts:
            raise InputError(f'The labels "{value}" and "{bare}" may be one class or two. Spell each class one way.')


def odd_values(counts: Counter[str]) -> list[Notice]:
    """Notices on labels that may be slips. They stay classes, since only the user can tell."""
    notices = []
    words = [value for value in counts if not is_number(value)]
    if 0 < len(words) < len(counts) / 2:
        notices.append(Notice("labels-not-numbers", labels=words))
    alike: dict[str, list[str]] = defaultdict(list)
    for value in words:
        alike[unicodedata.normalize("NFKC", value).casefold().strip(" .。!\"'*`")].append(value)
    if twins := [value for group in alike.values() if len(group) > 1 for value in group]:
        notices.append(Notice("labels-alike", labels=twins))
    if single := [value for value, rows in counts.items() if rows == 1]:
        notices.append(Notice("labels-on-one-row", labels=single))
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
        raise InputError(
            f"Class names must be distinct and not empty: {listing(repeated)}. Give {option('class_names')}."
        )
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
                f"Correct the file, or give {option('class_names')}."
            )
    return {value: next(iter(names.values())) for value, names in found.items()}


def _by_value(ordered: list[str], given: dict[str, str]) -> dict[str, str]:
    folded = {value.casefold(): name for value, name in given.items()}
    if unnamed := [value for value in ordered if value.casefold() not in folded]:
        raise InputError(f"{option('class_names')} gives no name for {listing(unnamed)}.")
    return {value: folded[value.casefold()] for value in ordered}


def _by_position(ordered: list[str], given: list[str]) -> dict[str, str]:
    if sorted(given) == sorted(ordered):
        return {name: name for name in given}
    if not all(map(is_number, ordered)) or len(given) != len(ordered):
        raise InputError(
            f"{option('class_names')} has {len(given)} names, and the labels are {listing(ordered)}. Give one name for "
            f"each number in rising order, or pair them up, as in {_paired(ordered, ['first', 'second'])}."
        )
    return dict(zip(ordered, given, strict=True))


def _paired(values: Sequence[str], names: Sequence[str]) -> str:
    """The option that names the first two values."""
    pairs = dict(zip(values[:2], names[:2], strict=True))
    return option("class_names", list(map("=".join, pairs.items())) if ON_COMMAND_LINE.get() else pairs)


def _minus_one_among_others(rows: Gathered, labels: list[Values]) -> str:
    """Where -1 stands beside other labels in one split, if it does. A `ClassLabel` defines it as no label."""
    if rows.class_labels or not any(MINUS_ONE in values for values in set(labels) if values):
        return ""
    filled = [(row, values) for row, values in enumerate(labels) if values and rows.filled[row]]
    labelled = {rows.splits[row] for row, values in filled if values != (MINUS_ONE,)}
    found = [row for row, values in filled if MINUS_ONE in values and rows.splits[row] in labelled]
    count = f"{len(found):,} {'row' if len(found) == 1 else 'rows'}"
    return f"{rows.places.describe(found[0])}: -1 stands beside other labels, in {count}" if found else ""


def _check_minus_one(rows: Gathered, labels: list[Values], named: ClassNames | None, like: Labelled | None) -> None:
    """Some mean a class by -1, and some a missing label. Names for just the other labels say that it is the second."""
    if not (mixed := _minus_one_among_others(rows, labels)):
        return
    values = count_values(compress(labels, rows.filled)).keys() - {MINUS_ONE}
    others = list(like.names if like else name_classes(values, None, {}))
    if named is not None and (isinstance(named, Mapping) or len(named) == len(others)):
        return
    shown = others if len(others) <= MOST_SHOWN else [*others[:2], "..."]
    raise InputError(
        f"{mixed}. It may be a class, or mean that a row has no label.\n"
        f"If it is a class, name it with the rest: {option('class_names', [MINUS_ONE, *shown])}. "
        f"To leave those rows out, name only the rest: {option('class_names', shown)}."
    )


def _unseen(values: Counter[str], given: ClassNames | None, known: Mapping[str, str]) -> list[str]:
    """The label values of classes that are named but that no row has, as is usual in a small held-out file."""
    named = [label_text(value) for value in (known if given is None else given)]
    seen = {value.casefold() for value in values}
    if not isinstance(given, Mapping | None) and not seen <= {value.casefold() for value in named}:
        if len(values) >= len(named) or not seen <= set(map(str, range(len(named)))):
            return []
        if "0" not in seen:
            raise InputError(
                f"{option('class_names')} has {len(named)} names and the labels are {listing(sorted(seen))}, which may "
                f"count from 0 or from 1. Pair them up, as in {_paired(['0', '1'], named)}."
            )
        named = list(map(str, range(len(named))))
    return [value for value in named if value.casefold() not in seen]


def _places_among(
    values: Counter[str], rows: Gathered, labels: list[Values], used: list[int], like: Labelled
) -> dict[str, int]:
    """A further set's labels are the task's values or its class names, unless it names its own numbers."""
    by_value = {value.casefold(): at for at, value in enumerate(like.names)}
    by_name = {name.casefold(): at for at, name in enumerate(like.classes)}
    given = rows.class_labels or (
        {} if like.multi_label else {row[0]: name for row, name in zip(labels, rows.names, strict=True) if row and name}
    )
    index = {}
    for value in values:
        named = by_name.get(label_text(given.get(value, "")).casefold())
        place = named if named is not None else by_value.get(value.casefold(), by_name.get(value.casefold()))
        if place is None:
            row = next(row for row in used if value in (labels[row] or ()))
            raise InputError(
                f'{rows.places.describe(row)}: the label "{value}" is not a class of the training data, which has '
                f"{listing(like.classes)}. Check its spelling, or remove its rows."
            )
        index[value] = place
    return index


def _usable_rows(
    rows: Gathered, labels: list[Values], keeps_minus_one: bool
) -> tuple[dict[str, NDArray[np.integer]], list[Notice]]:
    kept: dict[str, list[int]] = {split: [] for split in (*SPLITS, *dict.fromkeys(rows.splits))}
    left_out: Counter[tuple[str, str]] = Counter()
    first: dict[tuple[str, str], int] = {}
    labelled = {split for split, values in zip(rows.splits, labels, strict=True) if values}
    # A split with nothing but -1 beside other splits is one whose labels are withheld, even where -1 is a class.
    varied = {split for split, values in zip(rows.splits, labels, strict=True) if values and values != (MINUS_ONE,)}
    keeping = (varied or labelled) if keeps_minus_one else ()
    for row, (has_text, values, split) in enumerate(zip(rows.filled, labels, rows.splits, strict=True)):
        if not has_text:
            fault = "no text" if values else ""  # A wholly blank row is no loss.
        elif values is None or split not in labelled:
            fault = "no label"
        elif MINUS_ONE in values and split not in keeping:
            fault = "the label -1"
        else:
            kept[split].append(row)
            continue
        if fault:
            left_out[split, fault] += 1
            first.setdefault((split, fault), row)
    notices = [
        Notice(
            "rows-left-out" if count > 1 else "row-left-out",
            rows=count,
            split=split,
            fault=fault,
            place=rows.places.describe(first[split, fault]),
        )
        for (split, fault), count in left_out.items()
    ]
    return {split: np.array(found) for split, found in kept.items() if found}, notices


def _targets(labels: list[Values], used: list[int], index: dict[str, int], slots: int | None) -> NDArray[np.integer]:
    """`slots` counts the classes of a multi-label task."""
    if slots is None:
        places = np.full((len(labels), 1), UNLABELLED)
        places[used, 0] = [index[values[0]] for row in used if (values := labels[row])]
        return places
    targets = np.full((len(labels), slots), UNLABELLED, dtype=np.int8)
    targets[used] = 0
    for row in used:
        targets[row, [index[value] for value in labels[row] or ()]] = 1
    return targets


def _by_option(rows: Gathered, like: Labelled | None) -> Labelled:
    golds = list(map(label_text, rows.labels))
    labels: list[Values] = [(gold,) if gold else None for gold in golds]
    is_option = any(gold == MINUS_ONE and gold in row.texts for gold, row in zip(golds, rows.options, strict=True))
    if not is_option and (mixed := _minus_one_among_others(rows, labels)):
        raise InputError(f"{mixed}, and is none of their options. If they have no answer, empty those cells.")
    kept, left_out = _usable_rows(rows, labels, is_option)
    if not kept:
        check_values(Counter(), 0)
    used = np.concatenate(list(kept.values()))
    options, places = [rows.options[row] for row in used], rows.places.take(used)
    form = rows.reading.gold_form or ("from-0" if rows.class_labels else None)
    found, form = gold_places([golds[row] for row in used], options, places, form, like.gold_form if like else None)
    counts = [len(row.texts) for row in options]
    if like and max(counts) > len(like.names):
        raise InputError(
            f"{places.describe(counts.index(max(counts)))} has {max(counts)} options, and no row of the task has "
            f"more than {len(like.names)}. Remove the row."
        )
    targets = np.full((len(golds), 1), UNLABELLED)
    targets[used, 0] = found
    names = like.names if like else {letter(place): letter(place) for place in range(max(counts))}
    return Labelled(names, False, kept, targets, left_out, form)


def gold_places(
    golds: Sequence[str], options: Sequence[Offered], places: Places, form: str | None, likely: GoldForm | None = None
) -> tuple[list[int], GoldForm]:
    """Each right option's place, by the one way of reading the golds that fits every row. `likely` settles a tie."""
    if form is not None and form not in GOLD_FORMS:
        raise InputError(f'{option("gold_form")} takes {", ".join(get_args(GoldForm))}, not "{form}".')
    rows = list(zip(golds, options, strict=True))
    found = {name: [_READERS[name](*row) for row in rows] for name in GOLD_FORMS if form in (None, name)}
    fitting = [name for name, places_found in found.items() if -1 not in places_found]
    if not fitting:
        best = min(found, key=lambda name: found[name].count(-1))
        at, misses = found[best].index(-1), found[best].count(-1)
        rest = f" Other rows give {GOLD_FORMS[best]}, and {misses:,} in all do not." if misses < len(rows) else ""
        raise InputError(
            f'{places.describe(at)}: the answer "{golds[at]}" is not among the options {listing(options[at].texts)}.'
            f"{rest} Correct it, or choose another {option('label_column')}."
        )
    first = likely if likely in fitting else fitting[0]
    if first not in ("key", likely) and (other := next((n for n in fitting if found[n] != found[first]), None)):
        at = next(at for at in range(len(rows)) if found[first][at] != found[other][at])
        raise InputError(
            f'{places.describe(at)}: the answer "{golds[at]}" may be {GOLD_FORMS[first]} or {GOLD_FORMS[other]}, and '
            f"every row fits both. Say which with {option('gold_form', first)} or {option('gold_form', other)}."
        )
    return found[first], first


def _among(gold: str, names: Sequence[str]) -> int:
    for spelt in (str, str.casefold):
        if spelt(gold) in (spellings := [spelt(name) for name in names]):
            return spellings.index(spelt(gold))
    return -1


def _by_number(gold: str, row: Offered, start: int) -> int:
    return int(gold) - start if gold.isdecimal() and len(gold) < 9 and 0 <= int(gold) - start < len(row.texts) else -1


_READERS: dict[GoldForm, Callable[[str, Offered], int]] = {
    "key": lambda gold, row: (
        _among(gold.strip("()."), [key.strip("(). ") for key in row.keys]) if gold.strip("().") else -1
    ),
    "letter": lambda gold, row: _among(gold.strip("()."), [letter(place) for place in range(len(row.texts))]),
    "text": lambda gold, row: _among(gold, [label_text(text) for text in row.texts]),
    "from-0": lambda gold, row: _by_number(gold, row, 0),
    "from-1": lambda gold, row: _by_number(gold, row, 1),
}
