"""Attention over a whole line under one mask. It computes more than blocks do, in fewer kernels and few shapes."""

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from labelprobe.models.line import Line
from labelprobe.models.packing import fused_attention, line_inputs, per_query_head

MOST_TOKENS = 2048  # The cost of attention grows with the square of this.
LENGTH_STEP = 128


def suits(line: Line, device: torch.device) -> bool:
    """On a short line a GPU spends its time waiting for kernels to be launched."""
    return device.type == "cuda" and len(line.ids) <= MOST_TOKENS


def _as_table(line: Line) -> Int[Tensor, "row token"]:
    """Each token's id and position, then the first places of the chunks that it sees, ending with its own.

    The line is filled up to a round length, with tokens that see only themselves.
    """
    used = len(line.ids)
    depth = 1 + max(len(path) for level in line.levels for path in level)
    table = np.tile(np.arange(used + -used % LENGTH_STEP, dtype=np.int64), (2 + depth, 1))
    table[:2, :used] = line.ids, line.positions
    table[:2, used:] = table[:2, :1]
    for level in line.levels:
        for path, spans in level.items():
            for span in spans:
                table[2:, span.start : span.stop] = span.start
                for row, above in enumerate(path, start=2):
                    table[row, span.start : span.stop] = above.start
    return torch.from_numpy(table)


class WholeLine:
    """Like a Pack, whose last layer runs at every position: picking out the reads would take more kernels."""

    read_places = None

    def __init__(self, line: Line, causal: bool, device: torch.device, dtype: torch.dtype) -> None:
        table, reads = _as_table(line).to(device), torch.tensor(line.reads, device=device)
        self.inputs, self.length, self.longest = line_inputs(table[:2], reads), table.shape[1], line.longest
        sees = (table[2:, :, None] == table[-1]).any(dim=0)
        hidden = ~(sees.tril() if causal else sees)
        self.mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)[None, None]

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, drop: float
    ) -> Float[Tensor, "1 token head dim"]:
        key, value = per_query_head(key, query), per_query_head(value, query)
        return fused_attention(query, key, value, self.mask, scale, drop).transpose(1, 2).contiguous()
