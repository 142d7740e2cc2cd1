"""A chat's replies: the last, which is its answer wherever the loss is, and the tool results and thoughts in them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from labelprobe.auditing.chats import ChatFrame
from labelprobe.auditing.examples import Supervised
from labelprobe.auditing.subject import Subject
from labelprobe.encoding.vocabulary import IGNORED, Ids

# Data may have these in its text, whatever the template writes.
RESULT_TAGS = ("<tool_response>", "<|tool_response>", "<tool_result>", "<tool_output>", "<function_response>")
THOUGHT_TAGS = (("<think>", "</think>"), ("<thinking>", "</thinking>"), ("[THINK]", "[/THINK]"))
FIRST_TOKENS = 4


class Reply(NamedTuple):
    """It runs from `start` to `end`. What precedes `concludes` is reasoning. All are equal if there is no reply."""

    start: int
    concludes: int
    end: int


def are_chats(subject: Subject, rows: Sequence[Ids]) -> bool:
    sample = rows[:: max(1, len(rows) // 50)]
    return 2 * sum(subject.holds_turns(ids) for ids in sample) >= len(sample)


def last_reply(subject: Subject, chat: ChatFrame, ids: Ids) -> Reply:
    nothing = Reply(len(ids), len(ids), len(ids))
    start = subject.place_after(ids, chat.replying)
    if start is None:
        return nothing
    if any(chat.replying in phrase for phrase in chat.ends_of_thought):  # The reasoning is a turn of its own.
        earlier = subject.place_after(ids[: start - 1], chat.replying)
        thought = subject.place_after(ids[: start - 1], chat.thinking)
        if earlier and thought and thought >= earlier and not subject.has(ids[earlier:], chat.asking):
            start = earlier
    spacing = chat.replying[len(chat.replying.rstrip()) :]
    while start < len(ids) and spacing and spacing.startswith(token := subject.token(ids[start])):
        start, spacing = start + 1, spacing[len(token) :]
    thoughts = (subject.place_after(ids[start:], phrase) or 0 for phrase in chat.ends_of_thought)
    concludes = start + max(thoughts)
    end = ids.index(chat.stop, concludes) + 1 if chat.stop in ids[concludes:] else len(ids)
    # A further turn that has no reply was cut off, and the reply before it is only a demonstration.
    goes_on = len(ids) - end > len(chat.closing) or subject.has(ids[concludes:], chat.asking)
    return nothing if goes_on else Reply(start, concludes, end)


def supervised_tool_results(subject: Subject, examples: Sequence[Supervised]) -> list[str]:
    if not subject.shift:
        return []
    openings = [tag for tag in (subject.chat.reporting if subject.chat else "", *RESULT_TAGS) if tag]

    def is_affected(example: Supervised) -> bool:
        text = "".join(subject.vocabulary.decode(example.ids).split())
        return any("".join(tag.split()) in text and _has_loss_after(subject, example, tag) for tag in openings)

    if not (affected := list(filter(is_affected, examples))):
        return []
    return [
        f"The loss is on a tool's result in {_counted(affected, examples)}, so the model learns to make results up. "
        f"Give those tokens the label {IGNORED}; in SFTTrainer, assistant_only_loss=True does so for tool turns."
    ]


def thoughts_closed_twice(subject: Subject, examples: Sequence[Supervised]) -> list[str]:
    if not subject.shift:
        return []
    chat, tags = subject.chat, list(THOUGHT_TAGS)
    if chat and (opening := chat.thinking.removeprefix(chat.replying).strip()):
        tags += [(opening, end.strip()) for end in chat.ends_of_thought if chat.replying not in end]

    def is_affected(example: Supervised) -> bool:
        replies = [subject.vocabulary.decode(example.ids)]
        if chat and chat.replying.strip() in replies[0]:  # An instruction may name the tags as often as it likes.
            replies = replies[0].split(chat.replying.strip())[1:]
            replies = [reply.partition(chat.asking.strip())[0] if chat.asking.strip() else reply for reply in replies]
        return any(
            start in reply and reply.rpartition(start)[2].count(end) > 1 for reply in replies for start, end in tags
        )

    if not (affected := list(filter(is_affected, examples))):
        return []
    return [
        f"A think block is opened once and closed twice in {_counted(affected, examples)}, and the model learns to "
        "write it so. Let either the chat template or the reply's text close it, and not both."
    ]


def _has_loss_after(subject: Subject, example: Supervised, opening: str) -> bool:
    """After any `opening` that has something in it. An instruction may show an empty pair of tags."""
    end = len(example.ids)
    while end and (start := subject.place_after(example.ids[:end], opening)):
        first = range(start, min(start + FIRST_TOKENS, len(example.ids)))
        is_empty = re.match(r"\s*</", subject.vocabulary.decode(example.ids[start : first.stop]))
        if first and not is_empty and all(example.labels[at] != IGNORED for at in first[:2]):
            return True
        end = start - 1
    return False


def _counted(affected: Sequence[Supervised], examples: Sequence[Supervised]) -> str:
    return f"{len(affected):,} of {len(examples):,} examples, such as row {affected[0].row}"
