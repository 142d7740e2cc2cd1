"""Splits and samples: stratified, by group or by time. A seed of their own gives every run the same rows."""

import re
import unicodedata
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, combinations, zip_longest

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from pandas.tseries.api import guess_datetime_format
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from labelprobe.data.copies import copy_groups, is_prose
from labelprobe.data.nesting import turn_columns
from labelprobe.data.table import label_text
from labelprobe.data.task import SPLITS, Reading, Split, Task
from labelprobe.notices import Notice
from perturbations.errors import InputError, listing

SEED = 0
HELD_OUT_SHARE = 0.1
# The notice for a split that was made, by whether it has whole groups and whether it has the latest rows.
SPLIT_MADE = {
    (False, False): "split-made",
    (True, False): "split-made-by-group",
    (False, True): "split-made-by-time",
    (True, True): "split-made-by-group-and-time",
}

TIME_FORMS = "as in 2026-01, 2026-01-31 or 2026-01-31 14:05, or as a whole number that rises with time"
DAY, MONTH, YEAR = r"(?P<day>0?[1-9]|[12]\d|3[01])", r"(?P<month>0?[1-9]|1[0-2])", r"(?P<year>(?:19|20)\d\d)"
PERIOD = r"(?P<month>0?[1-9]|[1-4]\d|5[0-3])"  # A month, a quarter or a week.
SHORT_YEAR = r"(?P<year>\d\d)"
# Dates that are numbers too, and have another order as numbers. One kept as a number has lost its outer zeros.
NUMBER_LIKE_DATES = (
    rf"{PERIOD}\.(?P<year>(?:19|20)\d\d|199|20\d|2)",
    rf"{YEAR}\.{PERIOD}",
    rf"{DAY}\.{MONTH}",
    rf"{MONTH}\.{DAY}",
    rf"{MONTH}\.{SHORT_YEAR}",
    rf"{MONTH}{YEAR}",
    *(
        rf"{first}(?=\d{{{digits}}}$){second}{year}"
        for first, second in ((DAY, MONTH), (MONTH, DAY))
        for year, digits in ((YEAR, 6), (SHORT_YEAR, 4))
    ),
)
# What shows as nothing, and spaces beside Chinese or Japanese, which is written without them.
UNSEEN = re.compile("[\u00ad\u200b\u2060\ufeff]|\\s+(?=[\u3000-\u9fff])|(?<=[\u3000-\u9fff])\\s+")


def hold_out(targets: NDArray[np.integer], copies: NDArray[np.integer], share: float) -> NDArray[np.bool_]:
    """Mark about `share` of each class. Rows with one number in `copies` stay together. No class is emptied."""
    distinct = np.sort(np.unique(copies, return_index=True)[1])
    rank, size = _rank_in_class(targets[distinct])
    wanted = np.minimum(np.maximum(1, np.round(size * share)), size - 1)
    return np.isin(copies, copies[distinct[rank < wanted]])


def hold_out_groups(targets: NDArray[np.integer], groups: NDArray[np.integer], share: float) -> NDArray[np.bool_]:
    """Mark whole groups that come to about `share` of the rows, across the classes. Every class keeps a group."""
    _, first, group, rows = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    rank, size = _rank_in_class(targets[first])
    wanted = share * len(groups)
    shuffle = np.random.RandomState(SEED).permutation(len(rows))
    order = np.lexsort((shuffle, (rank + 0.5) / size, np.where(rows > wanted, rows, 0)))  # Large groups come last.
    turn = np.argsort(order)[group]
    row, column = np.nonzero(targets) if targets.shape[1] > 1 else (np.arange(len(targets)), targets[:, 0])
    last = np.full(column.max(initial=0) + 1, -1)
    np.maximum.at(last, column, turn[row])
    free = np.delete(order, last[last >= 0])
    count = max(1, np.count_nonzero(np.cumsum(rows[free]) - rows[free] / 2 < wanted))
    return np.isin(group, free[:count])


def stratified_rows(split: Split, rows: int | None) -> NDArray[np.integer]:
    """At most `rows` row numbers: one of each class first, then classes in proportion."""
    rank, size = _rank_in_class(split.targets)
    return np.sort(np.lexsort((-size, rank / size))[:rows])


