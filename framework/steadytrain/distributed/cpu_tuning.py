"""Keep a CPU run's heap fast and small. The settings last, so only the command makes them."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MOST_BYTES_KEPT_FREE = 2**30
_LARGEST_BLOCK_ON_THE_HEAP = 2**25  # glibc's limit. It stops rising to it once either is set


def keep_freed_memory() -> None:
    """Spares each step its page faults."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, _MOST_BYTES_KEPT_FREE)
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_BLOCK_ON_THE_HEAP)


def release_freed_memory() -> None:
    """Returns the heap's free pages to the system. It changes no setting, so any process may."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def limit_kernel_caches(pads_rows: bool) -> None:
    """For data of many shapes, before the first convolution.

    oneDNN builds a kernel for each shape. The turnover of its 1,024 cached ones fragments the heap,
    which then grows for thousands of steps. Matmuls on padded rows recur, so they get more room.
    """
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128" if pads_rows else "16")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "16")
