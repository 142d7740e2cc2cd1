"""The last reply of each chat, which is its answer whether or not the loss is on the other turns."""

from collections.abc import Sequence
from typing import NamedTuple

from labelprobe.auditing.chats import ChatFrame
from labelprobe.auditing.subject import Subject
from labelprobe.encoding.vocabulary import Ids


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
