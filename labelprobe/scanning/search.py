"""The search of one sample: the finders' candidates are ranked, and each is taken out before the next is judged."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from labelprobe.scanning.candidates import Candidate, Part, encode, fitted, lumped
from labelprobe.scanning.evidence import Labels, Strength, measure, table_evidence
from labelprobe.scanning.finders import FINDERS
from labelprobe.scanning.finders.combinations import combined, distinct_parts
from labelprobe.scanning.finders.echoes import is_echo
from labelprobe.scanning.finders.forms import WHOLE_TEXT
from labelprobe.scanning.finders.headers import is_in_header
from labelprobe.scanning.levels import judge_level
from labelprobe.scanning.markers import ABSENT, CaseMarker, JointMarker, Marker, PatternMarker
from labelprobe.scanning.mending import strip
from labelprobe.scanning.result import Level
from labelprobe.scanning.settings import ScanSettings
from labelprobe.scanning.tokens import Ints, Tokens


class Sample:
    """Some texts, with all that the finders can work out about them without their labels."""

    def __init__(self, texts: Sequence[str], classes: int, settings: ScanSettings) -> None:
        self.texts, self.tokens = texts, Tokens(texts, settings)
        self.finders = [finder(self.tokens, classes) for finder in FINDERS]

    @cached_property
    def _parts(self) -> list[Part]:
        return distinct_parts(self.finders, self.tokens.settings)

    def candidates(self, labels: Labels) -> list[Candidate]:
        return [each for finder in self.finders for each in finder.propose(labels)] + combined(self._parts, labels)


class Match(NamedTuple):
    """A candidate as it stands in the sample. It is read with the markers `after` taken out."""

    candidate: Candidate
    values: Ints
    strength: Strength
    level: Level
    after: tuple[Marker, ...] = ()

    @classmethod
    def of(cls, candidate: Candidate, texts: Sequence[str], labels: Labels) -> "Match":
        values, readings = encode(map(candidate.marker.read, texts))
        present = np.array([reading != ABSENT for reading in readings])[values]
        strength = measure(values, labels, candidate.threshold, present)
        return cls(candidate, values, strength, judge_level(candidate.separation, strength, labels.settings)[0])

    @property
    def marker(self) -> Marker:
        return self.candidate.marker

    @property
    def is_content(self) -> bool:
        """Taking it out would damage the text, and what is left could look like another marker."""
        in_the_text = self.candidate.separation in ("ordinary", "whole", "woven") and self.level != "leak"
        return in_the_text or not self.marker.removable

    def rank(self, settings: ScanSettings) -> tuple[bool, float]:
        least = self.strength.reliability - settings.sure_deviations * self.strength.error
        is_sure = self.level == "leak" and least >= settings.leak_reliability
        return not is_sure, -self.strength.bits * self.candidate.priority


def search(sample: Sample, labels: Labels, *, prose: bool = True) -> tuple[list[Match], Tokens]:
    """The markers, and the texts without them. Each is taken out before the next is judged, so none is told twice."""
    settings, raw, texts, kept = labels.settings, sample.texts, sample.texts, list[Match]()

    def retested(match: Match, among: Sequence[str]) -> Match | None:
        """Fitted to the texts, unless it went with those that were taken out since it was proposed."""
        if among is not sample.texts:
            match = Match.of(match.candidate, among, labels)
            evidence = table_evidence(labels.table(lumped(match.values)))
            if match.level == "note" or evidence < match.candidate.threshold * settings.retest_share:
                return None
        return _fitted(match, raw, texts, tuple(each.marker for each in kept), labels)

    for turn in range(settings.rounds):
        matches = [Match.of(candidate, texts, labels) for candidate in sample.candidates(labels)]
        matches = sorted((each for each in matches if each.level != "note"), key=lambda each: each.rank(settings))
        waiting = [each for each in matches if not each.is_content]
        needed, again = settings.leak_reliability if turn else settings.search_again_from, False
        while waiting and (len(kept) < settings.most_markers or waiting[0].level == "leak"):
            found = retested(waiting.pop(_cause(waiting, texts, labels)), texts)
            if not found or found.is_content or found.marker.description in (each.marker.description for each in kept):
                continue
            if found.marker.in_content and again:
                break  # Without the markers before it, it may prove to have a place.
            rest = [found.marker.remove(text) for text in texts]
            if prose and _is_everything(texts, rest):
                whole, level = (
                    found.candidate._replace(separation="whole"),
                    judge_level("whole", found.strength, settings)[0],
                )
                matches += [found._replace(candidate=whole, level=level)] if level != "note" else []
                continue
            _keep(kept, found, turn, settings)
            texts = rest
            # Taking out a strong marker can lay another bare.
            again |= found.strength.reliability >= needed and turn < settings.rounds - 1
        if not again:
            break
        sample = Sample(texts, len(labels.names), settings)
    left, content = texts, list[Match]()
    for match in sorted(matches, key=lambda each: not each.marker.removable):
        if match.is_content and len(content) < settings.most_markers and (found := retested(match, left)):
            content.append(found)
            if not found.marker.removable:
                break
            left = [found.marker.remove(text) for text in left]
    return _one_header(kept, raw, settings) + content, sample.tokens if texts is sample.texts else Tokens(
        texts, settings
    )


def _one_header(matches: list[Match], texts: Sequence[str], settings: ScanSettings) -> list[Match]:
    """What stands in the header of a text is one marker, which is read by its strongest part."""
    inside = [each for each in matches if not each.marker.in_content and is_in_header(each.marker, texts, settings)]
    if len(inside) < 2:
        return matches
    first, markers = inside[0], [each.marker for each in inside]
    description = first.marker.description
    header = _joint(
        markers, description if isinstance(first.marker, JointMarker) else f"the header, above all {description},"
    )
    others = [each for each in matches if each.marker not in markers]
    return [first._replace(candidate=first.candidate._replace(marker=header)), *others]


def _joint(markers: Sequence[Marker], description: str) -> JointMarker:
    first = markers[0]
    parts = tuple(part for each in markers for part in (each.parts if type(each) is JointMarker else [each]))
    return JointMarker(
        parts=parts, description=description, forms=first.forms, meanings=first.meanings, in_content=first.in_content
    )


def _fitted(
    match: Match, raw: Sequence[str], texts: Sequence[str], removed: tuple[Marker, ...], labels: Labels
) -> Match:
    """With its forms in the `texts`, and with the markers `removed` from those if they hid it in the `raw` ones."""
    candidate = match.candidate
    values = [candidate.marker.value(text) for text in texts]
    marker = fitted(candidate.marker, values, labels)
    kind = "echo" if candidate.kind == "template" and is_echo(marker, labels.spellings) else candidate.kind
    changed = [
        before != text and marker.read(before) != marker.reading(value)
        for before, text, value in zip(raw, texts, values, strict=True)
    ]
    was_hidden = (np.bincount(labels.of_row, changed, len(labels.names)) > labels.settings.stray * labels.sizes).any()
    after = removed if was_hidden else ()
    if any(each.in_content for each in after):
        # What shows only where content was cut out, as a small first letter does, is not there to be mended.
        mendable = [each for each in after if not each.in_content]
        if Match.of(candidate, [strip(mendable, text) for text in raw], labels).level != "leak":
            marker = replace(marker, in_content=True)
    return match._replace(candidate=candidate._replace(marker=marker, kind=kind), after=after)


def _is_everything(texts: Sequence[str], rest: Sequence[str]) -> bool:
    """Whether taking it out leaves no words in half of the rows that have it."""
    pairs = zip(texts, rest, strict=True)
    left = [any(map(str.isalpha, new)) for old, new in pairs if new != old and any(map(str.isalpha, old))]
    return 2 * sum(left) < len(left)


def _cause(waiting: list[Match], texts: Sequence[str], labels: Labels) -> int:
    """The first, unless it is a side effect: a closing sentence also changes the final punctuation."""
    settings, first = labels.settings, waiting[0]
    for at, other in enumerate(waiting):
        if other.level == "leak" and _is_only_its_case(first.marker, other.marker, texts, settings):
            return at
    for at, other in sorted(enumerate(waiting), key=lambda pair: -pair[1].candidate.priority):
        is_as_strong = other.strength.reliability > first.strength.reliability - settings.cause_gap
        if is_as_strong and other.candidate.priority > first.candidate.priority:
            left = Match.of(first.candidate, [other.marker.remove(text) for text in texts], labels)
            if left.strength.reliability < settings.side_effect_left * first.strength.reliability:
                return at
    return 0


def _is_only_its_case(words: Marker, case: Marker, texts: Sequence[str], settings: ScanSettings) -> bool:
    """In rows that are written in capitals, and others not, any common words of theirs look like a tag."""
    if not (isinstance(words, PatternMarker) and isinstance(case, CaseMarker) and case.pattern == WHOLE_TEXT):
        return False
    rests = [case.value(words.remove(text)) for text in texts if any(map(str.isupper, words.value(text) or ""))]
    return sum(rest in ("upper case", "title case") for rest in rests) > settings.nearly_all * len(rests)


def _keep(kept: list[Match], new: Match, turn: int, settings: ScanSettings) -> None:
    """What goes with an earlier marker row for row, mistakes and all, is a part of it."""
    for at, old in enumerate(kept):
        first, other = old.marker, new.marker
        together = _determines(old.values, new.values, settings) and first.in_content == other.in_content
        together &= new.strength.bits > settings.joint_bits * old.strength.bits
        # Any two markers that are never wrong go together.
        is_perfect = old.strength.reliability >= settings.perfect_reliability
        if together and (turn or not is_perfect or old.candidate.kind == new.candidate.kind == "form"):
            joint = _joint((first, other), f"{first.description}, with {other.description}")
            kept[at] = old._replace(candidate=old.candidate._replace(marker=joint))
            return
    kept.append(new)


def _determines(one: Ints, other: Ints, settings: ScanSettings) -> bool:
    """Whether the first reading fixes the second, in nearly all rows that do not have its commonest."""
    most = dict[int, int]()
    for (value, _), count in Counter(zip(one.tolist(), other.tolist(), strict=True)).items():
        most[value] = max(most.get(value, 0), count)
    return len(one) - sum(most.values()) <= settings.exceptions * (len(other) - np.bincount(other).max())
