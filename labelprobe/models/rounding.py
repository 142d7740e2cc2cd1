"""Rounding in 16 bits, told from a real difference by computing again in float32, with no copy of the weights.

In bfloat16, any change in the order of a sum moves a model's outputs, and the more the deeper the model is. So no
fixed tolerance parts rounding from a fault.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from labelprobe.models.devices import is_out_of_memory
from labelprobe.models.kernels import Forward, attribute_set, float32_product, is_plain_linear, matrix_of, patched
from perturbations import InputError

Difference = TypeVar("Difference")


def rounding_step(model: Any) -> float:
    """The relative step between two numbers of the coarsest dtype that the model computes in."""
    dtypes = {model.dtype, *(getattr(module, "compute_dtype", None) or model.dtype for module in model.modules())}
    return max(torch.finfo(dtype).eps for dtype in dtypes)


def rounds_coarsely(model: Any) -> bool:
    return rounding_step(model) > torch.finfo(torch.float32).eps


def beyond_rounding(differs: Callable[[], Difference], in_float32: AbstractContextManager[None]) -> Difference:
    """What `differs` finds, if it finds it in float32 too, or if the model cannot compute in that."""
    if not (found := differs()):
        return found
    try:
        with in_float32:
            return differs()
    except (RuntimeError, InputError) as error:  # A kernel that takes only 16 bits.
        if is_out_of_memory(error):
            raise
        return found


class _Float32Parameters(dict[str, Any]):
    """A module's parameters, of which each is turned to float32 whenever the module looks it up."""

    def __getitem__(self, name: str) -> Any:
        found = super().__getitem__(name)
        is_plain = found is not None and found.is_floating_point() and not hasattr(found, "quant_state")
        return found.float() if is_plain else found


def computes_in_float32(model: nn.Module) -> bool:
    """Whether it is inside `computing_in_float32`."""
    return isinstance(model._parameters, _Float32Parameters)


@contextmanager
def computing_in_float32(model: Any) -> Iterator[None]:
    """A block for passes without gradients, in which a Transformers model computes as its float32 copy would."""
    modules, projection = list(model.modules()), model.get_output_embeddings()
    embeddings = {model.get_input_embeddings(), *(module for module in modules if isinstance(module, nn.Embedding))}
    vocabularies = {*embeddings, *(projection.modules() if projection else ())}  # Too large to be turned whole.
    linear = {module: partial(_linear, matrix_of(module), module.bias) for module in filter(is_plain_linear, modules)}
    with patched(linear), ExitStack() as stack:
        parts = {part: partial(_without_autocast, part.forward, model.device.type) for part in model.children()}
        stack.enter_context(patched(parts))
        for module in modules:
            if module in embeddings:
                stack.enter_context(module.register_forward_hook(lambda _, __, output: output.float()))
            if module not in vocabularies:
                stack.enter_context(attribute_set(module, "_parameters", _Float32Parameters(module._parameters)))
            if getattr(module, "compute_dtype", None):  # That of a quantized layer.
                stack.enter_context(attribute_set(module, "compute_dtype", torch.float32))
        yield


def _linear(matrix: Tensor, bias: Tensor | None, states: Tensor) -> Tensor:
    product = float32_product(states.to(matrix.device), matrix)
    return product if bias is None else product + bias


def _without_autocast(forward: Forward, device: str, *arguments: Any, **options: Any) -> Any:
    with torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext():
        return forward(*arguments, **options)
