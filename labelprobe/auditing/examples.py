"""Rows split into the examples that they hold, without their padding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from labelprobe.auditing.batches import Batch
from labelprobe.auditing.chats import places_of
from labelprobe.auditing.subject import Subject
from labelprobe.encoding.vocabulary import IGNORED, Ids
from perturbations import InputError

SHORTEST_EXAMPLE, MOST_START_TOKENS = 3, 3
Positions = NDArray[np.integer]


@dataclass(frozen=True, eq=False)
class Supervised:
    """It stands at `positions` in line `line` of its batch, and in row `row` of the user's data.

    `labels` has a target for each token, or a classifier's one class or row of values. It is empty if none is given.
    """

    batch: Batch
    line: int
    row: int
    positions: Positions
    ids: Ids
    labels: tuple[Any, ...]

    @property
    def whole_line(self) -> list[int]:
        return self.batch.values["input_ids"][self.line].tolist()

    @property
    def padding(self) -> int:
        return self.batch.values["input_ids"].shape[1] - len(self.ids)


def split_examples(subject: Subject, batches: Sequence[Batch], need_labels: bool = True) -> list[Supervised]:
    examples, opening = [], _opening_pads(subject, batches)
    for batch in batches:
        subject.check_ids(batch.values["input_ids"], batch.rows[0])
        labels = _labels(subject, batch, need_labels)
        for line, ids in enumerate(batch.values["input_ids"].numpy()):
            targets = None if labels is None or subject.classifies else labels[line]
            for positions in _pieces(subject, batch, line, ids, targets, opening):
                row = _row_at(batch, line, positions[0])
                own = [] if labels is None else labels[line].ravel() if targets is None else targets[positions]
                examples.append(Supervised(batch, line, row, positions, _tuple(ids[positions]), _tuple(own)))
    if not examples:
        raise InputError("There are no rows to audit.")
    return examples


def by_line(examples: Sequence[Supervised]) -> list[list[Supervised]]:
    """The examples that go through the model as one sequence."""
    lines: dict[tuple[int, int], list[Supervised]] = {}
    for example in examples:
        lines.setdefault((id(example.batch), example.line), []).append(example)
    return list(lines.values())


def _tuple(values: Any) -> tuple[Any, ...]:
    return tuple(np.asarray(values).tolist())


def _labels(subject: Subject, batch: Batch, needed: bool) -> NDArray[Any] | None:
    values, row = batch.values, batch.rows[0]
    shape = tuple(values["input_ids"].shape)
    if subject.shift and "shift_labels" in values:  # Transformers takes these as they are, in place of labels.
        labels = np.pad(values["shift_labels"].numpy()[:, :-1], ((0, 0), (1, 0)), constant_values=IGNORED)
    elif "labels" in values:
        labels = np.atleast_1d(np.asarray(values["labels"].tolist()))
    elif needed:
        raise InputError(f"Row {row} has no labels. Give the rows as the model gets them, after the collator.")
    else:
        return None
    if len(labels) == shape[0] if subject.classifies else labels.shape == shape:
        return labels if subject.classifies else _token_labels(subject, batch, labels)
    if not needed:
        return None
    raise InputError(
        f"The labels of row {row} have the shape {labels.shape}, and its input_ids {shape}. "
        "A language model takes a label for each token, and a sequence classifier one for each row."
    )


def _token_labels(subject: Subject, batch: Batch, labels: NDArray[Any]) -> Positions:
    possible = (labels == IGNORED) | ((labels >= 0) & (labels < subject.known_tokens) & (labels == labels.round()))
    if not possible.all():
        line, place = np.argwhere(~possible)[0]
        raise InputError(
            f"Row {_row_at(batch, line, place)} has the label {labels[line, place]:g}, which is none of the model's "
            f"{subject.known_tokens:,} tokens. Mark a position that has no target with {IGNORED}."
        )
    return labels.astype(np.int64)


def _row_at(batch: Batch, line: int, place: int) -> int:
    if not batch.ends:
        return batch.rows[line]
    joined = np.searchsorted(batch.ends, line * batch.values["input_ids"].shape[1] + place, side="right")
    return batch.rows[min(int(joined), len(batch.rows) - 1)]


def _opening_pads(subject: Subject, batches: Sequence[Batch]) -> int:
    """Where the start token also pads, as GPT-2's does, the few that every line opens with are the row's own."""
    tokenizer = subject.tokenizer
    if tokenizer.pad_token_id is None or tokenizer.pad_token_id != tokenizer.bos_token_id:
        return 0
    runs = [(batch.values["input_ids"] == tokenizer.pad_token_id).cumprod(dim=1).sum(dim=1).min() for batch in batches]
    shortest = int(min(runs, default=0))
    return shortest if shortest <= MOST_START_TOKENS else 0


def _pieces(
    subject: Subject, batch: Batch, line: int, ids: Positions, labels: Positions | None, opening: int
) -> Iterator[Positions]:
    def column(key: str) -> Positions | None:
        value = batch.values.get(key)
        if key == "position_ids" and value is not None and value.ndim == 3:
            value = value[0]
        return value[line].numpy() if value is not None and value.shape == batch.values["input_ids"].shape else None

    mask, counted = column("attention_mask"), column("position_ids")
    real = np.flatnonzero(_unpadded(subject, ids, labels, opening) if mask is None else mask)
    starts = np.zeros(len(real), dtype=bool)
    if counted is not None:
        starts[1:] |= np.diff(counted[real]) <= 0
    if mask is not None:  # Some collators number the examples in the mask.
        starts[1:] |= np.diff(mask[real].astype(int)) != 0
    if len(batch.values["input_ids"]) == 1 and batch.ends and batch.ends[-1] == len(ids):
        starts[1:] |= np.isin(real[1:], batch.ends)
    if subject.classifies or not starts.any():
        cuts = _joined_by_end_tokens(subject, ids[real], labels[real]) if subject.shift and labels is not None else []
    else:
        cuts = np.flatnonzero(starts).tolist()
    for piece in np.split(real, cuts):
        if len(piece) > 1 or (len(piece) and not cuts):  # Padding in a packed row restarts at every token.
            yield piece


def _unpadded(subject: Subject, ids: Positions, labels: Positions | None, opening: int) -> NDArray[np.bool_]:
    """For a row without a mask. Where the end token pads, the first one after the text is the text's own."""
    pad = subject.tokenizer.pad_token_id
    real = ids != pad
    if not real.any():
        return ~real
    first, last = np.flatnonzero(real)[[0, -1]]
    real[first - opening : last + 1 + (pad == subject.tokenizer.eos_token_id)] = True
    return real if labels is None else real | ((labels != IGNORED) & (labels != pad))


def _joined_by_end_tokens(subject: Subject, ids: Positions, labels: Positions) -> list[int]:
    """Where examples start in a row that was packed without position_ids. A chat's turns are one example."""
    tokenizer, tokens = subject.tokenizer, _tuple(ids)
    if subject.chat and subject.holds_turns(tokens):
        starts = sorted({place for start in subject.chat.starts for place in places_of(start, tokens)})
        return [start for before, start in pairwise([0, *starts]) if start - before >= SHORTEST_EXAMPLE]
    if subject.special.intersection(tokens) - {tokenizer.bos_token_id, tokenizer.eos_token_id}:
        return []
    ends = (np.flatnonzero(ids == tokenizer.eos_token_id) + 1).tolist()
    cuts = [end for end, following in pairwise([*ends, len(ids)]) if min(following - end, end) >= SHORTEST_EXAMPLE]
    supervised = [bool((part != IGNORED).any()) for part in np.split(labels, cuts)]
    return cuts if sum(supervised) > 1 and all(supervised[1:-1]) else []
