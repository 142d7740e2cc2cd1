"""Which attention heads carry the label: those that patching ranks highest are ablated, against random ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from labelprobe.plots.mechanism import plot_ablation
from labelprobe.probing import patching
from labelprobe.probing.probe import MOST, Probe, Unavailable, matters, means
from labelprobe.store.run import Run
from perturbations.errors import and_list

if TYPE_CHECKING:
    from torch import Tensor

    from labelprobe.probing.bench import Bench
    from labelprobe.probing.bridge import Bridge, Edit, Site
    from labelprobe.probing.contrast import Contrast

COUNTS = (1, 2, 4, 8, 16)  # Of heads that are ablated together.
DRAWS = 3  # Of random heads, for each count.
HeadPlace = tuple[int, int]


def _measure(bench: Bench, texts: int) -> pd.DataFrame:
    """Heads are ranked on half of the texts, and set to their mean there. The other half measures what is left."""
    from labelprobe.probing.bridge import read_mask

    contrast, bridge, patched = bench.contrast(texts, aligned=True), bench.bridge, bench.table(patching.PROBE)
    if len(contrast) < 2:
        raise Unavailable("one-text-to-ablate")
    random = np.random.RandomState(bridge.classifier.spec.seed)
    choosing, measuring = map(contrast.take, np.array_split(random.permutation(len(contrast)), 2))
    effects = patched[(patched.part == "head") & patched.row.isin(choosing.rows)].groupby(["layer", "head"]).value
    ranked: list[HeadPlace] = effects.mean().sort_values(ascending=False, kind="stable").index.tolist()
    counts = [count for count in COUNTS if count <= len(ranked) // 2] or [1]
    sets = [("top", ranked[:count]) for count in counts] + [
        ("random", [ranked[at] for at in random.permutation(len(ranked))[:count]])
        for count in counts
        for _ in range(DRAWS)
    ]
    outputs = _mean_outputs(bridge, choosing)

    tables = []
    for batch in measuring.batches():
        passes = [(inputs, bridge.record(batch, inputs)) for inputs in (batch.true, batch.swapped)]
        reads = read_mask(batch, passes[0][1].activations["residual", 0])
        for chosen, heads in [("none", []), *sets]:
            edits = _ablating(heads, outputs, reads)
            true, swapped = (bridge.scores(batch, inputs, edits, p) if heads else p.scores for inputs, p in passes)
            names = " ".join(f"{layer}.{head}" for layer, head in heads) if chosen == "top" else ""
            keys = {"chosen": chosen, "count": len(heads), "heads": names}
            tables.append(batch.table(batch.margin(true) - batch.margin(swapped), measure="label effect", **keys))
            moved = batch.swap_follow(true, swapped, intact=passes[0][1].scores)
            tables.append(batch.table(moved, measure="swap_follow", **keys))
    return pd.concat(tables).groupby(["row", "measure", "chosen", "count", "heads"], sort=False).mean().reset_index()


def _mean_outputs(bridge: Bridge, contrast: Contrast) -> list[Tensor]:
    """Each layer's heads at the read position, over texts and both labels."""
    import torch

    from labelprobe.probing.bridge import read_mask

    outputs: list[list[Tensor]] = [[] for _ in range(bridge.layers)]
    for batch in contrast.batches():
        for inputs in (batch.true, batch.swapped):
            activations = bridge.record(batch, inputs).activations
            for layer, kept in enumerate(outputs):
                kept.append(activations["heads", layer][read_mask(batch, activations["heads", layer])])
    return [torch.cat(kept).mean(dim=0) for kept in outputs]


def _ablating(heads: Sequence[HeadPlace], outputs: Sequence[Tensor], reads: Tensor) -> dict[Site, Edit]:
    import torch

    from labelprobe.probing.bridge import putting

    edits = {}
    for layer in {layer for layer, _ in heads}:
        which = torch.tensor([(layer, head) in heads for head in range(len(outputs[layer]))], device=reads.device)
        edits["heads", int(layer)] = putting(outputs[layer][None, None], reads[..., None] & which)
    return edits


def _carrying_heads(effects: pd.DataFrame, intact: pd.Series) -> pd.Series | None:
    """The fewest top heads without which most of the label's effect is gone, where random heads leave most of it."""
    top, random = (effects[effects.chosen == chosen].set_index("count") for chosen in ("top", "random"))
    left = top.assign(left=top.value / intact.value, random=random.value / intact.value)
    carrying = left[(left.left < MOST) & (left.random - left.left > MOST / 2)]
    return carrying.reset_index().iloc[0] if len(carrying) else None


def _describe(run: Run, table: pd.DataFrame) -> str:
    effects = table[table.measure == "label effect"]
    if not matters(intact := effects[effects.chosen == "none"].iloc[0]):
        return ""
    if (found := _carrying_heads(effects, intact)) is None:
        most = effects[effects.chosen == "top"].iloc[-1]
        random = effects[effects.chosen == "random"].iloc[-1]
        return (
            f"No few heads carry it: ablating the top {most['count']} leaves {most.value / intact.value:.0%} "
            f"of the effect, and as many random ones {random.value / intact.value:.0%}."
        )
    heads = f"{'heads' if found['count'] > 1 else 'head'} {and_list(found.heads.split())} (layer.head)"
    return (
        f"Ablating {heads} leaves {found.left:.0%} of the effect on other texts, "
        f"and as many random ones {found.random:.0%}."
    )


PROBE = Probe(
    "ablation",
    "Head ablation",
    "What is left of the label's effect when some attention heads are switched off. Heads are ranked by patching on "
    "half of the texts, and set to their mean at the read position. The other half measures what is left of the "
    "label's effect. Heads matter if the top ones bring it down and random ones do not.",
    measure=_measure,
    summarize=means("measure", "chosen", "count", "heads"),
    draw=plot_ablation,
    describe=_describe,
    needs_label=True,
)
