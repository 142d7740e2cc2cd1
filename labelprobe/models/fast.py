"""The fast path: packed batches through the model's own layers, trusted only once it has matched them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from labelprobe.models import whole_line
from labelprobe.models.backbone import Backbone, replaced
from labelprobe.models.errors import is_out_of_memory
from labelprobe.models.kernels import stand_ins
from labelprobe.models.line import Line
from labelprobe.models.packing import Pack
from labelprobe.models.rows import Inputs, Row

IMPLEMENTATION = "labelprobe_packed"


class FastPath:
    """While `active`, the backbone takes what `pack` returns. Afterwards it is as it was."""

    def __init__(self, backbone: Backbone, first_position: int) -> None:
        self.backbone, self.first_position = backbone, first_position
        self.tail: list[str] = []
        self._pack: Pack | whole_line.WholeLine
        self._calls: list[str | None] | None = None

    def pack(self, rows: Sequence[Row]) -> Inputs:
        backbone, line = self.backbone, Line(rows, self.first_position)
        kind = whole_line.WholeLine if whole_line.suits(line, backbone.device) else Pack
        self._pack = kind(line, backbone.pretrained.causal, backbone.device, backbone.dtype)
        if line.types:
            types = line.types + [0] * (self._pack.length - len(line.types))
            self._pack.inputs.arguments["token_type_ids"] = torch.tensor([types], device=backbone.device)
        return self._pack.inputs

    @contextmanager
    def active(self) -> Iterator[None]:
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        model = self.backbone.model
        with ExitStack() as stack:
            ALL_ATTENTION_FUNCTIONS[IMPLEMENTATION] = self._attend
            stack.callback(ALL_ATTENTION_FUNCTIONS.__delitem__, IMPLEMENTATION)
            stack.enter_context(self.backbone.attention(IMPLEMENTATION))
            stack.enter_context(stand_ins(self.backbone))
            tail = {name: _AtReads(model.get_submodule(name), self) for name in self.tail}
            stack.enter_context(replaced(model, tail))
            yield

    def find_tail(self, rows: Sequence[Row]) -> None:
        """Find the linear maps that run only after the last attention. Only read positions need them."""
        calls: list[str | None] = []
        self._calls = calls
        with self.active(), ExitStack() as stack:
            for name in self.backbone.linear:
                module = self.backbone.model.get_submodule(name)
                stack.enter_context(module.register_forward_pre_hook(_recorder(calls, name)))
            self.backbone.hidden(self.pack(rows))
        self._calls = None
        last = max(at for at, name in enumerate(calls) if name is None)
        self.tail = [name for name in calls[last:] if name is not None and name not in calls[:last]]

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
        if self._calls is not None:
            self._calls.append(None)
        # On a few test rows these may change the scores too little for the comparison to see.
        if any(options.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
            raise NotImplementedError("its attention is more than a softmax of dot products")
        if self._pack.longest > (options.get("sliding_window") or self._pack.longest):
            raise NotImplementedError("inputs are longer than its local attention window")
        scale = query.shape[-1] ** -0.5 if scaling is None else scaling
        return self._pack.attend(query, key, value, scale, dropout), None


class _AtReads(nn.Module):
    """A linear map computed at the read positions, with zeros elsewhere."""

    def __init__(self, inner: nn.Module, path: FastPath) -> None:
        super().__init__()
        self.inner, self.path = inner, path

    def forward(self, states: Tensor) -> Tensor:
        pack = self.path._pack
        if pack.read_places is None or states.shape[:-1] != (1, pack.length):
            return self.inner(states)
        outputs = self.inner(states.index_select(1, pack.read_places))
        return outputs.new_zeros(1, pack.length, outputs.shape[-1]).index_copy(1, pack.read_places, outputs)


def _recorder(calls: list[str | None], name: str) -> Callable[..., None]:
    return lambda *_: calls.append(name)


@torch.no_grad()
def verified_fast_path(
    backbone: Backbone, read_out: Callable[[Inputs], Tensor], longest: int
) -> tuple[FastPath | None, str]:
    """The fast path if it matches the padded pass on inputs of up to `longest` tokens; else None and why not."""
    rows = _test_rows(backbone, longest)
    expected = torch.cat([read_out(backbone.pad([row])) for row in rows])
    errors = {}
    try:
        # RoBERTa and its kin count positions from after the padding id.
        for first_position in (0, backbone.pad_id + 1) if backbone.pad_id == 1 else (0,):
            path = FastPath(backbone, first_position)
            path.find_tail(rows[:1])
            with path.active():
                errors[path] = backbone.error(read_out(path.pack(rows)), expected)
                mixes = _mixes_rows(path, read_out, longest)
    except NotImplementedError as error:
        return None, str(error)
    except Exception as error:  # Code that does not use Transformers' attention interface fails in its own way.
        if is_out_of_memory(error):
            raise
        return None, "it cannot take packed input"
    if mixes:
        return None, "packed rows affect one another"
    best = min(errors, key=errors.__getitem__)
    return (best, "") if errors[best] <= 1 else (None, "its outputs change when input is packed")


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
        shared = min(2, length - 1) if backbone.pretrained.causal else 0
        chunks = (backbone.sample_ids(shared), backbone.sample_ids(length - shared, seed))
        rows.append(Row(chunks, (0, length // 2, length - 1)))
    return rows
