"""Attention weights at the read positions. No other row of a layer's matrix is kept."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from labelprobe.encoding.prompt import Encoded
from labelprobe.models.backbone import not_finite, padded
from labelprobe.models.fastpath import FastPath, gather, per_query_head, stand_ins
from perturbations.errors import RunError

if TYPE_CHECKING:
    from labelprobe.models.classifier import Classifier

# For each input, the weights on its tokens and those on the virtual ones.
Found = tuple[list[Float[Tensor, "key layer head"]], Float[Tensor, "example virtual layer head"]]


@torch.no_grad()
def read_attention(classifier: "Classifier", batch: Sequence[Encoded]) -> Float[Tensor, "example layer head key"]:
    """Averaged over an input's read positions, in float32 on the CPU. Virtual tokens are the last keys.

    Of two stacks it is the decoder's: cross-attention at the source's keys and self-attention at the target's, each of
    which sums to 1.
    """
    seen, fast = [classifier.visible(encoded) for encoded in batch], classifier.fast
    with classifier.evaluating():
        if fast and fast.covers(max(len(encoded.ids) for encoded in seen)):
            tokens, virtual = _packed(classifier, fast, seen)
        else:
            tokens, virtual = _eager(classifier, seen)
    weights = pad_sequence(tokens, batch_first=True)
    unseen = weights.new_zeros(len(batch), max(len(e.ids) for e in batch) - weights.shape[1], *weights.shape[2:])
    weights = torch.cat([weights, unseen, virtual], dim=1).permute(0, 2, 3, 1)
    if not weights.isfinite().all():
        raise not_finite("The model's attention weights are not finite")
    return weights


def _reads(encoded: Encoded) -> list[int]:
    return [read for group in encoded.reads for read in group]


def _shares(encoded: Encoded) -> Float[Tensor, " read"]:
    """Each slot counts alike, and so does each of a slot's read positions."""
    return torch.tensor([1 / (len(group) * len(encoded.reads)) for group in encoded.reads for _ in group])


def _packed(classifier: "Classifier", fast: FastPath, batch: Sequence[Encoded]) -> Found:
    """From each layer's queries and keys, whose softmax the fast path has been checked to be."""
    backbone, layers = classifier.backbone, list[Tensor]()
    count, horizon, device = backbone.virtual_tokens, backbone.architecture.horizon, backbone.device
    with classifier.packed():
        inputs = classifier.inputs([classifier.row(encoded, _reads(encoded)) for encoded in batch])
        shifted = [[read + count for read in _reads(encoded)] for encoded in batch]
        rows = list(zip(fast.line.places, shifted, strict=True))
        keys = padded(fast.line.places, 0, device)
        queries = padded([[places[read] for read in reads] for places, reads in rows], 0, device)
        horizons = padded([[horizon(read, len(places)) for read in reads] for places, reads in rows], 1, device)
        hidden = (torch.arange(keys.shape[1], device=device) >= horizons[..., None])[:, None]
        shares = pad_sequence(list(map(_shares, batch)), batch_first=True)[:, None, None]

        def note(query: Tensor, key: Tensor, value: Tensor, scale: float) -> None:
            scores = gather(query, queries).float() @ per_query_head(gather(key, keys), query).float().mT * scale
            weights = scores.masked_fill(hidden.to(scores.device), -torch.inf).softmax(dim=-1)
            layers.append((shares.to(weights.device) @ weights).squeeze(2).cpu())

        with fast.watched(note):
            backbone.trunk(inputs)
    weights = torch.stack(layers, dim=1).permute(0, 3, 1, 2)
    return [row[count : count + len(e.ids)] for row, e in zip(weights, batch, strict=True)], weights[:, :count]


def _eager(classifier: "Classifier", batch: Sequence[Encoded]) -> Found:
    """From the model's own eager attention. Each layer's matrix is dropped as it is made."""
    backbone = classifier.backbone
    inputs = backbone.pad([classifier.row(encoded, _reads(encoded)) for encoded in batch])
    widths = [mask.shape[1] for mask in inputs.masks]
    shares = torch.cat(list(map(_shares, batch))).to(backbone.device)
    pooling = shares.new_zeros(len(batch), widths[-1]).index_put(inputs.reads, shares, accumulate=True)

    def pooled(value: Any) -> Any:
        if isinstance(value, Tensor) and value.ndim == 4 and value.shape[2] == widths[-1] and value.shape[3] in widths:
            return (pooling.to(value.device)[:, None, None] @ value.float()).squeeze(2).cpu()
        return value

    def keep_read_rows(module: object, arguments: object, output: Any) -> Any:
        # The weights come last. T5 gives a bias of their shape before them, which the next layer needs whole.
        return (*output[:-1], pooled(output[-1])) if type(output) is tuple and len(output) > 1 else output

    with backbone.attention("eager"), stand_ins(backbone), ExitStack() as hooks:
        for module in backbone.stacks[-1].modules():
            if "Attention" in type(module).__name__:
                hooks.enter_context(module.register_forward_hook(keep_read_rows, prepend=True))
        output = backbone.trunk(inputs, output_attentions=True)
    stacks = []
    for name, width in zip(("cross_attentions", "attentions")[-len(widths) :], widths, strict=True):
        layers = [pooled(layer) for layer in getattr(output, name, None) or () if layer is not None]
        if len(layers) != len(backbone.attending_layers) or any(layer.shape[2:] != (width,) for layer in layers):
            raise RunError(f"{classifier.spec.model} does not return attention weights, so they cannot be measured.")
        stacks.append(torch.stack(layers, dim=1).permute(0, 3, 1, 2))
    holder = stacks[backbone.virtual.stack if backbone.virtual else 0]
    return backbone.flat(inputs, stacks), holder[:, : backbone.virtual_tokens]
