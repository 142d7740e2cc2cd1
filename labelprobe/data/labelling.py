"""Gathered rows to classes and targets, with a notice for each row that cannot be used."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from labelprobe.data.choices import gold_places, letter
from labelprobe.data.classes import ClassNames, check_values, name_classes, names_from_column, odd_values
from labelprobe.data.gathering import Gathered
from labelprobe.data.labels import NO_SEPARATOR, Values, count_values, label_text, merge_letter_case, read_labels
from labelprobe.data.reading import GoldForm
from labelprobe.data.task import SPLITS, Split
from perturbations import InputError
from perturbations.errors import listing

UNLABELLED = "-1"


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
    keeps_minus_one = isinstance(class_names, Mapping) and UNLABELLED in map(label_text, class_names)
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
    kept, left_out = _usable_rows(
        rows,
        [(gold,) if gold else None for gold in golds],
        any(gold == UNLABELLED and gold in options.texts for gold, options in zip(golds, rows.options, strict=True)),
    )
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
    for row, (text, values, split) in enumerate(zip(rows.texts, labels, rows.splits, strict=True)):
        if not text:
            fault = "no text" if values else ""  # A wholly blank row is no loss.
        elif values is None or split not in labelled:
            fault = "no label"
        elif UNLABELLED in values and not keeps_minus_one:
            fault = "the label -1"
        else:
            kept[split].append(row)
            continue
        if fault:
            left_out[split, fault] += 1
            first.setdefault((split, fault), row)
    hints = {("train", "the label -1"): " If -1 is a class, name it: --class-names='-1=negative,1=positive'."}
    notices = [
        f"{count:,} {split + ' ' if split else ''}{'row has' if count == 1 else 'rows have'} {fault} and "
        f"{'is' if count == 1 else 'are'} left out ({'first at ' * (count > 1)}"
        f"{rows.places.describe(first[split, fault])}).{hints.get((split, fault), '')}"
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
