"""The fast path: batches without padding through the model's own layers, trusted only once it has matched them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from labelprobe.encoding.architectures import Architecture
from labelprobe.encoding.vocabulary import Ids
from labelprobe.models.backbone import Backbone, find_layers, padded
from labelprobe.models.devices import is_out_of_memory
from labelprobe.models.kernels import Forward, at_places, dropout, faster_modules, patched
from labelprobe.models.rows import Inputs, Row

Level = dict[tuple[range, ...], list[range]]

IMPLEMENTATION = "labelprobe_packed"
# Not cuDNN's, which builds a graph for each new shape, where packing gives a new one at nearly every step.
ANY_SHAPE = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# bfloat16 kernels are compiled anew for each shape, which on a CPU takes as long as a step's products.
LINE_STEP, ROW_STEP = 32, 8
# Up to this many keys, the backward pass of the CPU's fused attention is faster in float32 than in bfloat16.
FLOAT32_KEYS = 384
# A GPU attends to a whole line up to this length, whose cost grows with its square, in shapes this far apart.
WHOLE_LINE_TOKENS, WHOLE_LINE_STEP = 2048, 128
# Short chunks under a long ancestry share a row up to this length, since each row gathers the ancestry's keys anew.
SHARED_ROW_TOKENS = 128


class Line:
    """Rows form a tree by their chunks, in which a chunk attends to itself and to the chunks above it.

    Each of `levels` has the places of its chunks, under those of their ancestors. `places` has those of each row's
    tokens, and `longest` is the longest row. Rows of different `owners` share no chunk.
    """

    def __init__(self, rows: Sequence[Row], first_position: int, owners: Sequence[int] = ()) -> None:
        self.ids: list[int] = []
        self.positions: list[int] = []
        self.types: list[int] = []
        self.reads: list[int] = []
        self.places: list[list[int]] = []
        placed: dict[tuple[int, tuple[range, ...], Ids], range] = {}
        levels: dict[int, Level] = defaultdict(lambda: defaultdict(list))
        for row, owner in zip(rows, owners or [0] * len(rows), strict=True):
            path: tuple[range, ...] = ()
            for depth, chunk in enumerate(row.chunks):
                shareable = depth < len(row.chunks) - 1
                if not chunk:
                    continue
                span = placed.get((owner, path, chunk)) if shareable else None
                if span is None:
                    span = range(len(self.ids), len(self.ids) + len(chunk))
                    before = first_position + sum(map(len, path))
                    self.ids += chunk
                    self.positions += range(before, before + len(chunk))
                    self.types += row.types[before - first_position :][: len(chunk)]
                    levels[depth][path].append(span)
                    if shareable:
                        placed[owner, path, chunk] = span
                path += (span,)
            self.places.append([place for span in path for place in span])
            self.reads += [self.places[-1][position] for position in row.reads]
        self.levels = list(levels.values())
        self.longest = max(self.positions) - first_position + 1


def stand_ins(backbone: Backbone) -> AbstractContextManager[None]:
    """A block in which faster linear maps, activations and dropout stand in for the model's. Inputs may be padded."""
    return patched(backbone.faster_linear() | faster_modules(backbone.model.modules(), backbone.device))


