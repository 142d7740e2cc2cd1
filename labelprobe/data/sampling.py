"""Stratified splits and samples. They have a seed of their own, so every run sees the same rows."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from labelprobe.data.task import Split, Task

SEED = 0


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
    return replace(task, splits=splits, earlier=task.earlier and sample_task(task.earlier, train_per_class, eval_rows))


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
