"""Faults in answers that the model must write whole: where their loss begins, where they are cut and how they end.

None needs classes, so these are the checks of free-form answers, and of replies that reason before a class
or explain it.
"""

from collections import Counter
from collections.abc import Sequence
from math import sqrt

from labelprobe.auditing.answers import MOSTLY, RowAnswer, supervised_from
from labelprobe.auditing.examples import Supervised, are_chats, by_line, last_reply
from labelprobe.auditing.result import AuditKind, Finding, rows_of
from labelprobe.auditing.subject import Subject, places_of
from labelprobe.auditing.token_checks import NEARLY_ALL, shared_beginning, shared_ending
from labelprobe.encoding.vocabulary import IGNORED
from labelprobe.notices import Notice

# Nearly every real data set has a few rows over any limit. Below this share of the examples, flaws are notes.
FAULTY_SHARE = 0.1
WRONG_LABELS = "labels-are-not-the-inputs"  # No limit explains these, so one row is a fault.
LATEST_START = 4  # Tokens by which a mask that was counted on the prompt alone can be off.
SHORTEST_CUE, SHORTEST_COPY = 2, 8  # In tokens. Shorter ones are shared, or repeated, by chance.


def whole_replies(subject: Subject, answers: Sequence[RowAnswer]) -> list[RowAnswer]:
    """Each with its reasoning or explanation. A chat that lacks its last reply still teaches the one before it."""

    def whole(answer: RowAnswer) -> RowAnswer:
        example, chat = answer.example, subject.chat
        if answer.value or answer.reasoning or chat is None or chat.stop is None:
            return answer.whole or answer
        ends = [len(example.ids), *(place + 1 for place in reversed(places_of((chat.stop,), example.ids)))]
        replies = (last_reply(subject, chat, example.ids[:end]) for end in ends)
        reply = next((reply for reply in replies if reply.start < reply.end), None)
        return supervised_from(subject, example, example.labels[: reply.end], reply.start) if reply else answer

    return list(map(whole, answers))


def generation_flaws(
    subject: Subject, answers: Sequence[RowAnswer], examples: Sequence[Supervised]
) -> tuple[list[Finding], list[Notice]]:
    """The findings and the notes. `answers` are whole replies."""
    in_chats = are_chats(subject, [example.ids for example in examples])
    cut = _cut_at_the_end(subject, answers, examples)
    endless = [a for a in answers if a.example not in cut and not a.ends(subject)]
    masked = {a.example for a in endless if not subject.stops.isdisjoint(a.example.ids[a.places[-1] + 1 :])}
    late = _start_late_in_chats(subject, answers) if in_chats else _start_late(answers)
    flaws: list[tuple[AuditKind, str, list[RowAnswer]]] = [
        ("misaligned", WRONG_LABELS, list(filter(_is_not_teacher_forced, answers))),
        ("misaligned", "answer-starts-unsupervised", late),
        ("misaligned", "loss-on-padding", [a for a in answers if _has_loss_on_padding(subject, a.example)]),
        ("no-target", "answer-loses-its-end", [a for a in answers if a.example in cut]),
        ("no-target", "end-token-masked", [a for a in endless if a.example in masked]),
        ("no-target", "end-token-missing", [a for a in endless if a.example not in masked]),
        ("mismatch", "prompt-loses-its-start", _cut_at_the_start(subject, answers)),
        ("mismatch", "generation-does-not-stop", [a for a in answers if _runs_on(subject, a)]),
    ]
    findings, notes = [], []
    are_many = len({a.example for *_, affected in flaws for a in affected}) >= FAULTY_SHARE * len(examples)
    for kind, code, affected in flaws:
        if not affected:
            continue
        first = affected[0]
        where = {"row": first.row, "length": len(first.example.ids), "last": subject.quote(first.value[-1:])}
        message = Notice(code, count=len(affected), total=len(examples), **where)
        finding = Finding.of(kind, message, rows_of(affected), first.draw(subject))
        if are_many or code == WRONG_LABELS:
            findings.append(finding)
        else:
            notes.append(Notice("flaw-in-few-rows", finding=message, mend=finding.mend, rows=finding.where))
    return findings, [*notes, *_loss_on_prompts(subject, answers, in_chats), *_copied(answers)]


def generation_notes(subject: Subject, answers: Sequence[RowAnswer]) -> list[Notice]:
    """A bare class can be read from the logits with no generation, so what follows it is only noted."""
    notes = _never_stops(subject, answers)
    if padded := [a for a in answers if subject.shift and _has_loss_on_padding(subject, a.example)]:
        message = Notice("loss-on-padding", count=len(padded), total=len(answers))
        notes.append(Notice("loss-on-padding-of-classes", finding=message, mend=Notice("loss-on-padding-mend")))
    return notes


def _never_stops(subject: Subject, answers: Sequence[RowAnswer]) -> list[Notice]:
    endless = [answer for answer in answers if not answer.ends(subject)] if subject.shift else []
    if not endless or len(endless) < MOSTLY * len(answers):
        return []
    is_there = any(not subject.stops.isdisjoint(a.example.ids[a.places[-1] + 1 :]) for a in endless)
    code = "end-token-never-a-target" if len(endless) == len(answers) else "end-token-seldom-a-target"
    mend = Notice("end-token-masked-mend" if is_there else "end-token-missing-mend")
    return [Notice(code, count=len(endless), mend=mend)]


