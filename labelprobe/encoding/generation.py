"""What a model may write for a prompt, and how a class is read from it."""

import re
from dataclasses import dataclass
from functools import cached_property

from labelprobe.data.metrics import NO_LABEL
from labelprobe.data.reader import answer_spans
from labelprobe.encoding.vocabulary import Ids


@dataclass(frozen=True)
class Generation:
    """Its words are spelt as the tokenizer decodes them. `longest` counts the tokens of the longest gold reply.

    `cue` is the fixed words before the label, and `closing` those that end the reply, if no field follows the label.
    `pattern` is the user's own way to find the label in the data's replies.
    """

    labels: tuple[str, ...]
    ends: Ids
    max_new_tokens: int
    longest: int = 0
    reasons: bool = False
    cue: str = ""
    closing: str | None = None
    pattern: str = ""

    def parse(self, text: str, ended: bool) -> int:
        """The class whose label stands in the label's place, or NO_LABEL.

        Reasoning may name any class, so one that it only mentions does not count. A model that does not stop may go
        on to answer questions of its own, and then its first answer counts.
        """
        span = answer_spans(self.pattern, [text])[0] if self.pattern and ended else None
        if span and (found := self._class_of(text[slice(*span)])) != NO_LABEL:
            return found
        answer = rf"{_loosely(self.cue)}\s*({self._any_label})"
        if not self.reasons:
            match = re.match(rf"\s*{answer}", text)
        else:
            is_whole = ended and self.closing is not None
            match = re.search(rf"{answer}\s*{_loosely(self.closing or '')}\s*$", text) if is_whole else None
            match = match or (re.search(answer, text) if re.search(r"\w", self.cue) else None)
            if not match and self.closing is None and not re.search(r"\w", self.cue):
                named = {self._class_of(label) for label in re.findall(answer, text)}
                return named.pop() if len(named) == 1 else NO_LABEL  # Nothing but the label marks its place.
        return self._class_of(match[1]) if match else NO_LABEL

    @cached_property
    def _ignores_case(self) -> bool:
        """Not for codes, among which "a" is a word and "A" another class."""
        return len({label.casefold() for label in self.labels}) == len(self.labels) and min(map(len, self.labels)) > 1

    @cached_property
    def _any_label(self) -> str:
        """Longest first, and as whole words. Chinese has no spaces to tell those by."""
        letter = "[A-Za-z0-9_\u00c0-\u052f]"
        labels = "|".join(map(_loosely, sorted(self.labels, key=len, reverse=True)))
        return rf"(?<!{letter})(?{'i' if self._ignores_case else ''}:{labels})(?!{letter})"

    def _class_of(self, words: str) -> int:
        def spelling(text: str) -> str:
            return "".join((text.casefold() if self._ignores_case else text).split())

        return next((at for at, label in enumerate(self.labels) if spelling(label) == spelling(words)), NO_LABEL)


def _loosely(words: str) -> str:
    """A regular expression for these words, however they are spaced."""
    return r"\s*".join(map(re.escape, words.split()))
