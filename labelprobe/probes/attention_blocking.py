"""Block every token's attention to the label, from some layer on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from labelprobe.encoding.prompt import Encoded
from labelprobe.models.classifier import Classifier
from labelprobe.models.fastpath import stand_ins
from labelprobe.probes.bench import Bench
from labelprobe.probes.contrast import Contrast
from labelprobe.probes.deeper.probe import Unavailable
from perturbations import Role

IMPLEMENTATION = "labelprobe_blocked"


def knockout_table(bench: Bench, texts: int) -> pd.DataFrame:
    """`from_layer` is the first layer that is blocked. One past the last, it blocks nothing.

    Layers that have no attention keep their numbers, and are passed over.
    """
    classifier = bench.classifier
    layers = classifier.backbone.model.config.get_text_config().num_hidden_layers
    tables = []
    for batch in bench.contrast(texts).batches():
        intact = batch.scores(classifier, batch.true)
        for first in (layers, *classifier.backbone.attending_layers[::-1]):
            true, swapped = (_blocked(classifier, batch, inputs, first) for inputs in (batch.true, batch.swapped))
            if first == layers and not torch.allclose(true, intact, rtol=1e-4, atol=1e-3):
                raise Unavailable("This model's attention is more than a masked softmax of dot products.")
            tables.append(batch.table(batch.swap_follow(true, swapped), measure="swap_follow", from_layer=first))
            effect = batch.margin(true) - batch.margin(swapped)
            tables.append(batch.table(effect, measure="label effect", from_layer=first))
    return pd.concat(tables).sort_values("from_layer", kind="stable")


def _blocked(classifier: Classifier, contrast: Contrast, inputs: Sequence[Encoded], first: int) -> Tensor:
    width, device = max(len(encoded.ids) for encoded in inputs), classifier.backbone.device
    roles = [(*encoded.roles, *[None] * (width - len(encoded.roles))) for encoded in inputs]
    real, label = (
        torch.tensor([[test(role) for role in row] for row in roles], device=device)[:, None, None]
        for test in (lambda role: role is not None, lambda role: role is Role.LABEL)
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
        mask = without if numbers[len(calls)] >= first else sees
        calls.append(None)
        scale = options.get("scaling")
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
        return mixed.transpose(1, 2).contiguous(), None

    try:
        with _attending(classifier, attend), stand_ins(classifier.backbone):
            scores = contrast.scores(classifier, inputs)
    except (
        KeyError,
        TypeError,
        AttributeError,
        ValueError,
        IndexError,
    ):  # Older code looks its attention up in tables of its own.
        calls.clear()
    if not calls:
        raise Unavailable("This model does not use Transformers' attention interface.")
    return scores


@contextmanager
def _attending(classifier: Classifier, attend: Any) -> Iterator[None]:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    ALL_ATTENTION_FUNCTIONS[IMPLEMENTATION] = attend
    try:
        with classifier.backbone.attention(IMPLEMENTATION):
            yield
    finally:
        del ALL_ATTENTION_FUNCTIONS[IMPLEMENTATION]
