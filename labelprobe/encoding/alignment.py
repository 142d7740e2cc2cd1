"""The paper's Fig. 11 as a table: what each token of one text is, what is read, and what the reading can see."""

from collections.abc import Sequence
from random import Random
from typing import NamedTuple

import pandas as pd

from labelprobe.data.task import Split, Task
from labelprobe.encoding.marking import Marking
from labelprobe.encoding.prompt import Encoded, Prompt
from labelprobe.encoding.replies import lacks_gold_replies
from labelprobe.encoding.vocabulary import Vocabulary

TYPICAL_CHARACTERS = 30


def alignment_table(prompt: Prompt, vocabulary: Vocabulary, encoded: Encoded, targets: Sequence[str]) -> pd.DataFrame:
    """A row for each token. `targets` names what each slot is trained to give; all other outputs are discarded."""
    target_at: dict[int, list[str]] = {}
    for group, target in zip(encoded.reads, targets, strict=True):
        for position in group:
            target_at.setdefault(position, []).append(target)
    return _table(vocabulary, encoded, len(prompt.visible(encoded)), target_at)


def answer_alignment_table(prompt: Prompt, vocabulary: Vocabulary, encoded: Encoded, gold: int) -> pd.DataFrame:
    """The answer head's training input: the gold answer takes the slot, and each of its tokens is a target.

    `visible` is what the first token that tells the classes apart can see.
    """
    answer, seen = prompt.targets[gold], encoded.last_read + 1
    start = seen - len(prompt.stem)
    roles = encoded.roles[:start] + (encoded.roles[seen],) * len(answer)
    forced = encoded._replace(ids=encoded.ids[:start] + answer, roles=roles, fields=encoded.fields[:start])
    target_at = {start - 1 + at: [token.strip()] for at, token in enumerate(vocabulary.tokens(answer))}
    return _table(vocabulary, forced, seen, target_at)


def reply_alignment_table(prompt: Prompt, vocabulary: Vocabulary, encoded: Encoded) -> pd.DataFrame:
    """A training input with a reply. Each of its tokens is `supervised`, and `read` is where its label is decided."""
    tokens = vocabulary.tokens(encoded.ids)
    target_at = {at - 1: [tokens[at].strip() or tokens[at]] for at in range(encoded.reply, len(tokens))}
    table = _table(vocabulary, encoded, len(prompt.visible(encoded)), target_at)
    return table.assign(read=table.position == encoded.last_read)


def _table(vocabulary: Vocabulary, encoded: Encoded, visible: int, target_at: dict[int, list[str]]) -> pd.DataFrame:
    positions = range(len(encoded.ids))
    table = pd.DataFrame(
        {
            "position": positions,
            "token": vocabulary.tokens(encoded.ids),
            "written": vocabulary.written(encoded.ids),
            "role": [role.value for role in encoded.roles],
            "field": [field for _, field in encoded.parts],
            "visible": [position < visible for position in positions],
            "read": [position in target_at for position in positions],
            "target": [" ".join(target_at.get(position, [])) for position in positions],
        }
    )
    if encoded.target:
        table["stack"] = ["source" if position < encoded.target else "target" for position in positions]
    return table


class Specimen(NamedTuple):
    """`inputs` and the rows of `table` come in two stages: `training` and `evaluation`."""

    inputs: dict[str, Encoded]
    table: pd.DataFrame


def short_rows(split: Split) -> list[int]:
    """A split's rows, those first that are of a length to take in at a glance and have a class."""
    classless = [len(target) > 1 and not target.any() for target in split.targets]
    return sorted(range(len(split)), key=lambda row: (classless[row], abs(len(split.texts[row]) - TYPICAL_CHARACTERS)))


def specimen_split(prompt: Prompt, task: Task) -> str:
    """The first held-out split whose rows make whole training inputs, or else train."""
    return next((name for name in task.held_out if not lacks_gold_replies(prompt, task.splits[name])), "train")


def choose_specimen(
    prompt: Prompt,
    codes: Sequence[str],
    task: Task,
    vocabulary: Vocabulary,
    row: int | None = None,
    marking: Marking | None = None,
) -> Specimen:
    split = task.splits[specimen_split(prompt, task)]
    (example,) = split.take(short_rows(split)[:1] if row is None else [row]).examples
    gold = example.target
    targets = [task.classes[gold[0]]] if prompt.pools and not task.multi_label else [codes[value] for value in gold]
    shown, bare = (marking.showing(example, gold), marking.absent(example)) if marking else (example, example)
    values = prompt.draw(gold, Random(0), len(example.choices))._replace(drawn=False)
    (training,) = prompt.encode(vocabulary, [shown], [values])
    (evaluation,) = prompt.encode(vocabulary, [bare])
    if prompt.has_reply:
        evaluation = prompt.question(evaluation)
        trained = reply_alignment_table(prompt, vocabulary, training)
    elif len(prompt.targets[0]) > 1:
        trained = answer_alignment_table(prompt, vocabulary, training, gold[0])
    else:
        trained = alignment_table(prompt, vocabulary, training, targets)
    evaluated = alignment_table(prompt, vocabulary, evaluation, ["reply"] if prompt.has_reply else targets)
    if prompt.has_reply:
        trained["supervised"], evaluated["supervised"] = trained.position >= training.reply, False
    table = pd.concat([trained.assign(stage="training"), evaluated.assign(stage="evaluation")], ignore_index=True)
    return Specimen({"training": training, "evaluation": evaluation}, table)
