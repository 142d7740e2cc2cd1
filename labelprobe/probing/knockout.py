"""Whether attention to the label is the cause: every token's attention to it is blocked, from some layer on."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import pandas as pd

from labelprobe.judgement import follows
from labelprobe.plots.mechanism import plot_knockout
from labelprobe.probing.probe import MOST, Probe, Unavailable, label_noun, means
from labelprobe.store.run import Run

if TYPE_CHECKING:
    from torch import Tensor, nn

    from labelprobe.encoding.prompt import Encoded
    from labelprobe.models.classifier import Classifier
    from labelprobe.probing.bench import Bench
    from labelprobe.probing.contrast import Contrast


IMPLEMENTATION = "labelprobe_blocked"


def _measure(bench: Bench, texts: int) -> pd.DataFrame:
    """`from_layer` is the first layer that is blocked. One past the last, it blocks nothing.

    Layers that have no attention keep their numbers, and are passed over.
    """
    bench.require_plain_positions()
    classifier = bench.classifier
    layers = classifier.backbone.model.config.get_text_config().num_hidden_layers
    tables = []
    for batch in bench.contrast(texts).batches():
        if classifier.backbone.beyond_rounding(partial(_differs_unblocked, classifier, batch, layers)):
            raise Unavailable("attention-not-plain")
        for first in (layers, *classifier.backbone.attending_layers[::-1]):
            true, swapped = (_blocked(classifier, batch, inputs, first) for inputs in (batch.true, batch.swapped))
            tables.append(batch.table(batch.swap_follow(true, swapped), measure="swap_follow", from_layer=first))
            effect = batch.margin(true) - batch.margin(swapped)
            tables.append(batch.table(effect, measure="label effect", from_layer=first))
    return pd.concat(tables).sort_values("from_layer", kind="stable")


def _differs_unblocked(classifier: Classifier, contrast: Contrast, layers: int) -> bool:
    from labelprobe.probing.contrast import agree

    unblocked = _blocked(classifier, contrast, contrast.true, layers)
    return not agree(classifier, unblocked, contrast.scores(classifier, contrast.true))


def _blocked(classifier: Classifier, contrast: Contrast, inputs: Sequence[Encoded], first: int) -> Tensor:
    import torch
    from torch.nn.functional import scaled_dot_product_attention

    from labelprobe.models.fastpath import stand_ins
    from labelprobe.probing.contrast import shown_role

    width, device = max(len(encoded.ids) for encoded in inputs), classifier.backbone.device
    roles = [(*encoded.roles, *[None] * (width - len(encoded.roles))) for encoded in inputs]
    real, label = (
        torch.tensor([[test(role) for role in row] for row in roles], device=device)[:, None, None]
        for test in (lambda role: role is not None, lambda role: role is shown_role(classifier))
    )
    sees = classifier.prompt.architecture.attention_mask(real.expand(-1, -1, width, -1))
    without = sees & ~label
    # A label that opens a decoder's input has nothing else to attend to.
    without = torch.where(without.any(dim=-1, keepdim=True), without, sees)
    calls: list[None] = []
    numbers = classifier.backbone.attending_layers

    def attend(
        _: nn.Module, query: Tensor, key: Tensor, value: Tensor, *__: Any, **options: Any
    ) -> tuple[Tensor, None]:
        mask = (without if numbers[len(calls)] >= first else sees).to(query.device)
        calls.append(None)
        mixed = scaled_dot_product_attention(query, key, value, mask, scale=options.get("scaling"), enable_gqa=True)
        return mixed.transpose(1, 2).contiguous(), None

    try:
        with classifier.backbone.custom_attention(IMPLEMENTATION, attend), stand_ins(classifier.backbone):
            scores = contrast.scores(classifier, inputs)
    except (LookupError, TypeError, AttributeError, ValueError):  # Older code has tables of attention of its own.
        calls.clear()
    if not calls:
        raise Unavailable("no-attention-interface")
    return scores


def _describe(run: Run, table: pd.DataFrame) -> str:
    shares, noun = table[table.measure == "swap_follow"].set_index("from_layer").value, label_noun(run)
    if shares.empty or not follows(intact := shares.iloc[-1]):
        return ""
    stopped = shares[shares <= MOST * intact]
    if stopped.empty:
        return (
            f"With all attention to the {noun} blocked, {shares.iloc[0]:.0%} of texts still follow a swap, "
            "so the shortcut does not need attention."
        )
    everywhere = f", and in all layers to {shares.iloc[0]:.0%}" if shares.iloc[0] != stopped.iloc[-1] else ""
    return (
        f"Blocking attention to the {noun} from layer {stopped.index[-1]} on cuts swap follow from {intact:.0%} to "
        f"{stopped.iloc[-1]:.0%}{everywhere}."
    )


PROBE = Probe(
    "knockout",
    "Blocked attention",
    "No token may attend to the label from the given layer on. The line is the share of texts that still follow a "
    "swapped label. Bands are 95% intervals over texts.",
    measure=_measure,
    summarize=means("measure", "from_layer"),
    draw=plot_knockout,
    describe=_describe,
    needs_label=True,
)
