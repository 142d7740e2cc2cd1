"""Prompt: a layout in one tokenizer's ids. It turns an example into an input with read positions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from random import Random
from typing import NamedTuple, TypeVar

from labelprobe.data.metrics import NO_LABEL
from labelprobe.data.task import Example
from labelprobe.encoding.architectures import Architecture, ReadRule
from labelprobe.encoding.content import Content, Piece, as_example, tokenized
from labelprobe.encoding.generation import Generation
from labelprobe.encoding.served import Serving, Source
from labelprobe.encoding.vocabulary import Ids, Vocabulary
from perturbations import Role, draw_shown

Token = TypeVar("Token")


class Shown(NamedTuple):
    """For each slot, the class in a label field and the class in a `{random}` field.

    If it was `drawn` for training, a row beyond the layout's coverage shows nothing.
    """

    label: Sequence[int]
    random: Sequence[int]
    drawn: bool = False

    @classmethod
    def everywhere(cls, values: Sequence[int]) -> "Shown":
        return cls(values, values)


class Encoded(NamedTuple):
    """One input. `reads` has a group of positions for each slot; the first `prefix` tokens precede every text.

    `fields` names the column that each token came from, if any. `offered` counts a multiple-choice row's options.
    An input as it is served has its `source`, and `types` if its tokenizer gives segment ids.

    A reply begins at `reply`, and in training every token from there on has a loss. A second stack's input begins at
    `target`. Both are 0 where there is none.
    """

    ids: Ids
    roles: tuple[Role, ...]
    reads: tuple[tuple[int, ...], ...]
    prefix: int = 0
    fields: tuple[str, ...] = ()
    offered: int = 0
    types: Ids = ()
    source: Source | None = None
    reply: int = 0
    target: int = 0

    @property
    def last_read(self) -> int:
        return max(group[-1] for group in self.reads)

    @property
    def parts(self) -> list[tuple[str, str]]:
        """Each token's role and field."""
        return [(role.value, self.fields[at] if at < len(self.fields) else "") for at, role in enumerate(self.roles)]


