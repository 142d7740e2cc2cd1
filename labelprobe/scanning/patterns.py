"""PatternMarker: a marker that stands at a place in the text, such as a line, a slot, a prefix or an ending."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import pyarrow as pa
import pyarrow.compute as pc

from labelprobe.scanning.characters import PAIRS, is_alnum, is_unspaced
from labelprobe.scanning.markers import ABSENT, Choices, Marker, Side, Span

AT_START, AT_END = r"\A\s*?", r"(?=\s*\Z)"
FIRST_SPACE, FINAL_SPACE = r"\A\s+", r"(?<!\s)\s+\Z"
FINAL_PUNCTUATION = r" ?(?<![.!?…。！？])[.!?…。！？]++(?=\s*\Z)"
AT_ITS_SIDE = 0.8  # The share of a marker's rows that must have it at an edge, for that to be its place.
LONGEST_REPEAT = 60  # Characters by which a repeat may be longer than twice what it repeats.


@dataclass(frozen=True, eq=False, kw_only=True)
class PatternMarker(Marker):
    """`pattern` may have the groups "frame", which is what goes when the marker is removed, and "value" inside it.

    `occurrence` picks one match, as an index; otherwise all count. `variants` has a pattern for each form that varies.
    `frame` has the text before and after a value, `margins` the white space that parts the frame from the content,
    and `side` where to add it to a text. With `flush`, white space between the frame and the text's edge goes with it.
    `again` finds a frame that is written once more, next to a match.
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
    again: str = ""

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
        group, matches = self._groups[not frame], self._matches(text)
        spans = [match.span(group) for match in matches if match[group] is not None]
        if not self.again:
            return spans
        frames = [match.span(self._groups[0]) for match in matches]
        for span in frames[:]:
            for repeat in repeats(self.again, text, span):
                if not any(start < repeat.end("frame") and repeat.start("frame") < end for start, end in frames):
                    frames.append(repeat.span("frame"))
                    spans.append(repeat.span("frame" if frame else "value"))
        return sorted(spans)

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

    def served_filling(self, texts: Iterable[str]) -> str | None:
        """A pattern may list its values. A live system is free to put another between the same delimiters."""
        texts = list(texts)
        if (usual := super().served_filling(texts)) is not None or not all(self.frame):
            return usual
        before, after = map(re.escape, self.frame)
        pattern = at_side(rf"{before}(?P<value>(?:(?!{before}|{after}).)*){after}", self.side)
        return Marker.served_filling(PatternMarker(pattern=pattern), texts)


def at_side(pattern: str, side: Side) -> str:
    return {"start": rf"{AT_START}(?P<frame>{pattern})", "end": rf"(?P<frame>{pattern}){AT_END}"}.get(side, pattern)


def repeats(pattern: str, text: str, span: Span) -> Iterator[re.Match[str]]:
    """The matches that follow one another on either side of a span, with only white space between them."""
    if not pattern:
        return
    before, after = _neighbours(pattern)
    start, end = span
    reach = 2 * (end - start) + LONGEST_REPEAT
    while (match := before.search(text, max(start - reach, 0), start)) and match["frame"]:
        start = match.start()
        yield match
    while (match := after.match(text, end)) and match["frame"]:
        end = match.end()
        yield match


@lru_cache(maxsize=64)
def _neighbours(pattern: str) -> tuple[re.Pattern[str], re.Pattern[str]]:
    return re.compile(rf"{pattern}\s*\Z"), re.compile(rf"\s*{pattern}")


def at_an_edge(texts: Sequence[str], pattern: str) -> PatternMarker | None:
    """The pattern tied to the start or the end, if nearly all the texts that have it have it there."""
    anywhere = re.compile(pattern)
    has = [bool(anywhere.search(text)) for text in texts]
    sides: tuple[Side, ...] = ("end", "start")
    for side in sides:
        marker = PatternMarker(pattern=at_side(f"(?P<value>{pattern})", side), side=side)
        spans = [marker.spans(text) if own else [] for text, own in zip(texts, has, strict=True)]
        around = [(text[: own[0][0]], text[own[0][1] :]) for text, own in zip(texts, spans, strict=True) if own]
        if around and len(around) >= AT_ITS_SIDE * sum(has):
            others = [text for text, own in zip(texts, spans, strict=True) if not own]
            _, margins, flush = surroundings(around, others)
            return replace(marker, margins=margins, flush=flush)
    return None


def surroundings(around: Sequence[tuple[str, str]], others: Sequence[str]) -> tuple[Side, tuple[str, str], bool]:
    """A marker's side, margins and flush, from the text before and after it in some rows, and the rows without it."""
    first, last = (sum(not each[at].strip() for each in around) / len(around) for at in (0, 1))
    side: Side = "start" if first > max(AT_ITS_SIDE, last) else "end" if last > AT_ITS_SIDE else "inside"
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
    if not (before or after) and left[-1] == right[0] == " ":
        return left + right[1:]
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
