"""What each example is trained to give, and its alignment diagram."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from math import inf
from statistics import median
from typing import Any, NamedTuple

import pandas as pd

from labelprobe.auditing.examples import Supervised, are_chats, by_line, last_reply
from labelprobe.auditing.result import Finding, rows_of
from labelprobe.auditing.subject import Subject
from labelprobe.encoding.vocabulary import IGNORED
from labelprobe.notices import Notice
from perturbations import Role

FULL_STOPS = ".。"
MOSTLY = 0.9
MOST_UNIQUE = 0.25  # The share of answers seen only once estimates how often a new row brings a new answer.
LONGEST_NAME, MOST_CLASSES = 12, 1000  # Answers of more tokens, or of more kinds, are not taken for names of classes.
LAST_TOKENS = 4  # Of an answer, among which its end token stands.
ROWS_OF_A_CLASS = 10


def diagram(
    subject: Subject,
    title: str,
    ids: Sequence[int],
    targets: Mapping[int, str],
    label: Collection[int] = (),
    sees: int | None = None,
) -> pd.DataFrame:
    """`targets` are by read position, and `label` the positions that hold the class. The first read sees `sees`."""

    def role(position: int) -> Role:
        if ids[position] in subject.special:
            return Role.SLOT if ids[position] == subject.tokenizer.mask_token_id else Role.SPECIAL
        return Role.LABEL if position in label else Role.TEXT

    if sees is None:
        sees = subject.architecture.horizon(min(targets, default=-1), len(ids))
    positions = range(len(ids))
    return pd.DataFrame(
        {
            "layout": title,
            "position": positions,
            "token": [subject.token(index) for index in ids],
            "role": [role(position).value for position in positions],
            "visible": [position < sees for position in positions],
            "read": [position in targets for position in positions],
            "target": [targets.get(position, "") for position in positions],
        }
    )


class RowAnswer(NamedTuple):
    """`value` is the class: target tokens, which stand at `places` in the example, or a classifier's label.

    `reasoning` are the places of what the model is trained to write in its reply before it gives the class.
    """

    example: Supervised
    value: tuple[Any, ...]
    places: tuple[int, ...] = ()
    reasoning: tuple[int, ...] = ()

    @property
    def row(self) -> int:
        return self.example.row

    def ends(self, subject: Subject) -> bool:
        return not subject.stops.isdisjoint(self.value[-LAST_TOKENS:])

    def after(self, count: int) -> "RowAnswer":
        """With its first `count` tokens taken for reasoning."""
        return RowAnswer(self.example, self.value[count:], self.places[count:], self.reasoning + self.places[:count])

    def name(self, subject: Subject) -> str:
        return f"class {' '.join(map(str, self.value))}" if subject.classifies else subject.quote(self.value)

    def draw(self, subject: Subject, telling: int = 0, marker: Collection[int] = ()) -> pd.DataFrame:
        """From the target `telling` on, which is the first that tells the classes apart."""
        ids = self.example.ids
        if subject.classifies:
            targets = {subject.architecture.pooled_position(len(ids)): self.name(subject)}
        else:
            pairs = list(zip(self.places, self.value, strict=True))[telling:]
            targets = {place - subject.shift: subject.token(token).strip() or "␣" for place, token in pairs}
        drawn = diagram(subject, f"row {self.row}", ids, targets, {*marker, *self.places[telling:]})
        if subject.has_two_stacks:
            drawn["stack"] = ["source" if at < self.example.source else "target" for at in drawn.position]
        return drawn


def find_answers(
    subject: Subject, examples: Sequence[Supervised], after: str | None, shifted: Collection[Supervised]
) -> list[RowAnswer]:
    """The supervised tokens, from `after` on or in a chat's last reply. Labels that are `shifted` are put back."""
    if subject.classifies:
        return [RowAnswer(example, () if IGNORED in example.labels else example.labels) for example in examples]
    labels = {e: (IGNORED, *e.labels) if subject.shift and e in shifted else e.labels for e in examples}
    if are_chats(subject, [example.ids for example in examples]):
        replies = _replies(subject, labels)
    else:
        replies = _last_stretches(subject, [supervised_from(subject, e, labels[e], 0) for e in examples])
    if not after:
        return replies if not subject.shift or supervises_everything(subject, replies) else _concluded(subject, replies)
    starts = [subject.place_after(example.ids, after) or len(example.ids) + 1 for example in examples]
    answers = [supervised_from(subject, e, labels[e], start) for e, start in zip(examples, starts, strict=True)]
    answers = _last_stretches(subject, answers)
    if not subject.shift or supervises_everything(subject, replies):  # Nothing tells a reply from its prompt.
        return answers
    reasoned = [
        answer._replace(reasoning=tuple(at for at in reply.reasoning + reply.places if at < start))
        for answer, reply, start in zip(answers, replies, starts, strict=True)
    ]
    thoughts = {tuple(a.example.ids[at] for at in a.reasoning) for a in reasoned if a.value}
    return reasoned if len(thoughts) > 1 else answers


