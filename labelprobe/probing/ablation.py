"""Which attention heads carry the label: those that patching ranks highest are ablated, against random ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from labelprobe.plots.mechanism import plot_ablation
from labelprobe.probing.probe import MOST, MOST_HEADS, HeadPlace, Probe, Unavailable, matters, means
from labelprobe.store.run import Run
from perturbations.errors import and_list

if TYPE_CHECKING:
    from labelprobe.probing.bench import Bench
    from labelprobe.probing.contrast import Contrast
    from labelprobe.probing.heads import Heads, Outputs

COUNTS = (1, 2, 4, 8, MOST_HEADS)  # Of heads that are ablated together.
DRAWS = 3  # Of random heads, for each count.
PATCHED = 6 * MOST_HEADS  # Of more heads than this, only those that the gradient ranks highest are patched.

HeadSets = Sequence[tuple[str, Sequence[HeadPlace]]]  # Each with the way that it was chosen.


def _measure(bench: Bench, texts: int) -> pd.DataFrame:
    """Heads are ranked on half of the texts, and set to their mean there. The other half measures what is left."""
    from labelprobe.probing.heads import Heads

    contrast = bench.contrast(texts, aligned=True)
    heads, random = Heads(bench.classifier, contrast), np.random.RandomState(bench.run.spec.seed)
    choosing, measuring = halves(contrast, random)
    true, swapped = heads.outputs(choosing, choosing.true), heads.outputs(choosing, choosing.swapped)
    ranked = _ranked(heads, choosing, true, swapped)
    counts = [count for count in COUNTS if count <= len(ranked) // 2] or [1]
    sets = [("top", ranked[:count]) for count in counts] + [
        ("random", [ranked[at] for at in random.permutation(len(ranked))[:count]])
        for count in counts
        for _ in range(DRAWS)
    ]
    return ablated(heads, measuring, sets, [*true, *swapped])


def halves(contrast: Contrast, random: np.random.RandomState) -> tuple[Contrast, Contrast]:
    """The texts on which heads are chosen, and those on which they are tried."""
    if len(contrast) < 2:
        raise Unavailable("one-text-to-ablate")
    choosing, measuring = map(contrast.take, np.array_split(random.permutation(len(contrast)), 2))
    return choosing, measuring


def _ranked(heads: Heads, contrast: Contrast, true: list[Outputs], swapped: list[Outputs]) -> list[HeadPlace]:
    """By how far each head's output under the true label moves the answer under the wrong one."""
    places, rest = heads.places, list[HeadPlace]()
    if len(places) > PATCHED:
        by_text = zip(true, swapped, heads.gradients(contrast, contrast.swapped), strict=True)
        estimates = [((one - other) * slope).sum(dim=(0, 3)).flatten().tolist() for one, other, slope in by_text]
        order = [places[at] for at in np.argsort(-np.mean(estimates, axis=0), kind="stable")]
        places, rest = order[:PATCHED], order[PATCHED:]
    effects = heads.patched(contrast, places, true, swapped).mean(axis=1)
    return [places[at] for at in np.argsort(-effects, kind="stable")] + rest


def ablated(heads: Heads, contrast: Contrast, sets: HeadSets, usual: Sequence[Outputs]) -> pd.DataFrame:
    """What is left of the label's effect with each set of heads at the mean of its `usual` outputs, and with none.

    Sets that were chosen alike, and are of one size, are averaged.
    """
    import torch

    sets, mean = [("none", []), *sets], torch.cat(list(usual)).mean(dim=0, keepdim=True)
    true, swapped = (
        heads.replaced(contrast, inputs, [places for _, places in sets], [mean] * len(contrast))
        for inputs in (contrast.true, contrast.swapped)
    )
    tables = []
    for (chosen, places), one, other in zip(sets, true, swapped, strict=True):
        keys = {"chosen": chosen, "count": len(places), "heads": "" if chosen == "random" else head_names(places)}
        tables.append(contrast.table(contrast.margin(one) - contrast.margin(other), measure="label effect", **keys))
        tables.append(contrast.table(contrast.swap_follow(one, other, intact=true[0]), measure="swap_follow", **keys))
        tables.append(contrast.table(one.argmax(dim=-1).numpy() == contrast.gold, measure="accuracy", **keys))
    return pd.concat(tables).groupby(["row", "measure", "chosen", "count", "heads"], sort=False).mean().reset_index()


def head_names(places: Sequence[HeadPlace]) -> str:
    return " ".join(f"{layer}.{head}" for layer, head in places)


def head_places(names: str) -> list[HeadPlace]:
    return [(int(layer), int(head)) for layer, head in (name.split(".") for name in names.split())]


def carrying_heads(table: pd.DataFrame) -> pd.Series | None:
    """The fewest top heads without which most of the label's effect is gone, where random heads leave most of it."""
    effects = table[table.measure == "label effect"]
    if not matters(intact := effects[effects.chosen == "none"].iloc[0]):
        return None
    top, random = (effects[effects.chosen == chosen].set_index("count") for chosen in ("top", "random"))
    left = top.assign(left=top.value / intact.value, random=random.value / intact.value)
    carrying = left[(left.left < MOST) & (left.random - left.left > MOST / 2)]
    return carrying.reset_index().iloc[0] if len(carrying) else None


def _describe(run: Run, table: pd.DataFrame) -> str:
    effects = table[table.measure == "label effect"]
    if not matters(intact := effects[effects.chosen == "none"].iloc[0]):
        return ""
    if (found := carrying_heads(table)) is None:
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
    texts=40,
    needs_label=True,
)
