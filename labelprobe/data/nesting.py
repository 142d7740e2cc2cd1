"""Columns inside columns: the keys of nested objects and the turns of a chat, each under a dotted name."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

LISTS = (list, tuple, np.ndarray)
REPLY = "reply"
ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "developer": "system"}
MOST_KEYS, DEEPEST = 200, 8  # An object beyond these is data in itself, not a set of columns.
CALLING = ("function_call", "tool_call")  # The assistant's role where, as in ShareGPT, a call is a turn of its own.
Keys = tuple[Any, ...]


class Passage(NamedTuple):
    """A text part of a turn, a tool's result, or the name or an argument of a call. `keys` lead to it from the turn.

    For an argument they lead to all of its call's arguments, and `inside` goes on from there.
    """

    keys: Keys
    value: str
    inside: Keys = ()

    @property
    def heading(self) -> str:
        names = [key for key in self.inside if isinstance(key, str)]
        return f"{'.'.join(names)}: " if names else ""

    @property
    def text(self) -> str:
        return self.heading + self.value


def unfolded(name: str, cells: pd.Series, depth: int = 0) -> Iterator[tuple[str, pd.Series, str]]:
    """A column and all that it holds, each with its kind: `object`, `chat`, `turn` or `plain`."""
    kinds = set(map(type, cells.to_numpy())) if cells.dtype == object else set()
    if any(issubclass(kind, LISTS) for kind in kinds) and any(map(is_chat, cells.to_numpy())):
        yield from _turns(name, cells)
        return
    objects = [cell if isinstance(cell, dict) else {} for cell in cells.to_numpy()] if dict in kinds else []
    keys = dict.fromkeys(key for cell in objects for key in cell)
    if not keys or len(keys) > MOST_KEYS or depth == DEEPEST:
        yield name, cells, "plain"
        return
    yield name, cells, "object"
    for key in keys:
        yield from unfolded(f"{name}.{key}", _series([cell.get(key) for cell in objects], cells), depth + 1)


def is_chat(cell: Any) -> bool:
    return isinstance(cell, LISTS) and len(cell) > 0 and all(map(_is_turn, cell))


def role_of(turn: dict[str, Any]) -> str:
    role = str(turn.get("role", turn.get("from"))).strip().casefold()
    return ROLES.get(role, role)


def content_key(turn: dict[str, Any]) -> str:
    return "content" if "role" in turn else "value"


def content(turn: dict[str, Any]) -> str:
    """A turn's text: its passages, a line each."""
    if len(turn) == 2 and isinstance(said := turn.get("content"), str):
        return said
    return "\n".join(passage.text for passage in passages(turn))


def passages(turn: dict[str, Any]) -> list[Passage]:
    """All that a turn says, in order: its content, then the tools that it calls."""
    key, calls = content_key(turn), turn.get("tool_calls")
    found = list(_said(turn.get(key), (key,)))
    for at, call in enumerate(calls if isinstance(calls, LISTS) else ()):
        found += _called(call, ("tool_calls", at))
    if not isinstance(calls, LISTS):
        found += _called(calls, ("tool_calls",))
    found += _called(turn.get("function_call"), ("function_call",))
    return [passage for passage in found if passage.text]


def parsed(arguments: Any) -> Any:
    """A call's arguments, which many files hold as JSON in a string."""
    if isinstance(arguments, str) and arguments.lstrip()[:1] in ("{", "["):
        with suppress(ValueError, RecursionError):
            return json.loads(arguments)
    return arguments


def turn_columns(chat: str, names: Iterable[str]) -> list[str]:
    """Of these columns, a chat's turns before the reply. None if it has several rounds, whose turns do not line up."""
    turns = [name for name in names if name.startswith(f"{chat}.") and name != f"{chat}.{REPLY}"]
    return [] if any(re.search(r"\.assistant$|_\d+$", name) for name in turns) else turns


def turn_names(turns: Sequence[dict[str, Any]]) -> list[str]:
    """The assistant's closing turn is `reply`. Others count back by role: `user`, and before it `user_2`."""
    seen: Counter[str] = Counter()
    names: list[str] = []
    for turn in turns[::-1]:
        role = role_of(turn)
        if not names and role in ("assistant", *CALLING):
            names.append(REPLY)
        else:
            seen[role] += 1
            names.append(role if seen[role] == 1 else f"{role}_{seen[role]}")
    return names[::-1]


def _is_turn(turn: Any) -> bool:
    return isinstance(turn, dict) and ("role" in turn or ("from" in turn and "value" in turn))


def _said(said: Any, keys: Keys) -> Iterator[Passage]:
    """Content is a text, an object from a tool, or parts: texts, calls, and results with content of their own."""
    if not isinstance(said, LISTS):
        yield from _values(said, keys)
        return
    for at, part in enumerate(said):
        if not isinstance(part, dict) or not part.keys() & {"type", "text"}:
            yield from _values(part, (*keys, at))
        elif part.get("text") or part.get("content") is not None:
            key = "text" if part.get("text") else "content"
            yield from _said(part[key], (*keys, at, key))
        else:
            yield from _called(part, (*keys, at))


def _called(call: Any, keys: Keys) -> Iterator[Passage]:
    """A call's name, then each of its arguments. Its id says nothing to a model."""
    if not isinstance(call, dict):
        yield from _values(parsed(call), keys)
    elif isinstance(call.get("function"), dict):
        yield from _called(call["function"], (*keys, "function"))
    else:
        for key in ("name", "arguments", "input", "args", "parameters"):
            yield from _values(parsed(call.get(key)), (*keys, key))


def _values(value: Any, keys: Keys, inside: Keys = ()) -> Iterator[Passage]:
    if isinstance(value, (dict, *LISTS)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _values(item, keys, (*inside, key))
    elif value is not None:  # Parquet gives every call the arguments of all, and those that it lacks are null.
        yield Passage(keys, str(value).lower() if isinstance(value, bool | np.bool_) else str(value), inside)


def _turns(name: str, cells: pd.Series) -> Iterator[tuple[str, pd.Series, str]]:
    """Under its own name a chat is what was said before the reply, so that the reply is never in it."""
    before = cells.tolist()
    turns: dict[str, list[str | None]] = {}
    for row, cell in enumerate(before):
        if is_chat(cell):
            said = dict(zip(turn_names(cell), map(content, cell), strict=True))
            for turn, text in said.items():
                if turn not in turns:
                    turns[turn] = [None] * len(before)
                turns[turn][row] = text
            before[row] = "\n".join(text for turn, text in said.items() if turn != REPLY and text)
        elif isinstance(cell, LISTS) and not len(cell):
            before[row] = None
    yield name, _series(before, cells), "chat"
    for turn, texts in turns.items():
        yield f"{name}.{turn}", _series(texts, cells), "turn"


def _series(values: list[Any], like: pd.Series) -> pd.Series:
    return pd.Series(np.fromiter(values, dtype=object, count=len(values)), index=like.index, dtype=object)
