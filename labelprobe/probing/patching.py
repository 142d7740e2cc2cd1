"""Where the label enters the read position: under a wrong label, one part of the true label's pass is put back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import TYPE_CHECKING

import pandas as pd

from labelprobe.plots.mechanism import plot_patching
from labelprobe.probing.probe import MOST, Probe, label_noun, label_role, matters, means
from labelprobe.store.run import Run
from perturbations import Role

if TYPE_CHECKING:
    from torch import Tensor

    from labelprobe.probing.bench import Bench
    from labelprobe.probing.bridge import Bridge, Edit, Pass, Site
    from labelprobe.probing.contrast import Contrast

    Patch = tuple[dict[str, object], dict[Site, Edit]]
    Part = tuple[str, str | None]  # A role, and one of its fields or all.


WHOLE_NUMBERS = {"layer": "Int64", "head": "Int64"}  # Some parts have neither.


def _measure(bench: Bench, texts: int) -> pd.DataFrame:
    """`value` is how far a patch moves the log-odds of the true label against the wrong one."""
    from labelprobe.probing.contrast import held_tokens
    from labelprobe.probing.heads import Heads

    bridge, contrast, tables = bench.bridge, bench.contrast(texts, aligned=True), []
    parts = _parts(contrast)
    for batch in contrast.batches(held_tokens(bench.classifier)):
        true, swapped = bridge.record(batch, batch.true), bridge.record(batch, batch.swapped)
        start = batch.margin(swapped.scores)
        tables.append(batch.table(batch.margin(true.scores) - start, part="label"))
        for keys, edits in _patches(bridge, batch, parts, true, swapped):
            scores = bridge.scores(batch, batch.swapped, edits, swapped) if edits else swapped.scores
            tables.append(batch.table(batch.margin(scores) - start, **keys))
    heads = Heads(bench.classifier, contrast)
    outputs = heads.outputs(contrast, contrast.true), heads.outputs(contrast, contrast.swapped)
    for (layer, head), effects in zip(heads.places, heads.patched(contrast, heads.places, *outputs), strict=True):
        tables.append(contrast.table(effects, part="head", layer=layer, head=head))
    table = pd.concat(tables).astype(WHOLE_NUMBERS)
    return table[["row", *_keys(table), "value"]]


def _keys(table: pd.DataFrame) -> list[str]:
    return [name for name in ("part", "layer", "head", "role", "field") if name in table]


def _parts(contrast: Contrast) -> list[Part]:
    """Each role whole, and then each field of a role that has several."""
    found = dict.fromkeys(part for encoded in contrast.true for part in encoded.parts)
    fields = {role.value: [field for other, field in found if other == role] for role in Role}
    whole: list[Part] = [(role, None) for role in fields if fields[role]]
    return whole + [(role, field) for role, field in found if field and len(fields[role]) > 1]


def _patches(bridge: Bridge, contrast: Contrast, parts: Sequence[Part], true: Pass, swapped: Pass) -> Iterator[Patch]:
    import torch

    from labelprobe.probing.bridge import putting, read_mask

    embedded = true.activations["residual", 0]
    reads, layers = read_mask(contrast, embedded), range(bridge.layers)
    everywhere = torch.ones_like(reads)

    def restore(site: Site, mask: Tensor) -> dict[Site, Edit]:
        # Where the two passes agree already, as before a decoder's label, the effect is zero without a pass.
        mask = mask.to(true.activations[site].device)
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
    for role, field in parts:
        members = torch.zeros(reads.shape, dtype=torch.bool)
        for row, encoded in zip(members, contrast.true, strict=True):
            row[: len(encoded.roles)] = torch.tensor([r == role and field in (None, f) for r, f in encoded.parts])
        keys = {"part": "field", "field": field} if field else {"part": "residual"}
        for layer in range(bridge.layers + 1):
            yield {**keys, "layer": layer, "role": role}, restore(("residual", layer), members.to(reads.device))
    for layer in layers:
        yield {"part": "mlp", "layer": layer}, restore(("mlp", layer), reads)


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
    stream = table[(table.part == "residual") & (table.role == label_role(run).value)]
    at_label = stream.set_index("layer").value / total.value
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
    summarize=lambda table: means(*_keys(table))(table).astype(WHOLE_NUMBERS),
    draw=plot_patching,
    describe=_describe,
    needs_label=True,
)
