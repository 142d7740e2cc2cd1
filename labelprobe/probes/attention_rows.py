"""Attention from the read position, by role, layer and head."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from labelprobe.encoding.prompt import Encoded
from labelprobe.models.classifier import Classifier
from labelprobe.models.errors import RunError
from labelprobe.models.rows import Row
from labelprobe.models.scoring import in_batches
from perturbations import Role


def attention_table(classifier: Classifier, inputs: Sequence[Encoded]) -> pd.DataFrame:
    """For each text, layer, head and role: the trained share, the share before training, and the uniform one."""
    roles = [role for role in Role if any(role in encoded.roles for encoded in inputs)]
    trained = attention_by_role(classifier, inputs, roles)
    pretrained = torch.full_like(trained, torch.nan)
    if untrained := classifier.method.untrained():
        with untrained:
            pretrained = attention_by_role(classifier, inputs, roles)
    uniform = np.array([_uniform_share(encoded, roles, classifier.prompt.causal) for encoded in inputs])
    index = pd.MultiIndex.from_product(
        [*map(range, trained.shape[:3]), [role.value for role in roles]],
        names=["example", "layer", "head", "role"],
    )
    columns = {
        "attention": trained.numpy(),
        "pretrained": pretrained.numpy(),
        "uniform": np.broadcast_to(uniform[:, None, None], trained.shape),
    }
    flat = {name: values.ravel() for name, values in columns.items()}
    return pd.DataFrame(flat, index=index, dtype="float32").reset_index()


@torch.no_grad()
def attention_by_role(
    classifier: Classifier, inputs: Sequence[Encoded], roles: Sequence[Role]
) -> Float[Tensor, "example layer head role"]:
    """Split the read position's attention among the roles of the tokens that it falls on."""
    shares: dict[int, Tensor] = {}

    def measure(group: list[int]) -> None:
        weights = read_attention(classifier, [inputs[at] for at in group])
        for at, row in zip(group, weights, strict=True):
            members = torch.tensor([[role is wanted for wanted in roles] for role in inputs[at].roles])
            shares[at] = row[..., : len(members)] @ members.float()

    with classifier.evaluating():
        in_batches(classifier, inputs, measure, padded=True)
    return torch.stack([shares[at] for at in range(len(inputs))])


def read_attention(classifier: Classifier, batch: Sequence[Encoded]) -> Float[Tensor, "example layer head key"]:
    """Eager attention weights, averaged over the read positions. Each layer's matrix is dropped as it is made."""
    backbone = classifier.backbone
    inputs = backbone.pad([Row((encoded.ids,), (0,)) for encoded in batch])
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
    layers = [pooled(layer) for layer in layers]
    if any(layer is None or layer.ndim != 3 or layer.shape[2] != width for layer in layers):
        raise RunError(f"{classifier.spec.model} does not return attention weights, so they cannot be measured.")
    weights = torch.stack(layers, dim=1)
    if not weights.isfinite().all():
        raise RunError("The model's attention weights are not finite. Lower --lr, or use --dtype float32.")
    return weights


def _uniform_share(encoded: Encoded, roles: Sequence[Role], causal: bool) -> np.ndarray:
    members = np.array([[role is wanted for wanted in roles] for role in encoded.roles], dtype=float)
    if not causal:
        return members.mean(axis=0)
    so_far = members.cumsum(axis=0) / np.arange(1, len(members) + 1)[:, None]
    return np.mean([so_far[list(group)].mean(axis=0) for group in encoded.reads], axis=0)
