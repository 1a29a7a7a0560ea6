"""Keep a CPU run's heap fast."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MOST_BYTES_KEPT_FREE = 2**30
_LARGEST_BLOCK_ON_THE_HEAP = 2**25  # glibc's limit. It stops rising to it once either is set


def keep_freed_memory() -> None:
    """Spares each step its page faults. It cannot be undone, so only the command line calls it."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, _MOST_BYTES_KEPT_FREE)
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_BLOCK_ON_THE_HEAP)
