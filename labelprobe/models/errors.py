"""Failures that end one run and leave the others be."""

import torch


class RunError(RuntimeError):
    """A run cannot give a trustworthy number."""


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU allocator raises a bare RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
