"""Marker: something in a cell that gives the class. It says where it stands, takes itself out, and changes class."""

import re
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal

import pyarrow as pa

Span = tuple[int, int]
Choices = Sequence[str]
Side = Literal["start", "end", "inside"]
ABSENT = ""
OPTIONAL = ("in_content", "again", "keeps_list")  # Stored only when set: a stored marker is a part of a run's key.
NUMBER = re.compile(r"(?:^-)?\d+(?:\.\d+)?(?:[eE][-+]\d+)?")


def shape(value: str) -> str:
    return "".join("0" if c.isdigit() else "A" if c.isupper() else "a" if c.isalpha() else c for c in value)


def number(value: str) -> float | None:
    found = NUMBER.search(value)
    return float(found[0]) if found else None


# Which part of a value tells the class.
VIEWS: dict[str, Callable[[str], str]] = {
    "whole": str,
    "wording": lambda value: re.sub(r"\d+", "0", value),
    "first character": lambda value: value[:1],
    "first two characters": lambda value: value[:2],
    "last character": lambda value: value[-1:],
    "shape": shape,
    "length": lambda value: str(len(value)),
    "presence": lambda value: "present",
}


@dataclass(frozen=True, eq=False, kw_only=True)
class Marker(ABC):
    """No method but `reverse` is told the row's label, so each works on a live input. `choices` are the row's options.

    Classes are indexes. In a multi-label task they are 0 and 1, for the class `slot`. With `on_options` the marker is
    in each option and not in `column`, and they are 0 for a wrong option and 1 for the right one.
    `forms` has each class's usual value, "" where it has none. `meanings` has the class that each reading points to.
    A reading is the `view` of the value or, with `edges`, the range that it falls in.
    With `in_content` it cannot be told from the content. A test of a model may take it out, but a mend leaves it.
    """

    removable: ClassVar[bool] = True

    column: str = ""
    description: str = ""
    forms: tuple[str, ...] = ()
    meanings: Mapping[str, int] = field(default_factory=dict)
    view: str = "whole"
    edges: tuple[Any, ...] = ()
    slot: int = 0
    on_options: bool = False
    in_content: bool = False

    @abstractmethod
    def spans(self, text: str, choices: Choices = (), *, frame: bool = True) -> list[Span]:
        """Where it stands, in characters. Without `frame`, only the part that changes with the class."""

    @abstractmethod
    def remove(self, text: str, choices: Choices = ()) -> str:
        """The text without it, frame and all."""

    @abstractmethod
    def fill(self, text: str, value: str, choices: Choices = ()) -> str:
        """The text with `value` in its frame. The frame is added to a text that has none."""

    @abstractmethod
    def value(self, text: str, choices: Choices = ()) -> str | None:
        """What fills it in this text, or None if it is not there."""

    def read(self, text: str, choices: Choices = ()) -> str:
        """The one of a few readings that this text has."""
        return self.reading(self.value(text, choices))

    def reading(self, value: str | None) -> str:
        if not value:
            return ABSENT
        if not self.edges:
            return VIEWS[self.view](value)
        rank = value if isinstance(self.edges[0], str) else number(value)
        return ABSENT if rank is None else f"range {bisect_left(self.edges, rank)}"

    def gist(self, cells: pa.Array) -> pa.Array:
        """The cells, cut down where that cannot change their readings, so that many become the same."""
        return cells

    def shown(self, text: str, choices: Choices = ()) -> int | None:
        """The class that it points to in this text. Where classes share a form, the likeliest of them."""
        return self.meanings.get(self.read(text, choices))

    def put(self, text: str, target: int, choices: Choices = ()) -> str:
        """The text with that class's form in place of its own."""
        form = self.forms[target]
        return self.fill(text, form, choices) if form else self.remove(text, choices)

    def others(self, target: int, choices: Choices = ()) -> list[int]:
        """The classes whose form is not this class's."""
        return [other for other, form in enumerate(self.forms) if form != self.forms[target]]

    def reverse(self, text: str, target: int, choices: Choices = (), *, turn: int = 0) -> tuple[str, int]:
        """The text with a wrong form, and whose that is. Pass the row's number as `turn` to go round the classes."""
        others = self.others(target, choices) or [target]
        other = others[turn % len(others)]
        return self.put(text, other, choices), other

    def served_filling(self, texts: Iterable[str]) -> str | None:
        """The one value that most of these unlabelled texts have in the frame, if there is one."""
        values = Counter(map(self.value, texts))
        usual, count = max(values.items(), key=lambda pair: pair[1], default=(None, 0))
        return usual if count >= 0.8 * values.total() else None

    def to_dict(self) -> dict[str, Any]:
        own = {each.name: getattr(self, each.name) for each in fields(self)}
        return {"type": type(self).__name__, **{name: own[name] for name in own if own[name] or name not in OPTIONAL}}
