"""Template strings to parts with roles. An input is a list of segments, and each has a role."""

import re
from dataclasses import dataclass, replace
from enum import StrEnum
from string import Formatter
from typing import NamedTuple

from perturbations.errors import InputError
from perturbations.wording import Wording

LABEL_FIELDS = ("label", "synonym", "paraphrase", "random")
PHRASE_FIELDS = ("lead", "cue", "trailer")
ANSWER_FIELDS = (*LABEL_FIELDS, "slot")
OWN_FIELDS = (*ANSWER_FIELDS, *PHRASE_FIELDS)  # Any other is filled from the example.
CHOICES = "choices"
ALL_OF_IT = (0.0, 1.0)


class Role(StrEnum):
    """What a segment, and each of its tokens, is there for."""

    SPECIAL = "special"
    INSTRUCTION = "instruction"
    LEAD = "lead"
    TEXT = "text"
    CUE = "cue"
    LABEL = "label"
    SLOT = "slot"
    TRAILER = "trailer"
    REPLY = "reply"  # A field of a reply, such as its reasoning.
    VIRTUAL = "virtual"  # The learnt tokens of prompt and prefix tuning.


class Segment(NamedTuple):
    """A stretch of an input. Joining the segments' texts gives the input."""

    role: Role
    text: str


@dataclass(frozen=True)
class Part:
    """Fixed words, or a field to fill. A field's `text` is the space that goes before its value.

    `span` is the stretch of the value that stands here, from one share of its words to another.
    """

    role: Role
    text: str = ""
    field: str | None = None
    slot: int = 0
    is_answer: bool = False
    span: tuple[float, float] = ALL_OF_IT


def stretch(text: str, span: tuple[float, float]) -> slice:
    """The characters of a span, in whole words. A text without spaces, as in Chinese, is counted in characters."""
    if span == ALL_OF_IT:
        return slice(0, len(text))
    words = [word.span() for word in re.finditer(r"\S+" if " " in text else r"\S", text)]
    kept = words[round(span[0] * len(words)) : round(span[1] * len(words))]
    return slice(kept[0][0], kept[-1][1]) if kept else slice(0, 0)


def escaped(words: str) -> str:
    """Fixed words as a template has them."""
    return words.replace("{", "{{").replace("}", "}}")


def split_template(template: str) -> list[tuple[str, str | None]]:
    """Pairs of literal text and the field that follows it."""
    try:
        parsed = list(Formatter().parse(template))
    except ValueError as error:
        raise InputError(f"The template {template!r} has an unmatched brace. Write a literal one twice.") from error
    for _, field, form, conversion in parsed:
        if field is not None and (not field.strip() or "{" in field or form or conversion):
            known = ", ".join(f"{{{name}}}" for name in ("text", CHOICES, *OWN_FIELDS))
            raise InputError(
                f"The template {template!r} has a field that is none of {known}, and no column's name. "
                "Write a literal brace twice."
            )
    return [(literal, field) for literal, field, _, _ in parsed]


def field_names(template: str) -> list[str]:
    return [field for _, field in split_template(template) if field is not None]


def content_fields(template: str) -> list[str]:
    """`text`, `choices` and the columns that a template names."""
    return [field for field in field_names(template) if field not in OWN_FIELDS]


def up_to_first_answer(template: str) -> str:
    """The template up to its first label or slot, then the slot."""
    kept = ""
    for literal, field in split_template(template):
        kept += escaped(literal)
        if field in ANSWER_FIELDS:
            return kept + "{slot}"
        kept += f"{{{field}}}" if field else ""
    return kept


def parse_parts(template: str, wording: Wording, slots: int = 1) -> list[Part]:
    """Give each stretch of a template its role, and repeat labels and slots once for each of `slots`.

    The answer, where a vocabulary head reads, is the slot, or else the last label after the text.
    """
    items = split_template(template)
    fields = [field for _, field in items]
    text_at = fields.index(content_fields(template)[0])
    answers = [at for at, field in enumerate(fields) if field in ANSWER_FIELDS]
    after_text = [at for at in answers if at > text_at]
    answer_at = fields.index("slot") if "slot" in fields else max(after_text, default=None)

    def literal_role(at: int) -> Role:
        if at <= text_at:
            return Role.LEAD if answers and answers[0] < text_at else Role.INSTRUCTION
        return Role.TRAILER if after_text and at > after_text[-1] else Role.CUE

    parts: list[Part] = []
    words, role = "", Role.CUE
    for at, (literal, field) in enumerate(items):
        words, role = words + literal, literal_role(at)
        if field in PHRASE_FIELDS and not _trails_a_label(items, at):
            words += getattr(wording, field)
        elif field and field not in PHRASE_FIELDS:
            space = " " if words.endswith(" ") else ""
            parts.append(Part(role, words.removesuffix(space)))
            words = ""
            kind = Role.LABEL if field in LABEL_FIELDS else Role.SLOT if field == "slot" else Role.TEXT
            value = Part(kind, space, field)
            for slot in range(1 if kind is Role.TEXT else slots):
                parts.append(replace(value, slot=slot, is_answer=at == answer_at))
                if _trails_a_label(items, at + 1):
                    parts.append(Part(Role.TRAILER, wording.trailer))
    parts.append(Part(role, words))
    return [part for part in parts if part.field or part.text]


def parse_reply(reply: str, wording: Wording) -> list[Part]:
    """A reply's parts. Its fixed words are a cue up to the label, and a trailer after it."""
    return parse_parts("{text}" + reply, wording)[1:]


def _trails_a_label(items: list[tuple[str, str | None]], at: int) -> bool:
    return 0 < at < len(items) and items[at] == ("", "trailer") and items[at - 1][1] in LABEL_FIELDS
