"""One row as it is stored, with its nesting, turns and options: where a column's text stands, and how to change it."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from typing import Any

import pandas as pd

from labelprobe.data.choices import offered, unwritten
from labelprobe.data.fields import cell_text
from labelprobe.data.nesting import LISTS, REPLY, content, content_key, is_chat, turn_names, unfolded

Keys = tuple[Any, ...]
CellEdit = tuple[Keys, Any]  # The keys and indexes that lead to a value, and what to put there.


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
        said = [at for at, name in enumerate(turn_names(value)) if name != REPLY and content(value[at])]
        for at, share in zip(said, spread([content(value[at]) for at in said], "\n", text), strict=True):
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
    key = content_key(turns[at])
    said = turns[at].get(key)
    if text == content(turns[at]):
        return
    if not isinstance(said, LISTS):
        yield (at, key), text
        return
    parts = {
        (place, "text") if isinstance(part, dict) else (place,): part["text"] if isinstance(part, dict) else part
        for place, part in enumerate(said)
        if not isinstance(part, dict) or part.get("text")
    }
    for keys, share in zip(parts, spread(list(parts.values()), "", text), strict=True):
        yield (at, key, *keys), share


def _option(cell: Any, place: int, text: str) -> CellEdit:
    if isinstance(cell, str):
        options = edited(unwritten(cell), *_option(unwritten(cell), place, text))
        is_json = not re.match(r"[\s\[{]*'", cell)
        return (), json.dumps(options, ensure_ascii=cell.isascii()) if is_json else repr(options)
    if isinstance(cell, Mapping):
        return ("text", place) if "text" in cell else (list(cell)[place],), text
    return (place, "text") if isinstance(cell[place], Mapping) else (place,), text
