"""Form: white space, letter case, spacing, length, and characters that are out of the ordinary."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice

import numpy as np
import pandas as pd
import pyarrow as pa

from labelprobe.scanning.candidates import Candidate, Finder, Part, best_view, by_ranges, by_views, encode
from labelprobe.scanning.characters import (
    LETTER,
    PUNCTUATION,
    UNSPACED,
    family,
    first_few,
    is_alnum,
    is_prose_mark,
    name_of,
    quoted,
)
from labelprobe.scanning.evidence import Associations, Labels, associations
from labelprobe.scanning.induction import at_an_edge
from labelprobe.scanning.markers import (
    FINAL_PUNCTUATION,
    FINAL_SPACE,
    FIRST_SPACE,
    CapitalsMarker,
    CaseMarker,
    Marker,
    PatternMarker,
    SizeMarker,
    SpellingMarker,
)
from labelprobe.scanning.separation import Separation
from labelprobe.scanning.tokens import Tokens, presence

NO_CASE = re.compile(r"[^\W\d_\x00-\u058f\u1e00-\u1fff\uff00-\uffef]{2}")
WHOLE_TEXT = r"(?s)(.+)"
REACH = 8  # Characters at an edge of a text that are read for its white space or its final punctuation.
MODIFIER = r"[\ufe0f\u200d\U0001f3fb-\U0001f3ff]"  # What colours an emoji, or joins it to the next.
# Words of Unicode's names. Two marks whose names hold a word of the same group do the same job.
SAME_JOB = (
    ("QUOTATION", "APOSTROPHE", "PRIME", "GRAVE ACCENT", "ACUTE ACCENT"),
    ("DASH", "HYPHEN", "MINUS"),
    ("FULL STOP",),
    ("COMMA",),
)


def _plain(character: str) -> str:
    """A wide or styled character as it is usually written. A symbol such as "™" is no way of writing letters."""
    return character if family(character) == "symbols" else unicodedata.normalize("NFKC", character)


def _is_like(character: str, other: str) -> bool:
    """Whether `other`, which may be nothing, can stand for the character without saying something else."""
    if not other:
        return True
    if character.isalnum() or character.isspace():
        return other.isalpha() if character.isalnum() else other.isspace()
    if _plain(other) == character or (other == " " and not is_prose_mark(character)):
        return True
    names = unicodedata.name(character, ""), unicodedata.name(other, "")
    return any(all(any(word in name for word in job) for name in names) for job in SAME_JOB)


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), dtype=np.uint32)


def _between(codes: np.ndarray, before: str, after: str, barred: list[str]) -> Counter[str]:
    """How often each character, or "", stands between these two. In them, a barred character matches any."""
    found = Counter[str]()
    for gap in (1, 0):
        offsets = (*range(-len(before), 0), *range(gap, gap + len(after)))
        fixed = [(at, ord(each)) for at, each in zip(offsets, before + after, strict=True) if each not in barred]
        places = np.flatnonzero(codes == fixed[0][1]) - fixed[0][0] if fixed else np.arange(0)
        places = places[(places >= len(before)) & (places + gap + len(after) <= len(codes))]
        for offset, code in fixed[1:]:
            places = places[codes[places + offset] == code]
        between, counts = np.unique(codes[places], return_counts=True)
        found.update(dict(zip(map(chr, between), counts.tolist(), strict=True)) if gap else {"": len(places)})
    return Counter({each: count for each, count in found.items() if count and each not in ("\0", *barred)})


def _spacing(description: str, pattern: str, usual: str, sites: str) -> SpellingMarker:
    return SpellingMarker(description=description, pattern=pattern, usual={}, otherwise=usual, sites=sites)


EDGE_SPACES = (
    PatternMarker(description="white space at the end", pattern=FINAL_SPACE, side="end", reach=REACH),
    PatternMarker(description="white space at the start", pattern=FIRST_SPACE, side="start", reach=REACH),
)
LINE_END_SPACE = _spacing("white space at the end of a line", r"[ \t](?<![ \t].)[ \t]*+(?=\r?\n)", "", r"(?=\r?\n)")
SPACE_AFTER = _spacing(
    "the space after punctuation", r" (?<=[,;，。；、] )(?:(?<!\d, )|(?! *\d)) *(?=\S)", "", r"(?<=[,;，。；、])(?=\S)"
)
PROPERTIES: tuple[Marker, ...] = (
    *EDGE_SPACES,
    PatternMarker(description="the final punctuation", pattern=FINAL_PUNCTUATION, side="end", reach=REACH),
    CaseMarker(description="the letter case", pattern=WHOLE_TEXT),
    CaseMarker(description="the case of the first letter", pattern=r"\A[\W\d_]*([^\W\d_])"),
    CapitalsMarker(description="a word in capitals", pattern=r"\b([^\W\d_a-z]{2,})\b", in_content=True),
    _spacing("repeated spaces", r"  (?<=\S  ) *(?=\S)", " ", r"(?<=\S) (?=\S)"),
    _spacing("blank lines", r"[\r\n](?<=\S[\r\n])(?:(?<=\r)\n|(?<=\n))(?:\r?\n)+(?=\S)", "\n", r"(?<=\S)\n(?=\S)"),
    _spacing("indented lines", r"[ \t](?<=\n.)[ \t]*", "", r"(?<=\n)"),
    LINE_END_SPACE,
    _spacing(
        "a space before punctuation",
        r" (?<!  ) *+(?=[,.;:!?](?!\w)|[，。；：！？])",
        "",
        r"(?<=\w)(?=[,.;:!?，。；：！？])",
    ),
    SPACE_AFTER,
    _spacing(
        "spaces between characters", f" (?<=[{UNSPACED}] )(?=[{UNSPACED}])", "", f"(?<=[{UNSPACED}])(?=[{UNSPACED}])"
    ),
    SpellingMarker(
        description="a word written twice",
        pattern=r"\b([^\W\d]+) (?=\1\b)",
        usual={},
        sites=r"\b[^\W\d]+ ",
        everywhere=False,
        repeats=True,
        in_content=True,
    ),
    SizeMarker(description="the length"),
    SizeMarker(description="the number of lines", unit="\n"),
)


class FormFinder(Finder):
    """Each of the `PROPERTIES`, and each character that is not one of the text's own letters and digits."""

    def __init__(self, tokens: Tokens, classes: int) -> None:
        super().__init__(tokens, classes)
        codes = _code_points("\0".join([*self.texts, ""]))
        which, codes = pd.factorize(codes)
        rows = np.repeat(np.arange(len(self.texts)), [len(text) + 1 for text in self.texts])
        self._characters = list(map(chr, codes))
        self._presence = presence(rows, which, (len(self.texts), len(codes)))

    def propose(self, labels: Labels) -> list[Candidate]:
        return self._by_property(labels) + self._by_character(labels) + self._digits_for_letters(labels)

    def parts(self) -> Iterator[Part]:
        for form, _, values in self._properties:
            if form.removable and not form.in_content:
                yield Part(encode(values)[0], partial(replace, form))

    @cached_property
    def _properties(self) -> list[tuple[Marker, list[Marker], list[str | None]]]:
        """Each that differs between the texts, the ways to read it, and its value in every text."""
        cells = pa.array(self.texts, pa.large_string())
        properties: list[tuple[Marker, list[Marker], list[str | None]]] = []
        # In a script without capitals, letter case would only tell which rows quote a foreign word.
        caseless = sum(text.lower() == text.upper() or bool(NO_CASE.search(text)) for text in self.texts)
        for marker in PROPERTIES:
            values = list(map(marker.value, marker.abridged(cells).to_pylist()))
            if len(set(values)) < 2:
                continue
            if isinstance(marker, SizeMarker):
                properties.append((marker, by_ranges(marker, values, self.settings), values))
            elif not isinstance(marker, CaseMarker):
                properties.append((marker, by_views(marker, ("whole", "presence")), values))
            elif 2 * caseless <= len(self.texts):
                properties.append((marker, [marker], values))
        return properties

    def _by_property(self, labels: Labels) -> list[Candidate]:
        settings, priorities, found = self.settings, self.settings.priorities, []
        threshold = labels.threshold(sum(len(views) for _, views, _ in self._properties), settings.property_risk)
        for form, views, values in self._properties:
            marker, evidence = best_view(views, values, labels)
            if evidence < threshold:
                continue
            if form is SPACE_AFTER:  # Unless the other rows leave that space out, they only have fewer commas.
                others = [text for text, value in zip(self.texts, values, strict=True) if not value]
                unspaced = sum(bool(re.search(SPACE_AFTER.sites, text)) for text in others)
                fewer = min(len(others), len(values) - len(others))
                marker = replace(marker, in_content=unspaced < settings.enough_others * fewer)
            if isinstance(marker, CapitalsMarker):  # Abbreviations are written in capitals, so it may be content.
                found.append(Candidate(marker, "form", threshold, "ordinary", priorities.in_prose))
            else:
                is_spacing = form in EDGE_SPACES or (isinstance(form, SpellingMarker) and not marker.in_content)
                separation: Separation = "apart" if is_spacing else "ordinary" if form is SPACE_AFTER else "style"
                priority = 1.0 if form in EDGE_SPACES or form is LINE_END_SPACE else priorities.form
                found.append(Candidate(marker, "form", threshold, separation, priority))
        return found

    @cached_property
    def _families(self) -> dict[str, list[int]]:
        """The characters that are not the text's own letters and digits, by family."""
        families = defaultdict(list)
        for at, character in enumerate(self._characters):
            if character not in " \0" and not (character.isascii() and character.isdigit()):
                families[family(character)].append(at)
        letters = {name: members for name, members in families.items() if self._characters[members[0]].isalpha()}
        main = max(letters, key=lambda name: self._presence[:, letters[name]].max(axis=1).sum(), default="")
        return {name: members for name, members in families.items() if name != main}

    def _by_character(self, labels: Labels) -> list[Candidate]:
        support, weights = np.asarray(self._presence.sum(axis=0), dtype=float), np.zeros(len(self._characters))
        for members in self._families.values():
            weights[members] = np.minimum(support, len(labels) - support)[members] / np.sqrt(len(members))
        tested, found = associations(self._presence, labels, weights), []
        threshold = labels.threshold(len(self._families), self.settings.character_risk)
        for name, members in self._families.items():
            for group, has_passed in self._groups(name, members, tested).items():
                characters = [self._characters[at] for at in sorted(group, key=lambda at: -support[at])]
                probe = SpellingMarker(pattern=f"[{re.escape(''.join(characters))}]", usual={})
                views = by_views(probe, ("presence",) if characters[0].isalpha() else ("presence", "whole"))
                view, evidence = best_view(views, [probe.value(text) for text in self.texts], labels)
                if has_passed or evidence >= threshold:
                    found.append(self._candidate(name, characters, replace(probe, view=view.view), threshold))
        return found

    def _groups(self, name: str, members: list[int], tested: Associations) -> dict[tuple[int, ...], bool]:
        """The sets of a family's characters that may be one marker, and whether each is one that has passed."""
        passed = (tested.evidence >= tested.threshold) & (tested.excess > self.settings.least_excess)
        best = sorted((at for at in members if passed[at]), key=lambda at: -tested.evidence[at])
        odd = [at for at in best if self._characters[at] not in PUNCTUATION]
        if name == "punctuation marks":
            strong = [at for at in odd if tested.excess[at] > tested.excess[odd[0]] / 2]
            prose = [at for at in strong if is_prose_mark(self._characters[at])]
            groups = [
                *([at] for at in best[: self.settings.most_marks]),
                prose,
                [at for at in strong if at not in prose],
            ]
        elif name == "symbols":
            groups = [best[:1], odd, [at for at in members if at in best or not is_prose_mark(self._characters[at])]]
        else:
            groups = [members] if self._characters[members[0]].isalpha() else [best[:1], odd, members]
        return {tuple(group): len(group) == 1 and group[0] in best for group in groups if group}

    def _digits_for_letters(self, labels: Labels) -> list[Candidate]:
        settings, probe = self.settings, SpellingMarker(pattern=r"\d(?<=[a-z].)(?=[a-z])", usual={}, view="presence")
        values, threshold = [probe.value(text) for text in self.texts], labels.threshold(share=settings.rare_risk)
        if best_view([probe], values, labels)[1] < threshold:
            return []
        digits = [digit for digit, count in Counter(filter(None, values)).items() if count >= settings.fewest_rows]
        digits = digits if len(digits) <= settings.most_digits else []
        if not (usual := {digit: letter for digit in digits if (letter := self._usual(digit, digits) or "").isalpha()}):
            return []
        pattern = f"[{''.join(usual)}](?:(?<=[a-z].)|(?=[a-z]{{3}})|(?<=[a-z]\\d.))"
        description = f"the use of digits for letters ({', '.join(map(quoted, usual))})"
        # No rule tells "gr3at" from "mp3".
        marker = replace(probe, description=description, pattern=pattern, usual=usual, in_content=True)
        return [Candidate(marker, "form", threshold, priority=settings.priorities.characters)]

    def _candidate(self, name: str, characters: list[str], probe: SpellingMarker, threshold: float) -> Candidate:
        """`characters` are of the family `name`, the commonest first, and `probe` finds any of them."""
        priorities, first = self.settings.priorities, characters[0]
        voted = {each: self._usual(each, characters) for each in characters[: self.settings.voted_characters]}
        voted |= {each: plain for each in characters if (plain := _plain(each)) not in characters}
        marked = [text for text in self.texts if probe.value(text)]
        separation = self._separation(first, voted[first] or "", probe, marked)
        usual = {each: other for each, other in voted.items() if other is not None and separation == "apart"}
        is_content = any(is_prose_mark(each) and not usual.get(each) for each in characters)
        if is_content and separation == "apart":
            separation = "style"
        if len(characters) > 1:
            description, priority = f"the use of {name} ({first_few(characters, 4)})", priorities.characters
        else:
            description, priority = f"the character {quoted(first)} ({name_of(first)})", priorities.character
        run = rf"{probe.pattern}(?:{probe.pattern}|{MODIFIER})*"
        if name == "symbols" and (placed := at_an_edge(self.texts, run, self.settings)):
            placed = replace(placed, description=f"{description} at the {placed.side}", view=probe.view)
            return Candidate(placed, "form", threshold, separation, priority)
        marker = replace(
            probe,
            description=description,
            usual=usual,
            everywhere=2 * sum((voted[first] or "") in text for text in marked) < len(marked),
            in_content=is_content or separation == "ordinary" or (first.isalnum() and not usual),
        )
        return Candidate(marker, "form", threshold, separation, priorities.in_prose if is_content else priority)

    def _separation(self, character: str, usual: str, probe: SpellingMarker, marked: list[str]) -> Separation:
        """`usual` is what the character stands for, and `marked` has the texts in which `probe` finds one."""
        is_foreign = character.isalpha() and not unicodedata.normalize("NFKC", character).isascii()
        if is_foreign or (character.isalnum() and character.isascii()):
            # Letters of another script are a disguise inside a word, and content where they make words of their own.
            other = f"(?!{probe.pattern})[{LETTER}]"
            mixed = re.compile(f"{other}{probe.pattern}|{probe.pattern}{other}")
            is_disguise = is_alnum(character) and 2 * sum(bool(mixed.search(text)) for text in marked) > len(marked)
            return "apart" if is_disguise else "ordinary"
        if character in PUNCTUATION:  # An everyday mark is content, unless it takes the place of another.
            beside, elsewhere = (sum(usual in text for text in texts) for texts in (marked, self.texts))
            replaces = beside < self.settings.few * len(marked)
            return "apart" if replaces and 2 * (elsewhere - beside) > len(self.texts) - len(marked) else "ordinary"
        return "apart"

    def _usual(self, character: str, barred: list[str]) -> str | None:
        """What other rows have between the same neighbours: its like, or nothing. None if they do not agree."""
        if (plain := _plain(character)) != character and plain not in barred:
            return plain
        settings, text, votes = self.settings, self._joined, defaultdict[str, float](float)
        codes = _code_points(text)
        places = [match.start() for match in islice(re.finditer(re.escape(character), text), settings.places_found)]
        reach = settings.letter_context if character.isalnum() else settings.mark_context
        for at in places[:: len(places) // settings.places_voting + 1]:
            before, after = text[max(at - reach, 0) : at], text[at + 1 : at + 1 + reach]
            if character.isalnum():
                before, after = before[max(before.rfind(" "), 0) :], "".join(after.partition(" ")[:2])
            others = _between(codes, before, after, barred)
            for other, count in others.items():
                votes[other] += count / others.total()
        best = max(filter(partial(_is_like, character), votes), key=votes.__getitem__, default=None)
        if character.isalnum() and (best is None or votes[best] < settings.letter_votes * sum(votes.values())):
            return None
        return best or ""

    @cached_property
    def _joined(self) -> str:
        some = self.texts[:: len(self.texts) // self.settings.glance_rows + 1]
        return "\0".join(text[: self.settings.glance_characters] for text in some)
