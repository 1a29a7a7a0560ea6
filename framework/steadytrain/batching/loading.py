"""Turn planned batches into tensors, in this process or in workers."""

import itertools
import math
import signal
import sys
import threading
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from steadytrain._util.seeding import sample_rng
from steadytrain._util.signals import interruptible, leave_stopping_to_parent
from steadytrain.batching.dataset import Batch, Dataset
from steadytrain.batching.order import Split
from steadytrain.errors import InputError, MachineError, SteadytrainError

_GRACE_SECONDS = 2.0


class Position(NamedTuple):
    epoch: int = 0
    batch: int = 0


class RankBatch(NamedTuple):
    """One rank's part of a batch."""

    micro_batches: list[Batch]
    following: Position
    """Where the next step starts."""
    unreadable: list[str]
    """What is wrong with each sample that was left out."""
    epochs: float = 0.0
    """How many epochs are done after this batch."""
    total_weight: float | None = None
    """With several ranks, the sum of all their samples' weights."""


class Filler(Batch):
    """A copy of a sample that counts for nothing, so that all ranks make equally many passes."""

    def sample_weights(self) -> list[float]:
        return [0.0]


class _Order(NamedTuple):
    indices: np.ndarray
    epoch: int | None
    following: Position = Position()
    epochs: float = 0.0


@dataclass(frozen=True)
class Loader:
    seed: int
    accumulate: int
    workers: int
    device: torch.device
    rank: int = 0
    ranks: int = 1

    def for_training(self, split: Split, start: Position) -> Generator[RankBatch, None, None]:
        """Without end. Each batch is formed whole, then divided among the ranks."""
        builder = _Builder(split.dataset, self.seed, self.accumulate, self.rank, self.ranks)
        return self._load(builder, self._training_orders(split, start), self.workers)

    def largest(self, split: Split, epoch: int) -> Iterator[RankBatch]:
        """The epoch's batches that should need the most memory."""
        builder = _Builder(split.dataset, self.seed, self.accumulate, self.rank, self.ranks)
        batches = split.epoch(self.seed, epoch).largest(split.dataset.sizes)
        return self._load(builder, [_Order(indices, epoch) for indices in batches], workers=0)

    def for_evaluation(self, split: Split) -> Generator[RankBatch, None, None]:
        """The ranks take turns, with batches as large as a rank's part in training."""
        builder = _Builder(
            split.dataset, self.seed, self.accumulate * self.ranks, noise_keys=split.noise_keys
        )
        batches = split.batches()
        orders = [_Order(batches[n], None) for n in range(self.rank, len(batches), self.ranks)]
        return self._load(builder, orders, self.workers)

    def _training_orders(self, split: Split, start: Position) -> Iterator[_Order]:
        for epoch in itertools.count(start.epoch):
            batches = split.epoch(self.seed, epoch)
            for number in range(start.batch if epoch == start.epoch else 0, len(batches)):
                done = epoch + (number + 1) / len(batches)
                yield _Order(batches[number], epoch, Position(epoch, number + 1), done)

    def _load(
        self, builder: "_Builder", orders: Iterable[_Order], workers: int
    ) -> Generator[RankBatch, None, None]:
        loader = DataLoader(
            builder,
            batch_size=None,
            sampler=orders,
            num_workers=workers,
            collate_fn=_unchanged,
            pin_memory=self.device.type == "cuda",
            # Forked workers share the corpus's index; started afresh, each would get a copy.
            multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
            worker_init_fn=leave_stopping_to_parent,
            generator=torch.Generator(),  # or starting a loader would draw from the global one
        )
        with closing(supervised(loader)) as loads:
            for load in loads:
                if isinstance(load, SteadytrainError):
                    raise load
                yield load._replace(micro_batches=[b.to(self.device) for b in load.micro_batches])


