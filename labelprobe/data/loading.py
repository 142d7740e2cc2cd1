"""Any source to a Task, with a notice for everything that was left out or changed."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from os import PathLike
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from labelprobe.data.columns import lone_text
from labelprobe.data.files import split_named
from labelprobe.data.gathering import Gathered, gather
from labelprobe.data.labelling import Labelled, label_rows
from labelprobe.data.labels import ClassNames
from labelprobe.data.sources import Tables, read_source
from labelprobe.data.splits import check_splits, complete_splits, gist, numbered_alike, training_copies, whole_texts
from labelprobe.data.table import PAIRS, Columns, find, matching, several
from labelprobe.data.task import SPLITS, GoldForm, Places, Reading, Split, Task
from perturbations import InputError
from perturbations.errors import listing

log = logging.getLogger("labelprobe")
BUILT_IN = Path(__file__).with_name("everyday.csv")
SET_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,39}")


class DataKeywords(TypedDict, total=False):
    """How to read the data: the keywords of `load_task`, which every function that takes data has too."""

    text_column: str | Sequence[str] | None
    label_column: str | None
    class_names: ClassNames | None
    label_separator: str | None
    config: str | None
    encoding: str | None
    choices_column: str | Sequence[str] | None
    gold_form: GoldForm | None
    answer_pattern: str | None
    also_eval: Mapping[str, Any] | None
    group_column: str | None
    time_column: str | None
    raw: bool


@dataclass(frozen=True)
class DataOptions:
    """The keywords of `load_task`, for the functions that take the same."""

    text_column: str | Sequence[str] | None = None
    label_column: str | None = None
    class_names: ClassNames | None = None
    label_separator: str | None = None
    config: str | None = None
    encoding: str | None = None
    choices_column: str | Sequence[str] | None = None
    gold_form: GoldForm | None = None
    answer_pattern: str | None = None
    also_eval: Mapping[str, Any] | None = None
    group_column: str | None = None
    time_column: str | None = None
    raw: bool = False

    @property
    def columns(self) -> Columns:
        return Columns(several(self.text_column), self.label_column, choices=several(self.choices_column))

    @property
    def settings(self) -> Reading:
        """The part of a Reading that is known before the data is seen. Its values are checked where they are used."""
        return Reading().model_copy(
            update={key: value for key, value in vars(self).items() if key in Reading.model_fields}
        )

    def read(self, source: Any) -> Tables:
        return read_source(source, self.columns, self.config, self.encoding, self.raw)


def load_task(
    source: Any = None,
    *,
    text_column: str | Sequence[str] | None = None,
    label_column: str | None = None,
    class_names: ClassNames | None = None,
    label_separator: str | None = None,
    config: str | None = None,
    encoding: str | None = None,
    choices_column: str | Sequence[str] | None = None,
    gold_form: GoldForm | None = None,
    answer_pattern: str | None = None,
    also_eval: Mapping[str, Any] | None = None,
    group_column: str | None = None,
    time_column: str | None = None,
    raw: bool = False,
) -> Task:
    """Read a file, a folder, a Hub id, a DataFrame, a Dataset or a DatasetDict.

    Without a source it is the built-in set, whose texts are model-written and model-labelled. `also_eval` maps names
    to further test sets. With `raw`, texts are neither trimmed nor normalised.
    """
    options = DataOptions(**{key: value for key, value in locals().items() if key != "source"})
    source = BUILT_IN if source is None else source
    tables = options.read(source)
    first = min(tables, key=lambda part: split_named(part[0]) != "train")[1]
    lone = None if text_column else lone_text(first, options.columns)
    try:
        task = _trainable(source, tables, options)
    except InputError:
        if lone is None or not any(len(matching(first.names(), pair)) > 1 for pair in PAIRS):
            raise
        task = _trainable(source, tables, replace(options, text_column=lone))  # The other column is no text after all.
    if lone and len(task.text_columns) > 1 and not (raw or group_column or time_column):
        with suppress(InputError):  # Version 0.1 read the one column of this pair that has a usual name.
            alone = _trainable(source, tables, replace(options, text_column=lone))
            task = _with_earlier([*task.versions, alone.versions[-1]])
    return said(task)


def said(task: Task) -> Task:
    for notice in task.notices:
        log.warning(notice)
    return task


def given_task(source: Any, tables: Tables, options: DataOptions, undivided: str) -> tuple[Task, Gathered]:
    """The task with the splits that the data gives. Rows that are in none go to the split `undivided`."""
    rows = gather(tables, options.columns, options.settings)
    rows.splits = [split or undivided for split in rows.splits]
    labelled = label_rows(rows, options.class_names, partial=undivided != "train")
    update: dict[str, Any] = {"gold_form": labelled.gold_form}
    for kind, name in (("group", options.group_column), ("time", options.time_column)):
        if name is not None:
            update[f"{kind}_column"] = found = find(rows.tables[0], kind, name)
            if found not in rows.columns:
                raise InputError(f'--{kind}-column cannot be "{found}", which is the label or holds other columns.')
    reading = rows.reading.model_copy(update=update)
    notices = [*rows.unread, *rows.notices, *labelled.notices]
    if rows.unused:
        notices.append(
            f"These columns are not part of the text: {listing(rows.unused, 30)}. To use one, give --text-column "
            "for each column of the text, or name it in a --template."
        )
    splits = labelled.splits(rows)
    for name, further, own in further_sets(options, rows, labelled):
        splits |= own.splits(further, rows.columns)
        notices += [f"{name}: {notice}" for notice in (*further.unread, *further.notices, *own.notices)]
    task = Task(source_name(source), labelled.classes, splits, labelled.multi_label, tuple(notices))
    return replace(task, text_columns=reading.text_columns, reading=reading), rows


def _trainable(source: Any, tables: Tables, options: DataOptions) -> Task:
    given, rows = given_task(source, tables, options, "train")
    if "train" not in given.splits:
        raise InputError(f"There are no labelled training rows, only {' and '.join(given.splits)}.")
    unlabelled_test = "test" in rows.splits and "test" not in given.splits
    if unlabelled_test:
        notice = "The test split has no labels, so results are reported on validation."
        given = replace(given, notices=(*given.notices, notice))
    missing = [name for name in ("test", "validation")[unlabelled_test:] if name not in given.splits]
    if not missing:
        return replace(given, notices=(*given.notices, *check_splits(given)))
    copies = training_copies(given)
    # Version 0.2 kept together the texts that differ in letter case or spacing, and version 0.1 only exact copies.
    texts = whole_texts(given.splits["train"])
    released = [] if options.time_column and not options.group_column else [numbered_alike(map(gist, texts))]
    is_new = options.raw or options.group_column or options.time_column or given.has_choices or rows.reading.chat
    if not is_new and len(given.text_columns) == 1:
        released.append(numbered_alike(texts))
    tasks = [_completed(given, missing, copies)]
    for later, own in pairwise([copies, *released]):
        if not np.array_equal(later, own):
            with suppress(InputError):
                tasks.append(_completed(given, missing, own))
    return _with_earlier(tasks)


def _with_earlier(tasks: list[Task]) -> Task:
    """The first task, from which `earlier` leads through those of the others that differ."""
    task, *others = tasks
    others = [other for other in others if other.fingerprint != task.fingerprint]
    return replace(task, earlier=_with_earlier(others) if others else None)


def _completed(given: Task, missing: list[str], copies: np.ndarray) -> Task:
    splits, made = complete_splits(given.splits, missing, copies, given.reading or Reading())
    further = {name: split for name, split in given.splits.items() if name not in splits}
    task = replace(given, splits=splits | further, made=tuple(reversed(missing)))
    return replace(task, notices=(*task.notices, *made, *check_splits(task)))


def further_sets(options: DataOptions, main: Gathered, like: Labelled) -> Iterator[tuple[str, Gathered, Labelled]]:
    """Each further test set: all of its source's rows, or the test split if it has several."""
    if not isinstance(options.also_eval, Mapping | None):
        raise InputError('also_eval takes a mapping from a name to a source, such as {"revised": "revised.csv"}.')
    names = list(options.also_eval or {})
    for name, source in (options.also_eval or {}).items():
        if not isinstance(name, str) or not SET_NAME.fullmatch(name):
            raise InputError(f'--also-eval takes a name of up to 40 letters, digits, "-" and "_", not "{name}".')
        if split_named(name) or len(matching(names, [name])) > 1:
            raise InputError(f'--also-eval cannot use the name "{name}", which is another split\'s. Choose a new one.')
        tables = read_source(source, options.columns, None, options.encoding, options.raw)
        rows = gather(tables, options.columns, options.settings, main.reading, main.columns)
        labelled = label_rows(rows, options.class_names, like=like)
        kept = labelled.kept
        if not kept:
            raise InputError(f'The test set "{name}" has no row with both a text and a label.')
        if len(kept) > 1:
            if "test" not in kept:
                raise InputError(f'The test set "{name}" has the splits {listing(kept)}, but no test. Give one file.')
            rows.unread.append(f"Only its test split is used, not {listing(part for part in kept if part != 'test')}.")
        yield name, rows, replace(labelled, kept={name: kept.get("test", next(iter(kept.values())))})


def source_name(source: Any) -> str:
    if not isinstance(source, str | PathLike):
        return "data"
    path = Path(source).expanduser()
    return path.resolve().stem if path.exists() else str(source)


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
