"""Which of a table's columns are the text, the label and the options, and each row's options."""

import ast
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, get_args

import pandas as pd

from labelprobe.data.labels import label_text
from labelprobe.data.nesting import LISTS, REPLY
from labelprobe.data.table import (
    CHAT_NAMES,
    CHOICES_NAMES,
    CLASS_NAME_COLUMNS,
    GOLD_NAMES,
    INSTRUCTIONS,
    LABEL_NAMES,
    PAIRS,
    PREFERENCE,
    TEXT_NAMES,
    Columns,
    Table,
    cleaned,
    find,
    matching,
    several,
)
from labelprobe.data.task import ChatForm, GoldForm, Places, Reading, cell_text
from perturbations import InputError
from perturbations.errors import listing

GOLD_FORMS: dict[GoldForm, str] = {
    "key": "the option's own label",
    "letter": "a letter",
    "text": "the option's text",
    "from-0": "a number from 0",
    "from-1": "a number from 1",
}


class Offered(NamedTuple):
    """One row's options, and their own labels if they have any."""

    texts: tuple[str, ...]
    keys: tuple[str, ...] = ()


def letter(place: int) -> str:
    """A to Z, then AA, as a spreadsheet names its columns."""
    return (letter(place // 26 - 1) if place >= 26 else "") + chr(ord("A") + place % 26)


def holds_options(cells: pd.Series) -> bool:
    """Whether a column has lists that differ by row. One list on every row only names the classes."""
    return len({found.texts for cell in cells.head(200) if (found := offered(cell)) and len(found.texts) > 1}) > 1


def read_options(table: Table, columns: Sequence[str], has_text: Sequence[Any], raw: bool) -> list[Offered]:
    """From one column of lists, or from a column for each option. A row without text may have none."""
    if len(columns) > 1:
        # Columns called A and B, or 1 and 2, are their options' labels.
        keys = tuple(name.rpartition(".")[2] for name in columns)
        keys = keys if all(len(key) == 1 for key in keys) else ()
        cells = zip(*(table.texts(name, raw=True) for name in columns), strict=True)
        rows: list[Offered | None] = [Offered(texts, keys) for texts in cells]
    else:
        rows = list(map(offered, table.cells[columns[0]].tolist()))
    options = []
    for at, row in enumerate(rows):
        texts = list(row.texts) if row else []
        while texts and not texts[-1].strip():
            texts.pop()
        if has_text[at] and len(texts) < 2:
            raise InputError(
                f"{table.place(at)}: {listing(columns)} must hold two options or more. Give --choices-column a "
                "column of lists, or repeat it with a column for each option."
            )
        if has_text[at] and (gaps := [place for place, text in enumerate(texts) if not text.strip()]):
            column = columns[gaps[0] if len(columns) > 1 else 0]
            raise InputError(
                f'{table.place(at)}: option {letter(gaps[0])} in "{column}" is empty, and a later one is not. '
                "Fill it in, or remove the row."
            )
        options.append(Offered(tuple(texts if raw else map(cleaned, texts)), row.keys[: len(texts)] if row else ()))
    return options


def gold_places(
    golds: Sequence[str], options: Sequence[Offered], places: Places, form: str | None, likely: GoldForm | None = None
) -> tuple[list[int], GoldForm]:
    """Each right option's place, by the one way of reading the golds that fits every row. `likely` settles a tie."""
    if form is not None and form not in GOLD_FORMS:
        raise InputError(f'--gold-form takes {", ".join(get_args(GoldForm))}, not "{form}".')
    rows = list(zip(golds, options, strict=True))
    found = {name: [_READERS[name](*row) for row in rows] for name in GOLD_FORMS if form in (None, name)}
    fitting = [name for name, places_found in found.items() if -1 not in places_found]
    if not fitting:
        best = min(found, key=lambda name: found[name].count(-1))
        at, misses = found[best].index(-1), found[best].count(-1)
        rest = f" Other rows give {GOLD_FORMS[best]}, and {misses:,} in all do not." if misses < len(rows) else ""
        raise InputError(
            f'{places.describe(at)}: the answer "{golds[at]}" is not among the options {listing(options[at].texts)}.'
            f"{rest} Correct it, or choose another --label-column."
        )
    first = likely if likely in fitting else fitting[0]
    if first not in ("key", likely) and (other := next((n for n in fitting if found[n] != found[first]), None)):
        at = next(at for at in range(len(rows)) if found[first][at] != found[other][at])
        raise InputError(
            f'{places.describe(at)}: the answer "{golds[at]}" may be {GOLD_FORMS[first]} or {GOLD_FORMS[other]}, and '
            f"every row fits both. Say which with --gold-form {first} or --gold-form {other}."
        )
    return found[first], first


def unwritten(cell: Any) -> Any:
    """A list or an object that was saved to CSV comes back as its text."""
    if isinstance(cell, str) and cell.lstrip()[:1] in ("[", "{"):
        for parse in (json.loads, _python_list):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return parse(cell.strip())
    return cell


def offered(cell: Any) -> Offered | None:
    """The options in one cell, if that is what it holds."""
    cell = unwritten(cell)
    if isinstance(cell, dict):
        texts, keys = (cell["text"], cell.get("label")) if "text" in cell else (list(cell.values()), list(cell))
    elif isinstance(cell, LISTS) and all(isinstance(item, dict) and "text" in item for item in cell):
        texts, keys = [item["text"] for item in cell], [item.get("label") for item in cell]
    else:
        texts, keys = cell, None
    if not isinstance(texts, LISTS) or any(isinstance(text, (dict, *LISTS)) for text in texts):
        return None
    return Offered(tuple(map(cell_text, texts)), tuple(map(cell_text, keys)) if isinstance(keys, LISTS) else ())


def _python_list(text: str) -> Any:
    """NumPy writes no commas, and Python would join ['a' 'b'] into one string."""
    string = r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")(\s+(?=['"]))?"""
    return ast.literal_eval(re.sub(string, lambda found: found[1] + "," * bool(found[2]), text))


def _among(gold: str, names: Sequence[str]) -> int:
    for spelt in (str, str.casefold):
        if spelt(gold) in (spellings := [spelt(name) for name in names]):
            return spellings.index(spelt(gold))
    return -1


def _by_number(gold: str, row: Offered, start: int) -> int:
    return int(gold) - start if gold.isdecimal() and len(gold) < 9 and 0 <= int(gold) - start < len(row.texts) else -1


_READERS: dict[GoldForm, Callable[[str, Offered], int]] = {
    "key": lambda gold, row: (
        _among(gold.strip("()."), [key.strip("(). ") for key in row.keys]) if gold.strip("().") else -1
    ),
    "letter": lambda gold, row: _among(gold.strip("()."), [letter(place) for place in range(len(row.texts))]),
    "text": lambda gold, row: _among(gold, [label_text(text) for text in row.texts]),
    "from-0": lambda gold, row: _by_number(gold, row, 0),
    "from-1": lambda gold, row: _by_number(gold, row, 1),
}


def choose_columns(table: Table, asked: Columns, has_pattern: bool = False) -> Reading:
    """What the user named, and the usual names for the rest. A table without a label column gets None for it."""
    texts = [find(table, "text", name) for name in several(asked.text)]
    choices = [find(table, "choices", name) for name in asked.choices]
    label = _named_label(table, asked)
    plain = lone_text(table, asked) is not None
    chat = None
    if not choices and not plain and len(found := option_columns(table)) == 1:
        choices = found
    if not plain and not choices and (instruction := _instruction(table)):
        chat, before, reply = instruction
        is_answer = reply is not None and (has_pattern or is_closed(table, reply))
        if asked.label is None and (is_answer or not _has_usual_label(table)):
            label = reply
        texts = texts or [*before, *([reply] if reply and reply != label and not is_answer else [])]
    if label is None and not chat:
        label = _usual_label(table, asked, choices)
    elif label is None and _has_usual_label(table):
        label = _usual_label(table, asked, ())
    if label is None and not asked.label and len(matching(table.names(), PREFERENCE)) > 1:
        raise InputError(f"{table.source} has chosen and rejected replies, and no label. Only scan reads such pairs.")
    texts = texts or _usual_texts(table, label, choices)
    used = [*texts, *choices, *filter(None, [label])]
    if label in texts:
        raise InputError(f'The column "{label}" cannot be both the text and the label.')
    if twice := [name for name in used if used.count(name) > 1]:
        raise InputError(f'The column "{twice[0]}" is named twice. Give each column one use.')
    return Reading(text_columns=tuple(texts), label_column=label, choices_columns=tuple(choices), chat=chat)


def follow_columns(table: Table, asked: Columns, first: Reading) -> Reading:
    """Another split's columns: those of the first, though a lone text and the label may have other usual names."""
    simple = len(first.text_columns) == 1 and not first.chat and not first.choices_columns
    if simple and not asked.text and matching(first.text_columns, TEXT_NAMES):
        texts = [find(table, "text", usual=TEXT_NAMES)]
    else:
        texts = [find(table, "text", name) for name in first.text_columns]
    choices = [find(table, "choices", name) for name in first.choices_columns]
    label = _named_label(table, asked)
    if label is None and not asked.label:
        same = matching(table.names(), several(first.label_column))
        if first.chat or (same and not (simple and _has_usual_label(table))):
            label = next(iter(same), None)
        else:
            label = _usual_label(table, asked, choices)
    return first.model_copy(
        update={"text_columns": tuple(texts), "label_column": label, "choices_columns": tuple(choices)}
    )