class Attending(Protocol):
    """What stands in for attention in one pass over a line. After the last attention only `read_places` matter."""

    length: int
    longest: int
    read_places: Tensor | None

    def attend(
        self,
        query: Float[Tensor, "1 head token dim"],
        key: Float[Tensor, "1 kv_head token dim"],
        value: Float[Tensor, "1 kv_head token dim"],
        scale: float,
        drop: float,
    ) -> Float[Tensor, "1 token head dim"]: ...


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

    def __init__(self, line: Line, architecture: Architecture, device: torch.device, dtype: torch.dtype) -> None:
        ids, positions = line.ids, line.positions
        line_step, row_step = (LINE_STEP, ROW_STEP) if (device.type, dtype) == ("cpu", torch.bfloat16) else (1, 1)
        filling = -len(ids) % line_step
        tokens = torch.tensor([ids + ids[:1] * filling, positions + positions[:1] * filling], device=device)
        self.inputs = line_inputs(tokens, torch.tensor(line.reads, device=device))
        self.length, self.longest = len(ids) + filling, line.longest
        self.read_places: Tensor | None = torch.tensor(sorted(set(line.reads)), device=device)
        self.blocks = [_block(level, architecture, row_step, device, dtype) for level in line.levels]
        laid_out = torch.cat([block.queries.flatten() for block in self.blocks])
        unpack = laid_out.argsort()[-len(ids) :]  # Padding is -1 and sorts first.
        self.unpack = torch.cat([unpack, unpack[:1].expand(filling)])

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, drop: float) -> Tensor:
        outputs = []
        for block in self.blocks:
            q, k, v = gather(query, block.queries), gather(key, block.keys), gather(value, block.keys)
            mask = block.mask.to(q)
            k, v = per_query_head(k, q), per_query_head(v, q)
            if drop and q.is_cpu:
                weights = torch.add(mask, q @ k.mT, alpha=scale).softmax(dim=-1)
                mixed = dropout(weights, drop) @ v
            else:
                short = q.is_cpu and torch.is_grad_enabled() and k.shape[2] <= FLOAT32_KEYS
                q, k, v, mask = (part.float() if short else part for part in (q, k, v, mask))
                mixed = fused_attention(q, k, v, mask, scale, drop).to(query.dtype)
            outputs.append(mixed.transpose(1, 2).flatten(0, 1))
        joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return joined.index_select(0, self.unpack.to(joined.device))[None]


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


def gather(states: Float[Tensor, "1 head token dim"], places: Tensor) -> Float[Tensor, "row head place dim"]:
    by_token, places = states.squeeze(0).transpose(0, 1), places.to(states.device)
    return by_token.index_select(0, places.flatten().clamp(min=0)).unflatten(0, places.shape).transpose(1, 2)


def _block(level: Level, architecture: Architecture, step: int, device: torch.device, dtype: torch.dtype) -> Block:
    """Fill rows of one length, longest chunk first, with chunks of the same ancestry."""
    width = max(len(span) for spans in level.values() for span in spans)
    for path, spans in level.items():
        width = max(width, min(sum(map(len, spans)), sum(map(len, path)), SHARED_ROW_TOKENS))
    width += -width % step
    above_rows, query_rows, chunk_rows = [], [], []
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
            query_rows.append([place for span in members for place in span])
            chunk_rows.append([span.start for span in members for _ in span])

    above = padded(above_rows, -1, device)
    queries, chunk = padded(query_rows, -1, device, width), padded(chunk_rows, -1, device, width)
    in_chunk = chunk[:, :, None] == chunk[:, None, :]
    sees_above = (above >= 0)[:, None, :].expand(-1, width, -1)
    sees = torch.cat([sees_above, architecture.attention_mask(in_chunk)], dim=2)
    # Additive, since a boolean mask added to scores would hide nothing.
    mask = torch.zeros(sees.shape, dtype=dtype, device=device).masked_fill_(~sees, -torch.inf)
    return Block(queries, torch.cat([above, queries], dim=1), mask[:, None])


def takes_whole_line(line: Line, device: torch.device) -> bool:
    """On a short line a GPU spends its time waiting for kernels to be launched, and WholeLine has fewer."""
    return device.type != "cpu" and len(line.ids) <= WHOLE_LINE_TOKENS


