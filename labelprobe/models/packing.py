"""Attention on a line of tokens, which it regroups into rows under a block mask."""

from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from labelprobe.models.kernels import dropout
from labelprobe.models.line import Level, Line
from labelprobe.models.rows import Inputs

# Not cuDNN's, which builds a graph for each new shape, where packing gives a new one at nearly every step.
ANY_SHAPE = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

# bfloat16 kernels are compiled anew for each shape, which on a CPU takes as long as a step's products.
LINE_STEP, ROW_STEP = 32, 8

# Up to this many keys, the backward pass of the CPU's fused attention is faster in float32 than in bfloat16.
FLOAT32_KEYS = 384


class Block(NamedTuple):
    """Rows of equal length, as places in the line of tokens."""

    queries: Int[Tensor, "row query"]
    keys: Int[Tensor, "row key"]
    mask: Float[Tensor, "row 1 query key"]


class Pack:
    """`inputs` goes to the model, and `attend` stands in for its attention.

    Each level of the line is one block. In bfloat16 on a CPU the line and the rows are filled up to a round length,
    with tokens that nothing reads.
    """

    def __init__(self, line: Line, causal: bool, device: torch.device, dtype: torch.dtype) -> None:
        ids, positions = line.ids, line.positions
        line_step, row_step = (LINE_STEP, ROW_STEP) if (device.type, dtype) == ("cpu", torch.bfloat16) else (1, 1)
        filling = -len(ids) % line_step
        tokens = torch.tensor([ids + ids[:1] * filling, positions + positions[:1] * filling], device=device)
        self.inputs = line_inputs(tokens, torch.tensor(line.reads, device=device))
        self.length, self.longest = len(ids) + filling, line.longest
        self.read_places = torch.tensor(sorted(set(line.reads)), device=device)
        self.blocks = [_block(level, causal, row_step, device, dtype) for level in line.levels]
        laid_out = torch.cat([block.queries.flatten() for block in self.blocks])
        unpack = laid_out.argsort()[-len(ids) :]  # Padding is -1 and sorts first.
        self.unpack = torch.cat([unpack, unpack[:1].expand(filling)])

    def attend(
        self,
        query: Float[Tensor, "1 head token dim"],
        key: Float[Tensor, "1 kv_head token dim"],
        value: Float[Tensor, "1 kv_head token dim"],
        scale: float,
        drop: float,
    ) -> Float[Tensor, "1 token head dim"]:
        outputs = []
        for block in self.blocks:
            q, k, v = _gather(query, block.queries), _gather(key, block.keys), _gather(value, block.keys)
            k, v = per_query_head(k, q), per_query_head(v, q)
            if drop and q.is_cpu:
                weights = torch.add(block.mask, q @ k.mT, alpha=scale).softmax(dim=-1)
                mixed = dropout(weights, drop) @ v
            else:
                short = q.is_cpu and torch.is_grad_enabled() and k.shape[2] <= FLOAT32_KEYS
                q, k, v, mask = (part.float() if short else part for part in (q, k, v, block.mask))
                mixed = fused_attention(q, k, v, mask, scale, drop).to(query.dtype)
            outputs.append(mixed.transpose(1, 2).flatten(0, 1))
        joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return joined.index_select(0, self.unpack)[None]


def line_inputs(tokens: Int[Tensor, "2 token"], reads: Int[Tensor, " read"]) -> Inputs:
    """From the line's ids and positions."""
    arguments = {"input_ids": tokens[:1], "position_ids": tokens[1:], "attention_mask": torch.ones_like(tokens[:1])}
    return Inputs(arguments, (torch.zeros_like(reads), reads))


def per_query_head(states: Tensor, query: Tensor) -> Tensor:
    """Keys or values, repeated where several query heads share them."""
    repeats = query.shape[1] // states.shape[1]
    return states.repeat_interleave(repeats, dim=1) if repeats > 1 else states


def fused_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, drop: float) -> Tensor:
    with sdpa_kernel(ANY_SHAPE):
        return nn.functional.scaled_dot_product_attention(query, key, value, mask, drop, scale=scale)


def _gather(states: Tensor, places: Tensor) -> Float[Tensor, "row head place dim"]:
    by_token = states.squeeze(0).transpose(0, 1)
    return by_token.index_select(0, places.flatten().clamp(min=0)).unflatten(0, places.shape).transpose(1, 2)


def _block(level: Level, causal: bool, step: int, device: torch.device, dtype: torch.dtype) -> Block:
    """Fill rows as long as the level's longest chunk, longest first, with chunks of the same ancestry."""
    width = max(len(span) for spans in level.values() for span in spans)
    width += -width % step
    above_rows, own_rows, owner_rows = [], [], []
    for path, spans in level.items():
        bins: list[list[range]] = []
        free: list[int] = []
        for span in sorted(spans, key=len, reverse=True):
            at = next((at for at, room in enumerate(free) if room >= len(span)), len(bins))
            if at == len(bins):
                bins.append([])
                free.append(width)
            bins[at].append(span)
            free[at] -= len(span)
        for members in bins:
            above_rows.append([place for span in path for place in span])
            own_rows.append([place for span in members for place in span])
            owner_rows.append([span.start for span in members for _ in span])

    above = _padded(above_rows, max(map(len, above_rows)), device)
    own, owner = _padded(own_rows, width, device), _padded(owner_rows, width, device)
    sees_own = owner[:, :, None] == owner[:, None, :]
    sees_above = (above >= 0)[:, None, :].expand(-1, width, -1)
    sees = torch.cat([sees_above, sees_own.tril() if causal else sees_own], dim=2)
    # Additive, since a boolean mask added to scores would hide nothing.
    mask = torch.zeros(sees.shape, dtype=dtype, device=device).masked_fill_(~sees, -torch.inf)
    return Block(own, torch.cat([above, own], dim=1), mask[:, None])


def _padded(rows: list[list[int]], width: int, device: torch.device) -> Tensor:
    return torch.tensor([row + [-1] * (width - len(row)) for row in rows], dtype=torch.long, device=device)
