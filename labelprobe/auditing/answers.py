"""What each example is trained to give, and the faults that show in the targets alone."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Sequence
from math import inf
from typing import Any, NamedTuple

import pandas as pd

from labelprobe.auditing.diagram import diagram
from labelprobe.auditing.examples import Supervised, by_line
from labelprobe.auditing.result import Finding, rows_of
from labelprobe.auditing.subject import Subject
from labelprobe.encoding.vocabulary import IGNORED

FULL_STOPS = ".。"
MOSTLY = 0.9
MOST_UNIQUE = 0.25  # The share of answers seen only once estimates how often a new row brings a new answer.


class Answer(NamedTuple):
    """`value` is the class: target tokens, which stand at `places` in the example, or a classifier's label."""

    example: Supervised
    value: tuple[Any, ...]
    places: tuple[int, ...] = ()

    @property
    def row(self) -> int:
        return self.example.row

    def name(self, subject: Subject) -> str:
        return f"class {' '.join(map(str, self.value))}" if subject.classifies else subject.quote(self.value)

    def draw(self, subject: Subject, telling: int = 0, marker: Collection[int] = ()) -> pd.DataFrame:
        """From the target `telling` on, which is the first that tells the classes apart."""
        ids = self.example.ids
        if subject.classifies:
            targets = {len(ids) - 1 if subject.causal else 0: self.name(subject)}
        else:
            pairs = list(zip(self.places, self.value, strict=True))[telling:]
            targets = {place - subject.shift: subject.token(token).strip() or "␣" for place, token in pairs}
        return diagram(subject, f"row {self.row}", ids, targets, {*marker, *self.places[telling:]})


def shifted_twice(subject: Subject, examples: Sequence[Supervised]) -> Finding | None:
    """Transformers shifts a causal model's labels itself, and a masked model's not at all."""
    if subject.classifies:
        return None
    mask = subject.tokenizer.mask_token_id

    def is_shifted(example: Supervised) -> bool:
        ids = (*example.ids, None)
        targets = [(at, label) for at, label in enumerate(example.labels) if label != IGNORED]
        if not subject.causal:
            return all(ids[at] != mask and mask in (ids[at - 1], ids[at + 1]) for at, _ in targets)
        ahead = sum(label == ids[at + 1] != ids[at] for at, label in targets)
        return ahead > sum(label == ids[at] != ids[at + 1] for at, label in targets)

    supervised = [example for example in examples if set(example.labels) != {IGNORED}]
    shifted = list(filter(is_shifted, supervised))
    if not shifted or len(shifted) < MOSTLY * len(supervised):
        return None
    message = (
        "Each label is the token after its own place. The model shifts labels itself, so it learns to skip a token."
        if subject.causal
        else "Each label stands next to the mask token, so the mask's own output is never trained."
    )
    example = _supervised(subject, shifted[0], shifted[0].labels, 0).draw(subject)
    return Finding("misaligned", message, "Put each label at its own token's place.", rows_of(shifted), example)


def find_answers(subject: Subject, examples: Sequence[Supervised], after: str | None, shifted: bool) -> list[Answer]:
    """The supervised tokens, from `after` on. With `shifted`, as they would be with their shift undone."""
    if subject.classifies:
        return [Answer(example, () if IGNORED in example.labels else example.labels) for example in examples]
    answers = []
    for example in examples:
        labels = (IGNORED, *example.labels[:-1]) if shifted and subject.causal else example.labels
        answers.append(_supervised(subject, example, labels, _end_of(subject, example, after) if after else 0))
    last_turns = list(map(_last_stretch, answers))
    return last_turns if subject.causal and len({turn.value for turn in last_turns if turn.value}) > 1 else answers


def is_closed_set(answers: Sequence[Answer]) -> bool:
    counts = Counter(answer.value for answer in answers if answer.value)
    return sum(count == 1 for count in counts.values()) <= MOST_UNIQUE * counts.total()


def supervises_everything(subject: Subject, answers: Sequence[Answer]) -> bool:
    whole = sum(len(answer.places) >= len(answer.example.ids) - 2 > 0 for answer in answers)
    return subject.causal and not subject.classifies and whole >= MOSTLY * len(answers)


