"""Attention from the read position, by role, layer and head."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from labelprobe.encoding.architectures import Architecture
from labelprobe.encoding.prompt import Encoded
from labelprobe.models.classifier import Classifier, in_batches
from labelprobe.models.devices import RunError
from labelprobe.models.fastpath import stand_ins
from labelprobe.models.rows import Row
from perturbations import Role


def attention_table(classifier: Classifier, inputs: Sequence[Encoded]) -> pd.DataFrame:
    """For each text, layer, head, role and field: the trained share, the share before training, and the uniform one."""
    order = [role.value for role in Role]
    parts = sorted(dict.fromkeys(part for e in inputs for part in e.parts), key=lambda part: order.index(part[0]))
    members = [torch.tensor([[part == wanted for wanted in parts] for part in e.parts]).float() for e in inputs]
    trained = attention_shares(classifier, inputs, members)
    pretrained = torch.full_like(trained, torch.nan)
    if untrained := classifier.method.untrained():
        with untrained:
            pretrained = attention_shares(classifier, inputs, members)
    architecture = classifier.prompt.architecture
    uniform = np.array([_uniform_share(e, m.numpy(), architecture) for e, m in zip(inputs, members, strict=True)])
    example, layer, head, part = np.indices(trained.shape).reshape(4, -1)
    places = {"example": example, "layer": np.array(classifier.backbone.attending_layers)[layer], "head": head}
    role, field = np.array(parts, dtype=object)[part].T
    shares = {"attention": trained.numpy().ravel(), "pretrained": pretrained.numpy().ravel()}
    return pd.DataFrame(
        {**places, "role": role, "field": field, **shares, "uniform": uniform[example, part].astype("f")}
    )


@torch.no_grad()
def attention_shares(
    classifier: Classifier, inputs: Sequence[Encoded], members: Sequence[Float[Tensor, "token part"]]
) -> Float[Tensor, "example layer head part"]:
    """Split the read position's attention among the parts that each input's tokens are members of."""
    shares: dict[int, Tensor] = {}

    def measure(group: list[int]) -> None:
        weights = read_attention(classifier, [inputs[at] for at in group])
        for at, row in zip(group, weights, strict=True):
            shares[at] = row[..., : len(members[at])] @ members[at]

    with classifier.evaluating(), stand_ins(classifier.backbone):
        in_batches(classifier, inputs, measure, padded=True)
    return torch.stack([shares[at] for at in range(len(inputs))])


def read_attention(classifier: Classifier, batch: Sequence[Encoded]) -> Float[Tensor, "example layer head key"]:
    """Eager attention weights, averaged over the read positions. Each layer's matrix is dropped as it is made."""
    backbone = classifier.backbone
    inputs = backbone.pad([Row((encoded.ids,), (0,), encoded.types) for encoded in batch])
    width = inputs.arguments["input_ids"].shape[1]
    pooling = torch.zeros(len(batch), width)
    for row, encoded in zip(pooling, batch, strict=True):
        for group in encoded.reads:
            row[list(group)] += 1 / (len(group) * len(encoded.reads))

    def pooled(value: Any) -> Any:
        if isinstance(value, Tensor) and value.ndim == 4 and value.shape[2:] == (width, width):
            return (pooling.to(value.device)[:, None, None] @ value.float()).squeeze(2).cpu()
        return value

    def keep_read_rows(module: object, arguments: object, output: Any) -> Any:
        return (output[0], *map(pooled, output[1:])) if type(output) is tuple else output

    with backbone.attention("eager"), ExitStack() as hooks:
        for module in backbone.model.modules():
            if "Attention" in type(module).__name__:
                hooks.enter_context(module.register_forward_hook(keep_read_rows, prepend=True))
        layers = getattr(backbone.trunk(inputs, output_attentions=True), "attentions", None) or [None]
    layers = [pooled(layer) for layer in layers if layer is not None]
    if len(layers) != len(backbone.attending_layers) or any(
        layer.ndim != 3 or layer.shape[2] != width for layer in layers
    ):
        raise RunError(f"{classifier.spec.model} does not return attention weights, so they cannot be measured.")
    weights = torch.stack(layers, dim=1)
    if not weights.isfinite().all():
        raise RunError("The model's attention weights are not finite. Lower --lr, or use --dtype float32.")
    return weights


def _uniform_share(encoded: Encoded, members: np.ndarray, architecture: Architecture) -> np.ndarray:
    """What each part would get if the read positions attended alike to all that they see."""
    so_far = members.cumsum(axis=0) / np.arange(1, len(members) + 1)[:, None]
    last_seen = ([architecture.horizon(at, len(members)) - 1 for at in group] for group in encoded.reads)
    return np.mean([so_far[places].mean(axis=0) for places in last_seen], axis=0)
