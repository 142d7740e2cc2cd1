"""The markers that do not stand at one place: spelling, letter case, an echoed answer, a column, a length."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, ClassVar

from labelprobe.scanning.characters import family, is_alnum, is_unspaced, whole_word
from labelprobe.scanning.markers import ABSENT, Choices, Marker, Span
from labelprobe.scanning.patterns import close_up, insert

MARKUP = frozenset("*_|\\{}[]<>~^`•§¶†‡※")


def is_prose_mark(character: str) -> bool:
    """Punctuation and signs that say something in running text, as in "we'll", "$5" or "C++"."""
    category = unicodedata.category(character)
    return character not in MARKUP and (category[0] == "P" or category == "Sc" or character in "+=°±×")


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
        own = family(text[at])
        return all(each in self.usual for each in text[start : max(end, at + 1)] if family(each) == own)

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


def name_pattern(name: str) -> str:
    """A name in any case and with any joints: "PlayMusic" is "play music" too. A short code must be as it is."""
    if len(name) < 3 and is_alnum(name):
        return whole_word(rf"(?<!\d[.,]){re.escape(name)}(?![.,]\d)", name, name)
    parts = re.split(r"[\s_-]+|(?<=[a-z])(?=[A-Z])", name)
    return whole_word("(?i:" + r"[\s_-]?".join(map(re.escape, parts)) + ")", name, name)


@dataclass(frozen=True, eq=False, kw_only=True)
class EchoMarker(Marker):
    """The answer's own words. `names` has each class's spellings; without them, the answers are the row's options.

    `usual` counts the mentions that every row has, as in a list of the classes. Removal takes out every answer,
    since a live input does not say which is right. With `keeps_list`, names that are listed together are no part of it.
    """

    names: tuple[tuple[str, ...], ...] = ()
    usual: tuple[int, ...] = ()
    keeps_list: bool = False
    in_content: bool = True

    @cached_property
    def _search(self) -> tuple[re.Pattern[str], list[int]]:
        spellings = [(name.strip(), own) for own, names in enumerate(self.names) for name in names if name.strip()]
        spellings.sort(key=lambda pair: -len(pair[0]))
        starts = re.escape("".join({case(name[0])[0] for name, _ in spellings for case in (str.lower, str.upper, str)}))
        either = "|".join(f"({name_pattern(name)})" for name, _ in spellings)
        return re.compile(f"(?=[{starts}])(?:{either})" if spellings else "(?!)"), [own for _, own in spellings]

    def mentions(self, text: str, choices: Choices = ()) -> list[tuple[Span, int]]:
        if not self.names:
            return _option_mentions(text, choices)
        regex, owners = self._search
        return [(match.span(), owners[(match.lastindex or 1) - 1]) for match in regex.finditer(text)]

    def _unlisted(self, text: str, choices: Choices) -> list[tuple[Span, int]]:
        """The mentions but for the closest run that names each class of the list once."""
        mentions, listed = self.mentions(text, choices), [own for own, count in enumerate(self.usual) if count]
        if not self.keeps_list:
            return mentions
        runs = [mentions[at : at + len(listed)] for at in range(len(mentions))]
        lists = [run for run in runs if sorted(own for _, own in run) == listed]
        closest = min(lists, key=lambda run: run[-1][0][1] - run[0][0][0], default=[])
        return [mention for mention in mentions if mention not in closest]

    def shown(self, text: str, choices: Choices = ()) -> int | None:
        if not (mentions := self.mentions(text, choices)):
            return None
        counts = Counter(own for _, own in mentions)
        counts.subtract(dict(enumerate(self.usual)))
        (first, most), (_, second), *_ = [*counts.most_common(2), (0, 0)]
        return first if most > max(second, 0) else None

    def value(self, text: str, choices: Choices = ()) -> str | None:
        own = self.shown(text, choices)
        return None if own is None else self.names[own][0] if self.names else choices[own]

    def spans(self, text: str, choices: Choices = (), *, frame: bool = True) -> list[Span]:
        own = self.shown(text, choices)
        return [span for span, whose in self._unlisted(text, choices) if whose == own]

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
        return super().others(target) if self.names else [at for at, own in enumerate(choices) if own and at != target]


def _option_mentions(text: str, choices: Choices) -> list[tuple[Span, int]]:
    """Longer options first, so that "red wine" is no mention of "wine". A pattern for each row would be slow."""
    lower, found = _lowered(text), list[tuple[Span, int]]()
    for own, option in sorted(enumerate(choices), key=lambda pair: -len(pair[1])):
        option, end = _lowered(option.strip()), 0
        while option and (start := lower.find(option, end)) >= 0:
            end = start + len(option)
            inside = (is_alnum(option) and is_alnum(lower[start - 1 : start])) or (
                is_alnum(option[-1]) and is_alnum(lower[end : end + 1])
            )
            if not inside and not any(start < stop and begin < end for (begin, stop), _ in found):
                found.append(((start, end), own))
    return sorted(found)


@lru_cache(maxsize=64)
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