def sort_out(subject: Subject, answers: Sequence[Answer], after: str | None) -> tuple[list[Answer], list[Finding]]:
    """The whole answers, and a finding for each way in which the others supervise nothing of the class."""
    if subject.classifies:
        unlabelled = rows_of(answer for answer in answers if not answer.value)
        finding = Finding("no-target", f"{len(unlabelled):,} rows have the label -100.", "Drop them.", unlabelled)
        return [answer for answer in answers if answer.value], [finding] if unlabelled else []

    def is_filler(token: int) -> bool:
        return token in subject.special or not subject.token(token).strip().strip(FULL_STOPS)

    # A class may be a special token of its own, so filler counts as such only where nothing tells it apart.
    openings = {answer.value[0] for answer in answers if answer.value} & subject.special
    classes_are_special = len(openings - {subject.tokenizer.eos_token_id}) > 1
    longest = max(len(answer.example.ids) for answer in answers)
    closing = {line[-1] for line in by_line([answer.example for answer in answers]) if len(line) > 1}
    short = sorted({a.value for a in answers if a.value and len(a.example.ids) < longest and a.example not in closing})
    groups: dict[str, list[Answer]] = {"whole": [], "nothing": [], "filler": [], "cut": []}
    for answer in answers:
        # An answer at the length limit, or at the end of a packed row, was cut if others go on from it.
        value, first = answer.value, bisect_left(short, answer.value)
        continuations = 0 if short[first : first + 1] == [value] else bisect_left(short, (*value, inf)) - first
        if not value:
            groups["nothing"].append(answer)
        elif all(map(is_filler, value)) and not (classes_are_special and value[0] != subject.tokenizer.eos_token_id):
            groups["filler"].append(answer)
        elif continuations == len(short) > 1:
            groups["cut"].append(answer)
        elif not continuations:  # An answer that is cut after it has told something is no fault, and no class.
            groups["whole"].append(answer)

    marker = f'"{after}"' if after else "the response marker"
    room = "Shorten the text and not the end of the row, or raise the maximum length."
    if closing:
        room = f"Pack whole examples only, and split none between two rows. {room}"
    reasons = {
        "nothing": (
            f"no {'answer ' * bool(after)}token is supervised: truncation cut the answer, or {marker} was not matched",
            f"{room} Check that {marker} is written and tokenized as it is in the row.",
        ),
        "filler": (
            "only a full stop, a space or an end token is supervised, whatever the class",
            "Supervise the label's own tokens, and check that truncation leaves them in.",
        ),
        "cut": ("the answer is cut off before it tells the classes apart", room),
    }
    findings = [
        Finding("no-target", f"In {len(own):,} of {len(answers):,} examples {cause}.", mend, rows_of(own), drawn)
        for name, (cause, mend) in reasons.items()
        if (own := groups[name]) and (drawn := own[0].draw(subject)) is not None
    ]
    return groups["whole"], findings


def _supervised(subject: Subject, example: Supervised, labels: Sequence[int], start: int) -> Answer:
    places = tuple(at for at in range(max(start, subject.shift), len(labels)) if labels[at] != IGNORED)
    return Answer(example, tuple(labels[at] for at in places), places)


def _last_stretch(answer: Answer) -> Answer:
    """In a chat of several turns, the last reply."""
    places = answer.places
    start = max((at for at in range(1, len(places)) if places[at] > places[at - 1] + 1), default=0)
    return Answer(answer.example, answer.value[start:], places[start:])


def _end_of(subject: Subject, example: Supervised, phrase: str) -> int:
    """The place after the last `phrase`. It is looked for in the text, since its tokens depend on what is beside it."""
    wanted = "".join(phrase.casefold().split())

    def count(length: int) -> int:
        return "".join(subject.tokenizer.decode(example.ids[:length]).casefold().split()).count(wanted)

    total = count(len(example.ids))
    return bisect_left(range(len(example.ids)), total, key=count) if total else len(example.ids)