@dataclass
class _Builder(torch.utils.data.Dataset[Any]):
    dataset: Dataset
    seed: int
    accumulate: int
    rank: int = 0
    ranks: int = 1
    noise_keys: np.ndarray | None = None

    def __getitem__(self, order: _Order) -> RankBatch | SteadytrainError:
        parts = np.array_split(order.indices, min(self.accumulate * self.ranks, len(order.indices)))
        load = RankBatch([], order.following, [], order.epochs)
        try:
            for part in parts[self.rank :: self.ranks]:
                if batch := self._readable(part.tolist(), order.epoch, load.unreadable):
                    load.micro_batches.append(batch)
            missing = math.ceil(len(parts) / self.ranks) - len(load.micro_batches)
            if missing and self.ranks > 1:
                load.micro_batches.extend(self._filler(order) * missing)
        except SteadytrainError as error:
            return error  # raised in a worker, it would get a traceback pasted into its message
        return load

    def _readable(self, indices: list[int], epoch: int | None, problems: list[str]) -> Batch | None:
        try:
            return self._batch(indices, epoch)
        except InputError as error:
            if len(indices) == 1:
                problems.append(str(error))
                return None
        kept = [index for index in indices if self._readable([index], epoch, problems)]
        return self._batch(kept, epoch) if kept else None

    def _filler(self, order: _Order) -> list[Batch]:
        singles = (self._readable([index], order.epoch, []) for index in order.indices.tolist())
        return [Filler(**vars(batch)) for batch in itertools.islice(filter(None, singles), 1)]

    def _batch(self, indices: list[int], epoch: int | None) -> Batch:
        keys = indices if self.noise_keys is None else self.noise_keys[indices].tolist()
        rngs = [sample_rng(self.seed, epoch, key) for key in keys]
        indices = [index % len(self.dataset) for index in indices]  # see `Batches.indices`
        with torch.autocast("cpu", enabled=False):  # evaluation asks for batches under it
            batch = self.dataset.batch(indices, rngs, training=epoch is not None)
        return replace(batch, indices=indices) if len(batch) == len(indices) else batch


def _unchanged(value: Any) -> Any:
    return value


def supervised(loader: DataLoader[Any]) -> Generator[Any, None, None]:
    """Yields the loader's items. A worker's death is raised only while waiting for an item.

    torch raises it from a signal handler, which could be in the middle of an update or a save.
    """
    items = iter(loader)
    if not loader.num_workers:
        yield from iter(partial(_next, items), None)
        return
    workers: list[BaseProcess] = items._workers  # type: ignore[attr-defined]
    with _on_child_exit(signal.SIG_DFL):
        try:
            yield from iter(partial(_next_from_workers, items, workers), None)
        finally:
            _end(items, workers)


def _next(items: Iterator[Any]) -> Any:
    with interruptible():  # a read may hang
        return next(items, None)


def _next_from_workers(items: Iterator[Any], workers: list[BaseProcess]) -> Any:
    def check(*_: object) -> None:
        if dead := next((worker for worker in workers if worker.exitcode), None):
            code = dead.exitcode or 0
            how = f"was killed by signal {-code}" if code < 0 else f"exited with {code}"
            raise MachineError(
                f"The data loader's worker {dead.pid} {how}. If memory ran out, lower data.workers "
                "or data.cache_mb. To see an error in reading, set data.workers=0."
            ) from None

    try:
        with _on_child_exit(check):  # a worker that dies mid-send would block this for ever
            check()
            return _next(items)
    except RuntimeError:  # torch may have wrapped our error
        check()
        raise
    except (OSError, EOFError):  # a batch's memory is fetched from the worker that made it
        wait([worker.sentinel for worker in workers], _GRACE_SECONDS)
        check()
        raise


@contextmanager
def _on_child_exit(handler: Any) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "SIGCHLD"):
        yield
        return
    before = signal.signal(signal.SIGCHLD, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGCHLD, before or signal.SIG_DFL)


def _end(items: Any, workers: list[BaseProcess]) -> None:
    """Ends stuck workers, which ignore the SIGTERM that torch sends them."""
    asking = threading.Thread(target=items._shutdown_workers, daemon=True)
    asking.start()
    asking.join(_GRACE_SECONDS)
    for worker in workers:
        worker.kill()
    asking.join(_GRACE_SECONDS)
