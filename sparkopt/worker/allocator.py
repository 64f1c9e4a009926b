"""Keeping a worker's freed memory for its next step.

glibc hands large blocks back to the system at once, so every step would pay a page fault for each
4 KiB of its activations and gradients.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # mallopt's parameters


@contextmanager
def heap_kept() -> Iterator[None]:
    """Afterwards the memory is given back, since Spark reuses the process."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        libc.mallopt(_MMAP_MAX, 65536)
        libc.mallopt(_TRIM_THRESHOLD, 64 << 20)
        libc.malloc_trim(0)