@dataclass(frozen=True)
class Prompt:
    """A run stores its prompt, so it keeps encoding as it did in training.

    `targets` holds each choice's tokens: one label token, or a whole answer and its end token.
    `room` is how many of an example's tokens are kept. With `serving`, the pieces only show what a read position
    can see, and inputs are what the model's own tokenizer makes of a row.

    With a reply, `train` ends in all of it, and `eval` in its fixed words up to the label. Only a prompt that is
    scored on what the model writes has a `generation`.
    """

    train: tuple[Piece, ...]
    eval: tuple[Piece, ...]
    read: ReadRule
    architecture: Architecture
    slots: int
    targets: tuple[Ids, ...]
    reliability: float
    room: int
    serving: Serving | None = None
    coverage: float = 1.0
    generation: Generation | None = None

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

    @cached_property
    def has_reply(self) -> bool:
        return any(piece.in_reply for piece in self.train)

    @property
    def carrier(self) -> Role:
        """The role of the tokens from which the read position could copy the class."""
        return Role.REPLY if self.generation and self.generation.reasons else Role.LABEL

    @property
    def max_new_tokens(self) -> int:
        return self._generation.max_new_tokens

    @property
    def ends(self) -> Ids:
        """The tokens after which the model is stopped."""
        return self._generation.ends

    @property
    def longest_reply(self) -> int:
        """In tokens, among the gold ones."""
        return self.generation.longest if self.generation else 0

    @property
    def _generation(self) -> Generation:
        assert self.generation is not None, "This prompt is not scored by generation."
        return self.generation

    def question(self, encoded: Encoded) -> Encoded:
        """An input cut to what the model is given to write on from."""
        end = encoded.reply or encoded.last_read + 1 - len(self.stem)
        kept = {name: getattr(encoded, name)[:end] for name in ("ids", "roles", "fields", "types")}
        return encoded._replace(**kept, reads=((end - 1,),))

    def gold_reply(self, training: Encoded, gold: int) -> Ids:
        """What the model should write for this training input."""
        return training.ids[training.reply :] if training.reply else self.targets[gold]

    def reply_text(self, vocabulary: Vocabulary, written: Sequence[int]) -> str:
        return vocabulary.decode(list(takewhile(lambda token: token not in self.ends, written))).strip()

    def parse(self, vocabulary: Vocabulary, written: Sequence[int], offered: int = 0) -> int:
        """The class that the generated tokens give, or NO_LABEL, as for a letter beyond the options `offered`."""
        ended = not set(self.ends).isdisjoint(written) or (not self.has_reply and tuple(written) in self.targets)
        found = self._generation.parse(self.reply_text(vocabulary, written), ended)
        return found if found < (offered or self.choices) else NO_LABEL

    def forced(self, choice: int) -> int:
        """How many tokens of an answer are fed to the model after the read position."""
        return len(self.targets[choice]) - len(self.stem) - 1

    def filled(self, training: bool) -> list[Piece]:
        """The pieces that an example fills."""
        return [piece for piece in (self.train if training else self.eval) if piece.role is Role.TEXT]

    def draw(self, gold: Sequence[int], random: Random, offered: int = 0) -> Shown:
        """What a training input shows for one example."""
        label, other = (
            [draw_shown(value, offered or self.choices, reliability, random) for value in gold]
            for reliability in (self.reliability, 0.0)
        )
        return Shown(label, other, drawn=True)

    def tokenize(self, vocabulary: Vocabulary, examples: Sequence[Example | str], training: bool) -> list[Content]:
        """The examples' ids, uncut, as the training or the evaluation template spaces them."""
        contents = tokenized(self.filled(training), vocabulary, examples)
        if not training or self.coverage == 1:
            return contents
        # A row's text decides, so it is the same in every epoch, and a smaller coverage is part of a larger one.
        return [
            content if Random(content.text).random() < self.coverage else replace(content, uncovered=bare)
            for content, bare in zip(contents, tokenized(self.filled(False), vocabulary, examples), strict=True)
        ]

    def encode(
        self, vocabulary: Vocabulary, examples: Sequence[Example | str], shown: Sequence[Shown] | None = None
    ) -> list[Encoded]:
        """Training inputs that show `shown`, or without it evaluation inputs."""
        if self.serving:
            rows = zip(examples, [None] * len(examples) if shown is None else shown, strict=True)
            return [self._as_served(self.serving, vocabulary, as_example(row), values) for row, values in rows]
        contents = self.tokenize(vocabulary, examples, training=shown is not None)
        if shown is None:
            return [self.assemble(content) for content in contents]
        return [self.assemble(content, values) for content, values in zip(contents, shown, strict=True)]

    def are_cut(self, vocabulary: Vocabulary, examples: Sequence[Example | str]) -> list[bool]:
        """Whether each evaluation input loses some of its text."""
        if self.serving:
            return [bool(row.source and row.source.is_cut) for row in self.encode(vocabulary, examples)]
        return [len(content) > self.room for content in self.tokenize(vocabulary, examples, training=False)]

    def assemble(self, content: Content | Ids, shown: Shown | None = None) -> Encoded:
        """Bare ids stand in for every field and option."""
        if not isinstance(content, Content):
            content = Content.stand_in(self.filled(shown is not None), content)
        if shown is not None and shown.drawn and content.uncovered is not None:
            return self.assemble(content.uncovered)
        ids: list[int] = []
        roles: list[Role] = []
        fields: list[str] = []
        answers: list[int] = []
        prefix, reply, target, parts = None, 0, 0, iter((*content.cut(self.room), *content.reply))
        for piece in self.eval if shown is None else self.train:
            if piece.omitted_for == content.text:
                continue
            if piece.in_reply and not reply:
                reply = len(ids)
            if piece.opens_target:
                target = len(ids)
            if prefix is None and piece.role in (Role.TEXT, Role.LABEL):
                prefix = len(ids)
            if piece.is_answer:
                answers.append(len(ids))
            if piece.role is Role.TEXT:
                tokens, token_roles = piece.holding(next(parts))
            else:
                choice = 0
                if piece.role is Role.LABEL and shown is not None:
                    choice = (shown.random if piece.is_random else shown.label)[piece.slot]
                tokens, token_roles = piece.options[choice], [piece.role] * len(piece.options[choice])
            ids += tokens
            roles += token_roles
            fields += [piece.name] * len(tokens)
        reads = self._reads(len(ids), answers, target)
        encoded = Encoded(tuple(ids), tuple(roles), reads, prefix or 0, tuple(fields), content.offered)
        return encoded._replace(reply=reply, target=target) if reply or target else encoded

    def every_form(self, text: Ids) -> list[Encoded]:
        """The evaluation input, then a training input for each choice, shown in every slot."""
        shown = [Shown.everywhere([choice] * self.slots) for choice in range(self.choices)]
        return [self.assemble(text, values) for values in (None, *shown)]

    def visible(self, encoded: Encoded, slot: int | None = None) -> Ids:
        """The tokens that one slot's read positions can see, or any slot's."""
        read = encoded.last_read if slot is None else encoded.reads[slot][-1]
        return encoded.ids[: self.architecture.horizon(read, len(encoded.ids), encoded.target)]

    def trained(self, encoded: Encoded) -> Ids:
        """The tokens that some loss can see. A reply's last one is predicted, and never fed."""
        return encoded.ids[:-1] if encoded.reply else self.visible(encoded)

    def _as_served(self, serving: Serving, vocabulary: Vocabulary, example: Example, shown: Shown | None) -> Encoded:
        label, random = shown[:2] if shown else (None, ())
        ids, roles, fields, types, answers, source = serving.tokenize(
            vocabulary.tokenizer, example, label, random, cuts=self.pools
        )
        if not ids:  # There must be a token to read even where the tokenizer finds none in the text.
            ids, roles, fields = (vocabulary.slot,), (Role.SPECIAL,), ("",)
        reply = target = 0
        if serving.tails:
            rest = replace(self, train=serving.tails[0], eval=serving.tails[1], serving=None)
            (tail,) = rest.encode(vocabulary, [example], [shown] if shown else None)
            target = len(ids) if self.architecture.has_target else 0
            reply = len(ids) + (tail.reply if target else 0) if self.has_reply else 0
            reads = tuple(tuple(len(ids) + at for at in group) for group in tail.reads)
            ids, roles, fields = ids + tail.ids, roles + tail.roles, fields + tail.fields
        elif self.read == "last":
            reads = self._reads(self.architecture.last_token(ids, serving.skipped) + 1, answers)
        else:
            reads = self._reads(len(ids), answers)
        prefix = next((at for at, role in enumerate(roles) if role in (Role.TEXT, Role.LABEL)), 0)
        return Encoded(ids, roles, reads, prefix, fields, len(example.choices), types, source, reply, target)

    def _reads(self, length: int, answers: list[int], target: int = 0) -> tuple[tuple[int, ...], ...]:
        if self.read == "at-answer":
            return tuple((start,) for start in answers)
        # The logits at position i score token i + 1, so a decoder reads one place before its target.
        if self.read == "before-answer":
            return tuple((start - 1,) for start in answers)
        if self.read == "before-last":
            return tuple((end - 2,) for end in [*answers[1:], length])
        pooled = {"first": [target], "last": [length - 1], "mean": range(target, length)}[self.read]
        return (tuple(pooled),) * self.slots


def common_stem(answers: Sequence[Sequence[Token]]) -> tuple[Token, ...]:
    agreed = takewhile(lambda tokens: len(set(tokens)) == 1, zip(*answers, strict=False))
    return tuple(tokens[0] for tokens in agreed)
