"""Where a model runs, in which floating-point type, and how running out of memory shows."""

import torch

from perturbations import InputError
from perturbations.errors import RunError, option

# Only the GPU's caching allocator raises OutOfMemoryError. These come in a bare RuntimeError: from the CPU's allocator
# (the second on Windows and with mimalloc), from C++, and from CUDA, cuBLAS and cuDNN allocating for themselves.
OUT_OF_MEMORY = (
    "can't allocate memory",
    "not enough memory",
    "std::bad_alloc",
    "out of memory",
    "_STATUS_ALLOC_FAILED",
    "_ALLOCATION_FAILED",
)


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, number = name.partition(":")
    if name != "cpu" and (kind != "cuda" or not (number or "0").isdecimal()):
        raise InputError(f'Unknown device "{name}". Give auto, cpu, cuda, or a numbered one such as cuda:1.')
    if kind == "cuda" and int(number or 0) >= torch.cuda.device_count():
        raise InputError(
            f"There is no device {name}: PyTorch sees {torch.cuda.device_count()} GPUs. Use {option('device', 'cpu')}."
        )
    return torch.device(name)


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """`auto` is float32 here. It becomes bfloat16 only before it gets here, once a model has been checked."""
    return torch.float32 if name == "auto" else getattr(torch, name)


def gpu_has_bfloat16() -> bool:
    return torch.cuda.is_bf16_supported(including_emulation=False)


def has_fast_bfloat16() -> bool:
    """Whether the CPU is of a kind on which bfloat16 was measured to be faster.

    Those are Intel's with AMX, if the operating system lets it be used, and AMD's with AVX-512 BF16.
    """
    has = torch.cpu.get_capabilities().get
    is_amd = has("sse4a")  # No other maker has these instructions, and a virtual machine may hide the name.
    return bool((has("amx_bf16") and torch.cpu._init_amx()) or (has("avx512_bf16") and is_amd))


def not_finite(what: str) -> RunError:
    return RunError(f"{what}. Lower {option('lr')}, or use {option('dtype', 'float32')}.")


def is_out_of_memory(error: BaseException) -> bool:
    in_message = isinstance(error, RuntimeError) and any(words in str(error) for words in OUT_OF_MEMORY)
    return in_message or isinstance(error, torch.OutOfMemoryError | MemoryError)