def lone_text(table: Table, asked: Columns) -> str | None:
    """The text column, where this is a flat table with a label and just one column that could be the text."""
    flat = [name for name in table.names("plain") if name in set(map(str, table.frame.columns))]
    texts = matching(flat, several(asked.text) or TEXT_NAMES[:1]) or matching(flat, () if asked.text else TEXT_NAMES)
    labels = matching(flat, several(asked.label) or (*LABEL_NAMES, *CLASS_NAME_COLUMNS))
    return texts[0] if labels and len(texts) == 1 and len(several(asked.text)) < 2 and not asked.choices else None


def option_columns(table: Table) -> list[str]:
    return [name for name in _ending_in(table.names(), CHOICES_NAMES) if holds_options(table.cells[name])]


def is_closed(table: Table, column: str) -> bool:
    """Whether a column repeats a set of values, as classes do."""
    values = [value for cell in table.cells[column].tolist() if (value := cell_text(cell).strip().casefold())]
    return 0 < len(set(values)) <= max(2, len(values) / 2)


def _named_label(table: Table, asked: Columns) -> str | None:
    if asked.label is None or not (asked.needs_label or matching(table.names(), [asked.label])):
        return None
    return find(table, "label", asked.label)


def _has_usual_label(table: Table) -> bool:
    return bool(matching(table.names(), (*LABEL_NAMES, *CLASS_NAME_COLUMNS)))


