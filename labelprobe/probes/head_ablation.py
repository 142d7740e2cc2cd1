"""Ablate the heads that patching ranks highest, against as many random ones."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from labelprobe.probes.activation_patching import putting, read_mask
from labelprobe.probes.bench import Bench
from labelprobe.probes.bridge import Bridge, Edit, Site
from labelprobe.probes.contrast import Contrast
from labelprobe.probes.deeper.probe import Unavailable

COUNTS, DRAWS = (1, 2, 4, 8, 16), 3
HeadPlace = tuple[int, int]


def ablation_table(bench: Bench, texts: int) -> pd.DataFrame:
    """Heads are ranked on half of the texts, and set to their mean there. The other half measures what is left."""
    contrast, bridge, patching = bench.contrast(texts, aligned=True), bench.bridge, bench.table("patching")
    if len(contrast) < 2:
        raise Unavailable("It needs at least two texts: one to choose heads on, and one to measure.")
    random = np.random.RandomState(bridge.classifier.spec.seed)
    choosing, measuring = map(contrast.take, np.array_split(random.permutation(len(contrast)), 2))
    effects = patching[(patching.part == "head") & patching.row.isin(choosing.rows)].groupby(["layer", "head"]).value
    ranked: list[HeadPlace] = effects.mean().sort_values(ascending=False, kind="stable").index.tolist()
    counts = [count for count in COUNTS if count <= len(ranked) // 2] or [1]
    sets = [("top", ranked[:count]) for count in counts] + [
        ("random", [ranked[at] for at in random.permutation(len(ranked))[:count]])
        for count in counts
        for _ in range(DRAWS)
    ]
    means = _mean_outputs(bridge, choosing)

    tables = []
    for batch in measuring.batches():
        passes = [(inputs, bridge.record(batch, inputs)) for inputs in (batch.true, batch.swapped)]
        reads = read_mask(batch, passes[0][1].activations["residual", 0])
        for chosen, heads in [("none", []), *sets]:
            edits = _ablating(heads, means, reads)
            true, swapped = (bridge.scores(batch, inputs, edits, p) if heads else p.scores for inputs, p in passes)
            names = " ".join(f"{layer}.{head}" for layer, head in heads) if chosen == "top" else ""
            keys = {"chosen": chosen, "count": len(heads), "heads": names}
            tables.append(batch.table(batch.margin(true) - batch.margin(swapped), measure="label effect", **keys))
            moved = batch.swap_follow(true, swapped, intact=passes[0][1].scores)
            tables.append(batch.table(moved, measure="swap_follow", **keys))
    return pd.concat(tables).groupby(["row", "measure", "chosen", "count", "heads"], sort=False).mean().reset_index()


def _mean_outputs(bridge: Bridge, contrast: Contrast) -> list[Tensor]:
    """Each layer's heads at the read position, over texts and both labels."""
    outputs: list[list[Tensor]] = [[] for _ in range(bridge.layers)]
    for batch in contrast.batches():
        for inputs in (batch.true, batch.swapped):
            activations = bridge.record(batch, inputs).activations
            for layer, kept in enumerate(outputs):
                kept.append(activations["heads", layer][read_mask(batch, activations["heads", layer])])
    return [torch.cat(kept).mean(dim=0) for kept in outputs]


def _ablating(heads: Sequence[HeadPlace], means: Sequence[Tensor], reads: Tensor) -> dict[Site, Edit]:
    edits = {}
    for layer in {layer for layer, _ in heads}:
        which = torch.tensor([(layer, head) in heads for head in range(len(means[layer]))], device=reads.device)
        edits["heads", int(layer)] = putting(means[layer][None, None], reads[..., None] & which)
    return edits
