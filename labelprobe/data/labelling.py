"""Gathered rows to classes and targets, with a notice for each row that cannot be used."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from shlex import quote

import numpy as np
from numpy.typing import NDArray

from labelprobe.data.columns import gold_places, letter
from labelprobe.data.gathering import Gathered
from labelprobe.data.labels import (
    NO_SEPARATOR,
    ClassNames,
    Values,
    check_values,
    count_values,
    label_text,
    merge_letter_case,
    name_classes,
    names_from_column,
    odd_values,
    read_labels,
)
from labelprobe.data.task import SPLITS, GoldForm, Split
from perturbations import InputError
from perturbations.errors import listing

UNLABELLED = "-1"
MOST_SHOWN = 100  # Classes that a message spells out.


@dataclass(frozen=True)
class Labelled:
    """`kept` has the usable rows of each split, and `targets` is `[gathered row, slot]`, with 0 for the others."""

    names: dict[str, str]  # Each label value's class, in class order.
    multi_label: bool
    kept: dict[str, NDArray[np.integer]]
    targets: NDArray[np.integer]
    notices: list[str]
    gold_form: GoldForm | None = None

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self.names.values())

    def splits(self, rows: Gathered, columns: Sequence[str] = ()) -> dict[str, Split]:
        choices = [options.texts for options in rows.options] or ()
        whole = Split(rows.texts, self.targets, rows.fields(columns), choices, rows.places)
        return {name: whole.take(kept) for name, kept in self.kept.items()}


def label_rows(
    rows: Gathered, class_names: ClassNames | None, *, partial: bool = False, like: Labelled | None = None
) -> Labelled:
    """With `partial`, named classes count though no row has them. `like` has the classes that these rows must have."""
    if isinstance(class_names, str):
        raise InputError("class_names takes a list of names, or a mapping from label to name.")
    if rows.options:
        if class_names is not None or rows.reading.label_separator not in (None, NO_SEPARATOR):
            raise InputError("Options are named A, B and so on. Leave out --class-names and --label-separator.")
        return _by_option(rows, like)
    labels, multi_label = read_labels(rows.labels, rows.reading.label_separator)
    labels, merged = merge_letter_case(labels)
    keeps_minus_one = class_names is not None and UNLABELLED in map(label_text, class_names)
    if not keeps_minus_one:
        _check_minus_one(rows, labels, class_names, like)
    kept, left_out = _usable_rows(rows, labels, keeps_minus_one)
    used = np.concatenate([*kept.values(), np.zeros(0, dtype=int)]).tolist()
    values = count_values(map(labels.__getitem__, used))
    if like:
        index = _places_among(values, rows, labels, used, like)
        if multi_label and not like.multi_label:
            raise InputError(f"{rows.tables[0].source} has several labels to a row, and the training data has one.")
        return Labelled(like.names, like.multi_label, kept, _targets(labels, used, index, like), [*merged, *left_out])

    every = [*values, *(_unseen(values, class_names, rows.class_labels) if partial and values else ())]
    check_values(Counter(every), len(used) + 2 * (len(every) - len(values)))
    known = rows.class_labels
    if class_names is None and not known and not multi_label and any(rows.names):
        pairs = ((row[0], name) for row, name in zip(labels, rows.names, strict=True) if row)
        known = names_from_column(((value, label_text(name)) for value, name in set(pairs)), "label_text")
    names = name_classes(every, class_names, known)
    bare = Labelled(names, multi_label, kept, np.zeros(0, dtype=int), [])
    targets = _targets(labels, used, {value: at for at, value in enumerate(names)}, bare)
    return Labelled(names, multi_label, kept, targets, [*merged, *odd_values(values), *left_out])


def _by_option(rows: Gathered, like: Labelled | None) -> Labelled:
    golds = list(map(label_text, rows.labels))
    labels: list[Values] = [(gold,) if gold else None for gold in golds]
    is_option = any(gold == UNLABELLED and gold in own.texts for gold, own in zip(golds, rows.options, strict=True))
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
    targets = np.zeros((len(golds), 1), dtype=int)
    targets[used, 0] = found
    names = like.names if like else {letter(place): letter(place) for place in range(max(counts))}
    return Labelled(names, False, kept, targets, left_out, form)


def _minus_one_among_others(rows: Gathered, labels: list[Values]) -> str:
    """Where -1 stands beside other labels in one split, if it does. A `ClassLabel` defines it as no label."""
    if rows.class_labels or not any(UNLABELLED in values for values in set(labels) if values):
        return ""
    filled = [(row, values) for row, values in enumerate(labels) if values and rows.texts[row]]
    labelled = {rows.splits[row] for row, values in filled if values != (UNLABELLED,)}
    found = [row for row, values in filled if UNLABELLED in values and rows.splits[row] in labelled]
    count = f"{len(found):,} {'row' if len(found) == 1 else 'rows'}"
    return f"{rows.places.describe(found[0])}: -1 stands beside other labels, in {count}" if found else ""


def _check_minus_one(rows: Gathered, labels: list[Values], named: ClassNames | None, like: Labelled | None) -> None:
    """Some mean a class by -1, and some a missing label. Names for just the other labels say that it is the second."""
    if not (mixed := _minus_one_among_others(rows, labels)):
        return
    values = count_values(own for own, text in zip(labels, rows.texts, strict=True) if text).keys() - {UNLABELLED}
    others = list(like.names if like else name_classes(values, None, {}))
    if named is not None and (isinstance(named, Mapping) or len(named) == len(others)):
        return
    shown = ",".join(others if len(others) <= MOST_SHOWN else [*others[:2], "..."])
    raise InputError(
        f"{mixed}. It may be a class, or mean that a row has no label.\n"
        f"If it is a class, name it with the rest: --class-names={quote(f'-1,{shown}')}. "
        f"To leave those rows out, name only the rest: --class-names={quote(shown)}."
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
                f"--class-names has {len(named)} names and the labels are {listing(sorted(seen))}, which may count "
                f"from 0 or from 1. Pair them up, as in --class-names '0={named[0]},1={named[1]}'."
            )
        named = list(map(str, range(len(named))))
    return [value for value in named if value.casefold() not in seen]


def _places_among(
    values: Counter[str], rows: Gathered, labels: list[Values], used: list[int], like: Labelled
) -> dict[str, int]:
    """A further set's labels are the task's values or its class names, unless it names its own numbers."""
    by_value = {value.casefold(): at for at, value in enumerate(like.names)}
    by_name = {name.casefold(): at for at, name in enumerate(like.classes)}
    own = rows.class_labels or (
        {} if like.multi_label else {row[0]: name for row, name in zip(labels, rows.names, strict=True) if row and name}
    )
    index = {}
    for value in values:
        named = by_name.get(label_text(own.get(value, "")).casefold())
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
) -> tuple[dict[str, NDArray[np.integer]], list[str]]:
    kept: dict[str, list[int]] = {split: [] for split in (*SPLITS, *dict.fromkeys(rows.splits))}
    left_out: Counter[tuple[str, str]] = Counter()
    first: dict[tuple[str, str], int] = {}
    labelled = {split for split, values in zip(rows.splits, labels, strict=True) if values}
    # A split with nothing but -1 beside other splits is one whose labels are withheld, even where -1 is a class.
    varied = {split for split, values in zip(rows.splits, labels, strict=True) if values and values != (UNLABELLED,)}
    keeping = (varied or labelled) if keeps_minus_one else ()
    for row, (text, values, split) in enumerate(zip(rows.texts, labels, rows.splits, strict=True)):
        if not text:
            fault = "no text" if values else ""  # A wholly blank row is no loss.
        elif values is None or split not in labelled:
            fault = "no label"
        elif UNLABELLED in values and split not in keeping:
            fault = "the label -1"
        else:
            kept[split].append(row)
            continue
        if fault:
            left_out[split, fault] += 1
            first.setdefault((split, fault), row)
    notices = [
        f"{count:,} {split + ' ' if split else ''}{'row has' if count == 1 else 'rows have'} {fault} and "
        f"{'is' if count == 1 else 'are'} left out ({'first at ' * (count > 1)}"
        f"{rows.places.describe(first[split, fault])})."
        for (split, fault), count in left_out.items()
    ]
    return {split: np.array(found) for split, found in kept.items() if found}, notices


def _targets(labels: list[Values], used: list[int], index: dict[str, int], task: Labelled) -> NDArray[np.integer]:
    if not task.multi_label:
        places = np.zeros((len(labels), 1), dtype=int)
        places[used, 0] = [index[values[0]] for row in used if (values := labels[row])]
        return places
    targets = np.zeros((len(labels), len(task.names)), dtype=np.int8)
    for row in used:
        targets[row, [index[value] for value in labels[row] or ()]] = 1
    return targets
