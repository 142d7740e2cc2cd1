"""Attention heads' outputs at the read position, recorded and replaced in the model itself.

A decoder's earlier positions cannot see such an edit. So on the fast path all edits of one input share them, and
each edit costs one token.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import product
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from labelprobe.encoding.prompt import Encoded
from labelprobe.models.backbone import Backbone, find_layers
from labelprobe.models.classifier import CPU_TOKENS, Classifier
from labelprobe.models.rows import Inputs, Row
from labelprobe.probing.contrast import Contrast, held_tokens, with_fast_path
from labelprobe.probing.probe import HeadPlace, Unavailable

Outputs = Float[Tensor, "read layer head dim"]
Edit = Callable[[int, Float[Tensor, "read head dim"]], Tensor]


class Heads:
    """`places` has each head's layer and number. `contrast` holds the longest inputs that will be given."""

    def __init__(self, classifier: Classifier, contrast: Contrast) -> None:
        backbone = classifier.backbone
        if backbone.architecture.has_target:
            raise Unavailable("two-stacks")
        self.count: int = backbone.model.config.get_text_config().num_attention_heads
        self.projections, self.width = _output_projections(backbone, self.count)
        self.places: list[HeadPlace] = list(product(self.projections, range(self.count)))
        self.classifier = with_fast_path(classifier, [*contrast.true, *contrast.swapped])

    def outputs(self, contrast: Contrast, inputs: Sequence[Encoded]) -> list[Outputs]:
        """For each text, in float32 and on the CPU."""
        found: list[Outputs] = []
        layers: list[Tensor] = []

        def keep(_: int, states: Tensor) -> Tensor:
            layers.append(states.float().cpu())
            return states

        for texts in self._batches(inputs, 1):
            batch, some = contrast.take(texts), [inputs[at] for at in texts]
            layers.clear()
            with self.classifier.packed():
                self._scores(batch, some, keep)
            found += torch.stack(layers, dim=1).split(_read_counts(batch, some))
        return found

    def replaced(
        self,
        contrast: Contrast,
        inputs: Sequence[Encoded],
        sets: Sequence[Sequence[HeadPlace]],
        outputs: Sequence[Outputs],
    ) -> Float[Tensor, "set text choice"]:
        """The scores with each set of heads giving each text's `outputs`. One read of these may stand for all."""
        chosen = torch.tensor([[place in heads for place in self.places] for heads in map(set, sets)])
        chosen = chosen.view(len(sets), -1, self.count, 1)

        def put(where: Tensor, sources: Tensor, of_read: Tensor, layer: int, states: Tensor) -> Tensor:
            source = sources[:, layer].to(states)[of_read.to(states.device)]
            return torch.where(where[:, layer].to(states.device), source, states)

        reads = _read_counts(contrast, inputs)
        sources = torch.cat([values.expand(count, -1, -1, -1) for values, count in zip(outputs, reads, strict=True)])
        of_text, scores = torch.arange(sum(reads)).split(reads), []
        for pairs in self._batches(inputs, len(sets)):
            texts, which = np.divmod(pairs, len(sets))
            where = chosen[np.repeat(which, np.take(reads, texts))]
            edit = partial(put, where, sources, torch.cat([of_text[at] for at in texts]))
            with self.classifier.packed():
                scores.append(self._scores(contrast.take(texts), [inputs[at] for at in texts], edit).cpu())
        return torch.cat(scores).unflatten(0, (len(inputs), len(sets))).transpose(0, 1)

    def patched(
        self, contrast: Contrast, places: Sequence[HeadPlace], true: Sequence[Outputs], swapped: Sequence[Outputs]
    ) -> Float[np.ndarray, "place text"]:
        """How far each head's `true` output moves the swapped input's log-odds of the gold class against the wrong."""
        effects = np.zeros((len(places), len(contrast)))
        if any(not torch.equal(one, other) for one, other in zip(true, swapped, strict=True)):
            start, *moved = self.replaced(contrast, contrast.swapped, [[], *([place] for place in places)], true)
            effects[:] = [contrast.margin(scores) - contrast.margin(start) for scores in moved]
        return effects

    def gradients(self, contrast: Contrast, inputs: Sequence[Encoded]) -> list[Outputs]:
        """Of each text's log-odds of the gold class against the wrong one, with respect to `outputs`."""
        found: list[Outputs] = []
        for texts in self._batches(inputs, 1, held_tokens(self.classifier)):
            batch, some = contrast.take(texts), [inputs[at] for at in texts]
            reads, device = _read_counts(batch, some), self.classifier.backbone.device
            shape = sum(reads), len(self.projections), self.count, self.width // self.count
            zeros = torch.zeros(shape, device=device, requires_grad=True)
            with torch.enable_grad(), self.classifier.packed():
                scores = self._scores(batch, some, partial(_added, zeros))
                margins = scores[range(len(batch)), batch.gold] - scores[range(len(batch)), batch.wrong]
                found += torch.autograd.grad(margins.sum(), zeros)[0].cpu().split(reads)
        return found

    def _batches(self, inputs: Sequence[Encoded], copies: int, budget: int = CPU_TOKENS) -> Iterator[list[int]]:
        """Places among `copies` of each input in turn, in groups whose unshared tokens fit in a batch."""
        architecture, is_packed = self.classifier.prompt.architecture, self.classifier.fast is not None
        group: list[int] = []
        tokens = 0
        for at, encoded in enumerate(inputs):
            length = len(self.classifier.prompt.visible(encoded))
            shared = architecture.shareable(encoded.reads[0][0]) if is_packed else 0
            for number in range(copies):
                if group and tokens + length - shared > budget:
                    yield group
                    group, tokens = [], 0
                tokens += length - (min(encoded.prefix, shared) if number == 0 or not group else shared)
                group.append(at * copies + number)
        yield group

    def _scores(self, contrast: Contrast, inputs: Sequence[Encoded], edit: Edit) -> Float[Tensor, "text choice"]:
        """`edit` gets the place of a layer among those that attend, and its heads' outputs."""
        classifier, batched = self.classifier, self.classifier.inputs
        inputs = [classifier.visible(encoded) for encoded in inputs]
        groups = [encoded.reads[slot] for encoded, slot in zip(inputs, contrast.slot, strict=True)]
        rows = [self._parted(classifier.row(e, group), group[0]) for e, group in zip(inputs, groups, strict=True)]
        laid_out = batched(rows)
        # Counted from the end, since virtual tokens may come first.
        reads = laid_out.reads[0], laid_out.reads[1] - laid_out.arguments["input_ids"].shape[1]

        def parted(given: list[Row]) -> Inputs:
            return batched([row._replace(reads=other.reads) for row, other in zip(rows, given, strict=True)])

        def hook(layer: int, _: object, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            states, places = arguments[0], tuple(index.to(arguments[0].device) for index in reads)
            edited = edit(layer, states[places].unflatten(-1, (self.count, -1)))
            called.append(layer)
            return states.index_put(places, edited.flatten(1)), *arguments[1:]

        called: list[int] = []
        with ExitStack() as hooks, patch.object(classifier, "inputs", parted):
            for layer, name in enumerate(self.projections.values()):
                module = classifier.backbone.model.get_submodule(name)
                hooks.enter_context(module.register_forward_pre_hook(partial(hook, layer)))
            scores = contrast.scores(classifier, inputs)
        if called != list(range(len(self.projections))):
            raise Unavailable("no-head-outputs")
        return scores

    def _parted(self, row: Row, read: int) -> Row:
        """In three chunks: what all inputs share, what all edits of this input share, and the rest."""
        ids, last = row.ids, self.classifier.prompt.architecture.shareable(read)
        first = min(len(row.chunks[0]), last)
        return row._replace(chunks=(ids[:first], ids[first:last], ids[last:]))


def _added(change: Outputs, layer: int, states: Tensor) -> Tensor:
    return states + change[:, layer].to(states)


def _read_counts(contrast: Contrast, inputs: Sequence[Encoded]) -> list[int]:
    return [len(encoded.reads[slot]) for encoded, slot in zip(inputs, contrast.slot, strict=True)]


def _output_projections(backbone: Backbone, heads: int) -> tuple[dict[int, str], int]:
    """By layer, the last linear map that its attention calls, whose input is the heads side by side; and its width."""
    if (layers := find_layers(backbone.model)) is None:
        raise Unavailable("no-stack-of-layers")
    names, widths = dict[int, str](), dict[int, int]()

    def note(layer: int, name: str, _: object, arguments: tuple[Any, ...]) -> None:
        names[layer], widths[layer] = name, arguments[0].shape[-1] if arguments[0].ndim == 3 else 0

    linear = {backbone.model.get_submodule(name): name for name in backbone.linear}
    attending = backbone.attending_layers
    with ExitStack() as hooks:
        for layer in attending:
            attentions = [module for module in layers[layer].modules() if "Attention" in type(module).__name__]
            for module in {part for attention in attentions for part in attention.modules()} & linear.keys():
                hooks.enter_context(module.register_forward_pre_hook(partial(note, layer, linear[module])))
        backbone.trunk(backbone.pad([Row((backbone.sample_ids(4),), (0,))]))
    width = max(widths.values(), default=0)
    if list(names) != attending or set(widths.values()) != {width} or not width or width % heads:
        raise Unavailable("no-head-outputs")
    return names, width
