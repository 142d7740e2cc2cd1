"""Table: cells as they were read, and how to find the text and the label among its columns."""

import unicodedata
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd

from labelprobe.data import limits
from perturbations import InputError
from perturbations.errors import listing

# The first name wins outright. Any other must be the only usual name in the table.
TEXT_NAMES = (
    *(
        "text",
        "texts",
        "sentence",
        "review",
        "content",
        "document",
        "utterance",
        "tweet",
        "comment",
        "message",
    ),
    *("body", "question", "query", "input", "文本", "句子", "内容"),
)
LABEL_NAMES = (
    "label",
    "labels",
    "class",
    "category",
    "target",
    "intent",
    "sentiment",
    "topic",
    "标签",
    "类别",
)
CLASS_NAME_COLUMNS = ("label_text", "label_name")


@dataclass(frozen=True)
class Table:
    """The frame's index numbers its rows as a user would count them in `source`.

    `class_labels` has the names that the source itself gives to a column's numbers.
    """

    frame: pd.DataFrame
    source: str
    class_labels: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def texts(self, column: Hashable) -> list[str]:
        """A column's cells as trimmed text, empty where there is none."""
        texts = []
        for row, cell in zip(self.frame.index, self.frame[column].tolist(), strict=True):
            if not isinstance(cell, str):
                if not pd.api.types.is_scalar(cell) or isinstance(cell, bytes):
                    raise InputError(
                        f'{self.source}, row {row}: "{column}" holds a {type(cell).__name__}, not text. '
                        "Choose another column with --text-column."
                    )
                cell = "" if pd.isna(cell) else str(cell)
            if len(cell) > limits.TEXT_CHARACTERS:
                raise InputError(
                    f"{self.source}, row {row}: the text has {len(cell):,} characters, and the limit is "
                    f"{limits.TEXT_CHARACTERS:,}. Shorten it."
                )
            if not is_unicode(cell):
                raise InputError(f"{self.source}, row {row}: the text holds half of a Unicode surrogate pair.")
            texts.append(unicodedata.normalize("NFC", cell.replace("\r\n", "\n").strip()))
        return texts


class Columns(NamedTuple):
    """The columns that a user named, if any. Texts to classify need no label."""

    text: str | None = None
    label: str | None = None
    needs_label: bool = True

    def are_in(self, header: Sequence[Any]) -> bool:
        labels = [self.label] if self.label else [*LABEL_NAMES, *CLASS_NAME_COLUMNS]
        has_label = not self.needs_label or bool(matching(header, labels))
        return has_label and bool(matching(header, [self.text] if self.text else TEXT_NAMES))

    def text_in(self, table: Table) -> Hashable:
        return _find(table, "text", self.text, TEXT_NAMES)

    def label_in(self, table: Table) -> Hashable:
        usual = LABEL_NAMES if matching(table.frame.columns, LABEL_NAMES) else CLASS_NAME_COLUMNS
        return _find(table, "label", self.label, usual)


def matching(header: Iterable[Any], names: Sequence[str]) -> list[Any]:
    """The columns with one of these names, in any letter case."""
    wanted = {name.strip().casefold() for name in names}
    return [column for column in header if str(column).strip().casefold() in wanted]


def is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _find(table: Table, kind: str, given: str | None, usual: Sequence[str]) -> Hashable:
    header = list(table.frame.columns)
    if given is not None:
        found = [column for column in header if column == given] or matching(header, [given])
    else:
        found = matching(header, usual[:1]) or matching(header, usual)
    if len(found) == 1:
        return found[0]
    if found:
        raise InputError(
            f"{table.source} has several columns that could hold the {kind}: {listing(found)}. "
            f"Choose one with --{kind}-column, or rename the others."
        )
    raise InputError(
        f'{table.source} has no column "{given or kind}". Its columns are {listing(header, 30)}.\n'
        "Choose with --text-column and --label-column. A file's columns need a header row."
    )
