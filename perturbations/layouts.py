"""A layout says how a text and a label become one input."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from html import escape
from random import Random
from unicodedata import normalize

from perturbations.errors import ON_COMMAND_LINE, InputError, listing, option
from perturbations.forms import LabelForms
from perturbations.templates import (
    ANSWER_FIELDS,
    CHOICES,
    LABEL_FIELDS,
    PHRASE_FIELDS,
    Part,
    Role,
    Segment,
    content_fields,
    field_names,
    parse_parts,
    parse_reply,
    split_template,
    stretch,
    up_to_first_answer,
)
from perturbations.wording import Wording

NEEDS = {
    "offset": "a label after the text and no {slot}, as Case 0 has",
    "position": "a label before the text, as Case 1 has",
    "reliability": "a label in the training template",
    "coverage": "a label in the training template",
}


@dataclass(frozen=True)
class Layout:
    """A name, a training template and an evaluation template.

    Templates hold `{text}`, or columns and `{choices}` by name, and any of `{label}`, `{synonym}`, `{paraphrase}`,
    `{random}` and `{slot}`. `{lead}`, `{cue}` and `{trailer}` stand for the wording's phrases. `eval` defaults to
    `train` up to its first label or slot, then the slot. The class shown is the gold one with probability
    `reliability`, and otherwise a uniform draw. `marker` describes a label in disguise in the data itself, which
    is then shown in training and taken out for evaluation; `examine` sets it.

    A `reply` follows the text. The model is trained on all of it, and writes it itself in use. It holds `{label}`
    once, and any columns. `train` is then the prompt.

    Only the share `coverage` of the training rows show the label. `offset` puts that many tokens after a label that
    follows the text. `position` moves one that precedes the text into it, behind that share of its words.
    """

    name: str
    train: str = "{text}"
    eval: str = ""
    reliability: float = 1.0
    marker: str = ""
    reply: str = ""
    coverage: float = 1.0
    offset: int | None = None
    position: float | None = None

    def __post_init__(self) -> None:
        if not self.name.strip():
            raise InputError("A layout needs a name.")
        for name, kind in (("reliability", "a probability"), ("coverage", "a share"), ("position", "a share")):
            if (value := getattr(self, name)) is not None:
                if not 0 <= value <= 1:
                    raise InputError(f'Layout "{self.name}": {name} is {kind}, not {value}.')
                object.__setattr__(self, name, float(value))
        if self.offset is not None:
            if self.offset < 0 or not float(self.offset).is_integer():
                raise InputError(f'Layout "{self.name}": offset is a number of tokens, not {self.offset}.')
            object.__setattr__(self, "offset", int(self.offset))
        for name in ("train", "eval", "reply"):  # As the texts are: a split accent would tokenize differently.
            object.__setattr__(self, name, normalize("NFC", getattr(self, name)))
        fields = _checked_fields(self.train)
        if self.reply:
            self._check_reply()
        for name in ("coverage", "offset", "position"):
            if getattr(self, name) != getattr(Layout, name) and not self.can_vary(name):
                raise InputError(f'Layout "{self.name}" cannot have {name} set, which needs {NEEDS[name]}.')
        if not self.eval:
            if set(fields[: fields.index(content_fields(self.train)[0])]) & {*LABEL_FIELDS, "slot"}:
                name = option("eval_template" if ON_COMMAND_LINE.get() else "eval")
                raise InputError(
                    f"The template {self.train!r} has a label or slot before the text, so it needs an evaluation "
                    f"template too. Give one with {name}."
                )
            object.__setattr__(self, "eval", up_to_first_answer(self.train))
        if set(_checked_fields(self.eval)) & set(LABEL_FIELDS):
            raise InputError(
                f"The evaluation template {self.eval!r} shows a label, which is unknown at evaluation. "
                "Put {slot} in its place."
            )

    def _check_reply(self) -> None:
        fields = field_names(self.reply)
        if fields.count("label") != 1:
            raise InputError(
                f"The reply {self.reply!r} must hold {{label}} exactly once, as in "
                "'Because {explanation} Answer: {label}'. Without it no class can be read from what the model writes."
            )
        if odd := [name for name in fields if name != "label" and name in (*ANSWER_FIELDS, "text", CHOICES)]:
            raise InputError(f"The reply {self.reply!r} has {{{odd[0]}}}. A reply holds {{label}} and columns by name.")
        for prompt in (self.train, self.eval):
            if set(field_names(prompt)) & set(ANSWER_FIELDS):
                raise InputError(
                    f"With a reply, the template {prompt!r} is what the model is asked. Take its label or slot out."
                )
        if self.reliability < 1:
            raise InputError(f'Layout "{self.name}": the label of a reply is always right. Leave out reliability.')

    def can_vary(self, name: str) -> bool:
        """Whether the training template has the label that `reliability`, `coverage`, `offset` or `position` needs."""
        fields = field_names(self.train)
        text_at = fields.index(content_fields(self.train)[0])
        places = {"position": fields[:text_at], "offset": [] if "slot" in fields else fields[text_at:]}
        return bool(set(places.get(name, fields)) & set(LABEL_FIELDS))

    @property
    def shows_label(self) -> bool:
        return bool(self.marker or self.reply or set(field_names(self.train)) & set(LABEL_FIELDS))

    @property
    def shows_class(self) -> bool:
        """Whether it has a label that can follow the class, as `{random}` cannot."""
        return bool(self.marker or self.reply or set(field_names(self.train)) & set(LABEL_FIELDS) - {"random"})

    @property
    def columns(self) -> tuple[str, ...]:
        """What the templates and the reply name of an example, apart from `{text}`."""
        names = content_fields(f"{self.train} {self.eval} {self.reply}")
        return tuple(name for name in dict.fromkeys(names) if name != "text")

    @property
    def reasoning(self) -> tuple[str, ...]:
        """The fields that the reply has before its label."""
        fields = field_names(self.reply)
        before = fields[: fields.index("label")] if fields else []
        return tuple(name for name in dict.fromkeys(content_fields(self.reply)) if name in before)

    @property
    def train_only(self) -> tuple[str, ...]:
        """The fields that training has and evaluation does not name."""
        return tuple(name for name in dict.fromkeys(content_fields(self.train)) if name not in field_names(self.eval))

    def _repr_html_(self) -> str:
        shown = f", right with probability {self.reliability:g}" if self.reliability < 1 else ""
        rows = [(f"training{shown}", self.train), ("evaluation", self.eval)]
        rows += [("reply", self.reply)] if self.reply else []
        cells = "".join(f'<tr><th>{name}</th><td style="text-align:left">{_marked(t)}</td></tr>' for name, t in rows)
        return f'<table class="tex2jax_ignore mathjax_ignore"><caption>{escape(self.name)}</caption>{cells}</table>'

    def parts(self, wording: Wording, training: bool, slots: int = 1) -> list[Part]:
        """A template's parts, with the label where `offset` and `position` put it. The reply is not among them."""
        parts = parse_parts(self.train if training else self.eval, wording, slots)
        if training and self.offset:
            for end in reversed([at + 1 for at, part in enumerate(parts) if part.is_answer]):
                parts[end:end] = [Part(Role.TRAILER, wording.trailer)] * self.offset
        if training and self.position:
            text_at = next(at for at, part in enumerate(parts) if part.role is Role.TEXT)
            (first, *lead), text = parts[:text_at], parts[text_at]
            before = replace(text, text="", span=(0.0, self.position))
            after = [replace(text, span=(self.position, 1.0))] if self.position < 1 else []
            parts[: text_at + 1] = [before, replace(first, text=" " + first.text.lstrip(" ")), *lead, *after]
        return parts

    def joined_reply(self) -> tuple[str, str]:
        """What ends the prompt, and the reply with any space that it begins with.

        A line break tells the model that a text is over. After fixed words, such as "Answer:", a space does.
        """
        literal, field = split_template(self.train)[-1]
        if self.reply[0].isspace() or (field is None and literal[-1].isspace()):
            return "", self.reply
        return ("", " " + self.reply) if field in (None, *PHRASE_FIELDS) else ("\n", self.reply)

    def render(
        self,
        text: str | Mapping[str, str],
        forms: LabelForms,
        shown: int | None = None,
        *,
        random: int | None = None,
        wording: Wording | None = None,
        slot: str = "[MASK]",
    ) -> list[Segment]:
        """The training input that shows class `shown`, or without one the evaluation input.

        `text` may be a mapping from field names to values. `random` is the class for a `{random}` field.
        """
        segments, row = list[Segment](), {"text": text} if isinstance(text, str) else text
        wording = wording or Wording.builtin("en")
        parts = self.parts(wording, training=shown is not None)
        asked = len(parts)
        if self.reply:
            joint, reply = self.joined_reply()
            parts += [Part(Role.CUE, joint)] if joint else []
            parts += [] if shown is None else parse_reply(reply, wording)
        for part in parts:
            if part.role is Role.TEXT and part.field not in row:
                raise InputError(
                    f'Layout "{self.name}" has the field {{{part.field}}}, and only {listing(row)} is given.'
                )
            value = row[part.field or ""] if part.role is Role.TEXT else slot if part.role is Role.SLOT else ""
            value = value[stretch(value, part.span)]
            if part.field in LABEL_FIELDS:
                index = random if part.field == "random" else shown
                if index is None:
                    raise InputError(f'Layout "{self.name}" has a {{random}} field. Give its class as random=.')
                value = forms.of(part.field)[index]
            is_written = part.role is Role.TEXT and len(segments) >= asked
            segments.append(Segment(Role.REPLY if is_written else part.role, part.text + value))
        return segments


def draw_shown(gold: int, choices: int, reliability: float, random: Random) -> int:
    """The gold class with probability `reliability`, otherwise a uniform draw from all classes."""
    # Both numbers are always drawn, so that layouts of any reliability use the generator alike.
    coin, uniform = random.random(), int(random.random() * choices)
    return gold if coin < reliability else uniform


def _marked(template: str) -> str:
    """A template as HTML, with its labels highlighted."""
    tags = {field: "mark" if field in LABEL_FIELDS else "code" for field in field_names(template)}
    return "".join(
        escape(literal).replace("\n", "↵") + (f"<{tags[field]}>{{{field}}}</{tags[field]}>" if field else "")
        for literal, field in split_template(template)
    )


def _checked_fields(template: str) -> list[str]:
    fields = field_names(template)
    if fields.count("text") > 1 or not content_fields(template):
        raise InputError(f"The template {template!r} must hold {{text}} exactly once, or columns by name in its place.")
    if fields.count("slot") > 1:
        raise InputError(f"The template {template!r} may hold {{slot}} only once.")
    return fields
