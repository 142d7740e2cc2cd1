"""Table: cells as they were read, the names under which the text and the label are looked for, and limits on size."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import filterfalse
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from labelprobe.data import table as limits
from labelprobe.data.nesting import unfolded
from perturbations import InputError
from perturbations.errors import listing

FILE_BYTES = 2 * 1024**3
TEXT_CHARACTERS = 1_000_000
CLASSES = 10_000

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
PAIRS = (
    *(("sentence1", "sentence2"), ("sentence_a", "sentence_b"), ("text1", "text2"), ("text_a", "text_b")),
    *(("premise", "hypothesis"), ("claim", "evidence"), ("question1", "question2")),
    *(("question", "answer"), ("question", "sentence"), ("question", "passage")),
)
CHOICES_NAMES = ("choices", "options", "endings")
GOLD_NAMES = ("gold_label", "answerKey", "answer_key", "answer", "gold")  # Of a pair or a question with options.
CHAT_NAMES = ("messages", "conversations", "conversation")
# What is asked, and the names of its reply.
INSTRUCTIONS = {"prompt": ("completion", "response"), "instruction": ("output", "response")}
PREFERENCE = ("chosen", "rejected")


class Origin(NamedTuple):
    """Where a table stands in its file: its sheet or JSON key, or how its lines are split into cells."""

    path: Path
    part: str | None = None
    dialect: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Table:
    """The frame's index numbers its rows as a user would count them in `source`.

    `class_labels` has the names that the source itself gives to a column's numbers.
    """

    frame: pd.DataFrame
    source: str
    class_labels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    notices: tuple[str, ...] = ()
    origin: Origin | None = None

    @cached_property
    def _unfolded(self) -> list[tuple[str, pd.Series, str]]:
        inside = [list(unfolded(str(name), cells)) for name, cells in self.frame.items()]
        own = {columns[0][0] for columns in inside}  # A column that is really called "a.b" wins.
        return [column for columns in inside for column in columns if column is columns[0] or column[0] not in own]

    @cached_property
    def cells(self) -> dict[str, pd.Series]:
        """Every column by name, nested ones too."""
        return {name: cells for name, cells, _ in self._unfolded[::-1]}

    def names(self, *kinds: str) -> list[str]:
        """The columns of these kinds, as `unfolded` has them, or all."""
        return [name for name, _, kind in self._unfolded if not kinds or kind in kinds]

    def texts(self, column: str, raw: bool = False) -> list[str]:
        """A column's cells as text, empty where there is none."""
        cells = self.cells[column].tolist()
        is_sound = set(map(type, cells)) == {str} and max(map(len, cells)) <= limits.TEXT_CHARACTERS
        is_sound = is_sound and all(map(is_unicode, filterfalse(str.isascii, cells)))
        for at, cell in enumerate(() if is_sound else cells):
            if not isinstance(cell, str):
                if not pd.api.types.is_scalar(cell) or isinstance(cell, bytes):
                    inner = [name for name in self.names() if name.startswith(f"{column}.")]
                    raise InputError(
                        f'{self.place(at)}: "{column}" holds a {type(cell).__name__}, not text. '
                        f"Choose another column with --text-column{f', such as {listing(inner)}' if inner else ''}."
                    )
                cell = cells[at] = "" if pd.isna(cell) else str(cell)
            if len(cell) > limits.TEXT_CHARACTERS:
                raise InputError(
                    f"{self.place(at)}: the text has {len(cell):,} characters, and the limit is "
                    f"{limits.TEXT_CHARACTERS:,}. Shorten it."
                )
            if not cell.isascii() and not is_unicode(cell):
                raise InputError(f"{self.place(at)}: the text holds half of a Unicode surrogate pair.")
        return cells if raw else list(map(cleaned, cells))

    def place(self, at: int) -> str:
        return f"{self.source}, row {self.frame.index[at]}"


class Columns(NamedTuple):
    """The columns that a user named, if any. Texts to classify need no label."""

    text: str | tuple[str, ...] | None = None
    label: str | None = None
    needs_label: bool = True
    choices: tuple[str, ...] = ()

    def are_in(self, header: Sequence[Any]) -> bool:
        """Whether this row of cells could be the header."""

        def has(*names: str) -> bool:
            return bool(matching(header, names))

        pair = any(all(map(has, names)) for names in PAIRS)
        replied = any(has(asked) and has(*replies) for asked, replies in INSTRUCTIONS.items())
        replied = replied or all(map(has, PREFERENCE))
        golds = GOLD_NAMES if pair or self.choices or has(*CHOICES_NAMES) else GOLD_NAMES[:1]
        text = all(map(has, several(self.text))) if self.text else has(*TEXT_NAMES) or pair or replied
        label = has(self.label) if self.label else has(*LABEL_NAMES, *CLASS_NAME_COLUMNS, *golds) or replied
        return text and (label or not self.needs_label)


def several(names: str | Iterable[str] | None) -> tuple[str, ...]:
    """An option that takes one name or a list."""
    if names is None:
        return ()
    return tuple(map(str, names)) if isinstance(names, Iterable) and not isinstance(names, str) else (str(names),)


def matching(header: Iterable[Any], names: Sequence[str]) -> list[Any]:
    """The columns with one of these names, in any letter case."""
    wanted = {name.strip().casefold() for name in names}
    return [column for column in header if str(column).strip().casefold() in wanted]


def cleaned(text: str) -> str:
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").strip())


def is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def find(table: Table, kind: str, given: str | None = None, *, usual: Sequence[str] = ()) -> str:
    """The one column that has the given name, or else a usual one."""
    header = table.names()
    if given is not None:
        found = [column for column in header if column == given] or matching(header, [given])
    else:
        found = matching(header, usual[:1]) or matching(header, usual)
    if len(found) == 1:
        return found[0]
    if found:
        raise InputError(
            f"{table.source} has several columns that could hold the {kind}: {listing(found)}. "
            f"Choose {'with' if kind == 'text' else 'one with'} --{kind}-column, or rename the others."
        )
    options = "--text-column and --label-column" if kind in ("text", "label") else f"--{kind}-column"
    raise InputError(
        f'{table.source} has no column "{given or kind}". Its columns are {listing(header, 30)}.\n'
        f"Choose with {options}. A file's columns need a header row."
    )
