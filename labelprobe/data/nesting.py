"""Cells that hold more than a text: objects, chats and options. Each text in them is read and changed by name."""

import ast
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from functools import reduce
from itertools import groupby, product
from operator import getitem
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

LISTS = (list, tuple, np.ndarray)
REPLY = "reply"
ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "developer": "system"}
MOST_KEYS, DEEPEST = 200, 8  # An object beyond these is data in itself, not a set of columns.
CALLING = ("function_call", "tool_call")  # The assistant's role where, as in ShareGPT, a call is a turn of its own.
Keys = tuple[Any, ...]
CellEdit = tuple[Keys, Any]  # The keys and indexes that lead to a value, and what to put there.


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


class Offered(NamedTuple):
    """One row's options, and their own labels if they have any."""

    texts: tuple[str, ...]
    keys: tuple[str, ...] = ()


def cell_text(cell: Any) -> str:
    """Any cell as text: a list has a line for each item, an object is JSON, and bytes are nothing."""
    if isinstance(cell, str):
        return cell if cell.isascii() else cell.encode(errors="replace").decode()
    if isinstance(cell, LISTS):
        return "\n".join(map(cell_text, cell))
    if isinstance(cell, dict) and cell.keys() == {"label", "text"}:  # An option.
        return cell_text(cell["text"])
    if isinstance(cell, dict):
        return cell_text(
            json.dumps({str(key): value for key, value in cell.items()}, ensure_ascii=False, default=cell_text)
        )
    return "" if isinstance(cell, bytes) or pd.isna(cell) is True else str(cell)