def _has_loss_on_padding(subject: Subject, example: Supervised) -> bool:
    """Where the end token pads, the first one is the answer's own."""
    values, pad = example.batch.values, subject.tokenizer.pad_token_id
    if "labels" not in values or pad is None:
        return False
    return int((values["labels"][example.line] == pad).sum()) > 1 and any(
        values["labels"][example.line, ends].tolist() == [pad, pad] for ends in (slice(2), slice(-2, None))
    )


def _is_not_teacher_forced(answer: RowAnswer) -> bool:
    """In training, each token of an answer is predicted from those before it, so the input must hold them."""
    pairs = list(zip(answer.places, answer.value, strict=True))[:-1]
    return 2 * sum(answer.example.ids[place] != token for place, token in pairs) > len(pairs)


def _cut_at_the_end(subject: Subject, answers: Sequence[RowAnswer], examples: Sequence[Supervised]) -> set[Supervised]:
    """Those that stop at a length limit, or at the end of a packed row, with no end token."""

    def length(example: Supervised) -> int:
        return len(example.ids) - example.source

    lengths = list(map(length, examples))
    longest = max(lengths)
    limit = longest if lengths.count(longest) > 1 or longest == subject.loop.max_length else None
    open_ended = {a.example for a in answers if subject.stops.isdisjoint(a.example.ids[a.places[-1] :][-LATEST_START:])}
    at_limit = {example for example in open_ended if length(example) == limit}
    # Where no row has an end token, the longest ones do not lack it for their length.
    if len(open_ended) == len(answers) and len(at_limit) < FAULTY_SHARE * len(answers):
        return set()
    return at_limit | (open_ended & {line[-1] for line in by_line(examples) if len(line) > 1})


def _cut_at_the_start(subject: Subject, answers: Sequence[RowAnswer]) -> list[RowAnswer]:
    """The longest rows, if they lack what all shorter ones begin with. Where that is nothing, the trainer may tell."""
    length = max(len(answer.example.ids) for answer in answers)
    longest = [answer for answer in answers if len(answer.example.ids) == length]
    shorter = [answer.example.ids for answer in answers if len(answer.example.ids) < length]
    if len(shorter) >= FAULTY_SHARE * len(answers) and (opening := shared_beginning(shorter)[:SHORTEST_CUE]):
        return [answer for answer in longest if answer.example.ids[: len(opening)] != opening]
    return longest if subject.loop.keeps_end and length == subject.loop.max_length else []


def _start_late_in_chats(subject: Subject, answers: Sequence[RowAnswer]) -> list[RowAnswer]:
    """What every reply opens with, such as an empty block of reasoning, may be part of the prompt."""
    assert subject.chat is not None
    skipped = {}
    for answer in answers:
        reply = last_reply(subject, subject.chat, answer.example.ids[: answer.places[-1] + 1])
        skipped[answer] = subject.vocabulary.decode(answer.example.ids[reply.concludes : answer.places[0]]).strip()
    return [answer for answer, text in skipped.items() if text] if len(set(skipped.values()) - {""}) > 1 else []


def _start_late(answers: Sequence[RowAnswer]) -> list[RowAnswer]:
    """The wording that all prompts end with stands a few tokens before the loss begins, and not right before it."""
    prompts = [answer.example.ids[: answer.places[0]] for answer in answers]
    if shared_ending(prompts) or shared_beginning([answer.value for answer in answers]):
        return []
    cues = (shared_ending([prompt[:-late] for prompt in prompts]) for late in range(1, LATEST_START + 1))
    if any(len(cue) >= SHORTEST_CUE for cue in cues):
        return list(answers)
    # Or only some begin late. What they skip differs from row to row, as no second wording of the prompt would.
    ((cue, sound),) = Counter(prompt[-SHORTEST_CUE:] for prompt in prompts).most_common(1)
    skipped = {
        answer: prompt[-late:]
        for answer, prompt in zip(answers, prompts, strict=True)
        for late in range(1, LATEST_START + 1)
        if prompt[:-late][-SHORTEST_CUE:] == cue != prompt[-SHORTEST_CUE:]
    }
    is_template = sound >= FAULTY_SHARE * len(answers) and sound + len(skipped) >= NEARLY_ALL * len(answers)
    return list(skipped) if is_template and len(set(skipped.values())) > sqrt(len(skipped)) else []


def _runs_on(subject: Subject, answer: RowAnswer) -> bool:
    """Whether it ends its turn with a token that `generate` does not know for an end, and no other follows."""
    return answer.ends(subject) and subject.generation_stops.isdisjoint(answer.example.labels[answer.places[0] :])


def _loss_on_prompts(subject: Subject, answers: Sequence[RowAnswer], in_chats: bool) -> list[Notice]:
    """It is SFTTrainer's default for `messages`, and also what is left when a collator writes over the labels."""

    def has_loss(answer: RowAnswer) -> bool:
        assert subject.chat is not None
        ids, labels = answer.example.ids[: answer.places[0]], answer.example.labels
        asked = subject.place_after(ids, subject.chat.asking) or 0
        question = [label != IGNORED for label in labels[asked : len(ids)]]
        return 0 < len(question) == sum(question)

    count = sum(map(has_loss, answers)) if in_chats else 0
    return [Notice("loss-on-prompts", count=count, total=len(answers))] if count else []


def _copied(answers: Sequence[RowAnswer]) -> list[Notice]:
    """An answer's first and last tokens may be split otherwise inside the prompt."""
    copied = [
        answer
        for answer in answers
        if len(inner := answer.value[1:-2]) >= SHORTEST_COPY
        and places_of(inner, answer.example.ids[: answer.places[0]])
    ]
    if len(copied) < FAULTY_SHARE * len(answers):
        return []
    return [Notice("answer-in-prompt", count=len(copied), total=len(answers), row=copied[0].row)]
