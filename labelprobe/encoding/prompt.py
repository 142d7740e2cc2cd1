"""Prompt: a layout in one tokenizer's ids. It turns a text's ids into an input with read positions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from random import Random
from typing import Literal, NamedTuple

from labelprobe.encoding.vocabulary import Ids, Vocabulary
from perturbations import Role, draw_shown

ReadRule = Literal["first", "last", "mean", "at-answer", "before-answer", "before-last"]


@dataclass(frozen=True)
class Piece:
    """A segment in tokens. A label has one option for each class it may show, and the text has none."""

    role: Role
    options: tuple[Ids, ...] = ()
    slot: int = 0
    is_answer: bool = False
    is_random: bool = False
    space: str = ""


class Shown(NamedTuple):
    """For each slot, the class in a label field and the class in a `{random}` field."""

    label: Sequence[int]
    random: Sequence[int]

    @classmethod
    def everywhere(cls, values: Sequence[int]) -> "Shown":
        return cls(values, values)


class Encoded(NamedTuple):
    """One input. `reads` has a group of positions for each slot; the first `prefix` tokens precede every text."""

    ids: Ids
    roles: tuple[Role, ...]
    reads: tuple[tuple[int, ...], ...]
    prefix: int = 0

    @property
    def last_read(self) -> int:
        return max(group[-1] for group in self.reads)


@dataclass(frozen=True)
class Prompt:
    """A run stores its prompt, so it keeps encoding as it did in training.

    `targets` holds each choice's tokens: one label token, or a whole answer and its end token.
    `room` is how many of a text's tokens are kept.
    """

    train: tuple[Piece, ...]
    eval: tuple[Piece, ...]
    read: ReadRule
    causal: bool
    slots: int
    targets: tuple[Ids, ...]
    reliability: float
    room: int

    @property
    def choices(self) -> int:
        return len(self.targets)

    @property
    def pools(self) -> bool:
        """Whether the read positions give a class, and no token."""
        return self.read in ("first", "last", "mean")

    @cached_property
    def stem(self) -> Ids:
        """The tokens that all answers begin with. They are part of the input, as they tell no class apart."""
        return common_stem(self.targets)

    def forced(self, choice: int) -> int:
        """How many tokens of an answer are fed to the model after the read position."""
        return len(self.targets[choice]) - len(self.stem) - 1

    def draw(self, gold: Sequence[int], random: Random) -> Shown:
        """What a training input shows for one example."""
        label, other = (
            [draw_shown(value, self.choices, reliability, random) for value in gold]
            for reliability in (self.reliability, 0.0)
        )
        return Shown(label, other)

    def tokenize(self, vocabulary: Vocabulary, texts: Sequence[str], training: bool) -> list[Ids]:
        """The texts' ids, uncut, as the training or the evaluation template spaces them."""
        pieces = self.train if training else self.eval
        space = next(piece.space for piece in pieces if piece.role is Role.TEXT)
        # A decoder needs a token to read even where the tokenizer finds none in the text.
        nothing = (vocabulary.slot,) if self.causal else ()
        return [ids or nothing for ids in vocabulary.texts(texts, space)]

    def encode(
        self, vocabulary: Vocabulary, texts: Sequence[str], shown: Sequence[Shown] | None = None
    ) -> list[Encoded]:
        """Training inputs that show `shown`, or without it evaluation inputs."""
        tokenized = self.tokenize(vocabulary, texts, training=shown is not None)
        if shown is None:
            return [self.assemble(ids) for ids in tokenized]
        return [self.assemble(ids, values) for ids, values in zip(tokenized, shown, strict=True)]

    def assemble(self, text: Ids, shown: Shown | None = None) -> Encoded:
        ids: list[int] = []
        roles: list[Role] = []
        answers: list[int] = []
        prefix = None
        for piece in self.eval if shown is None else self.train:
            if piece.role is Role.TEXT:
                tokens = text[: self.room]
            elif piece.role is Role.LABEL and shown is not None:
                tokens = piece.options[(shown.random if piece.is_random else shown.label)[piece.slot]]
            else:
                tokens = piece.options[0]
            if prefix is None and piece.role in (Role.TEXT, Role.LABEL):
                prefix = len(ids)
            if piece.is_answer:
                answers.append(len(ids))
            ids += tokens
            roles += [piece.role] * len(tokens)
        return Encoded(tuple(ids), tuple(roles), self._reads(len(ids), answers), prefix or 0)

    def every_form(self, text: Ids) -> list[Encoded]:
        """The evaluation input, then a training input for each choice, shown in every slot."""
        shown = [Shown.everywhere([choice] * self.slots) for choice in range(self.choices)]
        return [self.assemble(text, values) for values in (None, *shown)]

    def visible(self, encoded: Encoded, slot: int | None = None) -> Ids:
        """The tokens that one slot's read positions can see, or any slot's."""
        if not self.causal:
            return encoded.ids
        return encoded.ids[: (encoded.last_read if slot is None else encoded.reads[slot][-1]) + 1]

    def _reads(self, length: int, answers: list[int]) -> tuple[tuple[int, ...], ...]:
        if self.read == "at-answer":
            return tuple((start,) for start in answers)
        # The logits at position i score token i + 1, so a decoder reads one place before its target.
        if self.read == "before-answer":
            return tuple((start - 1,) for start in answers)
        if self.read == "before-last":
            return tuple((end - 2,) for end in [*answers[1:], length])
        pooled = {"first": range(1), "last": range(length - 1, length), "mean": range(length)}[self.read]
        return (tuple(pooled),) * self.slots


def common_stem(answers: Sequence[Ids]) -> Ids:
    agreed = takewhile(lambda tokens: len(set(tokens)) == 1, zip(*answers, strict=False))
    return tuple(tokens[0] for tokens in agreed)
