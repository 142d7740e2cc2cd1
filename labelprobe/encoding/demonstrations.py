"""Demonstrations: training rows that are shown with a label before the text, for learning in context."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from random import Random
from typing import NamedTuple

from labelprobe.data.task import SPLITS, Example, Split, Task
from labelprobe.encoding.content import Piece
from labelprobe.encoding.spelling import Spelling
from labelprobe.encoding.vocabulary import Ids
from labelprobe.spec import RunSpec
from perturbations import InputError, Role
from perturbations.errors import option
from perturbations.templates import ANSWER_FIELDS, CHOICES, Part

DEMONSTRATION, DEMONSTRATION_LABEL = "demonstration", "demonstration_label"
MOST_CHARACTERS = 200


class Shot(NamedTuple):
    """`shown` has the class for each slot."""

    example: Example
    shown: tuple[int, ...]


def training_rows(task: Task, wanted_by: str) -> Split:
    if "train" not in task.splits:
        raise InputError(f"{wanted_by} takes its examples from a train split, and there is none.")
    return task.splits["train"]


def draw_shots(spec: RunSpec, task: Task) -> list[Shot]:
    """The classes take turns, in an order that the seed draws. A text that is held out too is never taken.

    The rows and their order do not depend on `shot_labels`. A flipped label is that of the next class.
    """
    random, by_class = Random(f"{spec.seed}/shots"), defaultdict[tuple[int, ...], list[Example]](list)
    held_out = {text for name in SPLITS[1:] if name in task.splits for text in task.splits[name].texts}
    rows = [row for row in training_rows(task, option("shots")).examples if row.text not in held_out]
    if spec.shots > len(rows):
        raise InputError(f"{option('shots', spec.shots)} needs as many training rows, and there are {len(rows):,}.")
    for row in random.sample(rows, len(rows)):
        by_class[row.target].append(row)
    turns = zip_longest(*random.sample(list(by_class.values()), len(by_class)))
    chosen = random.sample([row for turn in turns for row in turn if row is not None][: spec.shots], spec.shots)

    def shown(row: Example, gold: int) -> int:
        count = 2 if task.multi_label else len(row.choices) or len(task.classes)
        return {"true": gold, "flipped": (gold + 1) % count, "random": random.randrange(count)}[spec.shot_labels]

    return [Shot(row, tuple(shown(row, gold) for gold in row.target)) for row in chosen]


def shortened(text: str) -> str:
    """On one line, so that a line break ends a demonstration."""
    return " ".join(text.split())[:MOST_CHARACTERS]


def lettered(choices: Sequence[str], codes: Sequence[str]) -> str:
    return "".join(f"\n{code}. {choice}" for code, choice in zip(codes, choices, strict=False))


def shot_pieces(shot: Shot, asked: Sequence[Part], reply: Sequence[Part], spelling: Spelling) -> list[Piece]:
    """One demonstration, written as an input with its answer is, and a line break."""
    example, codes, phrase = shot.example, spelling.forms.codes, spelling.vocabulary.phrase
    lists_choices, pieces, words = any(part.field == CHOICES for part in asked), list[tuple[str, Ids]](), ""
    columns = spelling.task.text_columns  # Each is cut for itself, or a long premise would leave no hypothesis.
    texts = [example.fields[name] for name in columns if example.fields[name]] if len(columns) > 1 else [example.text]
    for at, part in enumerate([*asked, *reply]):
        if part.field in ANSWER_FIELDS:
            code = codes[shot.shown[part.slot]]
            before = phrase(words) if pieces else spelling.vocabulary.start(words)
            spaced, label = phrase(part.text + code), spelling.ids(code, part.text)
            pieces += [(DEMONSTRATION, before + spaced[: -len(label)]), (DEMONSTRATION_LABEL, label)]
            words = ""
        elif part.field == "text":
            words += (
                part.text
                + " ".join(map(shortened, texts))
                + ("" if lists_choices else lettered(example.choices, codes))
            )
        elif part.field == CHOICES and example.choices:
            words += part.text + lettered(example.choices, codes).lstrip()
        elif part.field:
            value = example.fields[part.field]
            words += part.text + (shortened(value) if at < len(asked) else value)
        else:
            words += part.text
    pieces.append((DEMONSTRATION, phrase(words + "\n")))
    return [Piece(Role.INSTRUCTION, (ids,), field=field, omitted_for=example.text) for field, ids in pieces]
