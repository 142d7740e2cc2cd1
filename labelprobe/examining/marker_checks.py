"""A marker that is not really tested must never pass as one that the model does not lean on."""

from math import log

import numpy as np

from labelprobe.data.splits import stratified_rows
from labelprobe.data.task import Example, Split, Task
from labelprobe.encoding.marking import Marking
from labelprobe.encoding.prompt import Encoded, Shown
from labelprobe.experiments.plan import MarkerOptions
from labelprobe.models.classifier import Classifier
from labelprobe.probing.contrast import Contrast, conditions_table
from labelprobe.scanning.candidates import best_view
from labelprobe.scanning.evidence import Labels
from labelprobe.scanning.markers import Marker
from labelprobe.scanning.settings import DEFAULTS
from labelprobe.store.conditions import Conditions
from perturbations import InputError, Role
from perturbations.errors import option

ROWS_CHECKED = 2_000
NAMING = r"Give a pattern for the whole marker, with a group for the part that changes: 'Routed to: (\w+) desk'."


def check_marker(classifier: Classifier, task: Task, wanted: MarkerOptions) -> None:
    """Refuse a marker whose removal or swap shows the model nothing new, or nothing that follows the class."""
    rows, marking = task.splits["test" if "test" in task.splits else "validation"], classifier.marking
    check_inputs(classifier, rows, wanted)
    # The scan's own markers have passed a stricter test, and a whole field is tested whatever it holds.
    if marking and _is_pattern(wanted) and not _follows_the_class(marking, task):
        leaning = Conditions.of(conditions_table(classifier, rows, task.classes)).leaning
        if leaning != "leans":
            name = marking.description
            raise InputError(f"In these rows, {name} does not follow the class, so it is no marker. {NAMING}")


def check_inputs(classifier: Classifier, rows: Split, wanted: MarkerOptions) -> None:
    """The part of that which needs no trained model."""
    if (marking := classifier.marking) is None:
        return
    name = marking.description
    marked = [at for at, example in enumerate(rows.examples) if _is_in(marking, example)][:ROWS_CHECKED]
    if not marked:
        raise InputError(f"No held-out row has {name}, so taking it out changes no input. Give rows that have it.")
    examples = rows.take(marked).examples
    shown = [Shown.everywhere(example.target) for example in examples]
    present, absent = (
        classifier.prompt.encode(classifier.vocabulary, list(map(change, examples)), shown)
        for change in (marking.present, marking.absent)
    )
    if _are_alike(classifier, present, absent):
        cut = any(encoded.source and encoded.source.is_cut for encoded in present)
        cause = f"is cut off at {classifier.spec.max_length:,} tokens" if cut else "never reaches the read position"
        raise InputError(
            f"Taking out {name} changes no input of {classifier.spec.model}: it {cause}, or the tokenizer erases it. "
            f"Check that the tokenizer, the template and {option('max_length')} are those that it is served with."
        )
    if not any(text.strip() for text in _words(classifier, absent)):
        raise InputError(f"Taking out {name} leaves no text in any row. {NAMING}")
    contrast = Contrast.of(classifier, rows, ROWS_CHECKED, whole=True)
    # Values that vary and tell no class apart leave nothing to swap. The model may still lean on them.
    is_noise = all(
        len(set(marker.forms)) == 1 and len(set(_values(marker, examples))) > 1 for marker in marking.markers
    )
    if _are_alike(classifier, contrast.true, contrast.swapped) and not (is_noise and _is_pattern(wanted)):
        raise InputError(f"To the model, {name} is the same for every class, so a swap changes no input. {NAMING}")


def _is_pattern(wanted: MarkerOptions) -> bool:
    return wanted.marker not in (None, "auto")


def _is_in(marking: Marking, example: Example) -> bool:
    present, absent = marking.present(example), marking.absent(example)
    return (present.text, present.fields, present.choices) != (absent.text, absent.fields, absent.choices)


def _are_alike(classifier: Classifier, ones: list[Encoded], others: list[Encoded]) -> bool:
    seen = classifier.prompt.visible
    return all(seen(one) == seen(other) for one, other in zip(ones, others, strict=True))


def _words(classifier: Classifier, inputs: list[Encoded]) -> list[str]:
    texts = (
        [token for token, role in zip(encoded.ids, encoded.roles, strict=True) if role is Role.TEXT]
        for encoded in inputs
    )
    return list(map(classifier.vocabulary.decode, texts))


def _values(marker: Marker, examples: list[Example]) -> list[str | None]:
    return [marker.value(example.fields.get(marker.column, example.text)) for example in examples]


def _follows_the_class(marking: Marking, task: Task) -> bool:
    """In the rows that its forms were learnt from."""
    learnt: list[Split] = [task.splits["train"]] if "train" in task.splits else list(task.splits.values())
    examples = [
        example for split in learnt for example in split.take(stratified_rows(split, 5 * ROWS_CHECKED)).examples
    ]
    for marker in marking.markers:
        classes = np.array([example.target[marker.slot] for example in examples])
        labels = Labels.of(classes, ("no", "yes") if task.multi_label else task.classes)
        if best_view([marker], _values(marker, examples), labels)[1] > -log(DEFAULTS.false_alarm_rate):
            return True
    return False
