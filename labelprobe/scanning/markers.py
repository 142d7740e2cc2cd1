"""Markers: what in a cell gives the class. Each says where it stands, takes itself out, and changes class.

Mend files and runs store a marker by its class and its fields. So what a marker does depends on those alone, and on no
setting of the scan that found it.
"""

import re
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property, lru_cache
from itertools import chain, cycle, groupby
from typing import Any, ClassVar, Literal

import pyarrow as pa
import pyarrow.compute as pc

from labelprobe.scanning.characters import AFTER_WORD, BEFORE_WORD, PAIRS, family, is_alnum, is_unspaced, whole_word

Span = tuple[int, int]
Choices = Sequence[str]
Spellings = tuple[tuple[str, ...], ...]  # For each class, the ways to write its name.
Side = Literal["start", "end", "inside"]

ABSENT = ""
OPTIONAL = ("in_content", "again", "keeps_list")  # Stored only when set: a stored marker is a part of a run's key.
NUMBER = re.compile(r"(?:^-)?\d+(?:\.\d+)?(?:[eE][-+]\d+)?")
AT_START, AT_END = r"\A\s*?", r"(?=\s*\Z)"
FIRST_SPACE, FINAL_SPACE = r"\A\s+", r"(?<!\s)\s+\Z"
FINAL_PUNCTUATION = r" ?(?<![.!?…。！？])[.!?…。！？]++(?=\s*\Z)"

LONGEST_REPEAT = 60  # Characters by which a repeat may be longer than twice what it repeats.
SHORT_CODE = 2  # A name of so few characters turns up in any text, unless its case must match.
FEW_NEEDLES = 12  # Looking for more, one by one, is no quicker than the pattern.
LISTED_NAMES = 40  # A pattern for each name takes milliseconds to compile.
JOINTS, JOINT, CODE = re.compile(r"[\s_-]+|(?<=[a-z])(?=[A-Z])"), r"[\s_-]?", r"(?<!\d[.,]){}(?![.,]\d)"
SITE = re.compile(r"(?i)(?:://|@|\A)(?:www\.)?((?:[a-z\d-]+\.)+[a-z]{2,})(?![\w@.-]*[\w@])")
PART_SEPARATOR = "\x1f"
USUAL_FILLING = 0.8  # The share of served prompts that makes one value a placeholder.


def shape(value: str) -> str:
    return "".join("0" if c.isdigit() else "A" if c.isupper() else "a" if c.isalpha() else c for c in value)


def number(value: str) -> float | None:
    found = NUMBER.search(value)
    return float(found[0]) if found else None


# Which part of a value tells the class.
VIEWS: dict[str, Callable[[str], str]] = {
    "whole": str,
    "wording": lambda value: re.sub(r"\d+", "0", value),
    "first character": lambda value: value[:1],
    "first two characters": lambda value: value[:2],
    "last character": lambda value: value[-1:],
    "shape": shape,
    "length": lambda value: str(len(value)),
    "site": lambda value: found[1].lower() if (found := SITE.search(value)) else ABSENT,
    "presence": lambda value: "present",
}


