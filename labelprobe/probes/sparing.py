"""Sparing: a patched pass computes only the positions that the patch has reached, and that still matter.

The others keep what the unpatched pass gave them. In a decoder patched at its read position, one token is left.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from jaxtyping import Bool
from torch import Tensor, nn

from labelprobe.models.layers import states_of
from labelprobe.models.prepacking import prepacked

Site = tuple[str, int]
Positions = Bool[Tensor, "text position"]
Forward = Callable[[Tensor], Tensor]


class Pass(NamedTuple):
    """An unedited forward pass: its scores, the activation at each site, and each layer's whole output.

    `feeding` has the outputs of the maps that come before a layer's attention, which later positions look at.
    """

    scores: Tensor
    activations: dict[Site, Tensor]
    outputs: list[Any]
    feeding: dict[nn.Module, Tensor]


class Sparing:
    """Steers the maps that work on one token at a time. `points` are TransformerLens's hooks by site."""

    def __init__(self, layers: nn.ModuleList, points: Mapping[Site, Any]) -> None:
        from transformers.activations import NewGELUActivation

        self.layers, self.points = list(layers), points
        linear = [m for m in layers.modules() if type(m).__name__ in ("Linear", "Conv1D")]
        bending = [m for m in layers.modules() if type(m).__module__ == NewGELUActivation.__module__]
        faster = prepacked(linear) | {m: nn.GELU("tanh") for m in bending if type(m) is NewGELUActivation}
        self.forwards: dict[nn.Module, Forward] = {m: faster.get(m, m).forward for m in (*linear, *bending)}
        self._attended, self._live = False, torch.zeros(0, 0, dtype=torch.bool)

    @contextmanager
    def recording(self) -> Iterator[dict[nn.Module, Tensor]]:
        feeding: dict[nn.Module, Tensor] = {}

        def forward(module: nn.Module, states: Tensor) -> Tensor:
            output = self.forwards[module](states)
            if not self._attended:
                feeding[module] = output.clone()
            return output

        def note(site: Site, _: Tensor) -> None:
            self._attended = site[0] == "heads"

        with self._steering(forward, note):
            yield feeding

    @contextmanager
    def beside(self, known: Pass, seen: Positions, read: Positions, edited: Sequence[Site]) -> Iterator[None]:
        """Enter this after the edits' hooks are on. A layer matters at `seen`, and the last one only at `read`."""

        def forward(module: nn.Module, states: Tensor) -> Tensor:
            live = self._live
            if states.shape[:-1] != live.shape or (not self._attended and module not in known.feeding):
                return self.forwards[module](states)
            if not self._attended and not live.any():
                return known.feeding[module].clone()
            some = self.forwards[module](states[live] if live.any() else states[0, :1])
            whole = some.new_zeros(*live.shape, some.shape[-1]) if self._attended else known.feeding[module].clone()
            whole[live] = some
            return whole

        def note(site: Site, activation: Tensor) -> None:
            kind, layer = site
            self._attended, moved = (
                kind == "heads",
                (activation.flatten(2) != known.activations[site].flatten(2)).any(2),
            )
            if self._attended:
                moved |= self._live | (("mlp", layer) in edited)
            self._live = moved & (read if self._attended and layer == len(self.layers) - 1 else seen)

        def fill(layer: int, _: object, __: object, output: Any) -> Any:
            states = torch.where(self._live[..., None], states_of(output), states_of(known.outputs[layer]))
            return (states, *output[1:]) if isinstance(output, tuple | list) else states

        if ("residual", len(self.layers)) in edited:  # That edit is made inside the layer, where `fill` would undo it.
            yield
            return
        with self._steering(forward, note), ExitStack() as hooks:
            for at, layer in enumerate(self.layers):
                hooks.enter_context(layer.register_forward_hook(partial(fill, at)))
            yield

    @contextmanager
    def _steering(self, forward: Callable[..., Tensor], note: Callable[[Site, Tensor], None]) -> Iterator[None]:
        with ExitStack() as stack:
            for module in self.forwards:
                stack.enter_context(patch.object(module, "forward", partial(forward, module)))
            for site in ((kind, at) for at in range(len(self.layers)) for kind in ("residual", "heads")):
                hook = self.points[site].register_forward_hook(lambda _, __, output, site=site: note(site, output))
                stack.enter_context(hook)
            yield
