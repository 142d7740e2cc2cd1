"""Whether the model's masks hold: the causal one, and the one between packed examples. A few rows are enough."""

from collections.abc import Sequence
from typing import Any

import torch

from labelprobe.auditing.answers import RowAnswer
from labelprobe.auditing.diagram import diagram
from labelprobe.auditing.examples import Supervised, by_line
from labelprobe.auditing.lines import few, line_of, logits_at
from labelprobe.auditing.result import Finding, rows_of
from labelprobe.auditing.subject import Subject

WATCHED = 8


def broken_causal_mask(
    subject: Subject, examples: Sequence[Supervised], answers: Sequence[RowAnswer]
) -> Finding | None:
    """Change the answer and all that follows it. No logit before it may move."""
    starts = {answer.example: answer.places[0] for answer in answers if answer.places}
    for line in few(sorted(by_line(examples), key=lambda line: line[0].padding)):
        example = line[:2][-1]
        if not 1 < (start := starts.get(example, 0)) < len(example.ids):
            start = len(example.ids) - 1 if example.batch.has_media else len(example.ids) // 2
        before, after = example.positions[:start].tolist(), example.positions[start:].tolist()
        if before and _moves(subject, line, after, before[-WATCHED:]):
            targets = {start - 1: subject.token(example.ids[start]).strip()}
            return Finding(
                "leak",
                "Changing later tokens changes the logits before them: the causal mask is broken, "
                "so every position sees its own target.",
                "Pass a 2-D attention_mask or none, or make a 4-D one causal, and check the config's is_causal.",
                rows_of(examples),
                diagram(subject, f"row {example.row}", example.ids, targets, [start], len(example.ids)),
            )
    return None


def cross_talk(subject: Subject, examples: Sequence[Supervised], **options: Any) -> Finding | None:
    """Change one example of a packed row. The next one's logits may not move. `options` go to the model."""
    packed = [line for line in by_line(examples) if len(line) > 1]
    for line in few(packed):
        first, second = line[:2]
        if _moves(subject, line, first.positions.tolist(), second.positions[:WATCHED].tolist(), **options):
            ids = first.ids + second.ids
            return Finding(
                "cross-talk",
                "Changing one example of a packed row changes the logits of the next, so they see each other "
                f"under {subject.attention} attention.",
                "Give position_ids that restart at each example, in a batch of one line with no attention_mask, as "
                "Transformers' DataCollatorWithFlattening does, and pass use_cache=False; or switch packing off.",
                rows_of(example for line in packed for example in line),
                diagram(subject, f"row {first.row}", ids, {len(ids) - 2: subject.token(ids[-1]).strip()}),
            )
    return None


def _moves(
    subject: Subject, line: Sequence[Supervised], changed: list[int], watched: list[int], **options: Any
) -> bool:
    example = line[0]
    # Flash attention finds the borders of examples in one of three ways, by the batch's size and its padding.
    if "flash" in subject.attention or example.batch.has_media:
        values, at = example.batch.values | options, example.line
    else:
        values, at = line_of(example, end=int(line[1].positions[-1]) + 1 if len(line) > 1 else None) | options, 0
    ordinary = [index for index in range(len(subject.special) + 202) if index not in subject.special][-2:]
    other = values["input_ids"].clone()
    other[at, changed] = torch.where(other[at, changed] == ordinary[0], ordinary[1], ordinary[0]).to(other.dtype)
    one, two = (
        logits_at(subject, values | {"input_ids": ids}, example, watched, at) for ids in (values["input_ids"], other)
    )
    # A dense model repeats exactly. One that routes tokens to experts differs by rounding.
    tolerance = 1e-2 if subject.rounds_coarsely else 1e-4
    return bool(((one - two).norm(dim=-1) > tolerance * (one - one.mean(dim=-1, keepdim=True)).norm(dim=-1)).any())
