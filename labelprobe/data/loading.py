"""Any source to a Task, with a notice for everything that was left out or changed."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, TypedDict, Unpack, cast

import numpy as np

from labelprobe.data.columns import lone_text, preference_columns, with_indicators
from labelprobe.data.formats import FileOptions, bare_name
from labelprobe.data.labels import ClassNames, Labelled, label_rows
from labelprobe.data.nesting import cell_text
from labelprobe.data.reader import Gathered, gather, local, read_tables
from labelprobe.data.splits import check_splits, complete_splits, rejoined
from labelprobe.data.table import (
    LABEL_FROM,
    PAIRS,
    PREFERENCE,
    Columns,
    LabelFrom,
    Tables,
    find,
    matching,
    several,
    split_named,
)
from labelprobe.data.task import SPLITS, GoldForm, Reading, Split, Task
from labelprobe.notices import Notice, log
from perturbations.errors import InputError, and_list, listing, option

BUILT_IN = Path(__file__).with_name("everyday.csv")
TICKETS = Path(__file__).with_name("tickets.csv")
SET_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,39}")


class DataKeywords(TypedDict, total=False):
    """How to read the data: the keywords of `load_task`, which every function that takes data has too."""

    text_column: str | Sequence[str] | None
    label_column: str | Sequence[str] | None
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
    no_header: bool
    label_from: LabelFrom | None


class Part(NamedTuple):
    """The rows of the data itself or, under a `name`, of a further test set."""

    rows: Gathered
    labelled: Labelled
    name: str = ""

    def named(self, notices: Sequence[Notice]) -> list[Notice]:
        return [Notice("in-test-set", name=self.name, notice=notice) if self.name else notice for notice in notices]


class Source:
    """Data and how to read it. It is read once, when it is first needed, however many tasks and scans are made of it.

    With `allow_pairs`, chosen and rejected replies need no label: they are a row's options, and the first is right.
    """

    def __init__(self, data: Any, keywords: DataKeywords, *, allow_pairs: bool = False) -> None:
        if unknown := keywords.keys() - DataKeywords.__optional_keys__:
            raise InputError(f"There is no option {listing(sorted(unknown))}.")
        if not isinstance(keywords.get("also_eval"), Mapping | None):
            raise InputError('also_eval takes a mapping from a name to a source, such as {"revised": "revised.csv"}.')
        self.data, self.keywords, self.allow_pairs = data, keywords, allow_pairs
        self.also_eval = keywords.get("also_eval") or {}
        texts, choices = several(keywords.get("text_column")), several(keywords.get("choices_column"))
        self.labels, label_from = several(keywords.get("label_column")), keywords.get("label_from")
        if self.labels and label_from:
            raise InputError(f"{option('label_from')} and {option('label_column')} both give the label. Leave one out.")
        self.columns = Columns(
            texts, LABEL_FROM.get(label_from or "") or ", ".join(self.labels) or None, choices=choices
        )
        # What is known before the data is seen. Its values are checked where they are used.
        known = {key: value for key, value in keywords.items() if key in Reading.model_fields and key != "label_column"}
        self.settings = Reading().model_copy(update=known)

    @property
    def name(self) -> str:
        if not isinstance(self.data, str | PathLike):
            return "data"
        path = local(self.data)
        return bare_name(path.resolve()) if path else str(self.data)

    @property
    def file_options(self) -> FileOptions:
        settings = self.settings
        header = self.columns._replace(label=next(iter(self.labels), None), needs_label=not settings.label_from)
        return FileOptions(header.are_in, settings.encoding, settings.no_header, settings.label_from)

    def read(self, data: Any, config: str | None = None, options: FileOptions | None = None) -> Tables:
        tables = read_tables(data, options or self.file_options, config)
        for at, (name, table) in enumerate(tables if len(self.labels) > 1 else ()):
            if split_named(name) != "test" or matching(table.names(), self.labels):
                tables[at] = name, with_indicators(table, self.labels, str(self.columns.label))
        return tables if self.settings.raw else [(name, table.trimmed()) for name, table in tables]

    @property
    def guessed_label(self) -> str:
        """The label's column, if the user did not name it and its name does not say that it is one."""
        reading = self.rows.reading
        is_plain = reading.chat or reading.choices_columns or "label" in str(reading.label_column).casefold()
        return "" if self.columns.label or is_plain else reading.label_column or ""

    @cached_property
    def tables(self) -> Tables:
        return self.read(self.data, self.settings.config)

    @cached_property
    def pairs(self) -> Reading | None:
        return preference_columns(self.tables[0][1], self.columns) if self.allow_pairs else None

    @cached_property
    def rows(self) -> Gathered:
        if self.pairs:
            reading = self.settings.model_copy(update=self.pairs.model_dump(exclude_unset=True))
            return gather(self.tables, Columns(reading.text_columns, needs_label=False), reading, reading)
        first = min(self.tables, key=lambda part: split_named(part[0]) != "train")[1]
        try:
            return gather(self.tables, self.columns, self.settings)
        except InputError:
            lone = None if self.columns.text else lone_text(first, self.columns)
            if lone is None or not any(len(matching(first.names(), pair)) > 1 for pair in PAIRS):
                raise
            return gather(self.tables, self.columns._replace(text=(lone,)), self.settings)  # The other is no text.

    @cached_property
    def further(self) -> dict[str, Gathered]:
        sets = {}
        for name, data in self.also_eval.items():
            if self.pairs:
                raise InputError(f"{option('also_eval')} needs labels. Scan another file of pairs by itself.")
            if not isinstance(name, str) or not SET_NAME.fullmatch(name):
                raise InputError(
                    f'{option("also_eval")} takes a name of up to 40 letters, digits, "-" and "_", not "{name}".'
                )
            if split_named(name) or len(matching(self.also_eval, [name])) > 1:
                raise InputError(
                    f'{option("also_eval")} cannot use the name "{name}", which is another split\'s. Choose a new one.'
                )
            columns, options = self.columns, self.file_options
            if options.label_from and not ((path := local(data)) and path.is_dir()):  # A table has labels of its own.
                columns, options = columns._replace(label=None), options._replace(label_from=None)
            tables = self.read(data, options=options)
            sets[name] = gather(tables, columns, self.settings, self.rows.reading, self.rows.columns)
        return sets

    def release(self) -> None:
        """Free what was read."""
        for name in ("tables", "rows", "further"):
            vars(self).pop(name, None)

    def parts(self, undivided: str = "train", *, partial: bool = False, keep_empty: bool = False) -> list[Part]:
        """The data, whose rows that are in no split go to `undivided`, then each further test set.

        With `partial`, named classes count though no row has them. With `keep_empty`, a labelled row needs no text.
        """
        rows = replace(self.rows, splits=[split or undivided for split in self.rows.splits])
        if keep_empty:
            cells = zip(rows.filled, rows.labels, strict=True)
            rows.filled = [filled or bool(cell_text(label).strip()) for filled, label in cells]
        class_names = self.keywords.get("class_names")
        labelled = _first_is_right(rows) if self.pairs else label_rows(rows, class_names, partial=partial)
        return [Part(rows, labelled), *(_test_set(*item, class_names, labelled) for item in self.further.items())]

    def task(self, parts: Sequence[Part]) -> Task:
        """The kept rows of these parts, in the splits that the data gives, with no notices yet."""
        (rows, labelled, _), splits = parts[0], dict[str, Split]()
        for part in parts:
            choices = [options.texts for options in part.rows.options] or ()
            fields = part.rows.fields(rows.columns)
            whole = Split(part.rows.texts, part.labelled.targets, fields, choices, part.rows.places)
            splits |= {name: whole.take(kept) for name, kept in part.labelled.kept.items()}
        reading = rows.reading.model_copy(update={"gold_form": labelled.gold_form})
        return Task(self.name, labelled.classes, splits, labelled.multi_label, (), reading.text_columns, reading)

    def splitting_columns(self) -> Iterator[tuple[str, str]]:
        """The group's column and the time's, where they are given: each option's name, and the data's spelling."""
        for kind, name in (("group", self.settings.group_column), ("time", self.settings.time_column)):
            if name is not None:
                yield f"{kind}_column", find(self.rows.tables[0], kind, name)


