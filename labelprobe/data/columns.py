"""Which of a table's columns are the text, the label and the options, and each row's options."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from labelprobe.data.nesting import REPLY, Offered, cell_text, offered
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
    label_text,
    letter,
    matching,
    several,
)
from labelprobe.data.task import ChatForm, Reading
from perturbations.errors import InputError, listing, option

TOPIC_NAMES = ("category", "topic")
ANSWER_WORD = re.compile(r"(?<![a-z])answers?(?![a-z])", re.IGNORECASE)
INDICATORS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False, "": None, "-1": None}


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
        label = _usual_label(table, choices)
    elif label is None and _has_usual_label(table):
        label = _usual_label(table, ())
    if label is None and not asked.label and len(matching(table.names(), PREFERENCE)) > 1:
        raise InputError(f"{table.source} has chosen and rejected replies, and no label. Only scan reads such pairs.")
    texts = texts or _usual_texts(table, label, choices)
    used = [*texts, *choices, *filter(None, [label])]
    if label in texts:
        raise InputError(f'The column "{label}" cannot be both the text and the label.')
    if twice := [name for name in used if used.count(name) > 1]:
        raise InputError(f'The column "{twice[0]}" is named twice. Give each column one use.')
    if label and not asked.label and asked.needs_label:
        _refuse_topic(table, label, texts)
    return Reading(text_columns=tuple(texts), label_column=label, choices_columns=tuple(choices), chat=chat)


def _refuse_topic(table: Table, label: str, texts: Sequence[str]) -> None:
    """Where questions come with their answers, a `category` most often says what they are about."""
    answers = [name for name in table.names() if ANSWER_WORD.search(name) and name not in texts]
    if answers and matching([label], TOPIC_NAMES) and len(matching(texts, ["question"])) == len(texts):
        raise InputError(
            f'{table.source} has no column "label", and "{label}" may be only the topic of its questions, since they '
            f"come with {listing(answers, 3)}.\n"
            f"If it is what a model should predict, give {option('label_column', label)}."
        )


def with_indicators(table: Table, columns: Sequence[str], name: str) -> Table:
    """The table with its 0/1 column for each class as one label column, `name`, of lists of class numbers."""
    columns = [find(table, "label", column) for column in columns]
    if twice := [column for column in columns if columns.count(column) > 1]:
        raise InputError(f'The column "{twice[0]}" is named twice. Give each column one use.')
    written = [table.cells[column].map(cell_text) for column in columns]
    values = {cell: label_text(cell).casefold() for cells in written for cell in set(cells)}
    labels: list[list[int] | None] = []
    for at, row in enumerate(zip(*(cells.map(values).tolist() for cells in written), strict=True)):
        flags = [INDICATORS.get(value) for value in row]
        is_unlabelled = all(value in INDICATORS and INDICATORS[value] is None for value in row)
        if None in flags and not is_unlabelled:
            odd = next((value for value in row if value not in INDICATORS), row[flags.index(None)])
            raise InputError(
                f'{table.place(at)}: "{columns[row.index(odd)]}" holds {listing([odd]) if odd else "nothing"}. '
                f"Where {option('label_column')} names several columns, each has 0 or 1 for one class."
            )
        labels.append(None if is_unlabelled else [place for place, flag in enumerate(flags) if flag])
    label = pd.Series(labels, table.frame.index, dtype=object, name=name)
    return replace(table, label=label, hidden=tuple(columns), class_labels={name: columns})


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
            label = _usual_label(table, choices)
    return first.model_copy(
        update={"text_columns": tuple(texts), "label_column": label, "choices_columns": tuple(choices)}
    )


def preference_columns(table: Table, asked: Columns) -> Reading | None:
    """Where a table has chosen and rejected replies and no label: what is asked, then the two replies."""
    if asked.label or matching(table.names(), ["label"]) or len(matching(table.names(), PREFERENCE)) != 2:
        return None
    sides = [find(table, "text", name) for name in PREFERENCE]
    replies = [f"{side}.{REPLY}" if side in table.names("chat") else side for side in sides]
    prompts = [find(table, "text", name) for name in several(asked.text) if not matching(sides, [name])]
    if not prompts:
        usual = ["system", *INSTRUCTIONS, "messages", "conversations", *TEXT_NAMES]
        prompts = matching(table.names("plain", "chat"), usual)
        prompts = [name for name in prompts if name.casefold() != "messages" or len(prompts) == 1]
    if not prompts and sides[0] != replies[0]:
        prompts = sides[:1]
    return Reading(text_columns=(*prompts, *replies), chat="completion")


def lone_text(table: Table, asked: Columns) -> str | None:
    """The text column, where this is a flat table with a label and just one column that could be the text."""
    outer = {*map(str, table.frame.columns), *(() if table.label is None else [table.label.name])}
    flat = [name for name in table.names("plain") if name in outer]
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


def _usual_label(table: Table, choices: Sequence[str]) -> str | None:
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
                f"{listing(' and '.join(pair) for pair in pairs)}. Name both columns with {option('text_column')}."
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
            before = [name for name in before if name.casefold() == asked or any(map(str.strip, table.texts(name)))]
            reply = f"{found[0]}.{REPLY}" if f"{found[0]}.{REPLY}" in names else found[0]
            return ("completion" if asked == "prompt" else "alpaca"), before, reply
    return None


def _ending_in(names: Sequence[str], ends: Sequence[str]) -> list[str]:
    return [name for name in names if matching([name.rpartition(".")[2]], ends)]


def _outside(names: Sequence[str], columns: Sequence[str]) -> list[str]:
    return [name for name in names if not f"{name}.".startswith(tuple(f"{column}." for column in columns))]


def holds_options(cells: pd.Series) -> bool:
    """Whether a column has lists that differ by row. One list on every row only names the classes."""
    return len({found.texts for cell in cells.head(200) if (found := offered(cell)) and len(found.texts) > 1}) > 1


def read_options(table: Table, columns: Sequence[str], has_text: Sequence[Any]) -> list[Offered]:
    """From one column of lists, or from a column for each option. A row without text may have none."""
    if len(columns) > 1:
        # Columns called A and B, or 1 and 2, are their options' labels.
        keys = tuple(name.rpartition(".")[2] for name in columns)
        keys = keys if table.has_header and all(len(key) == 1 for key in keys) else ()
        cells = zip(*(table.texts(name) for name in columns), strict=True)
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
                f"{table.place(at)}: {listing(columns)} must hold two options or more. "
                f"Give {option('choices_column')} one column of lists, or a column for each option."
            )
        if has_text[at] and (gaps := [place for place, text in enumerate(texts) if not text.strip()]):
            column = columns[gaps[0] if len(columns) > 1 else 0]
            raise InputError(
                f'{table.place(at)}: option {letter(gaps[0])} in "{column}" is empty, and a later one is not. '
                "Fill it in, or remove the row."
            )
        options.append(
            Offered(tuple(texts if table.raw else map(cleaned, texts)), row.keys[: len(texts)] if row else ())
        )
    return options
