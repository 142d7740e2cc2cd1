"""Faster ways to compute what a model's modules compute, and the means to put them in for a while."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

Forward = Callable[..., Tensor]

DRAWS = 2**16  # The values that one draw of dropout can take.
WHOLE_NUMBERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
MOST_PREPACKED_BYTES = 2**28  # Two more copies of a larger model's weights are not worth the memory.
TYPICAL_TOKENS = 256  # In a batch, which oneDNN chooses the layout for.
# Weights that are turned to float32 at a time. A CPU then keeps them in its cache, and a GPU launches few kernels.
CPU_BLOCK, ACCELERATOR_BLOCK = 2**20, 2**26


@contextmanager
def attribute_set(module: nn.Module, name: str, value: object) -> Iterator[None]:
    earlier, vars(module)[name] = vars(module)[name], value
    try:
        yield
    finally:
        vars(module)[name] = earlier


@contextmanager
def patched(forwards: Mapping[nn.Module, Forward]) -> Iterator[None]:
    """A block in which these modules compute with these functions. Their hooks and attributes stay."""
    earlier = {module: vars(module).get("forward") for module in forwards}  # Accelerate puts its own there.
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, previous in earlier.items():
            vars(module).pop("forward", None)
            if previous:
                vars(module)["forward"] = previous


def at_places(forward: Forward, states: Float[Tensor, "row position input"], places: Int[Tensor, " place"]) -> Tensor:
    """A map of single tokens, computed at these places of the flattened rows, with zeros elsewhere."""
    tokens = states.flatten(0, 1)
    outputs = forward(tokens.index_select(0, places.to(states.device))[None])[0]
    whole = outputs.new_zeros(len(tokens), outputs.shape[-1]).index_copy_(0, places.to(outputs.device), outputs)
    return whole.unflatten(0, states.shape[:2])


def dropout(states: Tensor, p: float) -> Tensor:
    """Dropout on the CPU from 16 random bits a value, where PyTorch spends a whole serial draw.

    The seed comes from PyTorch's generator, so seeding and gradient checkpointing work as usual.
    """
    dropped = min(round(p * DRAWS), DRAWS - 1)
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw((states.numel() + 3) // 4)
    kept = bits.view(np.uint16)[: states.numel()] >= dropped
    # NumPy has no bfloat16, so the mask is built from the scale's bits.
    scale = torch.tensor([DRAWS / (DRAWS - dropped)], dtype=states.dtype).view(WHOLE_NUMBERS[states.itemsize])
    return states * torch.from_numpy(kept * scale.numpy()[0]).view(states.dtype).view(states.shape)


def _module_dropout(module: nn.Dropout, states: Tensor) -> Tensor:
    return dropout(states, module.p) if module.training and module.p else states


def faster_modules(modules: Iterable[nn.Module], device: torch.device) -> dict[nn.Module, Forward]:
    """For activations and dropout."""
    from transformers.activations import NewGELUActivation

    forwards = dict[nn.Module, Forward]()
    for module in modules:
        if type(module) is NewGELUActivation:
            forwards[module] = partial(nn.functional.gelu, approximate="tanh")
        elif type(module) is nn.Dropout and device.type == "cpu":
            forwards[module] = partial(_module_dropout, module)
    return forwards


def float32_product(states: Float[Tensor, "... input"], weight: Float[Tensor, "output input"]) -> Tensor:
    """`states @ weight.T` in float32, without a float32 copy of all of a frozen weight."""
    if weight.dtype == torch.float32 or weight.requires_grad:
        return nn.functional.linear(states.float(), weight.float())
    return _BlockProduct.apply(states.float(), weight)


class _BlockProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, states: Tensor, weight: Tensor) -> Tensor:
        context.rows = max(1, (CPU_BLOCK if weight.is_cpu else ACCELERATOR_BLOCK) // weight.shape[1])
        context.blocks = weight.split(context.rows)
        return torch.cat([nn.functional.linear(states, block.float()) for block in context.blocks], dim=-1)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        flat = gradients[0].reshape(-1, gradients[0].shape[-1])
        total = flat.new_zeros(len(flat), context.blocks[0].shape[1])
        for part, block in zip(flat.split(context.rows, dim=1), context.blocks, strict=True):
            total.addmm_(part, block.float())
        return total.view(*gradients[0].shape[:-1], -1), None


def faster_linear(linear: Iterable[Any], copies: bool = True) -> dict[nn.Module, Forward]:
    """For frozen linear modules on a CPU, where PyTorch's usual product is not the fastest.

    `copies` allows copies of the weights, which do not follow a later change to them.
    """
    on_cpu = [module for module in linear if module.weight.is_cpu]
    plain = list(filter(is_plain_linear, on_cpu))
    prepacks = copies and sum(module.weight.nbytes for module in plain) <= MOST_PREPACKED_BYTES
    forwards = dict[nn.Module, Forward]()
    for module in on_cpu:
        if hasattr(module, "quant_state") and not multiplies(module.compute_dtype):
            forwards[module] = partial(_widened_four_bits, module)
    for module in plain:
        if not multiplies(module.weight.dtype):
            forwards[module] = partial(_widened, module)
        elif prefers_onednn():
            forwards[module] = _OneDnn(module, prepacks)
    return forwards


def multiplies(dtype: torch.dtype) -> bool:
    """Whether the CPU has a product for this type. Without one, PyTorch's is nine times as slow as in float32."""
    checks = {torch.bfloat16: "_is_mkldnn_bf16_supported", torch.float16: "_is_mkldnn_fp16_supported"}
    return dtype not in checks or (torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, checks[dtype])())


def prefers_onednn() -> bool:
    """With AVX2 alone, PyTorch's usual product is as fast, and needs no copies."""
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def is_plain_linear(module: nn.Module) -> bool:
    """A subclass may compute something else, as PEFT's wrapper of the same name does."""
    from transformers.pytorch_utils import Conv1D

    return type(module) in (nn.Linear, Conv1D)


def matrix_of(linear: Any) -> Float[Tensor, "output input"]:
    return linear.weight.detach() if isinstance(linear, nn.Linear) else linear.weight.detach().T


def _widened(linear: Any, states: Tensor) -> Tensor:
    product = float32_product(states, matrix_of(linear))
    return (product if linear.bias is None else product + linear.bias).to(states.dtype)


def _widened_four_bits(linear: Any, states: Tensor) -> Tensor:
    """bitsandbytes unpacks the weight to the type that the layer computes in."""
    with attribute_set(linear, "compute_dtype", torch.float32):
        return type(linear).forward(linear, states)


class _OneDnn:
    """With `prepacks`, it keeps the weights in the layout that oneDNN multiplies fastest, once for each direction."""

    def __init__(self, linear: Any, prepacks: bool) -> None:
        self.linear, self.prepacks = linear, prepacks
        self._packed: dict[bool, Tensor] = {}

    def __call__(self, states: Tensor) -> Tensor:
        return _OneDnnProduct.apply(states, self)

    def product(self, states: Tensor, backward: bool) -> Tensor:
        weight = matrix_of(self.linear).T if backward else matrix_of(self.linear)
        if self.prepacks and backward not in self._packed:
            self._packed[backward] = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), TYPICAL_TOKENS)
        bias = None if backward else self.linear.bias
        return torch.ops.mkldnn._linear_pointwise(states, self._packed.get(backward, weight), bias, "none", [], "")


class _OneDnnProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, states: Tensor, layer: _OneDnn) -> Tensor:
        context.layer = layer
        return layer.product(states, backward=False)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return context.layer.product(gradients[0], backward=True), None
