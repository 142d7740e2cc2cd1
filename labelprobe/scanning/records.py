"""One row as it is stored, with its nesting, turns and options: where a column's text stands, and how to change it."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from functools import reduce
from itertools import groupby, product
from operator import getitem
from typing import Any

import pandas as pd

from labelprobe.data.columns import offered, unwritten
from labelprobe.data.nesting import (
    LISTS,
    REPLY,
    Keys,
    Passage,
    content,
    content_key,
    is_chat,
    parsed,
    passages,
    turn_names,
    unfolded,
)
from labelprobe.data.task import cell_text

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
    turn = turns[at]
    if text == content(turn):
        return
    said = passages(turn) or [Passage((content_key(turn),), "")]
    shares = zip(said, spread([passage.text for passage in said], "\n", text), strict=True)
    changed = [(passage, share) for passage, share in shares if share != passage.text]
    for keys, group in groupby(changed, key=lambda change: change[0].keys):
        own = list(group)
        yield (at, *keys), _arguments(reduce(getitem, keys, turn), own) if own[0][0].inside else own[0][1]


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
    return json.dumps(arguments, **next((own for own in styles if json.dumps(before, **own) == written), styles[0]))


def _option(cell: Any, place: int, text: str) -> CellEdit:
    if isinstance(cell, str):
        options = edited(unwritten(cell), *_option(unwritten(cell), place, text))
        is_json = not re.match(r"[\s\[{]*'", cell)
        return (), json.dumps(options, ensure_ascii=cell.isascii()) if is_json else repr(options)
    if isinstance(cell, Mapping):
        return ("text", place) if "text" in cell else (list(cell)[place],), text
    return (place, "text") if isinstance(cell[place], Mapping) else (place,), text