def _concluded(subject: Subject, replies: list[RowAnswer]) -> list[RowAnswer]:
    """Where free text leads up to a class, the class is the answer. A reply that is cut off before it has none."""
    cue = None if is_closed_set(_finished(subject, replies)) else closing_cue(subject, replies)
    if cue is not None:
        replies = [reply.after(_after_last(cue, reply.value)) for reply in replies]
    finished = _finished(subject, replies)
    if 2 * sum(bool(reply.reasoning) for reply in finished) <= len(finished) or not finished[0].ends(subject):
        return replies
    begun = {reply.value[:length] for reply in finished for length in range(1, 2 * LONGEST_NAME)}
    return [r if r.ends(subject) or r.value in begun else r.after(len(r.value)) for r in replies]


def closing_cue(subject: Subject, answers: Sequence[RowAnswer]) -> int | None:
    """A token near the end of nearly all answers, after which they are a closed set, such as the colon of "Answer:"."""
    answers = _finished(subject, answers)
    counts = Counter(token for answer in answers for token in set(answer.value[-2 * LONGEST_NAME :]))
    found = []
    for cue in (token for token, count in counts.items() if count >= MOSTLY * len(answers)):
        endings = Counter(answer.value[_after_last(cue, answer.value) :] for answer in answers)
        words = {"".join(filter(str.isalnum, subject.text(ids))) for ids, count in endings.items() if count > 1}
        lone = sum(count == 1 for count in endings.values())
        if len(words) > 1 and lone <= MOST_UNIQUE * len(answers):
            found.append((lone, -len(words), sum(map(len, endings)), cue))
    return min(found)[-1] if found else None


def _after_last(token: int, ids: tuple[int, ...]) -> int:
    """0 if it is not near the end."""
    ending = ids[-2 * LONGEST_NAME :][::-1]
    return len(ids) - ending.index(token) if token in ending else 0


def _finished(subject: Subject, answers: Sequence[RowAnswer]) -> list[RowAnswer]:
    """The different ones that reach an end token, or all where none does."""
    distinct = list({(answer.example.ids, answer.value): answer for answer in answers if answer.value}.values())
    return [answer for answer in distinct if answer.ends(subject)] or distinct


def are_free_form(subject: Subject, answers: Sequence[RowAnswer]) -> bool:
    """Whether they are texts to write, and neither classes nor too few rows of many classes."""
    answers = [answer for answer in answers if answer.value]
    if not subject.shift or is_closed_set(answers) or is_closed_set(_finished(subject, answers)):
        return False
    if supervises_everything(subject, answers):
        return not _end_in_classes(subject, answers)
    counts = Counter(answer.value for answer in answers)
    is_long = median(len(answer.reasoning) + len(answer.value) for answer in answers) > LONGEST_NAME
    return is_long or len(counts) > MOST_CLASSES or len(counts) >= MOSTLY * len(answers)


def _end_in_classes(subject: Subject, rows: Sequence[RowAnswer]) -> bool:
    """After a cue, or with none and in one of a few last words."""
    words = (token for row in rows for token in _last_word(subject, row.value))
    return closing_cue(subject, rows) is not None or 1 < len(set(words)) <= len(rows) / ROWS_OF_A_CLASS


def _last_word(subject: Subject, ids: Sequence[int]) -> list[int]:
    return [t for t in ids[-LAST_TOKENS:] if t not in subject.special and subject.token(t).strip().isalnum()][-1:]


