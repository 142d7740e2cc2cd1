"""Affixes: characters stuck on to the first or last word, where no token boundary shows them."""

import re
from collections import Counter
from collections.abc import Sequence

from labelprobe.scanning.candidates import Candidate, best_view
from labelprobe.scanning.characters import ALNUM, quoted
from labelprobe.scanning.evidence import Labels
from labelprobe.scanning.markers import Side
from labelprobe.scanning.patterns import PatternMarker

LONGEST = 16
WORD = re.compile(f"{ALNUM}+")


class Affixes:
    """An affix is hardly ever found on a word elsewhere, and leaves a known word when it is taken off."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._found = []
        words = [WORD.findall(text[:400] if len(text) < 400 else f"{text[:200]} {text[-200:]}") for text in texts]
        sides: tuple[tuple[Side, int], ...] = (("start", 1), ("end", -1))
        for side, step in sides:
            # Turned round, an ending is a beginning.
            outer = [
                own[::step][0][::step] for own, text in zip(words, texts, strict=True) if WORD.match(text[::step][:1])
            ]
            inner = Counter(word.lower()[::step] for own in words for word in own[::step][1:])
            if affixes := _affixes(outer, inner):
                either = "|".join(re.escape(affix[::step]) for affix in sorted(affixes, key=len, reverse=True))
                listed = ", ".join(quoted(affix[::step]) for affix in affixes[:3]) + ", …" * (len(affixes) > 3)
                pattern = rf"\A(?:{either})" if step > 0 else rf"(?:{either})\Z"
                marker = PatternMarker(description=f"{listed} at the {side}", pattern=pattern, side=side, reach=LONGEST)
                self._found.append((marker, [marker.value(text) for text in texts]))

    def propose(self, labels: Labels) -> list[Candidate]:
        bar = labels.bar(20)
        return [
            Candidate(marker, "template", bar, "loose", 1.02)
            for marker, values in self._found
            if best_view([marker], values, labels)[1] >= bar
        ]


def _affixes(outer: list[str], inner: Counter[str]) -> list[str]:
    hosts: dict[str, list[str]] = {}
    for word in outer:
        for size in range(1, min(len(word), LONGEST) + 1):
            hosts.setdefault(word[:size], []).append(word[size:].lower())
    hosts = {affix: rests for affix, rests in hosts.items() if len(rests) >= max(4, len(outer) / 200)}
    elsewhere, lowered = Counter[str](), {affix.lower() for affix in hosts}
    for word, count in inner.items():
        for size in range(1, len(word) + 1):
            if word[:size] not in lowered:
                break
            elsewhere[word[:size]] += count
    scores = {}
    for affix, rests in hosts.items():
        known = sum(len(rest) > 1 and rest in inner for rest in rests)
        stuck = [rest for rest in rests if rest]
        if elsewhere[affix.lower()] <= 0.1 * len(rests) and known >= max(3, 0.4 * len(stuck)) and len(set(stuck)) > 2:
            scores[affix] = known
    kept = list[str]()
    for affix in sorted(scores, key=lambda affix: (-scores[affix], -len(affix))):
        if not any(affix.startswith(other) or other.startswith(affix) for other in kept):
            kept.append(affix)
    return kept
