"""Marking: markers in the data, treated as a label that a layout shows. Rows go in, and other rows come out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from statistics import fmean
from typing import Any

from labelprobe.data.task import Example, Task
from labelprobe.encoding.content import Marked
from labelprobe.scanning.markers import ColumnMarker, Marker
from labelprobe.scanning.mending import marker_from_dict
from perturbations.errors import and_list

WHOLE = "text"
# A marker, the text that it is in, and the value that this text should point to.
Change = Callable[[Marker, str, int], str]


@dataclass(frozen=True)
class Marking:
    """`served` is what a live system puts in each marker's frame, where that is known.

    With `one_text`, a marker in the column "text" is in the example's whole text.
    """

    markers: tuple[Marker, ...]
    served: tuple[str | None, ...] = ()
    one_text: bool = True

    @property
    def description(self) -> str:
        return and_list(marker.description for marker in self.markers)

    @property
    def slots(self) -> list[int]:
        return sorted({marker.slot for marker in self.markers})

    def present(self, example: Example) -> Marked:
        return self._changed(example, lambda marker, text, _: text)

    def absent(self, example: Example) -> Marked:
        return self._changed(example, lambda marker, text, _: marker.remove(text, example.choices), marks=False)

    def showing(self, example: Example, values: Sequence[int]) -> Marked:
        """With the form of these classes. A row that has that form already keeps its own spelling of it."""

        def show(marker: Marker, text: str, value: int) -> str:
            put = marker.put(text, value, example.choices)
            return text if marker.read(put, example.choices) == marker.read(text, example.choices) else put

        return self._changed(example, show, values)

    def as_served(self, example: Example) -> Marked:
        def serve(marker: Marker, text: str, _: int) -> str:
            filling = self.served[self.markers.index(marker)]
            return (
                marker.remove(text, example.choices) if filling is None else marker.fill(text, filling, example.choices)
            )

        return self._changed(example, serve)

    def alike(self, slot: int, classes: int) -> list[int]:
        """For each class, the first that has the same form, so that no marker tells the two apart."""
        in_slot = [marker.forms for marker in self.markers if marker.slot == slot]
        if any(len(forms) != classes for forms in in_slot) or any(marker.on_options for marker in self.markers):
            return list(range(classes))
        forms = list(zip(*in_slot, strict=True))
        return [forms.index(form) for form in forms]

    def reliability(self, examples: Sequence[Example]) -> float:
        """The share of rows whose class the best marker gives. With several labels a text, that of the worst label."""
        best = [0.0] * len(examples[0].target)
        for marker in self.markers:
            share = fmean(self._is_right(marker, example) for example in examples)
            best[marker.slot] = max(best[marker.slot], share)
        return min(best)

    def to_dict(self) -> dict[str, Any]:
        return {
            "markers": [marker.to_dict() for marker in self.markers],
            "served": self.served,
            "one_text": self.one_text,
        }

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "Marking":
        return cls(tuple(map(marker_from_dict, saved["markers"])), tuple(saved["served"]), saved["one_text"])

    def _changed(self, example: Example, change: Change, values: Sequence[int] = (), marks: bool = True) -> Marked:
        cells = _cells(example)
        places = [(marker, place) for marker in self.markers for place in self._places(marker, example)]
        for marker, place in places:
            value = values[marker.slot] if values else 0
            cells[place] = change(marker, cells[place], int(value == place) if marker.on_options else value)
        spans: dict[str | int, list[tuple[int, int]]] = {}
        for marker, place in places if marks else ():
            spans.setdefault(place, []).extend(marker.spans(cells[place], example.choices))
        fields, choices = {name: cells[name] for name in example.fields}, range(len(example.choices))
        return Marked(cells[""], fields, example.target, tuple(cells[at] for at in choices), spans)

    def _is_right(self, marker: Marker, example: Example) -> bool:
        cells, gold = _cells(example), example.target[marker.slot]
        return all(
            marker.shown(cells[place], example.choices) == (int(gold == place) if marker.on_options else gold)
            for place in self._places(marker, example)
        )

    def _places(self, marker: Marker, example: Example) -> list[str | int]:
        if marker.on_options:
            return list(range(len(example.choices)))
        return [""] if marker.column == WHOLE and self.one_text else [marker.column]


def _cells(example: Example) -> dict[str | int, str]:
    return {"": example.text, **example.fields, **dict(enumerate(example.choices))}  # type: ignore[dict-item]


@dataclass(frozen=True)
class FieldMarking(Marking):
    """Running text has no usual form for a class. So a row shows another class by borrowing from a row of that class.

    `lenders` has those rows, by slot and class.
    """

    lenders: Mapping[tuple[int, int], Sequence[Example]] = field(default_factory=dict, compare=False)

    def showing(self, example: Example, values: Sequence[int]) -> Marked:
        with_forms = Marking(tuple(m for m in self.markers if not is_whole_field(m)), (), self.one_text)
        shown = with_forms.showing(example, values)
        fields = dict(shown.fields)
        for marker in filter(is_whole_field, self.markers):
            value = values[marker.slot]
            if value != example.target[marker.slot] and (lenders := self.lenders.get((marker.slot, value))):
                fields[marker.column] = Random(example.text).choice(lenders).fields[marker.column]
        return self.present(replace(shown, fields=fields))


def is_whole_field(marker: Marker) -> bool:
    return isinstance(marker, ColumnMarker) and not marker.forms


def with_borrowed_fields(marking: Marking, task: Task) -> Marking:
    """A column in which most rows differ has no usual form for a class, so its cells are borrowed too."""
    split = next(iter(task.splits.values()))

    def is_running_text(marker: Marker) -> bool:
        cells = split.fields.get(marker.column, ()) if isinstance(marker, ColumnMarker) else ()
        return len(set(cells)) > len(split) / 2

    markers = tuple(replace(marker, forms=()) if is_running_text(marker) else marker for marker in marking.markers)
    return run_marking(replace(marking, markers=markers).to_dict(), task) or marking


def run_marking(saved: Mapping[str, Any] | None, task: Task) -> Marking | None:
    """A run's stored marking. Held-out rows lend their fields where they can, since a model may recall the others."""
    if saved is None:
        return None
    marking = Marking.from_dict(saved)
    if not any(map(is_whole_field, marking.markers)):
        return marking
    lenders: dict[tuple[int, int], list[Example]] = {}
    for name in [name for name in ("train", "validation") if name in task.splits] or task.held_out:
        of_split: dict[tuple[int, int], list[Example]] = {}
        for example in task.splits[name].examples:
            for slot in marking.slots:
                of_split.setdefault((slot, example.target[slot]), []).append(example)
        lenders |= of_split
    return FieldMarking(marking.markers, marking.served, marking.one_text, lenders=lenders)
