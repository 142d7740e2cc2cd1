"""Stratified splits and samples. They have a seed of their own, so every run sees the same rows."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from labelprobe.data.task import Split, Task

SEED = 0


def hold_out(split: Split, share: float) -> tuple[Split, Split]:
    """Move about `share` of each class to a new split; returns the rest and that split.

    Copies of one text stay together, and every class keeps a text in the rest.
    """
    first_row: dict[str, int] = {}
    copy_of = np.array([first_row.setdefault(text, row) for row, text in enumerate(split.texts)])
    distinct = np.fromiter(first_row.values(), dtype=int)
    rank, size = _rank_in_class(split.targets[distinct])
    wanted = np.minimum(np.maximum(1, np.round(size * share)), size - 1)
    held = np.isin(copy_of, distinct[rank < wanted])
    return split.take(np.flatnonzero(~held)), split.take(np.flatnonzero(held))


def stratified_rows(split: Split, rows: int | None) -> NDArray[np.integer]:
    """At most `rows` row numbers: one of each class first, then classes in proportion."""
    rank, size = _rank_in_class(split.targets)
    return np.sort(np.lexsort((-size, rank / size))[:rows])


def sample_task(task: Task, train_per_class: int | None, eval_rows: int | None) -> Task:
    """A smaller task. A smaller sample is always part of a larger one."""
    if train_per_class is None and eval_rows is None:
        return task
    splits = {"train": task.splits["train"]}
    if train_per_class is not None:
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
