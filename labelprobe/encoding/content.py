"""An example's fields in tokens, the pieces that they fill, and how they are cut to fit."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from labelprobe.data.task import Example
from labelprobe.encoding.vocabulary import Ids, Vocabulary
from perturbations import InputError, Role
from perturbations.errors import listing
from perturbations.templates import ALL_OF_IT, CHOICES, stretch

Spans = Sequence[tuple[int, int]]


@dataclass(frozen=True)
class Marked(Example):
    """An example in which some characters are a label in disguise: by field, "" for its text, or an option's number."""

    spans: Mapping[str | int, Spans] = field(default_factory=dict)


class FieldTokens(NamedTuple):
    """One field or option. The tokens at the places `marked` have the role `label`."""

    ids: Ids
    marked: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Piece:
    """A segment in tokens. A label has one option for each class it may show.

    A text is filled from the example's `field`, or without one from its whole text. If it has options, it is the list
    of choices, and they are the letters that go before each. A demonstration's pieces are `omitted_for` the text
    that it shows.
    """

    role: Role
    options: tuple[Ids, ...] = ()
    slot: int = 0
    is_answer: bool = False
    is_random: bool = False
    space: str = ""
    field: str = ""
    span: tuple[float, float] = ALL_OF_IT
    in_reply: bool = False
    opens_target: bool = False
    omitted_for: str | None = None

    @property
    def name(self) -> str:
        return self.field or ("text" if self.role is Role.TEXT else "")

    @property
    def longest(self) -> int:
        """The most tokens that it adds to an example's own."""
        lengths = [len(ids) for ids in self.options]
        return sum(lengths) if self.role is Role.TEXT else max(lengths)

    def holding(self, fields: Sequence[FieldTokens]) -> tuple[Ids, list[Role]]:
        ids: Ids = ()
        roles: list[Role] = []
        role = Role.REPLY if self.in_reply else Role.TEXT
        for letter, (tokens, marked) in zip(self.options or [()], fields, strict=False):
            ids += letter + tokens
            roles += [role] * len(letter)
            roles += [Role.LABEL if at in marked else role for at in range(len(tokens))]
        return ids, roles


@dataclass(frozen=True)
class Content:
    """For each piece that an example fills, its field or each of its options.

    Those of a `reply` are never cut, and do not count in its length. A row that shows no label in training has its
    content for the evaluation template as `uncovered`.
    """

    parts: Sequence[Sequence[FieldTokens]]
    offered: int = 0
    reply: Sequence[Sequence[FieldTokens]] = ()
    text: str = ""
    uncovered: "Content | None" = None

    @classmethod
    def of(cls, pieces: Sequence[Piece], parts: Sequence[Sequence[FieldTokens]], example: Example) -> "Content":
        asked = sum(not piece.in_reply for piece in pieces)
        return cls(parts[:asked], len(example.choices), parts[asked:], example.text)

    @classmethod
    def stand_in(cls, pieces: Sequence[Piece], ids: Ids) -> "Content":
        return cls.of(pieces, [[FieldTokens(ids)] * (len(piece.options) or 1) for piece in pieces], Example(""))

    @property
    def ids(self) -> Ids:
        return sum((cell.ids for part in (*self.parts, *self.reply) for cell in part), ())

    def __len__(self) -> int:
        return sum(len(cell.ids) for part in self.parts for cell in part)

    def cut(self, room: int) -> Sequence[Sequence[FieldTokens]]:
        """Ends are taken from the longest fields and options, down to one length for all, so no option is favoured."""
        if len(self) <= room:
            return self.parts
        lengths = sorted((len(cell.ids) for part in self.parts for cell in part), reverse=True)
        while lengths[-1] * len(lengths) <= room:
            room -= lengths.pop()
        most = room // len(lengths)
        return [[cell._replace(ids=cell.ids[:most]) for cell in part] for part in self.parts]


def as_example(row: Example | str) -> Example:
    return Example(row.lstrip(" ")) if isinstance(row, str) else row


def tokenized(pieces: Sequence[Piece], vocabulary: Vocabulary, rows: Sequence[Example | str]) -> list[Content]:
    examples = list(map(as_example, rows))
    columns = [(_options if piece.options else _field)(piece, vocabulary, examples) for piece in pieces]
    contents = [Content.of(pieces, parts, example) for example, *parts in zip(examples, *columns, strict=True)]
    if vocabulary.architecture.closes_texts:
        return contents
    # There must be a token to read even where the tokenizer finds none in the text.
    blank = Content.stand_in(pieces, (vocabulary.slot,)).parts
    return [content if len(content) else replace(content, parts=blank) for content in contents]


def _field(piece: Piece, vocabulary: Vocabulary, examples: Sequence[Example]) -> list[list[FieldTokens]]:
    if piece.field and (lacking := [example for example in examples if piece.field not in example.fields]):
        raise InputError(
            f'The template needs the field "{piece.field}", and an example has {listing(lacking[0].fields) or "none"}. '
            "Give examples with their fields, such as split.examples, and not bare texts."
        )
    cells = ((row, piece.field, row.fields[piece.field] if piece.field else row.text) for row in examples)
    return [[cell] for cell in _tokenized_cells(vocabulary, piece.space, cells, piece.span)]


def _options(piece: Piece, vocabulary: Vocabulary, examples: Sequence[Example]) -> list[list[FieldTokens]]:
    if odd := [len(example.choices) for example in examples if not 0 < len(example.choices) <= len(piece.options)]:
        raise InputError(f"An example has {odd[0]} options, and {{{CHOICES}}} takes up to {len(piece.options)} here.")
    flat = iter(_tokenized_cells(vocabulary, " ", ((e, *option) for e in examples for option in enumerate(e.choices))))
    return [[next(flat) for _ in example.choices] for example in examples]


def _tokenized_cells(
    vocabulary: Vocabulary,
    space: str,
    cells: Iterable[tuple[Example, str | int, str]],
    span: tuple[float, float] = ALL_OF_IT,
) -> list[FieldTokens]:
    texts = []
    for example, place, text in cells:
        kept, marked = stretch(text, span), example.spans.get(place, ()) if isinstance(example, Marked) else ()
        texts.append((text[kept], [(max(0, start - kept.start), end - kept.start) for start, end in marked]))
    return [
        FieldTokens(ids, vocabulary.places(text, space, spans) if spans else frozenset())
        for (text, spans), ids in zip(texts, vocabulary.texts([text for text, _ in texts], space), strict=True)
    ]
