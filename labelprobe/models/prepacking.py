"""Frozen weights in the layout that oneDNN multiplies fastest, kept once for each direction."""

from typing import Any

import torch
from torch import Tensor, nn

MOST_BYTES = 2**31  # Two more copies of a larger model's weights are not worth the memory.
TYPICAL_TOKENS = 256


def prepacked(linear: list[nn.Module]) -> dict[nn.Module, nn.Module]:
    """A stand-in for each linear module, or none where oneDNN's x86 kernels do not apply."""
    weights: list[Any] = [module.weight for module in linear]
    usable = (
        torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and all(weight.is_cpu and (weight.dtype == torch.float32 or _has_bfloat16()) for weight in weights)
        and sum(weight.nbytes for weight in weights) <= MOST_BYTES
    )
    return {module: _Prepacked(module) for module in linear} if usable else {}


def _has_bfloat16() -> bool:
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


class _Prepacked(nn.Module):
    def __init__(self, linear: Any) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias
        # A model's own code may ask a layer for its sizes.
        vars(self).update({name: value for name, value in vars(linear).items() if type(value) is int})
        weight = linear.weight.detach() if isinstance(linear, nn.Linear) else linear.weight.detach().T
        self.onward, self.back = (
            torch.ops.mkldnn._reorder_linear_weight(matrix.contiguous(), TYPICAL_TOKENS)
            for matrix in (weight, weight.T)
        )

    def forward(self, states: Tensor) -> Tensor:
        return _Product.apply(states, self)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, states: Tensor, layer: _Prepacked) -> Tensor:
        context.layer = layer
        return torch.ops.mkldnn._linear_pointwise(states, layer.onward, layer.bias, "none", [], "")

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return torch.ops.mkldnn._linear_pointwise(gradients[0], context.layer.back, None, "none", [], ""), None
