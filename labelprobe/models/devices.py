"""Where a model runs, and in which floating-point type."""

import torch

from perturbations import InputError


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, number = name.partition(":")
    if name != "cpu" and (kind != "cuda" or not (number or "0").isdecimal()):
        raise InputError(f'Unknown device "{name}". Give auto, cpu, cuda, or a numbered one such as cuda:1.')
    if kind == "cuda" and int(number or 0) >= torch.cuda.device_count():
        raise InputError(f"There is no device {name}: PyTorch sees {torch.cuda.device_count()} GPUs. Use --device cpu.")
    return torch.device(name)


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """bfloat16 on a GPU that has it. A CPU without it emulates it, several times slower than float32."""
    if name != "auto":
        return getattr(torch, name)
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float32


def native_dtype(device: str) -> str:
    """What `auto` stands for here."""
    return str(choose_dtype("auto", choose_device(device))).removeprefix("torch.")
