"""The search of one column's sample. Each marker is taken out before the next is judged, so none is told twice."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from labelprobe.scanning.affixes import Affixes
from labelprobe.scanning.candidates import Candidate, encode, lumped
from labelprobe.scanning.echoes import Spellings, echoes, is_echo, name_patterns
from labelprobe.scanning.evidence import Labels, table_evidence
from labelprobe.scanning.forms import WHOLE_CASE, Forms
from labelprobe.scanning.kinds import CaseMarker, JointMarker
from labelprobe.scanning.levels import LEAK, level_of
from labelprobe.scanning.markers import ABSENT, Marker
from labelprobe.scanning.mending import strip
from labelprobe.scanning.patterns import PatternMarker
from labelprobe.scanning.pieces import Pieces
from labelprobe.scanning.result import Level
from labelprobe.scanning.slots import Slots
from labelprobe.scanning.strength import Strength, measure
from labelprobe.scanning.tokens import Ints, Tokens

ROUNDS, MOST_KEPT = 4, 6


class Survey:
    """All that can be worked out about some texts without their labels."""

    def __init__(self, texts: Sequence[str], classes: int) -> None:
        self.texts, self.tokens = texts, Tokens(texts)
        self._slots = Slots(self.tokens, classes)
        self._sources = Pieces(self.tokens), Forms(texts), Affixes(texts)

    def propose(self, labels: Labels, spellings: Spellings) -> list[Candidate]:
        found = self._slots.propose(labels, name_patterns(spellings))
        found += [candidate for source in self._sources for candidate in source.propose(labels)]
        return found + echoes(self.texts, labels, spellings)


class Sighting(NamedTuple):
    """A candidate as it stands in the sample. It is read with the markers `after` taken out."""

    candidate: Candidate
    values: Ints
    strength: Strength
    level: Level
    after: tuple[Marker, ...] = ()

    @property
    def is_content(self) -> bool:
        """Taking it out would damage the text, and what is left could look like another marker."""
        in_the_text = self.candidate.standing in ("ordinary", "whole", "bare") and self.level != "leak"
        return in_the_text or not self.candidate.marker.removable

    @property
    def rank(self) -> tuple[bool, float]:
        sure = self.level == "leak" and self.strength.reliability - 2 * self.strength.error >= LEAK
        return not sure, -self.strength.bits * self.candidate.exact


def search(
    survey: Survey, labels: Labels, spellings: Spellings = (), *, prose: bool = True
) -> tuple[list[Sighting], Tokens]:
    """The markers, and the texts without them."""
    raw, texts, kept = survey.texts, survey.texts, list[Sighting]()

    def still_there(sighting: Sighting, among: Sequence[str]) -> Sighting | None:
        candidate = sighting.candidate
        if among is not survey.texts:
            sighting = _sight(candidate, among, labels)
            if sighting.level == "note" or table_evidence(labels.table(lumped(sighting.values))) < candidate.bar / 3:
                return None
        values = [candidate.marker.value(text) for text in texts]
        marker = taught(candidate.marker, values, labels)
        kind = "echo" if candidate.kind == "template" and is_echo(marker, spellings) else candidate.kind
        changed = [
            one != other and marker.read(one) != marker.reading(own)
            for one, other, own in zip(raw, texts, values, strict=True)
        ]
        hidden = (np.bincount(labels.of_row, changed, len(labels.names)) > 0.03 * labels.sizes).any()
        after = tuple(each.candidate.marker for each in kept) if hidden else ()
        if any(each.in_content for each in after):
            # What shows only where content was cut out, as a small first letter does, is not there to be mended.
            mendable = [each for each in after if not each.in_content]
            if _sight(candidate, [strip(mendable, text) for text in raw], labels).level != "leak":
                marker = replace(marker, in_content=True)
        return sighting._replace(candidate=candidate._replace(marker=marker, kind=kind), after=after)

    for turn in range(ROUNDS):
        sightings = [_sight(candidate, texts, labels) for candidate in survey.propose(labels, spellings)]
        sightings = sorted((each for each in sightings if each.level != "note"), key=lambda each: each.rank)
        strongest = 0.0
        waiting = [each for each in sightings if not each.is_content]
        while waiting and (len(kept) < MOST_KEPT or waiting[0].level == "leak"):
            sighting = waiting.pop(_cause(waiting, texts, labels))
            if not (found := still_there(sighting, texts)) or found.is_content:
                continue
            if found.candidate.marker.in_content and _goes_on(strongest, turn):
                break  # Without the markers before it, it may prove to have a place.
            rest = [found.candidate.marker.remove(text) for text in texts]
            if prose and _is_everything(texts, rest):
                sightings.append(found._replace(candidate=found.candidate._replace(standing="whole"), level="suspect"))
                continue
            _keep(kept, found, turn)
            texts, strongest = rest, max(strongest, found.strength.reliability)
        if not _goes_on(strongest, turn):
            break
        survey = Survey(texts, len(labels.names))
    left, content = texts, list[Sighting]()
    for sighting in sorted(sightings, key=lambda each: not each.candidate.marker.removable):
        if sighting.is_content and len(content) < MOST_KEPT and (found := still_there(sighting, left)):
            content.append(found)
            if not found.candidate.marker.removable:
                break
            left = [found.candidate.marker.remove(text) for text in left]
    return kept + content, survey.tokens if texts is survey.texts else Tokens(texts)


def _goes_on(strongest: float, turn: int) -> bool:
    """Taking out a strong marker can lay another bare."""
    return strongest >= (LEAK if turn else 0.5) and turn < ROUNDS - 1


def _sight(candidate: Candidate, texts: Sequence[str], labels: Labels) -> Sighting:
    values, readings = encode(map(candidate.marker.read, texts))
    strength = measure(values, labels, candidate.bar)
    return Sighting(candidate, values, strength, level_of(candidate.standing, strength, values, readings, labels))


def _is_everything(texts: Sequence[str], rest: Sequence[str]) -> bool:
    """Whether taking it out leaves no words in half of the rows that have it."""
    left = [
        any(map(str.isalpha, new))
        for old, new in zip(texts, rest, strict=True)
        if new != old and any(map(str.isalpha, old))
    ]
    return 2 * sum(left) < len(left)


def _cause(waiting: list[Sighting], texts: Sequence[str], labels: Labels) -> int:
    """The first, unless it is a side effect: a closing sentence also changes the final punctuation."""
    first = waiting[0]
    for at, other in enumerate(waiting):
        if other.level == "leak" and _is_only_its_case(first.candidate.marker, other.candidate.marker, texts):
            return at
    for at in sorted(range(len(waiting)), key=lambda at: -waiting[at].candidate.exact):
        other = waiting[at]
        if (
            other.candidate.exact > first.candidate.exact
            and other.strength.reliability > first.strength.reliability - 0.15
        ):
            rest = [other.candidate.marker.remove(text) for text in texts]
            if _sight(first.candidate, rest, labels).strength.reliability < 0.7 * first.strength.reliability:
                return at
    return 0


def _is_only_its_case(words: Marker, case: Marker, texts: Sequence[str]) -> bool:
    """In rows that are written in capitals, and others not, any common words of theirs look like a tag."""
    if not isinstance(words, PatternMarker) or type(case) is not CaseMarker or case.description != WHOLE_CASE:
        return False
    rests = [case.value(words.remove(text)) for text in texts if any(map(str.isupper, words.value(text) or ""))]
    return sum(rest in ("upper case", "title case") for rest in rests) > 0.9 * len(rests)


def _keep(kept: list[Sighting], new: Sighting, turn: int) -> None:
    """What goes with an earlier marker row for row, mistakes and all, is a part of it."""
    for at, old in enumerate(kept):
        together = _foretells(old.values, new.values) and new.strength.bits > 0.8 * old.strength.bits
        together &= old.candidate.marker.in_content == new.candidate.marker.in_content
        if together and (turn or old.strength.reliability < 0.97 or old.candidate.kind == new.candidate.kind == "form"):
            first, other = old.candidate.marker, new.candidate.marker
            parts = (*first.parts, other) if isinstance(first, JointMarker) else (first, other)
            description = f"{first.description}, with {other.description}"
            joint = JointMarker(
                parts=parts,
                description=description,
                forms=first.forms,
                meanings=first.meanings,
                in_content=first.in_content,
            )
            kept[at] = old._replace(candidate=old.candidate._replace(marker=joint))
            return
    kept.append(new)


def _foretells(one: Ints, other: Ints) -> bool:
    """Whether the first reading fixes the second, in nearly all rows that do not have its commonest."""
    most = dict[int, int]()
    for (value, _), count in Counter(zip(one.tolist(), other.tolist(), strict=True)).items():
        most[value] = max(most.get(value, 0), count)
    return len(one) - sum(most.values()) <= 0.05 * (len(other) - np.bincount(other).max())


def taught(marker: Marker, values: Sequence[str | None], labels: Labels) -> Marker:
    """The marker with each class's usual form, and the class that each reading points to."""
    which, distinct = encode(values)
    codes, readings = encode(map(marker.reading, distinct))
    codes = codes[which]
    table = labels.table(codes)
    rates = table / np.maximum(labels.sizes, 1)
    excess = rates - (table.sum(axis=1, keepdims=True) - table) / np.maximum(len(labels) - labels.sizes, 1)
    forms = []
    for own, code in enumerate(excess.argmax(axis=0)):
        rows = which[(labels.of_row == own) & (codes == code)]
        forms.append(distinct[np.bincount(rows).argmax()] if len(rows) and readings[code] != ABSENT else ABSENT)
    common = np.argsort(-table.sum(axis=1), kind="stable")[:1000]
    return replace(marker, forms=tuple(forms), meanings={readings[at]: int(rates[at].argmax()) for at in common})
