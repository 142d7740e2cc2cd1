"""Columns inside columns: the keys of nested objects and the turns of a chat, each under a dotted name."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

LISTS = (list, tuple, np.ndarray)
REPLY = "reply"
ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "developer": "system"}
MOST_KEYS, DEEPEST = 200, 8  # An object beyond these is data in itself, not a set of columns.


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
    """A turn's text. Of a list of parts, it is the parts that are text."""
    said = turn.get(content_key(turn))
    if isinstance(said, LISTS):
        return "".join(str(part.get("text") or "") if isinstance(part, dict) else str(part) for part in said)
    return "" if said is None else str(said)


def turn_names(turns: Sequence[dict[str, Any]]) -> list[str]:
    """The assistant's closing turn is `reply`. Others count back by role: `user`, and before it `user_2`."""
    seen: Counter[str] = Counter()
    names: list[str] = []
    for turn in turns[::-1]:
        role = role_of(turn)
        if not names and role == "assistant":
            names.append(REPLY)
        else:
            seen[role] += 1
            names.append(role if seen[role] == 1 else f"{role}_{seen[role]}")
    return names[::-1]


def _is_turn(turn: Any) -> bool:
    return isinstance(turn, dict) and ("role" in turn or ("from" in turn and "value" in turn))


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
