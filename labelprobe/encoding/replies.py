"""Replies: a chat file's own as a layout, and an encoded one cut short or taken from another row."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from labelprobe.data.reader import answer_spans
from labelprobe.data.task import SPLITS, WHOLE_REPLY, Split, Task
from labelprobe.encoding.prompt import Encoded, Prompt, common_stem
from perturbations import Layout, Role
from perturbations.templates import CHOICES, content_fields, escaped

OWN_REPLY = "own-reply"
BEFORE, AFTER = OWN_REPLY_FIELDS = "reply.before", "reply.after"


def has_own_replies(task: Task) -> bool:
    """Whether its labels were picked out of the replies of a chat or of prompts and completions."""
    is_chat = task.reading is not None and task.reading.chat is not None
    return is_chat and not task.multi_label and all(WHOLE_REPLY in split.fields for split in task.splits.values())


def with_own_replies(task: Task) -> tuple[Task, Layout]:
    """The task with what each reply says before and after its label as two fields, and the layout that joins them.

    What all replies have in common, such as "Answer:", becomes fixed words, so that it stays when reasoning is cut.
    """
    assert task.reading and task.reading.answer_pattern
    sides: dict[str, dict[str, list[str]]] = {BEFORE: {}, AFTER: {}}
    for name, split in task.splits.items():
        replies = split.fields[WHOLE_REPLY]
        spans = [span or (0, 0) for span in answer_spans(task.reading.answer_pattern, replies)]
        sides[BEFORE][name] = [reply[:start] for reply, (start, _) in zip(replies, spans, strict=True)]
        sides[AFTER][name] = [reply[end:] for reply, (_, end) in zip(replies, spans, strict=True)]
    templates, fields = [], {name: dict(split.fields) for name, split in task.splits.items()}
    for field, by_split in sides.items():
        opening, closing, varies = _shared_words([text for name in SPLITS for text in by_split.get(name, ())])
        templates.append(escaped(opening) + (f"{{{field}}}" if varies else "") + escaped(closing))
        for name, texts in by_split.items():
            fields[name][field] = [text.removeprefix(opening).removesuffix(closing) for text in texts]
    splits = {name: replace(split, fields=fields[name]) for name, split in task.splits.items()}
    return replace(task, splits=splits), Layout(OWN_REPLY, reply="{label}".join(templates))


def _shared_words(texts: Sequence[str]) -> tuple[str, str, bool]:
    """The whole words that all texts begin and end with, and whether anything lies between."""
    if len(set(texts)) == 1:
        return texts[0], "", False
    opening = re.sub(r"\w+$", "", "".join(common_stem(texts)))
    ending = "".join(common_stem([text.removeprefix(opening)[::-1] for text in texts]))[::-1]
    return opening, re.sub(r"^\w+", "", ending), True


def keeping_fields(task: Task, layout: Layout) -> Task:
    """`Task.keeping` for the layout's columns. Held-out rows may lack those that only its reply has.

    A chat's reply may have nothing to say on one side of its label.
    """
    names = [name for name in layout.columns if name != CHOICES or not task.has_choices]
    asked = content_fields(f"{layout.train} {layout.eval}")
    written = [name for name in names if name not in asked]
    trained = replace(task, splits={"train": task.splits["train"]}) if "train" in task.splits else task
    trained.keeping(name for name in written if name not in OWN_REPLY_FIELDS)
    kept, splits = task.keeping(name for name in names if name in asked), {}
    for name, split in kept.splits.items():
        cells = {field: task.splits[name].fields.get(field, [""] * len(split)) for field in written}
        splits[name] = replace(split, fields={**split.fields, **cells})
    return replace(kept, splits=splits)


def lacks_gold_replies(prompt: Prompt, split: Split) -> bool:
    """Whether a row lacks a field of the reply, or all of a chat's replies their reasoning.

    Nothing is then teacher-forced on the split: a score on the other rows would not compare with that on all.
    """
    fields = [piece.field for piece in prompt.filled(True) if piece.in_reply and piece.field != AFTER]
    return not all((any if field == BEFORE else all)(split.fields[field]) for field in fields)


def cut_reasoning(encoded: Encoded, share: float) -> Encoded:
    """A training input with the first `share` of its reasoning, and then the fixed words and the label as before."""
    reasoning = _reasoning(encoded)
    return _without(encoded, reasoning[round(share * len(reasoning)) :])


def with_reply_of(encoded: Encoded, lender: Encoded) -> Encoded:
    """This input's prompt, followed by the whole reply of another training input."""
    joined = {
        name: getattr(encoded, name)[: encoded.reply] + getattr(lender, name)[lender.reply :]
        for name in ("ids", "roles", "fields")
    }
    return encoded._replace(**joined, reads=((lender.last_read - lender.reply + encoded.reply,),))


def equally_long(one: Encoded, other: Encoded) -> tuple[Encoded, Encoded]:
    """Each field of the reasoning cut to the shorter of the two, so that they match up to the read position."""
    first, second = (Counter(encoded.fields[at] for at in _reasoning(encoded)) for encoded in (one, other))

    def shortened(encoded: Encoded) -> Encoded:
        places = _reasoning(encoded)
        by_field = {field: [at for at in places if encoded.fields[at] == field] for field in first | second}
        return _without(encoded, [at for field in by_field for at in by_field[field][(first & second)[field] :]])

    return shortened(one), shortened(other)


def _reasoning(encoded: Encoded) -> list[int]:
    return [at for at in range(encoded.reply, encoded.last_read + 1) if encoded.roles[at] is Role.REPLY]


def _without(encoded: Encoded, places: Sequence[int]) -> Encoded:
    gone = set(places)
    kept = [at for at in range(len(encoded.ids)) if at not in gone]
    ids, roles, fields = zip(*((encoded.ids[at], encoded.roles[at], encoded.fields[at]) for at in kept), strict=True)
    return encoded._replace(ids=ids, roles=roles, fields=fields, reads=((bisect_right(kept, encoded.last_read) - 1,),))
