"""Devices: which one is taken, what it can do, and how a model's weights get onto it."""

from contextlib import AbstractContextManager, suppress
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from psutil import Process

from labelprobe.encoding.pretrained import Pretrained
from perturbations import InputError
from perturbations.errors import option

# Only an accelerator's caching allocator raises OutOfMemoryError. These come in a bare RuntimeError: from the CPU's
# allocator (the second on Windows and with mimalloc), from C++, and from Metal, CUDA, cuBLAS and cuDNN.
OUT_OF_MEMORY = (
    "can't allocate memory",
    "not enough memory",
    "std::bad_alloc",
    "out of memory",
    "_STATUS_ALLOC_FAILED",
    "_ALLOCATION_FAILED",
)
MOST_WEIGHTS = 2 / 3  # The share of a device's free memory that weights may take. Activations need the rest.
QUANTIZED_BYTES = 0.6  # Of a 4-bit weight, with its share of the scales and of the matrices that stay whole.


def choose_device(name: str) -> torch.device:
    """`auto` is PyTorch's accelerator if there is one. One without a number may have a model spread over several."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        name = accelerator.type if accelerator else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(
            f'Unknown device "{name}". Give auto, cpu, cuda, mps, xpu, or a numbered one such as cuda:1.'
        ) from None
    if device.type == "cpu":
        return torch.device("cpu")
    count = _count(device) if accelerator and accelerator.type == device.type else 0
    if (device.index or 0) >= count:
        raise InputError(
            f"There is no device {name}: PyTorch sees {count} of that kind. Use {option('device', 'auto')}."
        )
    return device


def _count(device: torch.device) -> int:
    return torch.get_device_module(device).device_count()


def choose_dtype(name: str) -> torch.dtype:
    """`auto` is float32 here. It becomes bfloat16 only before it gets here, once a model has been checked."""
    return torch.float32 if name == "auto" else getattr(torch, name)


def has_fast_bfloat16() -> bool:
    """Whether the CPU is of a kind on which bfloat16 was measured to be faster.

    Those are Intel's with AMX, if the operating system lets it be used, and AMD's with AVX-512 BF16.
    """
    has = torch.cpu.get_capabilities().get
    is_amd = has("sse4a")  # No other maker has these instructions, and a virtual machine may hide the name.
    return bool((has("amx_bf16") and torch.cpu._init_amx()) or (has("avx512_bf16") and is_amd))


def supports_bfloat16(device: torch.device) -> bool:
    """Whether the device computes in bfloat16 itself. One that does not say is taken not to."""
    if device.type == "cpu":
        return has_fast_bfloat16()
    says = getattr(torch.get_device_module(device), "is_bf16_supported", None)
    return bool(says and says(including_emulation=False))


@cache
def has_fused_optimizer(device: torch.device) -> bool:
    weight = torch.zeros(1, device=device, requires_grad=True)
    weight.grad = torch.zeros_like(weight)
    try:
        torch.optim.AdamW([weight], fused=True).step()
    except RuntimeError:
        return False
    return True


def forked_rng(device: torch.device) -> AbstractContextManager[None]:
    """A block after which the random state of the CPU, and of all devices of this kind, is as before."""
    if device.type == "cpu":
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng(devices=range(_count(device)), device_type=device.type)


def reset_peak_bytes(device: torch.device) -> None:
    with suppress(AttributeError):
        torch.get_device_module(device).reset_peak_memory_stats(device)


def peak_bytes(device: torch.device) -> int:
    """The device's peak since the reset. Where it keeps none, as a CPU does, what the process holds at this moment."""
    peak = getattr(torch.get_device_module(device), "max_memory_allocated", None)
    return peak(device) if peak else Process().memory_info().rss


def is_out_of_memory(error: BaseException) -> bool:
    in_message = isinstance(error, RuntimeError) and any(words in str(error) for words in OUT_OF_MEMORY)
    return in_message or isinstance(error, torch.OutOfMemoryError | MemoryError)


def loading_options(
    pretrained: Pretrained, device: torch.device, dtype: torch.dtype | str, quantize: str | None = None
) -> dict[str, Any]:
    """Keywords for `from_pretrained` that put each weight where it stays, in its final form, as it is read."""
    if isinstance(dtype, str):  # "auto": as it was saved.
        dtype = pretrained.config.dtype or dtype
    options: dict[str, Any] = {"dtype": dtype, "device_map": {"": device}}
    computes_in = dtype if isinstance(dtype, torch.dtype) else torch.float32
    if quantize:
        options["quantization_config"] = _four_bits(computes_in)
    if room := _room_on_several(pretrained, device, QUANTIZED_BYTES if quantize else computes_in.itemsize):
        options |= {"device_map": "balanced", "max_memory": room}
    return options


def _four_bits(dtype: torch.dtype) -> Any:
    """As in QLoRA (Dettmers and others 2023)."""
    from transformers import BitsAndBytesConfig

    if not find_spec("bitsandbytes"):
        raise InputError(
            f"{option('quantize', '4bit')} needs bitsandbytes. Install it with: pip install 'labelprobe[quantize]'"
        )
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )


def _room_on_several(pretrained: Pretrained, device: torch.device, weight_bytes: float) -> dict[int, int]:
    """Each device's free bytes, if the model is too large for the first and there are others."""
    module = torch.get_device_module(device)
    if device.type == "cpu" or device.index is not None or _count(device) < 2 or not hasattr(module, "mem_get_info"):
        return {}
    free = {index: module.mem_get_info(index)[0] for index in range(_count(device))}
    with torch.device("meta"):
        shape = pretrained.language_model_class.from_config(
            pretrained.config, trust_remote_code=pretrained.options.get("trust_remote_code")
        )
    return free if shape.num_parameters() * weight_bytes > MOST_WEIGHTS * free[0] else {}
