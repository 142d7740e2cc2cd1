"""Let a Dask worker reuse the memory that it frees.

Dask starts a worker with MALLOC_TRIM_THRESHOLD_ set. That also stops glibc from raising its other threshold, so every
tensor over 128 KiB gets fresh pages from the kernel, which has to clear them. The numbers are those of mallopt(3).
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
FIRST_THRESHOLD, HIGHEST_THRESHOLD = 2**17, 2**25


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Inside, the thresholds are those that glibc reaches by itself. Afterwards the worker has its own again."""
    trim = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    if not trim.isdecimal() or "MALLOC_MMAP_THRESHOLD_" in os.environ or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, HIGHEST_THRESHOLD)
    libc.mallopt(M_TRIM_THRESHOLD, max(int(trim), 2 * HIGHEST_THRESHOLD))
    try:
        yield
    finally:
        libc.mallopt(M_MMAP_THRESHOLD, FIRST_THRESHOLD)
        libc.mallopt(M_TRIM_THRESHOLD, int(trim))
        libc.malloc_trim(0)
