"""Keep decoded samples in memory."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import numpy as np
from torch import Tensor

Key = TypeVar("Key", bound=Hashable)
Array = TypeVar("Array", Tensor, np.ndarray)

_BYTES_OF_AN_ENTRY = 300  # beside its values, which tiny images would otherwise hide


class MemoryCache(Generic[Key, Array]):
    """Keeps what `read` returns until it is full; the rest is read each time it is needed.

    Nothing is evicted: in shuffled epochs no sample is likelier to come next than another.
    """

    def __init__(self, read: Callable[[Key], Array], megabytes: float) -> None:
        self._read: Callable[[Key], Array] = read
        self._kept: dict[Key, Array] = {}
        self._free_bytes = megabytes * 1e6

    def __getitem__(self, key: Key) -> Array:
        """Do not change the result in place."""
        if key in self._kept:
            return self._kept[key]
        array = self._read(key)
        if (size := array.nbytes + _BYTES_OF_AN_ENTRY) <= self._free_bytes:
            self._kept[key] = array
            self._free_bytes -= size
        return array
