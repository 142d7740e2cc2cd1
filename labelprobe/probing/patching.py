"""Where the label enters the read position: under a wrong label, one part of the true label's pass is put back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import TYPE_CHECKING

import pandas as pd

from labelprobe.plots.mechanism import plot_patching
from labelprobe.probing.probe import MOST, Probe, label_noun, matters, means
from labelprobe.store.run import Run
from perturbations import Role

if TYPE_CHECKING:
    from torch import Tensor

    from labelprobe.probing.bench import Bench
    from labelprobe.probing.bridge import Bridge, Edit, Pass, Site
    from labelprobe.probing.contrast import Contrast

    Patch = tuple[dict[str, object], dict[Site, Edit]]


WHOLE_NUMBERS = {"layer": "Int64", "head": "Int64"}  # Some parts have neither.


def _measure(bench: Bench, texts: int) -> pd.DataFrame:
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
    table = pd.concat(tables).astype(WHOLE_NUMBERS)
    return table[["row", "part", "layer", "head", "role", "value"]]


def _patches(bridge: Bridge, contrast: Contrast, roles: Sequence[Role], true: Pass, swapped: Pass) -> Iterator[Patch]:
    import torch

    from labelprobe.probing.bridge import putting, read_mask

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
    embedding = restore(("residual", 0), reads)
    yield {"part": "direct path"}, embedding and embedding | hold("heads", "mlp")
    yield {"part": "embedding and MLPs"}, embedding and embedding | hold("heads")
    all_heads = {site: edit for layer in layers for site, edit in restore(("heads", layer), reads).items()}
    # Once one layer's heads change, those after it must be held to the true pass too.
    yield (
        {"part": "all heads"},
        all_heads and {s: putting(true.activations[s], reads) for s in product(["heads"], layers)},
    )
    for layer, role in product(range(bridge.layers + 1), roles):
        members = torch.zeros_like(reads)
        for row, encoded in zip(members, contrast.true, strict=True):
            row[: len(encoded.roles)] = torch.tensor([other is role for other in encoded.roles])
        yield {"part": "residual", "layer": layer, "role": role.value}, restore(("residual", layer), members)
    for layer in layers:
        yield {"part": "mlp", "layer": layer}, restore(("mlp", layer), reads)
        for head, only in enumerate(torch.eye(bridge.heads, dtype=torch.bool, device=reads.device)):
            yield {"part": "head", "layer": layer, "head": head}, restore(("heads", layer), reads[..., None] & only)


def _describe(run: Run, table: pd.DataFrame) -> str:
    whole = table[table.layer.isna()].set_index("part")
    total, noun = whole.loc["label"], label_noun(run)
    if not matters(total):
        return f"Swapping the {noun} moves the log-odds by {total.value:.2f}, so there is no effect to trace."
    share = whole.value / total.value
    start = f"Swapping the {noun} moves the log-odds by {total.value:.1f}."
    if run.record.verdict.route == "self":
        return (
            f"{start} The read position is the {noun}: with attention held still, its own embedding gives "
            f"{share['embedding and MLPs']:.0%} of that ({share['direct path']:.0%} without the MLPs too), "
            f"and the heads alone give {share['all heads']:.0%}."
        )
    at_label = table[(table.part == "residual") & (table.role == "label")].set_index("layer").value / total.value
    gone = at_label.index[at_label < MOST]
    moved = f"; most of it has left the {noun}'s position once layer {gone[0] - 1} has run" if len(gone) else ""
    return f"{start} It reaches the read position through attention{moved}."


PROBE = Probe(
    "patching",
    "Activation patching",
    "The model is shown a wrong label, and one part of its pass is put back as it was with the true label. Red parts "
    "move the prediction towards the true label. The residual stream is a token's state between layers, and an MLP "
    "the part of a layer that works on one token. Layouts share each scale.",
    measure=_measure,
    summarize=lambda table: means("part", "layer", "head", "role")(table).astype(WHOLE_NUMBERS),
    draw=plot_patching,
    describe=_describe,
    needs_label=True,
)
