"""A loss function may change its batch, as `pop` and `div_` do, and a second pass needs it."""

from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from steadytrain.stability.nested import children, map_tensors, rebuilt, tensors_in

_CALLS_WATCHED = 100


class BatchCopier:
    """Tensors are copied for the first calls, and after those only if a call has written to one.

    A copy of a large batch takes time, and is not in pinned memory.
    """

    def __init__(self) -> None:
        self._calls, self._has_written = 0, False

    @contextmanager
    def copy_of(self, batch: Any) -> Iterator[Any]:
        self._calls += 1
        if self._has_written or self._calls <= _CALLS_WATCHED:
            batch = map_tensors(torch.clone, batch)
        tensors = [tensor for tensor in tensors_in(batch) if not tensor.is_inference()]
        versions = [tensor._version for tensor in tensors]
        yield with_new_containers(batch)
        self._has_written |= versions != [tensor._version for tensor in tensors]


def with_new_containers(value: Any) -> Any:
    """Arrays are copied too, since nothing tells of a write to one."""
    if isinstance(value, np.ndarray):
        return value.copy()
    is_read_only = isinstance(value, Mapping) and not isinstance(value, MutableMapping)
    if is_read_only or not (inside := children(value)):
        return value
    return rebuilt(value, {name: with_new_containers(child) for name, child in inside.items()})
