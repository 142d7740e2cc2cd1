"""Form: white space, letter case, spacing, length, and characters that are out of the ordinary."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice

import numpy as np
import pandas as pd
import pyarrow as pa

from labelprobe.scanning.candidates import Candidate, Standing, best_view, views_of
from labelprobe.scanning.characters import (
    LETTER,
    PUNCTUATION,
    SENTENCE_ENDS,
    UNSPACED,
    family,
    is_alnum,
    name_of,
    quoted,
)
from labelprobe.scanning.evidence import Labels, leanings
from labelprobe.scanning.kinds import CapitalsMarker, CaseMarker, SizeMarker, SpellingMarker, is_prose_mark
from labelprobe.scanning.markers import Marker
from labelprobe.scanning.patterns import FINAL_PUNCTUATION, FINAL_SPACE, FIRST_SPACE, PatternMarker, at_an_edge
from labelprobe.scanning.tokens import presence

NO_CASE = re.compile(r"[^\W\d_\x00-\u058f\u1e00-\u1fff\uff00-\uffef]{2}")
WHOLE_CASE = "the letter case"
SPACE_AFTER = "the space after punctuation"
MODIFIER = r"[\ufe0f\u200d\U0001f3fb-\U0001f3ff]"  # What colours an emoji, or joins it to the next.
ANYWHERE_IN_PROSE = 0.7  # Less exact than any property of form.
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


def _spacing(description: str, pattern: str, usual: str, sites: str) -> SpellingMarker:
    return SpellingMarker(description=description, pattern=pattern, usual={}, otherwise=usual, sites=sites)


def _repetition(description: str, pattern: str, sites: str) -> SpellingMarker:
    return SpellingMarker(
        description=description, pattern=pattern, usual={}, sites=sites, everywhere=False, repeats=True, in_content=True
    )


PROPERTIES: tuple[Marker, ...] = (
    PatternMarker(description="white space at the end", pattern=FINAL_SPACE, side="end", reach=8),
    PatternMarker(description="white space at the start", pattern=FIRST_SPACE, side="start", reach=8),
    PatternMarker(description="the final punctuation", pattern=FINAL_PUNCTUATION, side="end", reach=8),
    CaseMarker(description=WHOLE_CASE, pattern=r"(?s)(.+)"),
    CaseMarker(description="the case of the first letter", pattern=r"\A[\W\d_]*([^\W\d_])"),
    CapitalsMarker(description="a first word in capitals", pattern=r"\A[\W\d]*([^\W\d_]+)"),
    CapitalsMarker(description="a last word in capitals", pattern=r"(?s)\A.*(?<![^\W\d_])([^\W\d_]+)"),
    CapitalsMarker(description="a word in capitals", pattern=r"\b([^\W\d_a-z]{2,})\b", in_content=True),
    _spacing("repeated spaces", r"  (?<=\S  ) *(?=\S)", " ", r"(?<=\S) (?=\S)"),
    _spacing("blank lines", r"[\r\n](?<=\S[\r\n])(?:(?<=\r)\n|(?<=\n))(?:\r?\n)+(?=\S)", "\n", r"(?<=\S)\n(?=\S)"),
    _spacing("indented lines", r"[ \t](?<=\n.)[ \t]*", "", r"(?<=\n)"),
    _spacing("white space at the end of a line", r"[ \t](?<![ \t].)[ \t]*+(?=\r?\n)", "", r"(?=\r?\n)"),
    _spacing(
        "a space before punctuation",
        r" (?<!  ) *+(?=[,.;:!?](?!\w)|[，。；：！？])",
        "",
        r"(?<=\w)(?=[,.;:!?，。；：！？])",
    ),
    _spacing(
        SPACE_AFTER,
        r" (?<=[,;，。；、] )(?:(?<!\d, )|(?! *\d)) *(?=\S)",
        "",
        r"(?<=[,;，。；、])(?=\S)",
    ),
    _spacing(
        "spaces between characters", f" (?<=[{UNSPACED}] )(?=[{UNSPACED}])", "", f"(?<=[{UNSPACED}])(?=[{UNSPACED}])"
    ),
    _repetition("a word written twice", r"\b([^\W\d]+) (?=\1\b)", r"\b[^\W\d]+ "),
    SizeMarker(description="the length"),
    SizeMarker(description="the number of lines", unit="\n"),
)


class Forms:
    def __init__(self, texts: Sequence[str]) -> None:
        self.texts = texts
        cells = pa.array(texts, pa.large_string())
        values = [(marker, list(map(marker.value, marker.gist(cells).to_pylist()))) for marker in PROPERTIES]
        # In a script without capitals, letter case would only tell which rows quote a foreign word.
        if sum(text.lower() == text.upper() or bool(NO_CASE.search(text)) for text in texts) > 0.5 * len(texts):
            values = [(marker, own) for marker, own in values if not isinstance(marker, CaseMarker)]
        self._properties = [(self._views(marker, own), own) for marker, own in values if len(set(own)) > 1]
        codes = np.frombuffer("\0".join([*texts, ""]).encode("utf-32-le", "surrogatepass"), dtype=np.uint32)
        which, codes = pd.factorize(codes)
        rows = np.repeat(np.arange(len(texts)), [len(text) + 1 for text in texts])
        self._characters = list(map(chr, codes))
        self._presence = presence(rows, which, (len(texts), len(codes)))

    @staticmethod
    def _views(marker: Marker, values: Sequence[str | None]) -> list[Marker]:
        if isinstance(marker, SizeMarker):
            return views_of(marker, [value or "" for value in values], (), numeric=True)
        return [marker] if isinstance(marker, CaseMarker) else views_of(marker, (), ("whole", "presence"))

    def propose(self, labels: Labels) -> list[Candidate]:
        bar, found = labels.bar(2 * sum(len(views) for views, _ in self._properties)), []
        for views, values in self._properties:
            marker, evidence = best_view(views, values, labels)
            if evidence >= bar:
                if isinstance(marker, SpellingMarker) and marker.description == SPACE_AFTER:
                    # Unless the other rows leave that space out, they only have fewer commas.
                    others = [text for text, value in zip(self.texts, values, strict=True) if not value]
                    unspaced = sum(bool(re.search(marker.sites, text)) for text in others)
                    marker = replace(marker, in_content=4 * unspaced < min(len(others), len(values) - len(others)))
                # Abbreviations are written in capitals, so a word in capitals may be content.
                anywhere = isinstance(marker, CapitalsMarker)
                exact = 1.0 if marker.description.startswith("white space") else 0.7 if anywhere else 0.8
                found.append(Candidate(marker, "form", bar, "loose" if anywhere else "apart", exact))
        return found + self._odd(labels) + self._digits(labels)

    @cached_property
    def _families(self) -> dict[str, list[int]]:
        """The characters that are not the text's own letters and digits, by family."""
        families = defaultdict(list)
        for at, character in enumerate(self._characters):
            if character not in " \0" and not (character.isascii() and character.isdigit()):
                families[family(character)].append(at)
        letters = {name: own for name, own in families.items() if self._characters[own[0]].isalpha()}
        main = max(letters, key=lambda name: self._presence[:, letters[name]].max(axis=1).sum(), default="")
        return {name: own for name, own in families.items() if name != main}

    def _odd(self, labels: Labels) -> list[Candidate]:
        carriers, shares = np.asarray(self._presence.sum(axis=0), dtype=float), np.zeros(len(self._characters))
        for members in self._families.values():
            shares[members] = np.minimum(carriers, len(labels) - carriers)[members] / np.sqrt(len(members))
        lean, bar, found = leanings(self._presence, labels, shares), labels.bar(6 * len(self._families)), []
        strongest = lean.excess
        for name, members in self._families.items():
            best = [at for at in members if lean.surplus[at] >= 0 and strongest[at] > 0.15]
            best.sort(key=lambda at: -lean.evidence[at])
            odd = [at for at in best if self._characters[at] not in PUNCTUATION]
            if name == "punctuation marks":
                strong = [at for at in odd if strongest[at] > strongest[odd[0]] / 2]
                prose = [at for at in strong if is_prose_mark(self._characters[at])]
                groups = [*([at] for at in best[:3]), prose, [at for at in strong if at not in prose]]
            elif name == "symbols":
                groups = [
                    best[:1],
                    odd,
                    [at for at in members if at in best or not is_prose_mark(self._characters[at])],
                ]
            else:
                groups = [members] if self._characters[members[0]].isalpha() else [best[:1], odd, members]
            for group in dict.fromkeys(tuple(group) for group in groups if group):
                characters = [self._characters[at] for at in sorted(group, key=lambda at: -carriers[at])]
                pattern = f"[{re.escape(''.join(characters))}]"
                probe = SpellingMarker(pattern=pattern, usual={})
                views = views_of(probe, (), ("presence",) if characters[0].isalpha() else ("presence", "whole"))
                view, strength = best_view(views, [probe.value(text) for text in self.texts], labels)
                if strength >= bar or (len(group) == 1 and group[0] in best) or group == tuple(odd):
                    found.append(self._candidate(name, characters, view, bar))
        return found

    def _digits(self, labels: Labels) -> list[Candidate]:
        """Digits that stand for letters."""
        probe, bar = SpellingMarker(pattern=r"\d(?<=[a-z].)(?=[a-z])", usual={}, view="presence"), labels.bar(10)
        values = [probe.value(text) for text in self.texts]
        if best_view([probe], values, labels)[1] < bar:
            return []
        digits = [digit for digit, count in Counter(filter(None, values)).items() if count > 2]
        usual = {digit: letter for digit in digits if (letter := self._usual(digit, digits) or "").isalpha()}
        if not usual or len(digits) > 6:
            return []
        pattern = f"[{''.join(usual)}](?:(?<=[a-z].)|(?=[a-z]{{3}})|(?<=[a-z]\\d.))"
        description = f"the use of digits for letters ({', '.join(map(quoted, usual))})"
        # No rule tells "gr3at" from "mp3".
        marker = replace(probe, description=description, pattern=pattern, usual=usual, in_content=True)
        return [Candidate(marker, "form", bar, exact=0.9)]

    def _candidate(self, name: str, characters: list[str], probe: Marker, bar: float) -> Candidate:
        assert isinstance(probe, SpellingMarker)
        voted = {character: self._usual(character, characters) for character in characters[:12]}
        voted |= {each: plain for each in characters if (plain := _plain(each)) not in characters}
        usual = {each: other for each, other in voted.items() if other is not None}
        first = usual.get(characters[0], "")
        named = f"the character {quoted(characters[0])} ({name_of(characters[0])})"
        several = f"the use of {name} ({', '.join(map(quoted, characters[:4]))}{', …' * (len(characters) > 4)})"
        marked = [text for text in self.texts if probe.value(text)]
        left = sum(first in text for text in marked)
        standing: Standing = "apart"
        if (characters[0].isalpha() and not unicodedata.normalize("NFKC", characters[0]).isascii()) or (
            characters[0].isalnum() and characters[0].isascii()
        ):
            # Letters of another script are a disguise inside a word, and content where they make words of their own.
            mixed = re.compile(
                f"(?!{probe.pattern})[{LETTER}]{probe.pattern}|{probe.pattern}(?!{probe.pattern})[{LETTER}]"
            )
            inside = is_alnum(characters[0]) and 2 * sum(bool(mixed.search(text)) for text in marked) > len(marked)
            standing = "apart" if inside else "ordinary"
        elif characters[0] in PUNCTUATION:
            elsewhere = sum(first in text for text in self.texts) - left
            replaces = 10 * left < len(marked) and 2 * elsewhere > len(self.texts) - len(marked)
            standing = "apart" if replaces else "ordinary"
        usual = usual if standing == "apart" else {}
        is_content = any(is_prose_mark(each) and not usual.get(each) for each in characters)
        marker = SpellingMarker(
            description=several if len(characters) > 1 else named,
            pattern=probe.pattern,
            view=probe.view,
            usual=usual,
            everywhere=2 * left < len(marked),
            in_content=is_content or standing == "ordinary" or (characters[0].isalnum() and not usual),
        )
        exact = 0.95 if len(characters) == 1 else 0.9
        is_wrapping = is_content and not set(characters) & (PUNCTUATION | SENTENCE_ENDS)
        if (name == "symbols" or is_wrapping) and (
            placed := at_an_edge(self.texts, rf"{probe.pattern}(?:{probe.pattern}|{MODIFIER})*")
        ):
            description = f"{marker.description} at the {placed.side}"
            return Candidate(replace(placed, description=description, view=probe.view), "form", bar, standing, exact)
        # What keeps to one place, as a final full stop does, explains it better.
        return Candidate(marker, "form", bar, standing, ANYWHERE_IN_PROSE if is_content else exact)

    def _usual(self, character: str, barred: list[str]) -> str | None:
        """What other rows have between the same neighbours: its like, or nothing. None if they do not agree."""
        if (plain := _plain(character)) != character and plain not in barred:
            return plain
        places = [match.start() for match in islice(re.finditer(re.escape(character), self._joined), 400)]
        votes = defaultdict[str, float](float)
        reach = 5 if character.isalnum() else 2
        for at in places[:: len(places) // 40 + 1]:
            before, after = self._joined[max(at - reach, 0) : at], self._joined[at + 1 : at + 1 + reach]
            if character.isalnum():
                before, after = before[before.rfind(" ") if " " in before else 0 :], "".join(after.partition(" ")[:2])
            left, right = (
                "".join("." if each in barred else re.escape(each) for each in side) for side in (before, after)
            )
            others = [
                each for each in re.findall(f"(?s){left}(.?){right}", self._joined) if each not in ("\0", *barred)
            ]
            for other in others:
                votes[other] += 1 / len(others)
        best = max(filter(partial(_is_like, character), votes), key=votes.__getitem__, default=None)
        if character.isalnum() and (best is None or 3 * votes[best] < sum(votes.values())):
            return None
        return best or ""

    @cached_property
    def _joined(self) -> str:
        return "\0".join(text[:600] for text in self.texts[:: len(self.texts) // 500 + 1])
