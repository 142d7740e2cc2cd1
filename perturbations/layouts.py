"""A layout says how a text and a label become one input."""

from collections.abc import Mapping
from dataclasses import dataclass
from html import escape
from random import Random
from unicodedata import normalize

from perturbations.errors import ON_COMMAND_LINE, InputError, listing, option
from perturbations.forms import LabelForms
from perturbations.templates import (
    LABEL_FIELDS,
    Role,
    Segment,
    content_fields,
    field_names,
    parse_parts,
    split_template,
    up_to_first_answer,
)
from perturbations.wording import Wording


@dataclass(frozen=True)
class Layout:
    """A name, a training template and an evaluation template.

    Templates hold `{text}`, or columns and `{choices}` by name, and any of `{label}`, `{synonym}`, `{paraphrase}`,
    `{random}` and `{slot}`. `{lead}`, `{cue}` and `{trailer}` stand for the wording's phrases. `eval` defaults to
    `train` up to its first label or slot, then the slot. The class shown is the gold one with probability
    `reliability`, and otherwise a uniform draw. `marker` describes a label in disguise in the data itself, which
    is then shown in training and taken out for evaluation; `examine` sets it.
    """

    name: str
    train: str
    eval: str = ""
    reliability: float = 1.0
    marker: str = ""

    def __post_init__(self) -> None:
        if not self.name.strip():
            raise InputError("A layout needs a name.")
        if not 0 <= self.reliability <= 1:
            raise InputError(f'Layout "{self.name}": reliability is a probability, not {self.reliability}.')
        object.__setattr__(self, "reliability", float(self.reliability))
        for name in ("train", "eval"):  # As the texts are: a split accent would tokenize differently.
            object.__setattr__(self, name, normalize("NFC", getattr(self, name)))
        fields = _checked_fields(self.train)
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

    @property
    def shows_label(self) -> bool:
        return bool(self.marker or set(field_names(self.train)) & set(LABEL_FIELDS))

    @property
    def shows_class(self) -> bool:
        """Whether it has a label that can follow the class, as `{random}` cannot."""
        return bool(self.marker or set(field_names(self.train)) & set(LABEL_FIELDS) - {"random"})

    @property
    def columns(self) -> tuple[str, ...]:
        """What either template names of an example, apart from `{text}`."""
        return tuple(name for name in dict.fromkeys(content_fields(f"{self.train} {self.eval}")) if name != "text")

    @property
    def train_only(self) -> tuple[str, ...]:
        """The fields that training has and evaluation does not name."""
        return tuple(name for name in dict.fromkeys(content_fields(self.train)) if name not in field_names(self.eval))

    def _repr_html_(self) -> str:
        shown = f", right with probability {self.reliability:g}" if self.reliability < 1 else ""
        rows = [(f"training{shown}", self.train), ("evaluation", self.eval)]
        cells = "".join(f'<tr><th>{name}</th><td style="text-align:left">{_marked(t)}</td></tr>' for name, t in rows)
        return f'<table class="tex2jax_ignore mathjax_ignore"><caption>{escape(self.name)}</caption>{cells}</table>'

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
        segments, row = [], {"text": text} if isinstance(text, str) else text
        for part in parse_parts(self.eval if shown is None else self.train, wording or Wording.builtin("en")):
            if part.role is Role.TEXT and part.field not in row:
                raise InputError(
                    f'Layout "{self.name}" has the field {{{part.field}}}, and only {listing(row)} is given.'
                )
            value = row[part.field or ""] if part.role is Role.TEXT else slot if part.role is Role.SLOT else ""
            if part.field in LABEL_FIELDS:
                index = random if part.field == "random" else shown
                if index is None:
                    raise InputError(f'Layout "{self.name}" has a {{random}} field. Give its class as random=.')
                value = forms.of(part.field)[index]
            segments.append(Segment(part.role, part.text + value))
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
