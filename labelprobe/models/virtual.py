"""Virtual tokens: the learnt embeddings of prompt tuning, and the learnt keys and values of prefix tuning."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch
from jaxtyping import Int
from torch import Tensor

from labelprobe.models.rows import Row

if TYPE_CHECKING:
    from labelprobe.models.backbone import Backbone


class VirtualTokens:
    """Those of a PEFT model. A row gets a placeholder for each, whose embedding or keys and values are then replaced.

    So positions and masks need no care, and a packed line computes them once. Of two stacks, a prompt goes before the
    source and a prefix before the target, as in PEFT.
    """

    def __init__(self, backbone: "Backbone", model: Any) -> None:
        self.backbone, self.model = backbone, model
        self.count: int = model.active_peft_config.num_virtual_tokens
        self.is_prefix = model.active_peft_config.peft_type in ("PREFIX_TUNING", "CARTRIDGE")
        self.stack = int(self.is_prefix and backbone.architecture.has_target)
        self._placeholders = backbone.sample_ids(1) * self.count

    def inserted(self, row: Row) -> Row:
        count, start = self.count, row.target if self.stack else 0
        if self.backbone.architecture.looks_ahead:
            chunks: tuple[tuple[int, ...], ...] = (row.ids[:start] + self._placeholders + row.ids[start:],)
        else:
            chunks = (self._placeholders + row.chunks[0], *row.chunks[1:])
        target = row.target + count if row.target and not self.stack else row.target
        return Row(chunks, [read + count for read in row.reads], row.types and (0,) * count + row.types, target)

    def numbers(self, positions: Int[Tensor, "row position"]) -> Int[Tensor, "row position"]:
        return positions.masked_fill(positions >= self.count, -1)

    @contextmanager
    def applied(self, numbers: Int[Tensor, "row position"], cache: Any) -> Iterator[dict[str, Any]]:
        """A block for one forward pass, with the arguments that it needs besides. `cache` is the pass's own, if any."""
        learnt = self.model.get_prompt(1)

        def substituted(states: Tensor, values: Tensor) -> Tensor:
            """Both have positions second to last. `states` has rows first, and `values` one row."""
            places = numbers.to(states.device)
            chosen = values[0].to(states)[..., places.clamp(min=0), :].movedim(-3, 0)
            return torch.where((places >= 0).view(len(places), *[1] * (states.ndim - 3), -1, 1), chosen, states)

        if not self.is_prefix:

            def embed(module: object, arguments: object, output: Tensor) -> Tensor:
                hook.remove()  # One module may embed the target next.
                return substituted(output, learnt)

            with self.backbone.embeddings[0].register_forward_hook(embed, prepend=True) as hook:
                yield {}
            return
        cache = self.backbone.new_cache() if cache is None else cache
        keeper, layers = self_attention_cache(cache), self_attention_cache(learnt).layers
        store = keeper.update

        def update(keys: Tensor, values: Tensor, layer: int, *others: Any, **options: Any) -> Any:
            keys, values = substituted(keys, layers[layer].keys), substituted(values, layers[layer].values)
            return store(keys, values, layer, *others, **options)

        with patch.object(keeper, "update", update):
            yield {"past_key_values": cache, "use_cache": True}


def self_attention_cache(cache: Any) -> Any:
    return getattr(cache, "self_attention_cache", cache)