def sample_task(task: Task, train_per_class: int | None, eval_rows: int | None) -> Task:
    """A smaller task. A smaller sample is always part of a larger one."""
    if train_per_class is None and eval_rows is None:
        return task
    splits = {"train": task.splits["train"]} if "train" in task.splits else {}
    if splits and train_per_class is not None:
        rank, _ = _rank_in_class(splits["train"].targets)
        splits["train"] = splits["train"].take(np.flatnonzero(rank < train_per_class))
    for name in task.held_out:
        splits[name] = task.splits[name].take(stratified_rows(task.splits[name], eval_rows))
    return replace(task, splits=splits)


def _rank_in_class(targets: NDArray[np.integer]) -> tuple[NDArray[np.integer], NDArray[np.integer]]:
    """Each row's place in a fixed shuffle of its class, and the size of that class.

    A multi-label row counts under its rarest class, and rows with none form a class of their own.
    """
    strata = targets[:, 0]
    if targets.shape[1] > 1:
        rarest_first = np.argsort(targets.sum(axis=0), kind="stable")
        has = targets.astype(bool)[:, rarest_first]
        strata = np.where(has.any(axis=1), has.argmax(axis=1), targets.shape[1])
    # RandomState's stream is frozen across NumPy releases, and stored keys depend on it.
    order = np.lexsort((np.random.RandomState(SEED).permutation(len(strata)), strata))
    sizes = np.bincount(strata)
    rank = np.empty(len(strata), dtype=int)
    rank[order] = np.arange(len(strata)) - (np.cumsum(sizes) - sizes)[strata[order]]
    return rank, sizes[strata]


def read_times(split: Split, column: str) -> NDArray[np.integer]:
    """Each row's rank in time. Times that can be read in two ways, with different orders, are refused."""
    cells = pd.Series(split.fields[column], dtype=object).str.strip()
    tried = [pd.to_numeric(cells, errors="coerce")]
    if tried[0].isna().any():
        tried.append(pd.to_datetime(cells, format="ISO8601", errors="coerce", utc=True))
    if tried[-1].isna().any():
        with warnings.catch_warnings(action="ignore"):  # It warns when a date cannot be in the order asked for.
            forms = {guess_datetime_format(cells[0], dayfirst=first) for first in (False, True)}
        tried += [pd.to_datetime(cells, format=form, errors="coerce", utc=True) for form in forms if form]
    orders = [times.rank(method="dense").to_numpy(dtype=int) for times in tried if times.notna().all()]
    if not orders:
        at, fault = int(min(tried, key=lambda times: times.isna().sum()).isna().argmax()), "is not a time like the rest"
    elif (differ := orders[0] != orders[-1]).any():
        at, fault = int(differ.argmax()), "may have the day or the month first"
    elif rivals := [order for order in _as_dates(cells) if (order != orders[0]).any()]:
        at, fault = int((rivals[0] != orders[0]).argmax()), "may be a date or a number, and their orders differ"
    else:
        return orders[0]
    place = split.places.describe(at) if split.places else f"Row {at + 1}"
    raise InputError(
        f'{place}: "{column}" {f"holds {cells[at]!r}, which {fault}" if cells[at] else "is empty"}. '
        f"Write every time {TIME_FORMS}."
    )


def _as_dates(cells: pd.Series) -> Iterator[NDArray[np.integer]]:
    """The rows' ranks by each of `NUMBER_LIKE_DATES` that fits them all."""
    for form in NUMBER_LIKE_DATES:
        if all(re.fullmatch(form, cell) for cell in cells):
            parts = cells.str.extract(f"^{form}$").reindex(columns=["year", "month", "day"], fill_value="0")
            year, month, day = (parts.assign(year=parts.year.str.ljust(4, "0")).astype(int).to_numpy()).T
            yield np.unique((year * 100 + month) * 100 + day, return_inverse=True)[1] + 1


def _name_key(text: str) -> str:
    """A group's or an option's name, without its letter case and spacing."""
    if not text.isascii():
        text = UNSEEN.sub("", unicodedata.normalize("NFC", text))
    return " ".join(text.casefold().split())


def first_places(keys: Iterable[Hashable]) -> NDArray[np.integer]:
    """For each key, the place where it first occurs."""
    first: dict[Hashable, int] = {}
    return np.array([first.setdefault(key, row) for row, key in enumerate(keys)], dtype=int)


def whole_texts(split: Split) -> Sequence[str]:
    """One question with other options is another example."""
    if not split.choices:
        return split.texts
    return [
        "\n".join([text, *sorted(row, key=_name_key)]) for text, row in zip(split.texts, split.choices, strict=True)
    ]


