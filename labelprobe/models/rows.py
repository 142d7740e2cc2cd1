"""Rows are what a forward pass takes: tokens, and the positions whose output is wanted."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from labelprobe.encoding.vocabulary import Ids


class Row(NamedTuple):
    """A sequence in chunks. A causal model may compute once the leading chunks that rows have in common.

    `types` are its segment ids, if it has any.
    """

    chunks: tuple[Ids, ...]
    reads: Sequence[int]
    types: Ids = ()

    @property
    def ids(self) -> Ids:
        return tuple(chain.from_iterable(self.chunks))


class Inputs(NamedTuple):
    """A model's keyword arguments, and the row and column of every read position."""

    arguments: dict[str, Tensor]
    reads: tuple[Tensor, Tensor]


def pad(rows: Sequence[Row], pad_id: int, device: torch.device) -> Inputs:
    """An ordinary batch. Padding goes on the right whatever the tokenizer prefers, so positions never move."""
    sequences = [row.ids for row in rows]
    width = max(map(len, sequences))
    arguments = {
        "input_ids": [[*ids, *[pad_id] * (width - len(ids))] for ids in sequences],
        "attention_mask": [[1] * len(ids) + [0] * (width - len(ids)) for ids in sequences],
    }
    if any(row.types for row in rows):
        arguments["token_type_ids"] = [[*row.types, *[0] * (width - len(row.types))] for row in rows]
    reads = torch.tensor([(at, position) for at, row in enumerate(rows) for position in row.reads], device=device)
    return Inputs(
        {name: torch.tensor(values, device=device) for name, values in arguments.items()},
        (reads[:, 0], reads[:, 1]),
    )


def by_budget(lengths: Sequence[int], budget: int, padded: bool) -> Iterator[list[int]]:
    """Indices in groups of at most `budget` tokens, like lengths together. A longer example goes alone."""
    group: list[int] = []
    total = 0
    for at in sorted(range(len(lengths)), key=lengths.__getitem__):
        total = (len(group) + 1) * lengths[at] if padded else total + lengths[at]
        if group and total > budget:
            yield group
            group, total = [], lengths[at]
        group.append(at)
    if group:
        yield group
