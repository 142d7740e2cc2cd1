"""The search of one column's sample. Each marker found is taken out before the next is judged, so none is told twice."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from labelprobe.scanning.affixes import Affixes
from labelprobe.scanning.candidates import Candidate, encode, lumped
from labelprobe.scanning.echoes import Spellings, echoes, names_its_class
from labelprobe.scanning.evidence import Labels, table_evidence
from labelprobe.scanning.forms import Forms
from labelprobe.scanning.kinds import JointMarker
from labelprobe.scanning.levels import LEAK, level_of
from labelprobe.scanning.markers import ABSENT, Marker
from labelprobe.scanning.pieces import Pieces
from labelprobe.scanning.result import Level
from labelprobe.scanning.slots import Slots
from labelprobe.scanning.strength import Strength, measure
from labelprobe.scanning.tokens import Ints, Tokens

ROUNDS = 4


class Survey:
    """All that can be worked out about some texts without their labels."""

    def __init__(self, texts: Sequence[str], classes: int) -> None:
        self.texts, self.tokens = texts, Tokens(texts)
        self._sources = Slots(self.tokens, classes), Pieces(self.tokens), Forms(texts), Affixes(texts)

    def propose(self, labels: Labels, spellings: Spellings) -> list[Candidate]:
        found = [candidate for source in self._sources for candidate in source.propose(labels)]
        return found + echoes(self.texts, labels, spellings)


class Sighting(NamedTuple):
    """A candidate as it stands in the sample. It is read with the markers `after` taken out."""

    candidate: Candidate
    values: Ints
    strength: Strength
    level: Level
    after: tuple[Marker, ...] = ()

    @property
    def rank(self) -> tuple[bool, bool, float]:
        sure = self.level == "leak" and self.strength.reliability - 2 * self.strength.error >= LEAK
        return not self.candidate.marker.removable, not sure, -self.strength.bits * self.candidate.exact


def search(survey: Survey, labels: Labels, spellings: Spellings = ()) -> tuple[list[Sighting], Survey]:
    """The markers, and a survey of the texts without them."""
    raw, texts, kept = survey.texts, survey.texts, list[Sighting]()
    for turn in range(ROUNDS):
        sightings = [_sight(candidate, texts, labels) for candidate in survey.propose(labels, spellings)]
        sizes, before = [], len(kept)
        for sighting in sorted((each for each in sightings if each.level != "note"), key=lambda each: each.rank):
            candidate = sighting.candidate
            if texts is not survey.texts:
                sighting = _sight(candidate, texts, labels)
                if (
                    sighting.level == "note"
                    or table_evidence(labels.table(lumped(sighting.values))) < candidate.bar / 2
                ):
                    continue
            marker = taught(candidate.marker, [candidate.marker.value(text) for text in texts], labels)
            kind = "echo" if candidate.kind == "template" and names_its_class(marker, spellings) else candidate.kind
            sighting = sighting._replace(candidate=candidate._replace(marker=marker, kind=kind))
            if (
                kept
                and np.mean([marker.read(one) != marker.read(other) for one, other in zip(raw, texts, strict=True)])
                > 0.02
            ):
                sighting = sighting._replace(after=tuple(each.candidate.marker for each in kept))
            if not marker.removable:
                sizes.append(sighting)
                continue
            _keep(kept, sighting, turn)
            texts = [marker.remove(text) for text in texts]
        # Taking out a leak can lay another bare.
        if texts is survey.texts or (turn and not any(each.level == "leak" for each in kept[before:])):
            break
        if not any(each.strength.reliability >= 0.5 for each in kept):
            break
        survey = Survey(texts, len(labels.names))
    return kept + sizes[:1], survey


def _sight(candidate: Candidate, texts: Sequence[str], labels: Labels) -> Sighting:
    values, readings = encode(map(candidate.marker.read, texts))
    strength = measure(values, labels, candidate.bar)
    return Sighting(candidate, values, strength, level_of(candidate.standing, strength, values, readings, labels))


def _keep(kept: list[Sighting], new: Sighting, turn: int) -> None:
    """What goes with an earlier marker row for row, mistakes and all, is a part of it."""
    for at, old in enumerate(kept):
        together = _foretells(old.values, new.values) and new.strength.bits > 0.8 * old.strength.bits
        if together and (turn or old.strength.reliability < 0.97 or old.candidate.kind == new.candidate.kind == "form"):
            first, other = old.candidate.marker, new.candidate.marker
            parts = (*first.parts, other) if isinstance(first, JointMarker) else (first, other)
            description = f"{first.description}, with {other.description}"
            joint = JointMarker(parts=parts, description=description, forms=first.forms, meanings=first.meanings)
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
