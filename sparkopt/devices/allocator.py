"""Keeping a worker's freed memory for its next step.

glibc hands large blocks back to the system at once, so every step would pay a page fault for each
4 KiB of its activations and gradients.
"""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's parameters
# glibc is slow to reuse an aligned block, so the heap would collect a dozen of any larger size.
_LARGEST_KEPT = 32 << 20
LARGE_MODEL_BYTES = 64 << 20  # from which a worker takes the time to `free_garbage`


@contextmanager
def heap_kept(largest: int = _LARGEST_KEPT) -> Iterator[None]:
    """Afterwards the memory is given back, since Spark reuses the process."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, largest)
    libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        libc.mallopt(_MMAP_THRESHOLD, _LARGEST_KEPT)
        libc.mallopt(_TRIM_THRESHOLD, 2 * _LARGEST_KEPT)
        give_back()


def free_garbage() -> None:
    """After a large model has been dropped, whose cycles would stay in a process that Spark reuses.

    It takes some tenths of a second, since it walks all that the ends of tasks have frozen.
    """
    was_frozen = gc.get_freeze_count()
    gc.unfreeze()
    gc.collect()
    if was_frozen:
        gc.freeze()
    give_back()


def give_back() -> None:
    """Return the heap's free memory to the system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
