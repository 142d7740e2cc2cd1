"""A text cut into stretches for showing: its marker marked, and nothing in it invisible."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

AROUND, MOST_SPANS = 45, 3
NOTHING, SPACE = "∅", "␣"
# Python calls these printable, yet they leave no ink: a joiner, fillers, a blank and variation selectors.
BLANK = re.compile("[\u034f\u115f\u1160\u180b-\u180f\u2800\u3164\uffa0\ufe00-\ufe0f\U000e0100-\U000e01ef]")


class Stretch(NamedTuple):
    """`spelt` stands for what could not be seen. `faded` is out of the model's sight, and `read` where it answers."""

    text: str
    marked: bool = False
    spelt: bool = False
    faded: bool = False
    read: bool = False


def marked_text(text: str, spans: Iterable[Sequence[int]] = ()) -> list[Stretch]:
    """The text round its first few spans, or its two ends. A span of no width shows where something is missing."""
    places = sorted((start, end) for start, end in spans)
    edges = [edge for place in places[:MOST_SPANS] for edge in place] or [AROUND, len(text)]
    if len(text) <= 3 * AROUND:
        edges = [AROUND, 2 * AROUND]
    kept = sorted({at for edge in edges for at in range(max(0, edge - AROUND), min(len(text), edge + AROUND))})
    missing, letters, last = {start for start, end in places if start == end}, [], -1
    for at in (*kept, len(text)):
        if at > last + 1:
            letters.append(Stretch("…", any(start <= last < at < end for start, end in places), spelt=True))
        if at in missing:
            letters.append(Stretch(NOTHING, marked=True, spelt=True))
        if at < len(text):
            own = next((place for place in places if place[0] <= at < place[1]), None)
            shown = _space(text, at, own) if text[at] == " " else visible(text[at])
            letters.append(Stretch(shown, own is not None, shown != text[at]))
        last = at
    return joined(letters) or [Stretch("(empty)", spelt=True)]


def visible(letter: str) -> str:
    """The letter, or its escape if it cannot be seen."""
    return letter if letter.isprintable() and not BLANK.match(letter) else letter.encode("unicode_escape").decode()


def joined(stretches: Iterable[Stretch]) -> list[Stretch]:
    """Neighbours that look alike become one."""
    alike = groupby(stretches, lambda stretch: stretch._replace(text=""))
    return [look._replace(text="".join(stretch.text for stretch in group)) for look, group in alike]


def _space(text: str, at: int, span: tuple[int, int] | None) -> str:
    """One space between two words is left as it is, unless it is all of the marker."""
    between = text[max(0, at - 1) : at].strip() and text[at + 1 : at + 2].strip()
    return " " if between and span != (at, at + 1) else SPACE
