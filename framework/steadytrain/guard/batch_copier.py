"""A loss function may change its batch, as `pop` and `div_` do, and a second pass needs it."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from steadytrain.stability.nested import children, map_tensors, rebuilt, tensors_in

_CALLS_WATCHED = 100


class BatchCopier:
    """The loss gets the batch's own tensors until it has once written to one, and then copies.

    A copy takes time, is not in pinned memory, and may round differently if its strides differ.
    So only the first calls have a spare copy, in case they are the first to write.
    """

    def __init__(self) -> None:
        self._calls, self._has_written = 0, False
        self._spare: tuple[Any, Any] | None = None

    def begin_step(self) -> None:
        self._spare = None

    def as_given(self, batch: Any) -> Any:
        """One of this step's micro-batches, as it was before any write."""
        return self._spare[1] if self._spare and self._spare[0] is batch else batch

    @contextmanager
    def copy_of(self, batch: Any) -> Iterator[Any]:
        if self._has_written:
            yield self.for_another_pass(self.as_given(batch))
            return
        given = self.before_use(batch)
        yield with_new_containers(batch)
        if (spare := given()) is not batch:
            self._spare = batch, spare

    def before_use(self, batch: Any) -> Callable[[], Any]:
        """Afterwards, the result gives the batch with its tensors as they are now."""
        self._calls += 1
        has_spare = self._has_written or self._calls <= _CALLS_WATCHED
        spare = map_tensors(torch.clone, batch) if has_spare else batch
        tensors = [tensor for tensor in tensors_in(batch) if not tensor.is_inference()]
        versions = [tensor._version for tensor in tensors]

        def given() -> Any:
            is_changed = versions != [tensor._version for tensor in tensors]
            self._has_written |= is_changed
            return spare if is_changed else batch

        return given

    def for_another_pass(self, batch: Any) -> Any:
        return with_new_containers(map_tensors(torch.clone, batch) if self._has_written else batch)


def with_new_containers(value: Any) -> Any:
    """Arrays are copied too, since nothing tells of a write to one."""
    if isinstance(value, np.ndarray):
        return value.copy()
    is_read_only = isinstance(value, Mapping) and not isinstance(value, MutableMapping)
    if is_read_only or not (inside := children(value)):
        return value
    return rebuilt(value, {name: with_new_containers(child) for name, child in inside.items()})