def _usual_label(table: Table, asked: Columns, choices: Sequence[str]) -> str | None:
    names = table.names()
    # Beside options, a column such as `category` says what the question is about, and is not its answer.
    golds = [LABEL_NAMES[:1], *([name] for name in GOLD_NAMES)] if choices else []
    for usual in (*golds, LABEL_NAMES, CLASS_NAME_COLUMNS, GOLD_NAMES[:1]):
        if matching(names, usual):
            return find(table, "label", usual=usual)
    inner = _ending_in(_outside(table.names("plain"), choices), LABEL_NAMES[:1])
    return inner[0] if len(inner) == 1 else None


def _usual_texts(table: Table, label: str | None, choices: Sequence[str]) -> list[str]:
    names = [name for name in _outside(table.names("plain", "chat"), choices) if name != label]
    if not matching(names, TEXT_NAMES[:1]):
        pairs = [[find(table, "text", name) for name in pair] for pair in PAIRS if len(matching(names, pair)) > 1]
        pairs = [
            pair for pair in pairs if not (matching(pair, GOLD_NAMES) and (choices or _spells(table, pair[1], label)))
        ]
        if len(pairs) > 1:
            raise InputError(
                f"{table.source} has several pairs of columns that could hold the text: "
                f"{listing(' and '.join(pair) for pair in pairs)}. Choose with --text-column, once for each column."
            )
        if pairs:
            return pairs[0]
    if not matching(names, TEXT_NAMES) and len(inner := _ending_in(names, (*TEXT_NAMES, "stem"))) == 1:
        return inner
    return [find(table, "text", usual=TEXT_NAMES)]


def _spells(table: Table, column: str, label: str | None) -> bool:
    """Whether a column is only the label in other words, as an `answer` of yes or no beside a label of 0 or 1 is."""
    if label is None:
        return False
    pairs = {tuple(map(cell_text, row)) for row in zip(table.cells[column], table.cells[label], strict=True)}
    return len(pairs) == len({cell for cell, _ in pairs}) == len({value for _, value in pairs})


def _instruction(table: Table) -> tuple[ChatForm, list[str], str | None] | None:
    """The form of a chat or instruction table, the columns of what is asked, and that of the reply."""
    names, chats = table.names(), table.names("chat")
    if found := matching(chats, CHAT_NAMES):
        return "messages", found[:1], next(iter(matching(names, [f"{found[0]}.{REPLY}"])), None)
    for asked, replies in INSTRUCTIONS.items():
        if matching(names, [asked]) and (found := matching(names, replies)):
            before = [*matching(names, ["system"]), find(table, "text", asked), *matching(names, ["input"])]
            before = [name for name in before if name.casefold() == asked or any(table.texts(name))]
            reply = f"{found[0]}.{REPLY}" if f"{found[0]}.{REPLY}" in names else found[0]
            return ("completion" if asked == "prompt" else "alpaca"), before, reply
    return None


def _ending_in(names: Sequence[str], ends: Sequence[str]) -> list[str]:
    return [name for name in names if matching([name.rpartition(".")[2]], ends)]


def _outside(names: Sequence[str], columns: Sequence[str]) -> list[str]:
    return [name for name in names if not f"{name}.".startswith(tuple(f"{column}." for column in columns))]