def plain(cell: Any) -> Any:
    """A cell in the types that JSON has, with None where it is missing."""
    if isinstance(cell, Mapping):
        return {str(key): plain(value) for key, value in cell.items()}
    if isinstance(cell, LISTS):
        return list(map(plain, cell))
    if pd.isna(cell) or (isinstance(cell, float) and np.isinf(cell)):
        return None
    return cell.item() if isinstance(cell, np.number | np.bool_) else cell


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
    item = r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[\d.])(\s+(?=['"\d]))?"""
    return ast.literal_eval(re.sub(item, lambda found: f"{found[1]}," if found[2] else found[1], text))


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
    if len(turn) == 2 and isinstance(text := turn.get("content"), str):
        return text
    return "\n".join(passage.text for passage in passages(turn))


def passages(turn: dict[str, Any]) -> list[Passage]:
    """All that a turn says, in order: its content, then the tools that it calls."""
    key, calls = content_key(turn), turn.get("tool_calls")
    found = list(_content_passages(turn.get(key), (key,)))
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


def _content_passages(value: Any, keys: Keys) -> Iterator[Passage]:
    """Content is a text, an object from a tool, or parts: texts, calls, and results with content of their own."""
    if not isinstance(value, LISTS):
        yield from _values(value, keys)
        return
    for at, part in enumerate(value):
        if not isinstance(part, dict) or not part.keys() & {"type", "text"}:
            yield from _values(part, (*keys, at))
        elif part.get("text") or part.get("content") is not None:
            key = "text" if part.get("text") else "content"
            yield from _content_passages(part[key], (*keys, at, key))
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
            texts_by_turn = dict(zip(turn_names(cell), map(content, cell), strict=True))
            for turn, text in texts_by_turn.items():
                if turn not in turns:
                    turns[turn] = [None] * len(before)
                turns[turn][row] = text
            before[row] = "\n".join(text for turn, text in texts_by_turn.items() if turn != REPLY and text)
        elif isinstance(cell, LISTS) and not len(cell):
            before[row] = None
    yield name, _series(before, cells), "chat"
    for turn, texts in turns.items():
        yield f"{name}.{turn}", _series(texts, cells), "turn"


def _series(values: list[Any], like: pd.Series) -> pd.Series:
    return pd.Series(np.fromiter(values, dtype=object, count=len(values)), index=like.index, dtype=object)


def flat(record: Mapping[str, Any], options: Sequence[str] = ()) -> dict[str, Any]:
    """A row's cells under the names that a scan gives them, with those of `options` that are places in a list."""
    cells = {
        name: column.iloc[0]
        for key, value in record.items()
        for name, column, _ in unfolded(str(key), pd.Series([value], dtype=object))
    }
    for name in {name.rpartition("[")[0] for name in options if name not in cells}:
        if found := offered(cells.get(name)):
            cells |= {f"{name}[{at}]": text for at, text in enumerate(found.texts)}
    return cells


def with_cells(record: Mapping[str, Any], texts: Mapping[str, str]) -> dict[str, Any]:
    """A copy of a row, nested as it is, in which these of its `flat` cells have these texts."""
    for column, text in texts.items():
        for keys, new in edits(record, column, text):
            record = edited(record, keys, new)
    return dict(record)


def edits(record: Mapping[Any, Any], column: str, text: str) -> list[CellEdit]:
    """What must change in a row for `column` to read as `text`."""
    for key in sorted(record, key=lambda key: -len(str(key))):
        value, rest = record[key], column.removeprefix(str(key))
        if not column.startswith(str(key)):
            continue
        if not rest:
            found = list(_whole(value, text))
        elif place := re.fullmatch(r"\[(\d+)\]", rest):
            found = [_option(value, int(place[1]), text)]
        elif rest[0] == "." and isinstance(value, Mapping):
            found = edits(value, rest[1:], text)
        elif rest[0] == "." and is_chat(value) and rest[1:] in turn_names(value):
            found = list(_turn(value, turn_names(value).index(rest[1:]), text))
        else:
            continue
        return [((key, *keys), new) for keys, new in found]
    return []


def edited(value: Any, keys: Keys, new: Any) -> Any:
    """A copy of `value` with one edit made."""
    if not keys:
        return new
    copy: Any = dict(value) if isinstance(value, Mapping) else list(value)
    copy[keys[0]] = edited(copy[keys[0]], keys[1:], new)
    return copy


def spread(parts: Sequence[str], joint: str, whole: str) -> list[str]:
    """`whole` is `joint.join(parts)` with changes. Give each part its share of them."""
    for at in reversed(range(len(parts))):
        before, after = joint.join([*parts[:at], ""]), joint.join(["", *parts[at + 1 :]])
        if whole.startswith(before) and whole[len(before) :].endswith(after):
            return [*parts[:at], whole[len(before) : len(whole) - len(after)], *parts[at + 1 :]]
    first, last = 0, len(parts)  # The parts at either end that are whole need no search.
    while joint and last - first > 1 and (whole + joint).startswith(parts[first] + joint):
        whole, first = whole[len(parts[first] + joint) :], first + 1
    while joint and last - first > 1 and (joint + whole).endswith(joint + parts[last - 1]):
        whole, last = whole[: -len(joint + parts[last - 1])], last - 1
    if last - first < len(parts):
        return [*parts[:first], *spread(parts[first:last], joint, whole), *parts[last:]]
    old = [(at, word) for at, part in enumerate(parts) for word in (*_words(part), *_words(joint))]
    joints = {
        place for place, (at, _) in enumerate(old) if joint and (place + 1 == len(old) or old[place + 1][0] != at)
    }
    new, shares = _words(whole), [""] * len(parts)
    matcher = SequenceMatcher(None, [word for _, word in old], new, autojunk=False)
    for change, start, end, first, last in matcher.get_opcodes():
        if change == "equal":
            for place in sorted(set(range(start, end)) - joints):
                shares[old[place][0]] += old[place][1]
        else:
            shares[old[min(start, len(old) - 1)][0]] += "".join(new[first:last])
    return shares


def _words(text: str) -> list[str]:
    return re.findall(r"\w+|\W", text)


def _whole(value: Any, text: str) -> Iterator[CellEdit]:
    if is_chat(value):
        spoken = [at for at, name in enumerate(turn_names(value)) if name != REPLY and content(value[at])]
        for at, share in zip(spoken, spread([content(value[at]) for at in spoken], "\n", text), strict=True):
            yield from _turn(value, at, share)
    elif isinstance(value, LISTS):
        for at, share in enumerate(spread(list(map(cell_text, value)), "\n", text)):
            if share != cell_text(value[at]):
                yield (at,), share
    elif isinstance(value, str):
        yield (), text
    else:  # A number stays a number, or goes.
        number = pd.to_numeric(text, errors="coerce")
        yield (), (text or None) if pd.isna(number) else json.loads(str(number))


def _turn(turns: Any, at: int, text: str) -> Iterator[CellEdit]:
    turn = turns[at]
    if text == content(turn):
        return
    parts = passages(turn) or [Passage((content_key(turn),), "")]
    shares = zip(parts, spread([passage.text for passage in parts], "\n", text), strict=True)
    changed = [(passage, share) for passage, share in shares if share != passage.text]
    for keys, group in groupby(changed, key=lambda change: change[0].keys):
        changes = list(group)
        yield (at, *keys), _arguments(reduce(getitem, keys, turn), changes) if changes[0][0].inside else changes[0][1]


def _arguments(written: Any, changed: list[tuple[Passage, str]]) -> Any:
    """A call's arguments with these texts, written as they were. One of which nothing is left is taken out."""
    before = arguments = parsed(written)
    for passage, text in reversed(changed):  # From the end, so that the places in a list hold.
        *way, last = passage.inside
        holder = reduce(getitem, way, arguments)
        holder = dict(holder) if isinstance(holder, Mapping) else list(holder)
        value = spread([passage.heading, passage.value], "", text)[1]
        is_text = isinstance(holder[last], str)
        if not text.strip() or not (value or is_text):
            del holder[last]
        elif value != passage.value:
            holder[last] = value
            with suppress(ValueError):
                holder[last] = value if is_text else json.loads(value)
        arguments = edited(arguments, tuple(way), holder)
    if not isinstance(written, str):
        return arguments
    styles: list[dict[str, Any]] = [
        {"ensure_ascii": written.isascii(), "indent": indent, "separators": separators}
        for indent, separators in product((None, 2, 4), (None, (",", ":")))
    ]
    return json.dumps(
        arguments, **next((style for style in styles if json.dumps(before, **style) == written), styles[0])
    )


def _option(cell: Any, place: int, text: str) -> CellEdit:
    if isinstance(cell, str):
        options = edited(unwritten(cell), *_option(unwritten(cell), place, text))
        is_json = not re.match(r"[\s\[{]*'", cell)
        return (), json.dumps(options, ensure_ascii=cell.isascii()) if is_json else repr(options)
    if isinstance(cell, Mapping):
        return ("text", place) if "text" in cell else (list(cell)[place],), text
    return (place, "text") if isinstance(cell[place], Mapping) else (place,), text