def _first_is_right(rows: Gathered) -> Labelled:
    if not any(rows.filled):
        raise InputError(f"{rows.tables[0].source} has no pair of replies.")
    targets = np.zeros((len(rows.texts), 1), dtype=int)
    return Labelled({side: side for side in PREFERENCE}, False, rows.by_split(), targets, [])


def _test_set(name: str, rows: Gathered, class_names: ClassNames | None, like: Labelled) -> Part:
    """All of its source's rows, or the test split if it has several."""
    labelled = label_rows(replace(rows, splits=[split or name for split in rows.splits]), class_names, like=like)
    kept = labelled.kept
    if not kept:
        raise InputError(f'The test set "{name}" has no row with both a text and a label.')
    if len(kept) > 1:
        if "test" not in kept:
            raise InputError(f'The test set "{name}" has the splits {listing(kept)}, but no test. Give one file.')
        notice = Notice("only-test-used", splits=[split for split in kept if split != "test"])
        rows = replace(rows, unread=[*rows.unread, notice])
    return Part(rows, replace(labelled, kept={name: kept.get("test", next(iter(kept.values())))}), name)


def load_task(
    source: Any = None,
    *,
    text_column: str | Sequence[str] | None = None,
    label_column: str | Sequence[str] | None = None,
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
    no_header: bool = False,
    label_from: LabelFrom | None = None,
) -> Task:
    """Read a file, a folder, a Hub id, a DataFrame, a Dataset, a list of rows, or a mapping from splits to those.

    Without a source it is the built-in set, whose texts are model-written and model-labelled.

    Args:
        text_column: the text's column, or several in order. Columns with usual names are found by themselves.
        label_column: the label's column, or a 0/1 column for each class.
        class_names: names in the order of the labels, or a mapping from label to name.
        label_separator: what joins the labels of a multi-label row, or "none".
        config: the configuration of a Hub data set, or of its clone.
        encoding: that of a text file, if it is not UTF-8.
        choices_column: the column that lists a row's options, or one column for each option.
        gold_form: how the right option is given: "key", "letter", "text", "from-0" or "from-1".
        answer_pattern: a regular expression that picks the label out of a longer reply.
        also_eval: further test sets, by name.
        group_column: rows with one value in it stay on one side of a split that is made.
        time_column: the rows that are latest by it are held out.
        raw: texts are neither trimmed nor normalised.
        no_header: the file has no header row, and its columns are given by number, from 1.
        label_from: "folder" or "file", whose name is then the class of the texts in it.

    Returns:
        The task. A validation or test split that the data lacks is cut out of train.
    """
    keywords = cast(DataKeywords, {key: value for key, value in locals().items() if key != "source"})
    return _logged(trainable_task(Source(BUILT_IN if source is None else source, keywords)))