def repeats(texts: Sequence[str]) -> NDArray[np.integer]:
    """A number for each text, shared by those that differ only in letter case, spacing or punctuation."""
    return copy_groups(_column(texts), near=False)


def _training_copies(task: Task) -> NDArray[np.integer]:
    """For each training row, the place of its first copy. Options in another order make no new row."""
    splits, train = list(task.splits.values()), task.splits["train"]
    same = first_places(repeats(whole_texts(train)).tolist())
    is_chat = task.reading and task.reading.chat
    # As in a scan, copies are looked for among all the rows, in the inputs that are running text and in the options.
    names = [
        turn for name in task.text_columns for turn in turn_columns(name, train.fields if is_chat else ()) or [name]
    ]
    if len(names) > 1:
        inputs = [_column([cell for split in splits for cell in split.fields[name]]) for name in names]
    else:
        inputs = [_column([text for split in splits for text in split.texts])]
    prose = inputs if len(inputs) == 1 else list(filter(is_prose, inputs))
    options = [_column(cells) for cells in zip_longest(*(row for s in splits for row in s.choices), fillvalue="")]
    if not prose and not options:
        return same
    start = sum(map(len, splits[: splits.index(train)]))
    near = copy_groups(*(prose or inputs), *options)[start : start + len(train)]
    return first_places(_joined(first_places(near.tolist()), same).tolist())


def complete_splits(task: Task, missing: Sequence[str], copies: NDArray[np.integer] | None = None) -> Task:
    """Take the missing splits out of train. Copies stay together, unless the split is by time alone.

    `copies` has the place of each training row's first copy, where that is not to be what a scan calls one.
    """
    splits, notices, train = dict(task.splits), [], task.splits["train"]
    reading, copies = task.reading or Reading(), _training_copies(task) if copies is None else copies
    times = read_times(train, reading.time_column) if reading.time_column else None
    groups = _groups(train, reading.group_column, copies) if reading.group_column else None
    if times is not None and groups is not None:
        starts = np.full(groups.max() + 1, times.max())
        np.minimum.at(starts, groups, times)
        times = starts[groups]
    code = SPLIT_MADE[groups is not None, times is not None]
    rest = np.arange(len(train))
    for name in missing:
        share = HELD_OUT_SHARE * len(train) / len(rest)
        if times is not None:
            held, need = _latest(times[rest], share), f'"{reading.time_column}" needs at least three different times.'
        elif groups is not None:
            held = hold_out_groups(train.targets[rest], groups[rest], share)
            need = f'Each class needs at least three groups of "{reading.group_column}".'
        else:
            held = hold_out(train.targets[rest], copies[rest], share)
            need = "Each class needs at least three different ones."
        if not held.any():
            raise InputError(f"There are too few texts to make a {name} split. {need}")
        splits[name], rest = train.take(rest[held]), rest[~held]
        notices.append(
            Notice(code, split=name, rows=int(held.sum()), group=reading.group_column, time=reading.time_column)
        )
    splits["train"] = train.take(rest)
    ordered = {name: splits[name] for name in SPLITS if name in splits} | splits
    return replace(task, splits=ordered, notices=(*task.notices, *notices), made=tuple(reversed(missing)))


def rejoined(task: Task) -> Task:
    """The task with the splits that were cut out of train put back, and without the notices on its splits."""
    parts = [task.splits[name] for name in ("train", *task.made)]
    known = [part.places for part in parts if part.places]
    source, row = (np.concatenate([getattr(places, key) for places in known]) for key in ("source", "row"))
    whole = Split(
        list(chain.from_iterable(part.texts for part in parts)),
        np.concatenate([part.targets for part in parts]),
        {name: list(chain.from_iterable(part.fields[name] for part in parts)) for name in parts[0].fields},
        list(chain.from_iterable(part.choices for part in parts)),
        replace(known[0], source=source, row=row),
    )
    splits = {name: split for name, split in task.splits.items() if name not in task.made}
    stale = {*SPLIT_MADE.values(), *(notice.code for notice in check_splits(task))}
    notices = tuple(notice for notice in map(Notice.of, task.notices) if notice.code not in stale)
    return replace(task, splits=splits | {"train": whole.take(np.lexsort((row, source)))}, notices=notices, made=())


def split_again(task: Task, copies: Callable[[Split], NDArray[np.integer]]) -> Task:
    """The task with its `made` splits cut anew, by other `copies` of the training rows."""
    whole = rejoined(task)
    task = complete_splits(whole, task.made[::-1], copies(whole.splits["train"]))
    return replace(task, notices=(*task.notices, *check_splits(task)))


