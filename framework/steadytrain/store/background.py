"""Write a checkpoint while training goes on: a copy of the state, and the thread that writes it."""

from collections import defaultdict
from collections.abc import Callable
from concurrent import futures
from typing import Any

import torch
from torch import Tensor

from steadytrain._util.tensors import is_sharded, local_shard, unsharded


class Writer:
    """Runs one job at a time. The thread that asks next gets a job's exception."""

    def __init__(self) -> None:
        self._job: futures.Future[None] | None = None

    def start(self, job: Callable[[], None]) -> None:
        self.finish()
        thread = futures.ThreadPoolExecutor(1, "steadytrain-checkpoint")
        self._job = thread.submit(job)
        thread.shutdown(wait=False)

    def wait(self) -> None:
        """A failure is kept for `finish` or `check`."""
        futures.wait([self._job] if self._job else [])

    def finish(self) -> None:
        self.wait()
        job, self._job = self._job, None
        if job:
            job.result()

    def check(self) -> None:
        """Without waiting."""
        if self._job and self._job.done():
            self.finish()


class HostCopies:
    """Copies tensors to the main rank's CPU, whole, and each once however often it is asked for.

    The memory serves the next save again: new pages would take several times as long as the copy.
    """

    def __init__(self, is_main: bool) -> None:
        self._is_main = is_main
        self._copies: dict[Any, Tensor] = {}
        self._used: list[Tensor] = []
        self._spare: dict[Any, list[Tensor]] = defaultdict(list)

    def __enter__(self) -> "HostCopies":
        """Only when nothing reads the earlier copies any more."""
        while self._used:
            copy = self._used.pop()
            self._spare[copy.shape, copy.dtype].append(copy)
        return self

    def __exit__(self, *exception: object) -> None:
        self._copies.clear()
        self._spare.clear()

    def __call__(self, tensor: Tensor) -> Tensor:
        """Every rank calls it for each shard. One at a time, so no device holds the whole state."""
        tensor = tensor.detach()
        if not (self._is_main or is_sharded(tensor)):
            return torch.empty(0)
        if (key := _identity(tensor)) not in self._copies:
            whole = unsharded(tensor)
            copy = self._memory_for(whole).copy_(whole) if self._is_main else torch.empty(0)
            self._copies[key] = self._copies[_identity(copy)] = copy
        return self._copies[key]

    def _memory_for(self, tensor: Tensor) -> Tensor:
        spare = self._spare[tensor.shape, tensor.dtype]
        self._used.append(spare.pop() if spare else torch.empty(tensor.shape, dtype=tensor.dtype))
        return self._used[-1]


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    """Not the address, which empty shards share: all ranks must agree on what they gather."""
    local = local_shard(tensor)
    place = local.untyped_storage(), local.storage_offset(), local.stride()
    return *place, tensor.shape, tensor.dtype
