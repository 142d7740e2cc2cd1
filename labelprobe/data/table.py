"""Table: cells as they were written, the names under which text and label are looked for, and limits on size."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import filterfalse, islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pandas as pd

from labelprobe.data.nesting import unfolded
from labelprobe.notices import Notice
from perturbations.errors import InputError, listing, option

FILE_BYTES = 2 * 1024**3
TEXT_CHARACTERS = 1_000_000
CLASSES = 10_000

# The first name wins outright. Any other must be the only usual name in the table.
TEXT_NAMES = (
    *("text", "texts", "sentence", "review", "content", "document", "utterance", "tweet", "comment", "message"),
    *("body", "question", "query", "input", "文本", "句子", "内容"),
)
LABEL_NAMES = ("label", "labels", "class", "category", "target", "intent", "sentiment", "topic", "标签", "类别")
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
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
LabelFrom = Literal["folder", "file"]
LABEL_FROM = {"folder": "folder name", "file": "file name"}  # What the label's column is then called.


class Origin(NamedTuple):
    """Where a table stands in its file: its sheet or JSON key, or how its lines are split into cells."""

    path: Path
    part: str | None = None
    dialect: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Table:
    """The frame's index numbers its rows as a user would count them in `source`.

    `class_labels` has the names that the source itself gives to a column's numbers. A table is from a file, at its
    `origin`, or from memory, where `dataset` is the Hugging Face Dataset if it was one. Where each row is a file,
    `files` has their names inside `source`. `label` is a column that the source does not hold as such. It is made
    from a file's name, or from the columns `hidden`.
    """

    frame: pd.DataFrame
    source: str
    class_labels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    notices: tuple[Notice, ...] = ()
    origin: Origin | None = None
    dataset: Any = None
    raw: bool = True
    has_header: bool = True
    files: Sequence[str] = ()
    label: pd.Series | None = None
    hidden: tuple[str, ...] = ()

    def trimmed(self) -> "Table":
        """A view whose texts are trimmed and normalised. A CSV file's line endings become newlines in every cell."""
        frame = self.frame
        if self.origin and self.origin.dialect and any(cell and "\r" in cell for cell in frame.to_numpy().flat):
            frame = frame.replace("\r\n?", "\n", regex=True)
        notices = tuple(notice for notice in self.notices if notice.code != "spaces-after-separators")
        return replace(self, frame=frame, notices=notices, raw=False)

    @cached_property
    def _unfolded(self) -> list[tuple[str, pd.Series, str]]:
        inside = [list(unfolded(str(name), cells)) for name, cells in self.frame.items()]
        outer = {columns[0][0] for columns in inside}  # A column that is really called "a.b" wins.
        found = [column for columns in inside for column in columns if column is columns[0] or column[0] not in outer]
        if self.label is None:
            return found
        name = str(self.label.name)
        return [*(column for column in found if column[0] not in (name, *self.hidden)), (name, self.label, "plain")]

    @cached_property
    def cells(self) -> dict[str, pd.Series]:
        """Every column by name, nested ones too."""
        return {name: cells for name, cells, _ in self._unfolded[::-1]}

    def names(self, *kinds: str) -> list[str]:
        """The columns of these kinds, as `unfolded` has them, or all."""
        return [name for name, _, kind in self._unfolded if not kinds or kind in kinds]

    def texts(self, column: str) -> list[str]:
        """A column's cells as text, empty where there is none."""
        cells = self.cells[column].tolist()
        is_sound = set(map(type, cells)) == {str} and max(map(len, cells)) <= TEXT_CHARACTERS
        is_sound = is_sound and all(map(is_unicode, filterfalse(str.isascii, cells)))
        for at, cell in enumerate(() if is_sound else cells):
            if not isinstance(cell, str):
                if not pd.api.types.is_scalar(cell) or isinstance(cell, bytes):
                    inner = [name for name in self.names() if name.startswith(f"{column}.")]
                    such = f", such as {listing(inner)}," if inner else ""
                    raise InputError(
                        f'{self.place(at)}: "{column}" holds a {type(cell).__name__}, not text. '
                        f"Choose another column{such} with {option('text_column')}."
                    )
                cell = cells[at] = "" if pd.isna(cell) else str(cell)
            if len(cell) > TEXT_CHARACTERS:
                raise InputError(
                    f"{self.place(at)}: the text has {len(cell):,} characters, and the limit is "
                    f"{TEXT_CHARACTERS:,}. Shorten it."
                )
            if not cell.isascii() and not is_unicode(cell):
                raise InputError(f"{self.place(at)}: the text holds half of a Unicode surrogate pair.")
        return cells if self.raw else list(map(cleaned, cells))

    def place(self, at: int) -> str:
        return row_place(self.source, self.frame.index[at], self.files)


# Tables with the name that the source gives them; "" where it is not divided.
Tables = list[tuple[str, Table]]


def row_place(source: str, number: int, files: Sequence[str] = ()) -> str:
    return str(Path(source, files[number - 1])) if files else f"{source}, row {number}"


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


def label_text(cell: Any) -> str:
    """One spelling for a value: 1, 1.0 and " 1 " are all "1". Empty where the cell is."""
    if not pd.api.types.is_scalar(cell):
        raise InputError(
            f"The label {str(cell)[:60]} is not a name or a number. Choose another {option('label_column')}."
        )
    if pd.isna(cell):
        return ""
    if not is_unicode(str(cell)):
        raise InputError(f"The label {cell!a} holds half of a Unicode surrogate pair.")
    text = " ".join(unicodedata.normalize("NFC", re.sub("[\u200b\ufeff]", "", str(cell))).split())
    whole = re.fullmatch(r"\+?(-?\d+)(?:\.0+|,00?)?", text.replace("\u2212", "-"))
    return whole[1] if whole else text


def split_named(name: object) -> str | None:
    return SPLIT_NAMES.get(str(name).strip().casefold())


def numbered(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1))


def letter(place: int) -> str:
    """A to Z, then AA, as a spreadsheet names its columns."""
    return (letter(place // 26 - 1) if place >= 26 else "") + chr(ord("A") + place % 26)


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
            f"Choose {'with' if kind == 'text' else 'one with'} {option(f'{kind}_column')}, or rename the others."
        )
    kinds = ("text", "label") if kind in ("text", "label") else (kind,)
    options = " and ".join(option(f"{each}_column") for each in kinds)
    if not table.has_header:
        first = (f"{name} is {listing([cell])}" for name, cell in islice(table.frame.iloc[0].items(), 12))
        raise InputError(
            f'{table.source} has no column "{given or kind}". Its columns have numbers, and in the first row '
            f"{', '.join(first)}.\nChoose by number with {options}."
        )
    raise InputError(
        f'{table.source} has no column "{given or kind}". Its columns are {listing(header, 30)}.\n'
        f"Choose with {options}. For a file without a header row, add {option('no_header', True)} and give numbers."
    )
