"""Affixes: characters stuck on to the first or last word, where no token boundary shows them."""

import re
from collections import Counter
from functools import cached_property

from labelprobe.scanning.candidates import Candidate, Finder, best_view
from labelprobe.scanning.characters import ALNUM, first_few
from labelprobe.scanning.evidence import Labels
from labelprobe.scanning.markers import PatternMarker, Side

WORD = re.compile(f"{ALNUM}+")


class AffixFinder(Finder):
    """An affix is hardly ever found on a word elsewhere, and leaves a known word when it is taken off."""

    def propose(self, labels: Labels) -> list[Candidate]:
        threshold = labels.threshold(share=self.settings.rare_risk / 2)
        return [
            Candidate(marker, "template", threshold, "added", self.settings.priorities.affix)
            for marker, values in self._markers
            if best_view([marker], values, labels)[1] >= threshold
        ]

    @cached_property
    def _markers(self) -> list[tuple[PatternMarker, list[str | None]]]:
        """For each side that has affixes, a marker and its value in every text."""
        reach, markers = self.settings.affix_reach, []
        ends = (text if len(text) < 2 * reach else f"{text[:reach]} {text[-reach:]}" for text in self.texts)
        rows = list(map(WORD.findall, ends))
        sides: tuple[tuple[Side, int], ...] = (("start", 1), ("end", -1))
        for side, step in sides:
            # Turned round, a suffix is a prefix.
            pairs = zip(rows, self.texts, strict=True)
            outer = [words[::step][0][::step] for words, text in pairs if WORD.match(text[::step][:1])]
            inner = Counter(word.lower()[::step] for words in rows for word in words[::step][1:])
            if affixes := [prefix[::step] for prefix in self._prefixes(outer, inner)]:
                either = "|".join(map(re.escape, sorted(affixes, key=len, reverse=True)))
                marker = PatternMarker(
                    description=f"{first_few(affixes)} at the {side}",
                    pattern=rf"\A(?:{either})" if step > 0 else rf"(?:{either})\Z",
                    side=side,
                    reach=self.settings.longest_affix,
                )
                markers.append((marker, [marker.value(text) for text in self.texts]))
        return markers

    def _prefixes(self, outer: list[str], inner: Counter[str]) -> list[str]:
        """`outer` has the first word of each text, and `inner` counts all the others."""
        settings, stems = self.settings, dict[str, list[str]]()
        for word in outer:
            for size in range(1, min(len(word), settings.longest_affix) + 1):
                stems.setdefault(word[:size], []).append(word[size:].lower())
        fewest = max(settings.fewest_rows + 1, settings.affix_share * len(outer))
        stems = {prefix: rests for prefix, rests in stems.items() if len(rests) >= fewest}
        elsewhere, lowered = Counter[str](), {prefix.lower() for prefix in stems}
        for word, count in inner.items():
            for size in range(1, len(word) + 1):
                if word[:size] not in lowered:
                    break
                elsewhere[word[:size]] += count
        scores = {}
        for prefix, rests in stems.items():
            known, stuck = sum(len(rest) > 1 and rest in inner for rest in rests), list(filter(None, rests))
            is_rare = elsewhere[prefix.lower()] <= settings.few * len(rests)
            if (
                is_rare
                and known >= settings.known_stems * len(stuck)
                and min(known, len(set(stuck))) >= settings.fewest_rows
            ):
                scores[prefix] = known
        kept = list[str]()
        for prefix in sorted(scores, key=lambda prefix: (-scores[prefix], -len(prefix))):
            if not any(prefix.startswith(other) or other.startswith(prefix) for other in kept):
                kept.append(prefix)
        return kept
