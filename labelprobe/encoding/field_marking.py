"""A whole field of running text as a marker, such as an explanation that was written for the right answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any

from labelprobe.data.task import Example, Task
from labelprobe.encoding.content import Marked
from labelprobe.encoding.marking import Marking
from labelprobe.scanning.kinds import ColumnMarker
from labelprobe.scanning.markers import Marker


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

    markers = tuple(replace(own, forms=()) if is_running_text(own) else own for own in marking.markers)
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
