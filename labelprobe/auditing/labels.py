"""Faults that show in the labels alone: shifted already, no class at all, or never an end token."""

from collections.abc import Sequence
from math import isfinite

from labelprobe.auditing.answers import MOSTLY, RowAnswer, supervised_from
from labelprobe.auditing.examples import Supervised
from labelprobe.auditing.result import Finding, rows_of
from labelprobe.auditing.subject import Subject
from labelprobe.encoding.vocabulary import IGNORED
from perturbations.errors import listing

SPARSEST = 100  # Where the number of classes is unknown, one in this many numbers must be in use.


def shifted_already(subject: Subject, examples: Sequence[Supervised]) -> list[Supervised]:
    """Transformers shifts a causal model's labels itself, and a masked model's not at all."""
    if subject.classifies:
        return []
    mask = subject.tokenizer.mask_token_id

    def is_shifted(example: Supervised) -> bool:
        ids = (*example.ids, None)
        targets = [(at, label) for at, label in enumerate(example.labels) if label != IGNORED]
        if not subject.causal:
            return all(ids[at] != mask and mask in (ids[at - 1], ids[at + 1]) for at, _ in targets)
        ahead = sum(label == ids[at + 1] != ids[at] for at, label in targets)
        return ahead > sum(label == ids[at] != ids[at + 1] for at, label in targets)

    def is_in_place(example: Supervised) -> bool:
        pairs = zip(example.ids, example.labels, strict=True)
        return all(label == IGNORED or token == (label if subject.causal else mask) for token, label in pairs)

    # Where labels are not the row's own tokens, a few stand before their like by chance.
    supervised = [example for example in examples if set(example.labels) != {IGNORED}]
    shifted = list(filter(is_shifted, supervised))
    return shifted if shifted and len(shifted) + sum(map(is_in_place, supervised)) >= MOSTLY * len(supervised) else []


def shifted_twice(subject: Subject, shifted: Sequence[Supervised]) -> Finding:
    message = (
        "Each label is the token after its own place. The model shifts labels itself, so it learns to skip a token."
        if subject.causal
        else "Each label stands next to the mask token, so the mask's own output is never trained."
    )
    example = supervised_from(subject, shifted[0], shifted[0].labels, 0).draw(subject)
    return Finding("misaligned", message, "Put each label at its own token's place.", rows_of(shifted), example)


def impossible_classes(subject: Subject, examples: Sequence[Supervised]) -> tuple[list[Supervised], Finding | None]:
    """A classifier's other rows, and a finding for those whose label is none of its classes."""
    if not subject.classifies:
        return list(examples), None
    used = {example.labels for example in examples}
    count = SPARSEST * len(used) if subject.has_stand_in_head else subject.base.config.num_labels
    fractions = sum(label % 1 != 0 for example in examples for label in example.labels[:1])
    is_score = 2 * fractions > len(examples) if subject.has_stand_in_head else subject.regresses

    def is_possible(labels: tuple[float, ...]) -> bool:
        if is_score:
            return all(map(isfinite, labels))
        if len(labels) > 1:
            fits = subject.has_stand_in_head or len(labels) == count
            return fits and all(0 <= label <= 1 or label == IGNORED for label in labels)
        return all(label == IGNORED or (label % 1 == 0 and 0 <= label < count) for label in labels)

    impossible = {labels for labels in used if not is_possible(labels)}
    odd = [example for example in examples if example.labels in impossible]
    if not odd:
        return list(examples), None
    shown = dict.fromkeys(" ".join(f"{label:g}" for label in example.labels) for example in odd)
    wanted = "a whole number from 0" + ("" if subject.has_stand_in_head else f" to {count - 1}")
    if is_score or len(odd[0].labels) > 1:
        wanted = "a finite number" if is_score else "a value from 0 to 1 for each of the model's classes"
    finding = Finding(
        "no-target",
        f"{len(odd):,} of {len(examples):,} rows have a label that is no class: {listing(list(shown), 3)}.",
        f"Give each row {wanted}, and drop the rows that have no label.",
        rows_of(odd),
    )
    return [example for example in examples if example.labels not in impossible], finding


def never_stops(subject: Subject, answers: Sequence[RowAnswer]) -> list[str]:
    endless = [answer for answer in answers if subject.stops.isdisjoint(answer.value[-4:])] if subject.shift else []
    if not endless or len(endless) < MOSTLY * len(answers):
        return []
    is_there = any(not subject.stops.isdisjoint(a.example.ids[a.places[-1] + 1 :]) for a in endless)
    cause = "Add one after the answer, with a label"
    if is_there:
        cause = "Give it a label; a collator that masks padding by its id also masks an end token that has that id"
    how_often = "never a target" if len(endless) == len(answers) else f"no target in {len(endless):,} examples"
    return [f"The end token is {how_often}, so the model will not learn to stop after its answer. {cause}."]
