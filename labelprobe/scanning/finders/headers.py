"""Headers: a block of `Key: value` lines before the text, as in mail. The lines that tell the class are one marker."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

from labelprobe.scanning.candidates import Candidate, Finder, best_view, by_views, encode, fitted
from labelprobe.scanning.characters import some_of
from labelprobe.scanning.evidence import Labels, measure
from labelprobe.scanning.markers import JointMarker, Marker, PatternMarker
from labelprobe.scanning.settings import ScanSettings

KEY = r"[^\W\d][\w. -]{0,29}"
LINE = rf"{KEY}:.*\n(?:[ \t]+\S.*\n)*"
BLOCK = re.compile(rf"(?:{LINE}){{2,}}+(?=\s*\S)")


def is_in_header(marker: Marker, texts: Sequence[str], settings: ScanSettings) -> bool:
    """Whether it stands in such a block in most of the texts that have it."""
    some = texts[:: len(texts) // settings.checked_rows + 1]
    blocks = [BLOCK.match(text) for text in some]
    if not any(blocks):
        return False
    inside = [
        block is not None and spans[-1][1] <= block.end()
        for text, block in zip(some, blocks, strict=True)
        if (spans := marker.spans(text))
    ]
    return sum(inside) > settings.most * len(inside)


class HeaderFinder(Finder):
    """A header with only one such line is left to the slots."""

    def propose(self, labels: Labels) -> list[Candidate]:
        settings, telling = self.settings, []
        threshold = labels.threshold(2 * len(self._lines), settings.rare_risk)
        for key, line, values in self._lines:
            marker, evidence = best_view(by_views(line, ("whole", "site")), values, labels)
            if evidence >= threshold:
                strength = measure(encode(map(marker.reading, values))[0], labels, threshold)
                telling.append((strength.bits, key, fitted(marker, values, labels)))
        if len(telling) < 2:
            return []
        _, keys, parts = zip(*sorted(telling, key=lambda each: -each[0]), strict=True)
        block = JointMarker(parts=parts, description=f"the header (its lines {some_of(keys)})")
        return [Candidate(block, "template", threshold, priority=settings.priorities.block)]

    @cached_property
    def _lines(self) -> list[tuple[str, PatternMarker, list[str | None]]]:
        """For each common key with short values: a marker of its whole line, and its value in every text."""
        settings, lines = self.settings, []
        blocks = [found[0] if (found := BLOCK.match(text)) else "" for text in self.texts]
        keys = Counter(key for block in blocks for key in dict.fromkeys(re.findall(rf"(?m)^({KEY}):", block)))
        for key, count in keys.most_common():
            if count < max(settings.fewest_anchored, settings.suspect_coverage * len(blocks)):
                break
            marker = PatternMarker(
                pattern=rf"\A(?:{LINE})*?(?P<frame>{re.escape(key)}:[ \t]*(?P<value>.*?)(?:\r?\n[ \t]+\S.*?)*\r?\n)",
                frame=(f"{key}: ", "\n"),
                side="start",
            )
            values = list(map(marker.value, blocks))
            if sum(len(value.split()) for value in values if value) <= settings.header_words * count:
                lines.append((key, marker, values))
        return lines