def supervised_from(subject: Subject, example: Supervised, labels: Sequence[int], start: int) -> RowAnswer:
    places = tuple(at for at in range(max(start, subject.shift), len(labels)) if labels[at] != IGNORED)
    return RowAnswer(example, tuple(labels[at] for at in places), places)


def is_closed_set(answers: Sequence[RowAnswer]) -> bool:
    counts = Counter(answer.value for answer in answers if answer.value)
    return sum(count == 1 for count in counts.values()) <= MOST_UNIQUE * counts.total()


def are_class_sets(subject: Subject, answers: Sequence[RowAnswer]) -> bool:
    """Whether each is a 0 or a 1 for every class of a multi-label task."""
    return subject.classifies and all(len(answer.value) > 1 and set(answer.value) <= {0, 1} for answer in answers)


def supervises_everything(subject: Subject, answers: Sequence[RowAnswer]) -> bool:
    whole = sum(len(answer.places) >= len(answer.example.ids) - 2 > 0 for answer in answers)
    return subject.shift > 0 and whole >= MOSTLY * len(answers)


def sort_out(
    subject: Subject, answers: Sequence[RowAnswer], after: str | None
) -> tuple[list[RowAnswer], list[Finding]]:
    """The whole answers, and a finding for each way in which the others supervise nothing of the class."""
    if subject.classifies:
        unlabelled = rows_of(answer for answer in answers if not answer.value)
        finding = Finding.of("no-target", Notice("rows-ignored", count=len(unlabelled)), unlabelled)
        return [answer for answer in answers if answer.value], [finding] if unlabelled else []

    def is_filler(token: int) -> bool:
        return token in subject.special or not subject.token(token).strip().strip(FULL_STOPS)

    # A class may be a special token of its own, so filler counts as such only where nothing tells it apart.
    openings = {answer.value[0] for answer in answers if answer.value} & subject.special
    classes_are_special = len(openings - {subject.tokenizer.eos_token_id}) > 1
    longest = max(len(answer.example.ids) for answer in answers)
    closing = {line[-1] for line in by_line([answer.example for answer in answers]) if len(line) > 1}
    short = sorted({a.value for a in answers if a.value and len(a.example.ids) < longest and a.example not in closing})
    groups: dict[str, list[RowAnswer]] = {"whole": [], "nothing": [], "filler": [], "cut": []}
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

    room = Notice("make-room-when-packing", room=Notice("make-room")) if closing else Notice("make-room")
    codes = {"nothing": "nothing-supervised-after" if after else "nothing-supervised"}
    codes |= {"filler": "filler-supervised", "cut": "answer-cut-off"}
    findings = []
    for name, code in codes.items():
        if group := groups[name]:
            message = Notice(code, count=len(group), total=len(answers), after=after, room=room)
            findings.append(Finding.of("no-target", message, rows_of(group), group[0].draw(subject)))
    return groups["whole"], findings


def _replies(subject: Subject, labels: dict[Supervised, tuple[int, ...]]) -> list[RowAnswer]:
    """Reasoning that is the same in every row, such as an empty block, counts as the start of the answer."""
    assert subject.chat is not None
    replies = {example: last_reply(subject, subject.chat, example.ids) for example in labels}
    thoughts = {e.ids[r.start : r.concludes] for e, r in replies.items() if r.concludes > r.start}
    answers = []
    for example, (start, concludes, end) in replies.items():
        whole = supervised_from(subject, example, labels[example][:end], start)
        split = bisect_left(whole.places, concludes) if len(thoughts) > 1 else 0
        answers.append(whole.after(split))
    return _last_stretches(subject, answers)


def _last_stretches(subject: Subject, answers: list[RowAnswer]) -> list[RowAnswer]:
    last_turns = list(map(_last_stretch, answers))
    return last_turns if subject.shift and len({turn.value for turn in last_turns if turn.value}) > 1 else answers


def _last_stretch(answer: RowAnswer) -> RowAnswer:
    """In a chat of several turns, the last reply."""
    places = answer.places
    start = max((at for at in range(1, len(places)) if places[at] > places[at - 1] + 1), default=0)
    return answer._replace(value=answer.value[start:], places=places[start:])
