"""Tags: hashtags, mentions, words in brackets and emoji, several of which together cover a class."""

import re
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy import sparse

from labelprobe.scanning.candidates import Candidate, Finder, encode
from labelprobe.scanning.characters import first_few
from labelprobe.scanning.evidence import Labels, associations, honest_evidence
from labelprobe.scanning.induction import at_an_edge
from labelprobe.scanning.markers import PatternMarker
from labelprobe.scanning.result import Kind
from labelprobe.scanning.tokens import presence

PICTURE = r"[\u2600-\u27bf\u2b00-\u2bff\U0001f000-\U0001f3fa\U0001f400-\U0001faff]"
# What colours an emoji, or joins others to it.
MODIFIERS = rf"(?:[\ufe0f\U0001f3fb-\U0001f3ff]|\u200d{PICTURE})*"
# Each kind's name, its pattern, and what must hold before and after a tag of that kind.
KINDS = (
    ("hashtags", r"#\w+", r"(?<![\w&])", r"(?!\w)"),
    ("mentions", r"@\w+", r"(?<!\w)", r"(?!\w)"),
    ("tags", r"\[[^\W\d][\w -]{0,24}\]|\([A-Z][A-Z -]{1,24}\)", "", ""),
    ("emoticons", r"[:;=]-?[()DPp]", r"(?<!\S)", r"(?!\S)"),
    ("emoji", PICTURE, r"(?<!\u200d)", MODIFIERS),
)


class TagFinder(Finder):
    """No one tag need be beyond chance. Their set must be, on rows that had no part in choosing it."""

    def propose(self, labels: Labels) -> list[Candidate]:
        settings, found = self.settings, []
        threshold = labels.threshold(len(self._kinds), settings.rare_risk)
        for (name, _, before, after), tags, has in self._kinds:
            if honest_evidence(has, labels) < threshold:
                continue
            tested = associations(has, labels, np.ones(len(tags)))
            leans = tested.recall >= settings.tag_precision * (2 * tested.recall - tested.excess)
            chosen = np.flatnonzero(leans & (tested.recall >= settings.stray) & (tested.evidence > 0))
            chosen = chosen[np.argsort(-tested.recall[chosen], kind="stable")]
            if len(classes := np.unique(tested.label[chosen])) == len(chosen):
                continue  # With one tag for each class, it is a phrase or a slot.
            by_class = ("|".join(re.escape(tags[at]) for at in chosen if tested.label[at] == each) for each in classes)
            variants = tuple(f"(?i:{either}){after if after == MODIFIERS else ''}" for either in by_class)
            pattern = f"{before}(?:{'|'.join(variants)}){'' if after == MODIFIERS else after}"
            anywhere = PatternMarker(pattern=pattern, side="inside", margins=(" ", " "))
            marker = replace(
                at_an_edge(self.texts, pattern, settings, repeated=True) or anywhere,
                description=f"the use of {name} ({first_few([tags[at] for at in chosen], 4)})",
                variants=variants,
                needles=tuple(tags[at] for at in chosen),
            )
            kind: Kind = "form" if name in ("emoji", "emoticons") else "template"
            found.append(Candidate(marker, kind, threshold, priority=settings.priorities.tags))
        return found

    @cached_property
    def _kinds(self) -> list[tuple[tuple[str, str, str, str], list[str], sparse.csr_array]]:
        """Each kind that the texts have, its tags that recur, in lower case, and their `[row, tag]`."""
        kinds, text = [], "\0".join(self.texts)
        starts = np.cumsum([len(each) + 1 for each in self.texts])
        for kind in KINDS:
            _, pattern, before, after = kind
            guarded = re.compile(f"{before}({pattern}){after}")
            matches = [match for each in re.finditer(pattern, text) if (match := guarded.match(text, each.start()))]
            which, tags = encode(match[1].lower() for match in matches)
            rows = np.searchsorted(starts, [match.start() for match in matches], side="right")
            has = presence(rows, which, (len(self.texts), len(tags)))
            if len(recurring := np.flatnonzero(has.sum(axis=0) >= self.settings.fewest_rows)) > 1:
                kinds.append((kind, [tags[at] for at in recurring], has[:, recurring]))
        return kinds
