"""The one text that a run's alignment diagram and token view show."""

from collections.abc import Sequence
from random import Random
from typing import NamedTuple

import pandas as pd

from labelprobe.data.task import Split, Task
from labelprobe.encoding.alignment import alignment_table, answer_alignment_table
from labelprobe.encoding.marking import Marking
from labelprobe.encoding.prompt import Encoded, Prompt
from labelprobe.encoding.vocabulary import Vocabulary

TYPICAL_CHARACTERS = 30


class Specimen(NamedTuple):
    """`inputs` and the rows of `table` come in two stages: `training` and `evaluation`."""

    inputs: dict[str, Encoded]
    table: pd.DataFrame


def short_rows(split: Split) -> list[int]:
    """A split's rows, those first that are of a length to take in at a glance and have a class."""
    classless = [len(target) > 1 and not target.any() for target in split.targets]
    return sorted(range(len(split)), key=lambda row: (classless[row], abs(len(split.texts[row]) - TYPICAL_CHARACTERS)))


def choose_specimen(
    prompt: Prompt,
    codes: Sequence[str],
    task: Task,
    vocabulary: Vocabulary,
    row: int | None = None,
    marking: Marking | None = None,
) -> Specimen:
    split = task.splits[task.held_out[0]]
    (example,) = split.take(short_rows(split)[:1] if row is None else [row]).examples
    gold = example.target
    targets = [task.classes[gold[0]]] if prompt.pools and not task.multi_label else [codes[value] for value in gold]
    shown, bare = (marking.showing(example, gold), marking.absent(example)) if marking else (example, example)
    (training,) = prompt.encode(vocabulary, [shown], [prompt.draw(gold, Random(0), len(example.choices))])
    (evaluation,) = prompt.encode(vocabulary, [bare])
    if len(prompt.targets[0]) > 1:
        trained = answer_alignment_table(prompt, vocabulary, training, gold[0])
    else:
        trained = alignment_table(prompt, vocabulary, training, targets)
    evaluated = alignment_table(prompt, vocabulary, evaluation, targets)
    table = pd.concat([trained.assign(stage="training"), evaluated.assign(stage="evaluation")], ignore_index=True)
    return Specimen({"training": training, "evaluation": evaluation}, table)
