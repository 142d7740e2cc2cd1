"""Activation patching: run with a wrong label, and put back one part of the pass that had the true one."""

from collections.abc import Iterator, Sequence
from itertools import product

import pandas as pd
import torch
from jaxtyping import Bool
from torch import Tensor

from labelprobe.probes.bench import Bench
from labelprobe.probes.bridge import Bridge, Edit, Pass, Site
from labelprobe.probes.contrast import Contrast
from perturbations import Role

Patch = tuple[dict[str, object], dict[Site, Edit]]


def patching_table(bench: Bench, texts: int) -> pd.DataFrame:
    """`value` is how far a patch moves the log-odds of the true label against the wrong one."""
    contrast, bridge = bench.contrast(texts, aligned=True), bench.bridge
    roles = [role for role in Role if any(role in encoded.roles for encoded in contrast.true)]
    tables = []
    for batch in contrast.batches():
        true, swapped = bridge.record(batch, batch.true), bridge.record(batch, batch.swapped)
        start = batch.margin(swapped.scores)
        tables.append(batch.table(batch.margin(true.scores) - start, part="label"))
        for keys, edits in _patches(bridge, batch, roles, true, swapped):
            scores = bridge.scores(batch, batch.swapped, edits, swapped) if edits else swapped.scores
            tables.append(batch.table(batch.margin(scores) - start, **keys))
    table = pd.concat(tables).astype({"layer": "Int64", "head": "Int64"})
    return table[["row", "part", "layer", "head", "role", "value"]]


def read_mask(contrast: Contrast, like: Tensor) -> Bool[Tensor, "text position"]:
    mask = torch.zeros(like.shape[:2], dtype=torch.bool, device=like.device)
    for row, encoded, slot in zip(mask, contrast.true, contrast.slot, strict=True):
        row[list(encoded.reads[slot])] = True
    return mask


def putting(source: Tensor, mask: Tensor) -> Edit:
    """`mask` covers the activation's leading axes."""
    mask = mask.reshape(*mask.shape, *[1] * (source.ndim - mask.ndim))
    return lambda activation: torch.where(mask, source, activation)


def _patches(bridge: Bridge, contrast: Contrast, roles: Sequence[Role], true: Pass, swapped: Pass) -> Iterator[Patch]:
    embedded = true.activations["residual", 0]
    reads, layers = read_mask(contrast, embedded), range(bridge.layers)
    everywhere = torch.ones_like(reads)

    def restore(site: Site, mask: Tensor) -> dict[Site, Edit]:
        # Where the two passes agree already, as before a decoder's label, the effect is zero without a pass.
        if torch.equal(true.activations[site][mask], swapped.activations[site][mask]):
            return {}
        return {site: putting(true.activations[site], mask)}

    def hold(*kinds: str) -> dict[Site, Edit]:
        return {site: putting(swapped.activations[site], everywhere) for site in product(kinds, layers)}

    yield {"part": "everything"}, restore(("residual", 0), everywhere)
    own = restore(("residual", 0), reads)
    yield {"part": "direct path"}, own and own | hold("heads", "mlp")
    yield {"part": "embedding and MLPs"}, own and own | hold("heads")
    all_heads = {site: edit for layer in layers for site, edit in restore(("heads", layer), reads).items()}
    # Once one layer's heads change, those after it must be held to the true pass too.
    yield (
        {"part": "all heads"},
        all_heads and {s: putting(true.activations[s], reads) for s in product(["heads"], layers)},
    )
    for layer, role in product(range(bridge.layers + 1), roles):
        members = torch.zeros_like(reads)
        for row, encoded in zip(members, contrast.true, strict=True):
            row[: len(encoded.roles)] = torch.tensor([own_role is role for own_role in encoded.roles])
        yield {"part": "residual", "layer": layer, "role": role.value}, restore(("residual", layer), members)
    for layer in layers:
        yield {"part": "mlp", "layer": layer}, restore(("mlp", layer), reads)
        for head, only in enumerate(torch.eye(bridge.heads, dtype=torch.bool, device=reads.device)):
            yield {"part": "head", "layer": layer, "head": head}, restore(("heads", layer), reads[..., None] & only)