def _as_table(line: Line) -> Int[Tensor, "row token"]:
    """Each token's id and position, then the first places of the chunks that it sees, ending with its own.

    The line is filled up to a round length, with tokens that see only themselves.
    """
    used = len(line.ids)
    depth = 1 + max(len(path) for level in line.levels for path in level)
    table = np.tile(np.arange(used + -used % WHOLE_LINE_STEP, dtype=np.int64), (2 + depth, 1))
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

    read_places: Tensor | None = None

    def __init__(self, line: Line, architecture: Architecture, device: torch.device, dtype: torch.dtype) -> None:
        table, reads = _as_table(line).to(device), torch.tensor(line.reads, device=device)
        self.inputs, self.length, self.longest = line_inputs(table[:2], reads), table.shape[1], line.longest
        sees = (table[2:, :, None] == table[-1]).any(dim=0)
        hidden = ~architecture.attention_mask(sees)
        self.mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)[None, None]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, drop: float) -> Tensor:
        key, value = per_query_head(key, query), per_query_head(value, query)
        return fused_attention(query, key, value, self.mask.to(query), scale, drop).transpose(1, 2).contiguous()


class FastPath:
    """While `active`, the backbone takes what `pack` returns. Afterwards it is as it was.

    It was checked for rows of up to `longest` tokens. `line` is the last that was packed, and `attending` attends in
    it. `watcher`, if set, is shown each layer's queries, keys and values, and the scale of their products.
    `owners` says which of several fits each row of the next line belongs to.
    """

    watcher: Callable[[Tensor, Tensor, Tensor, float], None] | None = None
    owners: Sequence[int] = ()

    def __init__(self, backbone: Backbone, first_position: int, longest: int) -> None:
        self.backbone, self.first_position, self.longest = backbone, first_position, longest
        self.tail: list[str] = []
        self.line: Line
        self.attending: Attending

    def covers(self, length: int) -> bool:
        """Whether it was checked for an input of this length, with its virtual tokens."""
        return length + self.backbone.virtual_tokens <= self.longest

    def pack(self, rows: Sequence[Row]) -> Inputs:
        backbone = self.backbone
        self.line = line = Line(backbone.with_virtual_tokens(rows), self.first_position, self.owners)
        kind = WholeLine if takes_whole_line(line, backbone.device) else Pack
        self.attending = pack = kind(line, backbone.architecture, backbone.device, backbone.dtype)
        arguments = pack.inputs.arguments
        if line.types:
            arguments["token_type_ids"] = padded([line.types], 0, backbone.device, pack.length)
        if not backbone.virtual:
            return pack.inputs
        return pack.inputs._replace(virtual=backbone.virtual.numbers(arguments["position_ids"] - self.first_position))

    @contextmanager
    def active(self) -> Iterator[None]:
        with self.backbone.custom_attention(IMPLEMENTATION, self._attend), stand_ins(self.backbone):
            tail = map(self.backbone.model.get_submodule, self.tail)
            with patched({module: partial(self._at_reads, module.forward) for module in tail}):
                yield

    @contextmanager
    def watched(self, watcher: Callable[[Tensor, Tensor, Tensor, float], None]) -> Iterator[None]:
        self.watcher = watcher
        try:
            yield
        finally:
            self.watcher = None

    def find_tail(self, rows: Sequence[Row]) -> None:
        """Find the outermost maps of single tokens that run only after the last attention. Only reads need them.

        A part with dropout of its own stays whole, since fewer tokens would change the masks that a seed draws.
        """
        model, calls, maps = self.backbone.model, list[str | None](), set[str]()
        last_layer = set(layers[-1].modules()) if (layers := find_layers(model)) else set()
        last_layer -= {part for part in last_layer if any(isinstance(m, nn.Dropout) and m.p for m in part.modules())}

        def note(name: str, _: object, arguments: tuple[Any, ...], options: dict[str, Any], output: Any) -> None:
            parts, shape = (*arguments, output), (1, self.attending.length)
            if len(parts) == 2 and not options and all(isinstance(p, Tensor) and p.shape[:-1] == shape for p in parts):
                maps.add(name)

        with self.active(), self.watched(lambda *_: calls.append(None)), ExitStack() as hooks:
            for name, module in model.named_modules():
                if name in self.backbone.linear or (module in last_layer and list(module.parameters())):
                    hooks.enter_context(module.register_forward_pre_hook(lambda *_, name=name: calls.append(name)))
                    hooks.enter_context(module.register_forward_hook(partial(note, name), with_kwargs=True))
            self.backbone.hidden(self.pack(rows))
        last = max(at for at, name in enumerate(calls) if name is None)
        tail = sorted(maps - set(calls[:last]))
        self.tail = [name for name in tail if not name.startswith(tuple(f"{other}." for other in tail))]

    def _attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        dropout: float = 0.0,
        scaling: float | None = None,
        **options: Any,
    ) -> tuple[Tensor, None]:
        # On a few test rows these may change the scores too little for the comparison to see.
        if any(options.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
            raise NotImplementedError("its attention is more than a softmax of dot products")
        if self.attending.longest > (options.get("sliding_window") or self.attending.longest):
            raise NotImplementedError("inputs are longer than its local attention window")
        scale = query.shape[-1] ** -0.5 if scaling is None else scaling
        if self.watcher:
            self.watcher(query, key, value, scale)
        return self.attending.attend(query, key, value, scale, dropout), None

    def _at_reads(self, forward: Forward, states: Tensor) -> Tensor:
        places = self.attending.read_places
        if places is None or states.shape[:-1] != (1, self.attending.length):
            return forward(states)
        return at_places(forward, states, places)


@torch.no_grad()
def verified_fast_path(
    backbone: Backbone, read_out: Callable[[Inputs], Tensor], longest: int
) -> tuple[FastPath | None, str]:
    """The fast path if it matches the padded pass on inputs of up to `longest` tokens; else None and why not."""
    if backbone.architecture.has_target:
        return None, "it has two stacks"
    rows, paths = _test_rows(backbone, longest), dict[FastPath, float]()

    def fault() -> str:
        expected = torch.cat([read_out(backbone.pad([row])) for row in rows])
        paths.clear()
        try:
            # RoBERTa and its kin count positions from after the padding id.
            for first_position in (0, backbone.pad_id + 1) if backbone.pad_id == 1 else (0,):
                path = FastPath(backbone, first_position, longest + backbone.virtual_tokens)
                path.find_tail(rows[:1])
                with path.active():
                    paths[path] = backbone.error(read_out(path.pack(rows)), expected)
                    mixes = _mixes_rows(path, read_out, longest)
        except NotImplementedError as error:
            return str(error)
        except Exception as error:  # Code that does not use Transformers' attention interface fails in its own way.
            if is_out_of_memory(error):
                raise
            return "it cannot take packed input"
        if mixes:
            return "packed rows affect one another"
        return "" if min(paths.values()) <= 1 else "its outputs change when input is packed"

    reason = backbone.beyond_rounding(fault)
    return (None, reason) if reason else (min(paths, key=paths.__getitem__), "")


def _mixes_rows(path: FastPath, read_out: Callable[[Inputs], Tensor], longest: int) -> bool:
    """Whether a row's outputs move when its neighbours' tokens change, as under a convolution or a recurrence.

    Both passes have one shape, so they round alike, and this is as strict in bfloat16 as in float32.
    """
    length, sample = min(6, longest), path.backbone.sample_ids
    one, other = (
        read_out(path.pack([Row(((), sample(length, seed)), range(length)) for seed in seeds]))[length : 2 * length]
        for seeds in ((1, 2, 3), (4, 2, 5))
    )
    return not (one - other).norm() <= 1e-5 * one.norm()


def _test_rows(backbone: Backbone, longest: int) -> list[Row]:
    rows = []
    for seed, length in enumerate((min(3, longest), min(7, longest), longest), start=1):
        shared = backbone.architecture.shareable(min(2, length - 1))
        chunks = (backbone.sample_ids(shared), backbone.sample_ids(length - shared, seed))
        rows.append(Row(chunks, (0, length // 2, length - 1)))
    return rows
