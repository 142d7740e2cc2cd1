"""Numbers in a recurring frame, anywhere in running text, whose size follows the class: "8/10", "2 stars"."""

import re
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from labelprobe.scanning.candidates import Candidate, Finder, best_view, by_ranges
from labelprobe.scanning.characters import first_few
from labelprobe.scanning.evidence import Labels
from labelprobe.scanning.markers import ColumnMarker, Marker, PatternMarker
from labelprobe.scanning.settings import ScanSettings
from labelprobe.scanning.tokens import NUMBER, Ints

AMOUNT = r"\d+(?:\.\d+)?"
CUTS = 9


class Frame(NamedTuple):
    """The words after a number, in lower case, and the number's place in each row that has them."""

    words: tuple[str, ...]
    places: Ints


def _views(values: list[str], settings: ScanSettings) -> list[Marker]:
    """A scale may turn from bad to good anywhere, so it is cut in two at each of several places, and then finer."""
    cuts = np.unique(np.quantile(list(map(float, values)), np.arange(1, CUTS + 1) / (CUTS + 1), method="lower"))
    return [*(ColumnMarker(edges=(cut,)) for cut in cuts.tolist()), *by_ranges(ColumnMarker(), values, settings)[1:]]


class NumberFinder(Finder):
    """Only the rows with the frame are compared, so a class that merely speaks of amounts is no finding."""

    def propose(self, labels: Labels) -> list[Candidate]:
        tokens, settings, found = self.tokens, self.settings, []
        tests = len(self._scales) * (CUTS + len(settings.range_counts))
        threshold = labels.threshold(tests, settings.rare_risk)
        for frames in self._scales:
            places = np.concatenate([frame.places for frame in frames])
            rows, first = np.unique(tokens.row[places], return_index=True)
            values = [tokens.words[each] for each in tokens.literal[places[first]]]
            view, evidence = best_view(_views(values, settings), values, labels.take(rows))
            if evidence >= threshold:
                marker = replace(self._marker(frames), edges=view.edges)
                found.append(Candidate(marker, "template", threshold, "added", settings.priorities.phrase))
        return found

    def _marker(self, frames: list[Frame]) -> PatternMarker:
        shown = [self.tokens.text(frame.places[0], frame.places[0] + len(frame.words) + 1) for frame in frames]
        either = "|".join(" ?".join(map(re.escape, frame.words)) for frame in frames)
        return PatternMarker(
            description=f"the number in wording like {first_few(shown)}",
            pattern=rf"(?P<value>\d(?<![\w/]\d)(?<!\d\.\d)\d*(?:\.\d+)?) ?(?i:{either})(?!\w|/\d)",
            frame=("", re.sub(AMOUNT, "", shown[0], count=1)),
            side="inside",
            margins=(" ", " "),
            in_content=True,
        )

    @cached_property
    def _scales(self) -> list[list[Frame]]:
        """The common frames, each up to its last word or number. Those that end alike, as in "10", are one scale."""
        tokens, settings, scales = self.tokens, self.settings, dict[str, list[Frame]]()
        places, lower = np.flatnonzero(tokens.where(re.compile(AMOUNT).fullmatch)), list(map(str.lower, tokens.words))
        for size in range(settings.longest_anchor, 0, -1):
            ends = (places + size).clip(max=len(tokens) - 1)
            fit = places[(tokens.row[ends] == tokens.row[places]) & (tokens.kind[ends] >= NUMBER)]
            # A scale ends in a number, or is a single word such as "stars".
            fit = fit if size == 1 else fit[tokens.kind[fit + size] == NUMBER]
            grams = pd.factorize(tokens.key(fit + 1, fit + size + 1, literal=True))[0]
            for gram in np.flatnonzero(np.bincount(grams, minlength=1) >= settings.fewest_rows):
                found = fit[grams == gram]
                words = tuple(lower[each] for each in tokens.literal[found[0] + 1 : found[0] + size + 1])
                scales.setdefault(words[-1], []).append(Frame(words, found))
        fewest = max(settings.fewest_numbers, settings.suspect_coverage * len(self.texts))
        return [
            sorted(frames, key=lambda frame: -len(frame.places))
            for frames in scales.values()
            if len({row for frame in frames for row in tokens.row[frame.places].tolist()}) >= fewest
        ]