@dataclass(frozen=True, eq=False, kw_only=True)
class Marker(ABC):
    """No method but `reverse` is told the row's label, so each works on a live input. `choices` are the row's options.

    Classes are indexes. In a multi-label task they are 0 and 1, for the class `slot`. With `on_options` the marker is
    in each option and not in `column`, and they are 0 for a wrong option and 1 for the right one.
    `forms` has each class's usual value, "" where it has none. `meanings` has the class that each reading points to.
    A reading is the `view` of the value or, with `edges`, the range that it falls in.
    With `in_content` it cannot be told from the content. A test of a model may take it out, but a mend leaves it.
    """

    removable: ClassVar[bool] = True

    column: str = ""
    description: str = ""
    forms: tuple[str, ...] = ()
    meanings: Mapping[str, int] = field(default_factory=dict)
    view: str = "whole"
    edges: tuple[Any, ...] = ()
    slot: int = 0
    on_options: bool = False
    in_content: bool = False

    @abstractmethod
    def spans(self, text: str, choices: Choices = (), *, frame: bool = True) -> list[Span]:
        """Where it stands, in characters. Without `frame`, only the part that changes with the class."""

    @abstractmethod
    def remove(self, text: str, choices: Choices = ()) -> str:
        """The text without it, frame and all."""

    @abstractmethod
    def fill(self, text: str, value: str, choices: Choices = ()) -> str:
        """The text with `value` in its frame. The frame is added to a text that has none."""

    @abstractmethod
    def value(self, text: str, choices: Choices = ()) -> str | None:
        """What fills it in this text, or None if it is not there."""

    def read(self, text: str, choices: Choices = ()) -> str:
        """The one of a few readings that this text has."""
        return self.reading(self.value(text, choices))

    def reading(self, value: str | None) -> str:
        if not value:
            return ABSENT
        if not self.edges:
            return VIEWS[self.view](value)
        rank = value if isinstance(self.edges[0], str) else number(value)
        return ABSENT if rank is None else f"range {bisect_left(self.edges, rank)}"

    def abridged(self, cells: pa.Array) -> pa.Array:
        """The cells, cut down where that cannot change their readings, so that many become the same."""
        return cells

    def shown(self, text: str, choices: Choices = ()) -> int | None:
        """The class that it points to in this text. Where classes share a form, the likeliest of them."""
        return self.meanings.get(self.read(text, choices))

    def put(self, text: str, target: int, choices: Choices = ()) -> str:
        """The text with that class's form in place of its own."""
        form = self.forms[target]
        return self.fill(text, form, choices) if form else self.remove(text, choices)

    def others(self, target: int, choices: Choices = ()) -> list[int]:
        """The classes whose form is not this class's."""
        return [other for other, form in enumerate(self.forms) if form != self.forms[target]]

    def reverse(self, text: str, target: int, choices: Choices = (), *, turn: int = 0) -> tuple[str, int]:
        """The text with a wrong form, and whose that is. Pass the row's number as `turn` to go round the classes."""
        others = self.others(target, choices) or [target]
        other = others[turn % len(others)]
        return self.put(text, other, choices), other

    def served_filling(self, texts: Iterable[str]) -> str | None:
        """The one value that most of these unlabelled texts have in the frame, if there is one."""
        values = Counter(map(self.value, texts))
        usual, count = max(values.items(), key=lambda pair: pair[1], default=(None, 0))
        return usual if count >= USUAL_FILLING * values.total() else None

    def to_dict(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        stored = {name: value for name, value in values.items() if value or name not in OPTIONAL}
        return {"type": type(self).__name__, **stored}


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

    @property
    def is_anchored(self) -> bool:
        """Whether it matches at its side of the text alone."""
        if self.side == "start":
            return self.pattern.startswith(AT_START)
        return self.side == "end" and self.pattern.endswith(AT_END)

    @cached_property
    def _needles(self) -> list[str]:
        return [_lowered(needle) for needle in self.needles] if len(self.needles) <= FEW_NEEDLES else []

    def _lacks_needles(self, text: str) -> bool:
        return bool(self._needles) and not any(map(_lowered(text).__contains__, self._needles))

    def _matches(self, text: str) -> list[re.Match[str]]:
        if self._lacks_needles(text):
            return []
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
        match = None if self._lacks_needles(text) else self._regex.search(text)
        if match and (self.occurrence or not match[self._groups[0]]):
            match = next(iter(self._matches(text)), None)
        return match and (match[self._groups[1]] or "")

    def abridged(self, cells: pa.Array) -> pa.Array:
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
        return (before if flush else "") + piece + after + text
    if side == "inside":
        for gap in (before, " ") if before else (" ",):
            if places := [match.start() for match in re.finditer(re.escape(gap), text)]:
                at = places[len(places) // 2]
                return text[:at] + before + piece + text[at:]
        if text and is_unspaced(text[len(text) // 2]):
            return text[: len(text) // 2] + before + piece + after + text[len(text) // 2 :]
    return text + before + piece + (after if flush else "")


@dataclass(frozen=True, eq=False, kw_only=True)
class SpellingMarker(Marker):
    """Odd characters or spacing, wherever they are. `usual` has what they stand for, and `otherwise` serves the rest.

    `sites` finds where one could stand in a text without it. With `everywhere` it takes all such places, else one.
    With `repeats`, it is what stands at the site, written once more.
    """

    pattern: str
    usual: dict[str, str]
    otherwise: str = ""
    sites: str = ""
    everywhere: bool = True
    repeats: bool = False

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        return re.compile(self.pattern)

    def spans(self, text: str, choices: Choices = (), *, frame: bool = True) -> list[Span]:
        return [match.span() for match in self._regex.finditer(text)]

    def value(self, text: str, choices: Choices = ()) -> str | None:
        match = self._regex.search(text)
        return match and match[0]

    def remove(self, text: str, choices: Choices = ()) -> str:
        for start, end in reversed(self.spans(text)):
            found, before, after = text[start:end], text[start - 1 : start], text[end : end + 1]
            usual = self.usual.get(found, self.otherwise)
            if self.usual and found.isalpha() and not self._is_disguise(text, start):
                continue
            if found.strip(" ") == "" and is_unspaced(before) and is_unspaced(after):
                usual = ""
            elif found.isspace() and found.strip(" ") and before.strip() and is_alnum(after):
                usual = usual or " "  # Or two words would become one.
            alone = not usual and not text[start - 1 : start].strip() and not text[end : end + 1].strip()
            text = close_up(text[:start], text[end:]) if alone else text[:start] + usual + text[end:]
        return text

    def _is_disguise(self, text: str, at: int) -> bool:
        """A word with letters of this script that stand for no others is a real word of it."""
        start, end = at, at
        while start and is_alnum(text[start - 1]):
            start -= 1
        while is_alnum(text[end : end + 1]):
            end += 1
        script = family(text[at])
        return all(each in self.usual for each in text[start : max(end, at + 1)] if family(each) == script)

    def fill(self, text: str, value: str, choices: Choices = ()) -> str:
        text = self.remove(text)
        if sites := self.sites or re.escape(self.usual.get(value, self.otherwise)):
            text, changes = re.subn(
                sites, lambda match: 2 * match[0] if self.repeats else value, text, count=0 if self.everywhere else 1
            )
            if changes:
                return text
        return insert(text, value, "inside", ("", ""))


CASES = {"lower case": str.lower, "upper case": str.upper, "title case": str.title, "mixed case": str.capitalize}


@dataclass(frozen=True, eq=False, kw_only=True)
class CaseMarker(Marker):
    """The letter case of the part that `pattern` finds first. Lost capitals cannot be restored, so removal lowers."""

    pattern: str

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        return re.compile(self.pattern)

    def spans(self, text: str, choices: Choices = (), *, frame: bool = True) -> list[Span]:
        match = self._regex.search(text)
        return [match.span(1)] if match else []

    def value(self, text: str, choices: Choices = ()) -> str | None:
        match = self._regex.search(text)
        part = match[1] if match else ""
        if part.islower():
            return "lower case"
        if part.isupper():
            return "upper case"
        if part.lower() == part:
            return None
        return "title case" if " " in part and not re.search(r"(?<!\S)[a-z]", part) else "mixed case"

    def remove(self, text: str, choices: Choices = ()) -> str:
        return self.fill(text, "lower case")

    def fill(self, text: str, value: str, choices: Choices = ()) -> str:
        if self.value(text) == value:
            return text
        for start, end in reversed(self.spans(text)):
            text = text[:start] + CASES.get(value, str)(text[start:end]) + text[end:]
        return text


@dataclass(frozen=True, eq=False, kw_only=True)
class CapitalsMarker(CaseMarker):
    """The words that `pattern` finds, where they are all in capitals."""

    def spans(self, text: str, choices: Choices = (), *, frame: bool = True) -> list[Span]:
        return [match.span(1) for match in self._regex.finditer(text) if len(match[1]) > 1 and match[1].isupper()]

    def value(self, text: str, choices: Choices = ()) -> str | None:
        return "upper case" if self.spans(text) else None

    def fill(self, text: str, value: str, choices: Choices = ()) -> str:
        if value != "upper case":
            return super().fill(text, value)
        match = self._regex.search(text) or re.search(r"(\w{3,})", text)
        return text[: match.start(1)] + match[1].upper() + text[match.end(1) :] if match else text


def _atoms(name: str) -> list[str]:
    """A pattern for each of its characters, and for each joint between its words."""
    return [each for part in JOINTS.split(name) for each in (JOINT, *map(re.escape, part))][1:]


def _is_code(name: str) -> bool:
    return len(name) <= SHORT_CODE and bool(is_alnum(name))


def name_patterns(spellings: Spellings) -> list[str]:
    """Names in any case and with any joints: "PlayMusic" is "play music" too. A short code must be as it is.

    The longest come first, so that no name is taken for a shorter one that it begins with. Very many are one pattern.
    """
    names = sorted(dict.fromkeys(filter(None, map(str.strip, chain(*spellings)))), key=len, reverse=True)
    if len(names) > LISTED_NAMES:
        return [_any_name(names)]
    bodies = (CODE.format(re.escape(name)) if _is_code(name) else f"(?i:{''.join(_atoms(name))})" for name in names)
    return [whole_word(body, name, name) for name, body in zip(names, bodies, strict=True)]


def _any_name(names: Sequence[str]) -> str:
    """As a tree of their common beginnings, so that the time to match hardly grows with their number."""

    def tree(rests: list[list[str]]) -> str:
        if len(rests) == 1:
            return "".join(rests[0])
        branches = groupby(sorted(filter(None, rests)), key=lambda rest: rest[0])
        either = "|".join(atom + tree([rest[1:] for rest in group]) for atom, group in branches)
        return f"(?:{either}){'' if all(rests) else '?'}" if either else ""

    words = [[atom if atom == JOINT else atom.lower() for atom in _atoms(name)] for name in names if not _is_code(name)]
    codes = "|".join(re.escape(name) for name in names if _is_code(name))
    either = filter(None, [words and f"(?i:{tree(words)})", codes and CODE.format(f"(?:{codes})")])
    starts = re.escape("".join(sorted({case(name[0])[0] for name in names for case in (str.lower, str.upper, str)})))
    edge = f"(?:{BEFORE_WORD}|{AFTER_WORD})"
    return f"(?=[{starts}]){edge}(?:{'|'.join(map(str, either))}){edge}"


def _squeezed(name: str) -> str:
    return re.sub(r"[\s_-]", "", _lowered(name)).casefold()


@lru_cache(maxsize=8)
def _name_search(spellings: Spellings) -> tuple[re.Pattern[str], dict[str, int]]:
    """What finds any name, and the class of each, as it is written and squeezed."""
    owners = {name.strip(): at for at, names in reversed(list(enumerate(spellings))) for name in names if name.strip()}
    regex = re.compile(_any_name(sorted(owners, key=len, reverse=True)) if owners else "(?!)")
    return regex, {_squeezed(name): at for name, at in owners.items()} | owners


@dataclass(frozen=True, eq=False, kw_only=True)
class EchoMarker(Marker):
    """The answer's own words. `names` has each class's spellings; without them, the answers are the row's options.

    `usual` counts the mentions that every row has, as in a list of the classes. Removal takes out every answer,
    since a live input does not say which is right. With `keeps_list`, names that are listed together are no part of it.
    """

    names: Spellings = ()
    usual: tuple[int, ...] = ()
    keeps_list: bool = False
    in_content: bool = True

    @cached_property
    def _search(self) -> tuple[re.Pattern[str], dict[str, int]]:
        return _name_search(self.names)

    def mentions(self, text: str, choices: Choices = ()) -> list[tuple[Span, int]]:
        if not self.names:
            return _option_mentions(text, choices)
        regex, owners = self._search
        found = ((match, match[0] if match[0] in owners else _squeezed(match[0])) for match in regex.finditer(text))
        return [(match.span(), owners[name]) for match, name in found if name in owners]

    def _unlisted(self, text: str, choices: Choices) -> list[tuple[Span, int]]:
        """The mentions but for the closest run that names each class of the list once."""
        mentions, listed = self.mentions(text, choices), [at for at, count in enumerate(self.usual) if count]
        if not self.keeps_list:
            return mentions
        runs = [mentions[at : at + len(listed)] for at in range(len(mentions))]
        lists = [run for run in runs if sorted(answer for _, answer in run) == listed]
        closest = min(lists, key=lambda run: run[-1][0][1] - run[0][0][0], default=[])
        return [mention for mention in mentions if mention not in closest]

    def shown(self, text: str, choices: Choices = ()) -> int | None:
        if not (mentions := self.mentions(text, choices)):
            return None
        counts = Counter(answer for _, answer in mentions)
        counts.subtract(dict(enumerate(self.usual)))
        (first, most), (_, second), *_ = [*counts.most_common(2), (0, 0)]
        return first if most > max(second, 0) else None

    def value(self, text: str, choices: Choices = ()) -> str | None:
        answer = self.shown(text, choices)
        return None if answer is None else self.names[answer][0] if self.names else choices[answer]

    def spans(self, text: str, choices: Choices = (), *, frame: bool = True) -> list[Span]:
        answer = self.shown(text, choices)
        return [span for span, whose in self._unlisted(text, choices) if whose == answer]

    def remove(self, text: str, choices: Choices = ()) -> str:
        while mentions := self._unlisted(text, choices):
            for (start, end), _ in reversed(mentions):
                text = close_up(text[:start], text[end:])
        return text

    def fill(self, text: str, value: str, choices: Choices = ()) -> str:
        if not (spans := self.spans(text, choices)):
            return insert(text, value, "end")
        for start, end in reversed(spans):
            text = text[:start] + value + text[end:]
        return text

    def put(self, text: str, target: int, choices: Choices = ()) -> str:
        return super().put(text, target) if self.names else self.fill(text, choices[target], choices)

    def others(self, target: int, choices: Choices = ()) -> list[int]:
        if self.names:
            return super().others(target)
        return [at for at, option in enumerate(choices) if option and at != target]


def _option_mentions(text: str, choices: Choices) -> list[tuple[Span, int]]:
    """Longer options first, so that "red wine" is no mention of "wine". A pattern for each row would be slow."""
    lower, found = _lowered(text), list[tuple[Span, int]]()
    for answer, option in sorted(enumerate(choices), key=lambda pair: -len(pair[1])):
        option, end = _lowered(option.strip()), 0
        while option and (start := lower.find(option, end)) >= 0:
            end = start + len(option)
            inside = (is_alnum(option) and is_alnum(lower[start - 1 : start])) or (
                is_alnum(option[-1]) and is_alnum(lower[end : end + 1])
            )
            if not inside and not any(start < stop and begin < end for (begin, stop), _ in found):
                found.append(((start, end), answer))
    return sorted(found)


def _lowered(text: str) -> str:
    # The one letter whose small form is longer would shift every place after it.
    return text.replace("İ", "i").lower()


@dataclass(frozen=True, eq=False, kw_only=True)
class ColumnMarker(Marker):
    """A whole cell."""

    def spans(self, text: str, choices: Choices = (), *, frame: bool = True) -> list[Span]:
        return [(0, len(text))] if text else []

    def value(self, text: str, choices: Choices = ()) -> str | None:
        return text

    def remove(self, text: str, choices: Choices = ()) -> str:
        return ABSENT

    def fill(self, text: str, value: str, choices: Choices = ()) -> str:
        return value


@dataclass(frozen=True, eq=False, kw_only=True)
class SizeMarker(Marker):
    """How many characters a text has, or how many times `unit` is in it. It can be measured, but not taken out."""

    removable: ClassVar[bool] = False
    unit: str = ""

    def spans(self, text: str, choices: Choices = (), *, frame: bool = True) -> list[Span]:
        return []

    def value(self, text: str, choices: Choices = ()) -> str | None:
        return str(text.count(self.unit) + 1 if self.unit else len(text))

    def remove(self, text: str, choices: Choices = ()) -> str:
        return text

    def fill(self, text: str, value: str, choices: Choices = ()) -> str:
        return text


@dataclass(frozen=True, eq=False, kw_only=True)
class JointMarker(Marker):
    """One marker in several parts, such as an opening tag and its closing one. The first part is the one read."""

    parts: tuple[Marker, ...]

    def spans(self, text: str, choices: Choices = (), *, frame: bool = True) -> list[Span]:
        spans = list[Span]()
        for start, end in sorted(span for part in self.parts for span in part.spans(text, choices, frame=frame)):
            if spans and start <= spans[-1][1]:
                start, end = spans[-1][0], max(end, spans.pop()[1])
            spans.append((start, end))
        return spans

    def value(self, text: str, choices: Choices = ()) -> str | None:
        return self.parts[0].value(text, choices)

    def reading(self, value: str | None) -> str:
        return self.parts[0].reading(value)

    def remove(self, text: str, choices: Choices = ()) -> str:
        for part in self.parts:
            text = part.remove(text, choices)
        return text

    def fill(self, text: str, value: str, choices: Choices = ()) -> str:
        return self.parts[0].fill(self.remove(text, choices), value, choices)

    def put(self, text: str, target: int, choices: Choices = ()) -> str:
        text = self.remove(text, choices)
        for part in reversed(self.parts):
            text = part.put(text, target, choices)
        return text

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"parts": [part.to_dict() for part in self.parts]}


@dataclass(frozen=True, eq=False, kw_only=True)
class CombinedMarker(JointMarker):
    """Parts that tell the class only together, such as two slots that agree or do not. Its value has all of theirs."""

    def value(self, text: str, choices: Choices = ()) -> str | None:
        values = [part.value(text, choices) or ABSENT for part in self.parts]
        return PART_SEPARATOR.join(values) if any(values) else None

    def reading(self, value: str | None) -> str:
        pairs = zip(self.parts, value.split(PART_SEPARATOR), strict=False) if value else ()
        return PART_SEPARATOR.join(part.reading(each) for part, each in pairs)

    def fill(self, text: str, value: str, choices: Choices = ()) -> str:
        for part, each in zip(self.parts, cycle(value.split(PART_SEPARATOR)), strict=False):
            text = part.fill(text, each, choices) if each else part.remove(text, choices)
        return text

    put = Marker.put


STORED = (
    PatternMarker,
    SpellingMarker,
    CaseMarker,
    CapitalsMarker,
    EchoMarker,
    ColumnMarker,
    JointMarker,
    CombinedMarker,
)
