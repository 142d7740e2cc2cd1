"""PatternMarker: a marker that stands at a place in the text, such as a line, a slot, a prefix or an ending."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from labelprobe.scanning.characters import PAIRS, is_alnum, is_unspaced
from labelprobe.scanning.markers import ABSENT, Choices, Marker, Side, Span


@dataclass(frozen=True, eq=False, kw_only=True)
class PatternMarker(Marker):
    """`pattern` may have the groups "frame", which is what goes when the marker is removed, and "value" inside it.

    `occurrence` picks one match, as an index; otherwise all count. `variants` has a pattern for each form that varies.
    `frame` has the text before and after a value, `margins` the white space that parts the frame from the content,
    and `side` where to add it to a text. With `flush`, white space between the frame and the text's edge goes with it.
    Two hints speed the reading of many rows: every match holds one of the `needles`, in some case, and lies within
    `reach` characters of its side.
    """

    pattern: str
    occurrence: int | None = None
    variants: tuple[str, ...] = ()
    frame: tuple[str, str] = ("", "")
    margins: tuple[str, str] = ("", "")
    side: Side = "end"
    flush: bool = False
    needles: tuple[str, ...] = ()
    reach: int = 0

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        return re.compile(self.pattern)

    @cached_property
    def _variants(self) -> re.Pattern[str]:
        return re.compile("|".join(f"({variant})" for variant in self.variants))

    @cached_property
    def _groups(self) -> tuple[int, int]:
        named = self._regex.groupindex
        return named.get("frame", 0), named.get("value", min(self._regex.groups, 1))

    def _matches(self, text: str) -> list[re.Match[str]]:
        found = [match for match in self._regex.finditer(text) if match[self._groups[0]]]
        return found if self.occurrence is None else found[self.occurrence :][:1]

    def spans(self, text: str, choices: Choices = (), *, frame: bool = True) -> list[Span]:
        group = self._groups[not frame]
        return [match.span(group) for match in self._matches(text) if match[group] is not None]

    def value(self, text: str, choices: Choices = ()) -> str | None:
        match = self._regex.search(text)
        if match and (self.occurrence or not match[self._groups[0]]):
            match = next(iter(self._matches(text)), None)
        return match and (match[self._groups[1]] or "")

    def gist(self, cells: pa.Array) -> pa.Array:
        if self.reach:
            return pc.utf8_slice_codeunits(cells, *((0, self.reach) if self.side == "start" else (-self.reach,)))
        if not self.needles:
            return cells
        either = "|".join("".join(f"\\x{{{ord(each):x}}}" for each in needle) for needle in self.needles)
        return pc.if_else(pc.match_substring_regex(cells, either, ignore_case=True), cells, "")

    def reading(self, value: str | None) -> str:
        if value and self.variants:
            match = self._variants.fullmatch(value)
            return f"form {match.lastindex}" if match else ABSENT
        return super().reading(value)

    def remove(self, text: str, choices: Choices = ()) -> str:
        for start, end in reversed(self.spans(text)):
            text = close_up(text[:start], text[end:], self.margins, self.flush)
        return text

    def fill(self, text: str, value: str, choices: Choices = ()) -> str:
        if spans := self.spans(text, frame=False):
            for start, end in reversed(spans):
                text = text[:start] + value + text[end:]
            return text
        return insert(text, value.join(self.frame), self.side, self.margins, self.flush)


def surroundings(around: Sequence[tuple[str, str]], others: Sequence[str]) -> tuple[Side, tuple[str, str], bool]:
    """A marker's side, margins and flush, from the text before and after it in some rows, and the rows without it."""
    first, last = (sum(not each[at].strip() for each in around) / len(around) for at in (0, 1))
    side: Side = "start" if first > max(0.8, last) else "end" if last > 0.8 else "inside"
    inner = [each for each in around if all(each)] if side == "inside" else []
    gaps = Counter(
        (head[len(head.rstrip()) :], tail[: len(tail) - len(tail.lstrip())]) for head, tail in inner or around
    )
    margins = gaps.most_common(1)[0][0]
    alike = sum(text.startswith(margins[0]) if side == "start" else text.endswith(margins[1]) for text in others)
    return side, margins, side != "inside" and 2 * alike < len(others)


def close_up(head: str, tail: str, margins: tuple[str, str] = (" ", " "), flush: bool = False) -> str:
    """Join what stood on either side of a marker, with the white space that there would be without it."""
    before = margins[0] if head.endswith(margins[0]) else head[len(head.rstrip()) :]
    after = margins[1] if tail.startswith(margins[1]) else tail[: len(tail) - len(tail.lstrip())]
    left, right = head.removesuffix(before), tail.removeprefix(after)
    if not tail.strip():
        return left + (right if flush else tail)
    if not head.strip():
        return (left if flush else head) + right
    if before and after:
        needless = before == after == " " and is_unspaced(left[-1]) and is_unspaced(right[0])
        return left + ("" if needless else max(after, before, key=lambda gap: gap.count("\n"))) + right
    if before:
        return (head if is_alnum(right) and not is_unspaced(left[-1]) else left) + right
    return left + (right if left[-1] in PAIRS or left[-1].isspace() or is_unspaced(left[-1]) else tail)


def insert(text: str, piece: str, side: Side, margins: tuple[str, str] = (" ", " "), flush: bool = False) -> str:
    before, after = margins
    if side == "start":
        return before * flush + piece + after + text
    if side == "inside":
        for gap in (before, " ") if before else (" ",):
            if places := [match.start() for match in re.finditer(re.escape(gap), text)]:
                at = places[len(places) // 2]
                return text[:at] + before + piece + text[at:]
        if text and is_unspaced(text[len(text) // 2]):
            return text[: len(text) // 2] + before + piece + after + text[len(text) // 2 :]
    return text + before + piece + after * flush
