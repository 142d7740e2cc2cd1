"""Failures that end one run and leave the others be."""

import torch

from perturbations.errors import RunError as RunError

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


def is_out_of_memory(error: BaseException) -> bool:
    said = isinstance(error, RuntimeError) and any(words in str(error) for words in OUT_OF_MEMORY)
    return said or isinstance(error, torch.OutOfMemoryError | MemoryError)
