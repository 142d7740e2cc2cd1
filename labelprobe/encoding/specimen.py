"""The one text that a run's alignment diagram and token view show."""

from collections.abc import Sequence
from random import Random
from typing import NamedTuple

import pandas as pd

from labelprobe.data.task import Task
from labelprobe.encoding.alignment import alignment_table, answer_alignment_table
from labelprobe.encoding.prompt import Encoded, Prompt
from labelprobe.encoding.vocabulary import Vocabulary

TYPICAL_CHARACTERS = 30


class Specimen(NamedTuple):
    """`inputs` and the rows of `table` come in two stages: `training` and `evaluation`."""

    inputs: dict[str, Encoded]
    table: pd.DataFrame


def choose_specimen(prompt: Prompt, codes: Sequence[str], task: Task, vocabulary: Vocabulary) -> Specimen:
    """A short validation text that has a class."""
    split = task.splits["validation"]
    classless = [task.multi_label and not target.any() for target in split.targets]
    row = min(range(len(split)), key=lambda row: (classless[row], abs(len(split.texts[row]) - TYPICAL_CHARACTERS)))
    text, gold = split.texts[row], split.targets[row].tolist()
    targets = [task.classes[gold[0]]] if prompt.pools and not task.multi_label else [codes[value] for value in gold]
    (training,) = prompt.encode(vocabulary, [text], [prompt.draw(gold, Random(0))])
    (evaluation,) = prompt.encode(vocabulary, [text])
    if len(prompt.targets[0]) > 1:
        trained = answer_alignment_table(prompt, vocabulary, training, gold[0])
    else:
        trained = alignment_table(prompt, vocabulary, training, targets)
    evaluated = alignment_table(prompt, vocabulary, evaluation, targets)
    table = pd.concat([trained.assign(stage="training"), evaluated.assign(stage="evaluation")], ignore_index=True)
    return Specimen({"training": training, "evaluation": evaluation}, table)
