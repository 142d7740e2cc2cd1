"""Data for a model that was trained elsewhere. It is never split: only the user knows which rows the model saw."""

from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from labelprobe.data.fields import Places
from labelprobe.data.loading import BUILT_IN, DataOptions, given_task, said
from labelprobe.data.splitting import check_splits
from labelprobe.data.task import SPLITS, Split, Task
from perturbations import InputError


def load_held_out(source: Any = None, **options: Any) -> Task:
    """As `load_task`, but data without splits is wholly `test`, and no split need be there for training."""
    source, given = BUILT_IN if source is None else source, DataOptions(**options)
    task, _ = given_task(source, given.read(source), given, "test")
    if not task.splits.keys() & SPLITS[1:]:
        raise InputError(
            "Every labelled row is in the train split, so none can be scored as unseen. "
            "Give a file of rows that the model was not trained on."
        )
    notices = [*task.notices, *check_splits(task, needs_training=False), _assumed(task)]
    return said(replace(task, notices=tuple(notices)))


def without_made_splits(task: Task) -> Task:
    """Undo the splits that `load_task` cut out of train, as if `load_held_out` had read the data."""
    if not task.made:
        return task
    rest = {name: split for name, split in task.splits.items() if name not in ("train", *task.made)}
    home = "train" if rest.keys() & SPLITS else "test"
    whole = _rejoined([task.splits[name] for name in ("train", *task.made)])
    stale = {*check_splits(task)}
    kept = [notice for notice in task.notices if notice not in stale and "rows of train are set aside" not in notice]
    task = replace(task, splits={home: whole, **rest}, made=(), earlier=None)
    return replace(task, notices=(*kept, *check_splits(task, needs_training=False), _assumed(task)))


def _assumed(task: Task) -> str:
    scored = " and ".join(f"{len(task.splits[name]):,} {name}" for name in task.held_out)
    left = f" The {len(task.splits['train']):,} train rows are not scored." if "train" in task.splits else ""
    return (
        f"All {scored} rows are taken to be rows that the model was not trained on. "
        f"If it saw any of them, its scores are too high.{left}"
    )


def _rejoined(parts: list[Split]) -> Split:
    """One split, with its rows in the order of their source."""
    known = [part.places for part in parts if part.places]
    source, row = (np.concatenate([getattr(places, key) for places in known]) for key in ("source", "row"))
    whole = Split(
        list(chain.from_iterable(part.texts for part in parts)),
        np.concatenate([part.targets for part in parts]),
        {name: list(chain.from_iterable(part.fields[name] for part in parts)) for name in parts[0].fields},
        list(chain.from_iterable(part.choices for part in parts)),
        Places(known[0].sources, source, row),
    )
    return whole.take(np.lexsort((row, source)))
