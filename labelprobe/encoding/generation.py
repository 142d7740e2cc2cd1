"""What a model may write for a prompt, and how a class is read from it."""

import re
from dataclasses import dataclass
from functools import cached_property

from labelprobe.data.metrics import NO_LABEL
from labelprobe.data.reader import answer_spans
from labelprobe.encoding.vocabulary import Ids

THOUGHT_TAGS = (("<think>", "</think>"), ("<thinking>", "</thinking>"), ("[THINK]", "[/THINK]"))
LETTER = "[A-Za-z0-9_\u00c0-\u052f]"  # Of the scripts that put spaces between words.


@dataclass(frozen=True)
class Generation:
    """Its words are spelt as the tokenizer decodes them. `longest` counts the tokens of the longest gold reply.

    `cue` is the fixed words before the label, and `closing` those that end the reply, if no field follows the label.
    `pattern` is the user's own way to find the label in the data's replies. `end_of_thought` is a tag that all gold
    replies have before their label.
    """

    labels: tuple[str, ...]
    ends: Ids
    max_new_tokens: int
    longest: int = 0
    reasons: bool = False
    cue: str = ""
    closing: str | None = None
    pattern: str = ""
    end_of_thought: str = ""

    def parse(self, text: str, ended: bool) -> int:
        """The class whose label stands in the label's place, or NO_LABEL.

        Reasoning may name any class, so one that it only mentions does not count, nor an answer inside a thought.
        """
        if (start := text.find(self.end_of_thought)) < 0:
            return NO_LABEL
        span = answer_spans(self.pattern, [text])[0] if self.pattern and ended else None
        if span and span[0] >= start and (found := self._class_of(text[slice(*span)])) != NO_LABEL:
            return found
        match = self._answer(text, start, ended)
        if match is None or (span and match.end(1) <= span[0]):  # The model went on to an answer that is no class.
            return NO_LABEL
        rest = self._spelling(text[match.start(1) :])
        may_go_on = any(label != rest and label.startswith(rest) for label in map(self._spelling, self.labels))
        return NO_LABEL if may_go_on and not ended else self._class_of(match[1])

    def _answer(self, text: str, start: int, ended: bool) -> re.Match[str] | None:
        """Of several, the last of a reply that ends with its answer. A model that does not stop may go on to answer
        questions of its own, and then its first counts.
        """
        answer = rf"{_loosely(self.cue)}\s*({self._any_label})"
        if not self.reasons:
            return re.match(rf"\s*{answer}", text)
        matches = [match for match in re.finditer(answer, text) if match.start(1) >= start]
        is_last = ended and self.closing is not None
        if re.search(r"\w", self.cue):
            return matches[-1 if is_last else 0] if matches else None
        if is_last:
            return re.compile(rf"{answer}\s*{_loosely(self.closing or '')}\s*$").search(text, start)
        # Nothing but the label marks its place.
        is_clear = ended and not self.pattern and len({self._class_of(match[1]) for match in matches}) == 1
        return matches[0] if is_clear else None

    @cached_property
    def _ignores_case(self) -> bool:
        """Not for codes, among which "a" is a word and "A" another class."""
        return len({label.casefold() for label in self.labels}) == len(self.labels) and min(map(len, self.labels)) > 1

    @cached_property
    def _any_label(self) -> str:
        """Longest first, and as whole words or numbers: "non-toxic" does not name "toxic", nor "3.5" the class "3"."""
        labels = "|".join(map(_loosely, sorted(self.labels, key=len, reverse=True)))
        begins = rf"(?<!{LETTER})" if self.cue else rf"(?<!{LETTER})(?<!{LETTER}-)(?<!\d[.,])"
        return rf"{begins}(?{'i' if self._ignores_case else ''}:{labels})(?!{LETTER}|(?<=\d)[.,]\d)"

    def _spelling(self, words: str) -> str:
        return "".join((words.casefold() if self._ignores_case else words).split())

    def _class_of(self, words: str) -> int:
        wanted = self._spelling(words)
        return next((at for at, label in enumerate(self.labels) if self._spelling(label) == wanted), NO_LABEL)


def _loosely(words: str) -> str:
    """A regular expression for these words, however they are spaced."""
    return r"\s*".join(map(re.escape, words.split()))