def load_held_out(source: Any = None, **keywords: Unpack[DataKeywords]) -> Task:
    """As `load_task`, with its keywords. Data without splits is wholly `test`, and no training rows are needed."""
    return read_held_out(source, keywords)


def read_held_out(source: Any, keywords: DataKeywords, named: Collection[str] = ()) -> Task:
    """`load_held_out` for a layout that has `named` these columns."""
    task = using_columns(_given_task(Source(BUILT_IN if source is None else source, keywords), "test"), named)
    if not task.splits.keys() & SPLITS[1:]:
        raise InputError(
            "Every labelled row is in the train split, so none can be scored as unseen. "
            "Give a file of rows that the model was not trained on."
        )
    return _logged(_with_notices(task, *check_splits(task, needs_training=False), _taken_as_unseen(task)))


def load_unsplit(source: Any, named: Collection[str] = (), **keywords: Unpack[DataKeywords]) -> Task:
    """As `load_task`, with only the splits that the data gives. Data without splits is wholly `train`."""
    task = using_columns(_given_task(Source(source, keywords), "train"), named)
    return _logged(_with_notices(task, *check_splits(task, needs_training=False)))


def trainable_task(source: Source) -> Task:
    """What `load_task` gives, with nothing logged."""
    task = _given_task(source, "train")
    if "train" not in task.splits:
        raise InputError(f"There are no labelled training rows, only {and_list(task.splits)}.")
    needed = ["test", "validation"]
    if "test" in source.rows.splits and "test" not in task.splits:
        task, needed = _with_notices(task, Notice("test-unlabelled")), ["validation"]
    if missing := [name for name in needed if name not in task.splits]:
        task = complete_splits(task, missing)
    return _with_notices(task, *check_splits(task))


def _given_task(source: Source, undivided: str) -> Task:
    parts, notices = source.parts(undivided, partial=undivided != "train"), []
    if source.guessed_label and source.rows.unused:
        notices.append(Notice("label-guessed", column=source.guessed_label))
    for part in parts:
        notices += part.named([*part.rows.unread, *part.rows.notices, *part.labelled.notices])
        if part.rows.unused and not part.name:
            notices.append(Notice("columns-unused", columns=part.rows.unused))
    task, columns = source.task(parts), dict(source.splitting_columns())
    for name, column in columns.items():
        if column not in source.rows.columns:
            raise InputError(f'{option(name)} cannot be "{column}", which is the label or holds other columns.')
    return replace(task, notices=tuple(notices), reading=task.reading and task.reading.model_copy(update=columns))


def using_columns(task: Task, named: Collection[str]) -> Task:
    """The task without its notice that these columns, which a template or a reply names, are not used."""
    notices = []
    for notice in task.notices:
        if notice.code != "columns-unused":
            notices.append(notice)
        elif unused := [column for column in notice.values["columns"] if column not in named]:
            notices.append(Notice(notice.code, columns=unused))
    return task if tuple(notices) == task.notices else replace(task, notices=tuple(notices))


def without_made_splits(task: Task) -> Task:
    """Undo the splits that `load_task` cut out of train, as if `load_held_out` had read the data."""
    if not task.made:
        return task
    task = rejoined(task)
    if not task.splits.keys() & SPLITS[1:]:
        task = replace(task, splits={"test" if name == "train" else name: split for name, split in task.splits.items()})
    return _with_notices(task, *check_splits(task, needs_training=False), _taken_as_unseen(task))


def _taken_as_unseen(task: Task) -> Notice:
    scored = " and ".join(f"{len(task.splits[name]):,} {name}" for name in task.held_out)
    if "train" in task.splits:
        return Notice("taken-as-unseen-but-train", scored=scored, train=len(task.splits["train"]))
    return Notice("taken-as-unseen", scored=scored)


def _with_notices(task: Task, *notices: Notice) -> Task:
    return replace(task, notices=(*task.notices, *notices))


def _logged(task: Task) -> Task:
    for notice in task.notices:
        log.warning(notice)
    return task
