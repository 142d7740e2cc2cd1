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
from labelprobe.auditing.subject import Subject, places_of
from labelprobe.encoding.prompt import common_stem
from labelprobe.encoding.vocabulary import IGNORED, Ids
from labelprobe.notices import Notice
from perturbations import Role

FULL_STOPS = ".。"
MOSTLY = 0.9
MOST_UNIQUE = 0.25  # The share of answers seen only once estimates how often a new row brings a new answer.
LONGEST_NAME, MOST_CLASSES = 12, 1000  # Answers of more tokens, or of more kinds, are not taken for names of classes.
LAST_TOKENS = 4  # Of an answer, among which its end token stands.
ROWS_OF_A_CLASS = 10
EDGE = 2 * LONGEST_NAME  # The tokens at either end of a reply among which its class is sought.
JOINERS = set("_-/&")  # They stand inside the names of classes, and so are no cue.
SHORTEST_TEXT = 4  # In tokens. A shorter stretch is taken for a value, such as a date.
OPENS_THOUGHT = "<think>"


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
    `whole` is that reply, if it has reasoning or an explanation beside the class.
    """

    example: Supervised
    value: tuple[Any, ...]
    places: tuple[int, ...] = ()
    reasoning: tuple[int, ...] = ()
    whole: "RowAnswer | None" = None

    @property
    def row(self) -> int:
        return self.example.row

    def ends(self, subject: Subject) -> bool:
        return not subject.stops.isdisjoint(self.value[-LAST_TOKENS:])

    def after(self, count: int) -> "RowAnswer":
        """With its first `count` tokens taken for reasoning."""
        if not count:
            return self
        reasoning = self.reasoning + self.places[:count]
        return RowAnswer(self.example, self.value[count:], self.places[count:], reasoning, self.whole or self)

    def before(self, count: int) -> "RowAnswer":
        """With all but its first `count` tokens taken for an explanation."""
        return self._replace(value=self.value[:count], places=self.places[:count], whole=self.whole or self)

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
    subject: Subject, examples: Sequence[Supervised], after: str | None, shifted: Collection[Supervised], ending: Ids
) -> list[RowAnswer]:
    """The supervised tokens, from `after` on or in a chat's last reply; and of free text with a class, that class.

    Labels that are `shifted` are put back. `ending` is what the prompts at inference end with, if anything.
    """
    if subject.classifies:
        return [RowAnswer(example, () if IGNORED in example.labels else example.labels) for example in examples]
    labels = {e: (IGNORED, *e.labels) if subject.shift and e in shifted else e.labels for e in examples}

    def place_after(ids: Ids, cue: str | Ids) -> int | None:
        if isinstance(cue, str):
            return subject.place_after(ids, cue)
        return max((place + len(cue) for place in places_of(cue, ids)), default=None)

    def following(cue: str | Ids) -> list[RowAnswer]:
        starts = (place_after(example.ids, cue) or len(example.ids) + 1 for example in examples)
        return [supervised_from(subject, e, labels[e], start) for e, start in zip(examples, starts, strict=True)]

    if are_chats(subject, [example.ids for example in examples]):
        replies = _replies(subject, labels)
    else:
        replies = _last_stretches(subject, [supervised_from(subject, e, labels[e], 0) for e in examples])
    answers = _last_stretches(subject, following(after)) if after else replies
    if not subject.shift:
        return answers
    if not supervises_everything(subject, replies):
        reasoned = _within(answers, replies) if after else answers
        return _classes_in(subject, reasoned if len(set(_thoughts(reasoned))) > 1 else answers)

    # No mask tells a reply from its prompt, but the words that open the reply may be known.
    answers = _classes_in(subject, answers) if after else _final_classes(subject, answers)
    if not any(answer.reasoning for answer in answers):
        for replies in (following(cue) for cue in (ending, OPENS_THOUGHT) if cue):
            if _are_free_text(_thoughts(reasoned := _within(answers, replies))):
                return reasoned
    return answers


def _within(answers: Sequence[RowAnswer], replies: Sequence[RowAnswer]) -> list[RowAnswer]:
    """With what its reply has before it taken for reasoning."""
    reasoned = []
    for answer, reply in zip(answers, (reply.whole or reply for reply in replies), strict=True):
        reasoning = reply.places[: bisect_left(reply.places, min(answer.places, default=inf))]
        reasoned.append(answer._replace(reasoning=reasoning, whole=reply) if reasoning else answer)
    return reasoned


def _thoughts(answers: Sequence[RowAnswer]) -> list[Ids]:
    """The reasoning of each different example that gets to its answer."""
    return list({a.example.ids: tuple(a.example.ids[at] for at in a.reasoning) for a in answers if a.value}.values())


def _are_free_text(stretches: Sequence[Ids]) -> bool:
    return 2 * len(set(stretches)) > len(stretches) and median(map(len, stretches)) >= SHORTEST_TEXT


class _Cue(NamedTuple):
    """A token that parts a class from free text. The likeliest sorts first."""

    lone: int
    minus_classes: int
    length: int
    token: int


def _cues(subject: Subject, answers: Sequence[RowAnswer], step: int) -> list[_Cue]:
    """Those near the start of nearly all answers, or with a `step` of -1 near the end, that cut off a closed set."""
    rows = [answer.value[::step] for answer in _finished(subject, answers)]
    found = []
    for token, count in Counter(token for ids in rows for token in set(ids[:EDGE])).items():
        if count < MOSTLY * len(rows) or subject.token(token).strip() in JOINERS:
            continue
        parts = Counter(ids[: ids.index(token)] if token in ids[:EDGE] else ids for ids in rows)
        words = {"".join(filter(str.isalnum, subject.text(ids[::step]))) for ids, n in parts.items() if n > 1}
        lone = sum(n == 1 for n in parts.values())
        if len(words) > 1 and lone <= MOST_UNIQUE * len(rows):
            found.append(_Cue(lone, -len(words), sum(map(len, parts)), token))
    return sorted(found)


def _classes_in(subject: Subject, replies: list[RowAnswer]) -> list[RowAnswer]:
    """Where free text leads up to a class, or else follows one, the class is the answer."""
    finished = _finished(subject, replies)
    if is_closed_set(finished):
        return _without_cut_ones(subject, replies)
    if closing := _cues(subject, replies, -1):
        return _without_cut_ones(subject, _after_last(closing[0].token, replies))
    # Any long list of replies has many that open alike, so a class needs more than a second row.
    if opening := [cue for cue in _cues(subject, replies, 1) if -cue.minus_classes <= len(finished) / ROWS_OF_A_CLASS]:
        token = min(opening, key=lambda cue: cue.length).token
        return [r.before(r.value.index(token) + 1) if token in r.value[:EDGE] else r for r in replies]
    return _without_cut_ones(subject, replies)


def _final_classes(subject: Subject, rows: list[RowAnswer]) -> list[RowAnswer]:
    """What whole rows end in. Where two cues give other classes, one of them would take a marker for the class."""
    cues = _cues(subject, rows, -1)
    if len({cue.minus_classes for cue in cues}) != 1:
        return rows
    answers = _without_cut_ones(subject, _after_last(min(cues, key=lambda cue: cue.length).token, rows))
    return [answer._replace(reasoning=(), whole=None) for answer in answers]


def _after_last(token: int, replies: Sequence[RowAnswer]) -> list[RowAnswer]:
    return [r.after(len(r.value) - r.value[::-1].index(token)) if token in r.value[-EDGE:] else r for r in replies]


def _without_cut_ones(subject: Subject, replies: list[RowAnswer]) -> list[RowAnswer]:
    """A reply that is cut off in its reasoning has no answer."""
    finished = _finished(subject, replies)
    if 2 * sum(bool(reply.reasoning) for reply in finished) <= len(finished) or not finished[0].ends(subject):
        return replies
    begun = {reply.value[:length] for reply in finished for length in range(1, EDGE)}
    return [r if r.ends(subject) or r.value in begun else r.after(len(r.value)) for r in replies]


def as_if_reasoned(answers: Sequence[RowAnswer]) -> list[RowAnswer]:
    """With reasoning from the first place at which it could begin in plain text. Empty if there is none.

    That is a token which nearly every row has just once, such as "Because" or a line break, between two free texts.
    """
    rows = list(dict.fromkeys(answer.example.ids[: answer.places[0]] for answer in answers))
    start, end = len(common_stem(rows)), len(common_stem([ids[::-1] for ids in rows]))
    middles = [ids[start : len(ids) - end] for ids in rows]
    once = Counter(token for ids in middles for token, count in Counter(ids).items() if count == 1)
    candidates = [
        [ids.index(token) if token in ids else len(ids) for ids in middles]
        for token, count in once.items()
        if count >= MOSTLY * len(rows)
    ]
    for cuts in sorted(candidates, key=sum):
        before, after = zip(*((ids[:cut], ids[cut + 1 :]) for ids, cut in zip(middles, cuts, strict=True)), strict=True)
        if _are_free_text(before) and _are_free_text(after):
            opens = dict(zip(rows, cuts, strict=True))
            return [
                a._replace(reasoning=tuple(range(start + opens[a.example.ids[: a.places[0]]], a.places[0])))
                for a in answers
            ]
    return []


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
    return bool(_cues(subject, rows, -1)) or 1 < len(set(words)) <= len(rows) / ROWS_OF_A_CLASS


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


def are_plain_texts(subject: Subject, answers: Sequence[RowAnswer]) -> bool:
    """Whether their rows are no chats and have the loss on every token."""
    rows = [supervised_from(subject, answer.example, answer.example.labels, 0) for answer in answers]
    return supervises_everything(subject, rows) and not are_chats(subject, [row.example.ids for row in rows])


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