def check_splits(task: Task, needs_training: bool = True) -> list[Notice]:
    """Refuse classes that training never sees, and report what else would bias a score."""
    counts, notices = task.counts(), []
    for name in task.held_out:
        if needs_training and len(unseen := counts.index[(counts[name] > 0) & (counts["train"] == 0)]):
            if not task.has_choices:
                raise InputError(
                    f"The {name} split has classes that train lacks: {listing(unseen)}. "
                    "Check their spelling, add training rows, or remove them."
                )
            notices.append(Notice("option-places-untrained", split=name, places=list(unseen)))
        if len(absent := counts.index[counts[name] == 0]):
            notices.append(Notice("classes-absent", split=name, classes=list(absent)))
    # A further test set is often made from the test split, and only what was trained or chosen on can flatter it.
    pairs = [pair for pair in combinations(task.splits, 2) if pair[1] in SPLITS or pair[0] in SPLITS[:2]]
    return notices + _shared_texts(task, pairs) + _shared_groups(task, pairs) + _out_of_order(task)


def _shared_texts(task: Task, pairs: Sequence[tuple[str, ...]]) -> list[Notice]:
    texts = {name: whole_texts(split) for name, split in task.splits.items()}
    numbers = repeats([text for part in texts.values() for text in part])
    groups = dict(zip(texts, np.split(numbers, np.cumsum(list(map(len, texts.values())))[:-1]), strict=True))
    notices = []
    for first, second in pairs:
        if shared := np.flatnonzero(np.isin(groups[second], groups[first])).tolist():
            exact = set(texts[first])
            loose = sum(texts[second][row] not in exact for row in shared)
            counts = {"shared": len(shared), "rows": len(texts[second]), "loose": loose}
            notices.append(Notice("copies-shared" if loose else "texts-shared", split=second, other=first, **counts))
    return notices


def _shared_groups(task: Task, pairs: Sequence[tuple[str, ...]]) -> list[Notice]:
    if not (column := task.reading and task.reading.group_column):
        return []
    names = {name: _group_names(split, column) for name, split in task.splits.items()}
    notices = [
        Notice("rows-without-group", rows=count, split=name, column=column)
        for name in SPLITS
        if (count := names.get(name, []).count(""))
    ]
    for first, second in pairs:
        seen = set(names[first]) - {""}
        if shared := sum(name in seen for name in names[second]):
            counts = {"shared": shared, "rows": len(names[second])}
            notices.append(Notice("groups-shared", split=second, other=first, column=column, **counts))
    return notices


def _out_of_order(task: Task) -> list[Notice]:
    if not (column := task.reading and task.reading.time_column):
        return []
    given = [name for name in SPLITS[1:] if name in task.splits and name not in task.made]
    return [Notice("split-not-by-time", split=name, column=column) for name in given]


def _group_names(split: Split, column: str) -> list[str]:
    names = {cell: _name_key(label_text(cell)) for cell in set(split.fields[column])}
    return [names[cell] for cell in split.fields[column]]


def _groups(train: Split, column: str, copies: NDArray[np.integer]) -> NDArray[np.integer]:
    """Groups that share a text count as one, unless a common text would join most of them."""
    groups = first_places(name or row for row, name in enumerate(_group_names(train, column)))
    joined = _joined(groups, copies)
    return joined if np.bincount(joined).max() <= len(groups) / 2 else groups


def _joined(groups: NDArray[np.integer], copies: NDArray[np.integer]) -> NDArray[np.integer]:
    """A number for each row, shared by rows that either numbering links. Both give the place of a row."""
    links = coo_array((np.ones(len(groups), dtype=bool), (groups, groups[copies])), shape=(len(groups),) * 2)
    return connected_components(links, directed=False)[1][groups]


def _column(texts: Sequence[str]) -> pa.Array:
    return pa.array(texts, pa.large_string())


def _latest(times: NDArray[np.integer], share: float) -> NDArray[np.bool_]:
    """About `share` of the rows, none of which has the time of a row that stays."""
    starts, counts = np.unique(times, return_counts=True)
    if len(starts) < 2:
        return np.zeros(len(times), dtype=bool)
    later = np.cumsum(counts[::-1])[::-1]
    return times >= starts[1 + np.abs(later[1:] - share * len(times)).argmin()]
