"""Keep decoded samples in memory."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

Array = TypeVar("Array", Tensor, np.ndarray, dict[str, Tensor])

_BYTES_OF_AN_ENTRY = 300  # overhead, which is significant for tiny images


class MemoryCache:
    """Keeps what `read` returns until it is full; the rest is read each time it is needed.

    Nothing is evicted: in shuffled epochs every sample is equally likely to come next.
    """

    def __init__(self, megabytes: float) -> None:
        self._kept: dict[Hashable, Any] = {}
        self._free_bytes = megabytes * 1e6

    def get(self, key: Hashable, read: Callable[[], Array]) -> Array:
        """Do not change the result in place."""
        if key in self._kept:
            return self._kept[key]
        array = read()
        parts = array.values() if isinstance(array, dict) else [array]
        if (size := sum(part.nbytes + _BYTES_OF_AN_ENTRY for part in parts)) <= self._free_bytes:
            self._kept[key] = array
            self._free_bytes -= size
        return array
