"""Learn which items of the dataset a batch holds. The transformers Trainer drops columns of ids."""

import copy
import inspect
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from accelerate.data_loader import DataLoaderShard
from torch.utils.data import DataLoader, IterableDataset
from transformers.trainer_utils import seed_worker

_KEY = "steadytrain_indices"


class DatasetIndices:
    """They leave the loader's workers inside the batch, and are taken out before it is used."""

    def __init__(self) -> None:
        self._latest: list[tuple[Any, list[int]]] = []

    @contextmanager
    def reading(self, batches: Iterator[Any]) -> Iterator[Iterator[Any]]:
        """Around the reading of one step's micro-batches, from the iterator that this gives."""
        self._latest = []
        # An iterator keeps the dataset that it starts with, and other users of the loader do not.
        settings = vars(loader) if (loader := _about_to_start(batches)) is not None else {}
        before = {name: settings[name] for name in ("dataset", "collate_fn") if settings}
        if before:
            settings["dataset"] = _Indexed(before["dataset"])
            settings["collate_fn"] = partial(_collate, before["collate_fn"])
        try:
            yield map(self._take_out, batches)
        finally:
            settings.update(before)

    def of(self, batch: Any) -> list[int]:
        """Empty if they are not known."""
        return next((indices for read, indices in self._latest if read is batch), [])

    def _take_out(self, batch: Any) -> Any:
        if isinstance(batch, MutableMapping) and _KEY in batch:
            self._latest.append((batch, batch.pop(_KEY).values))
        return batch


def _about_to_start(batches: Iterator[Any]) -> DataLoader[Any] | None:
    """The loader of a new iterator. After a resume, the Trainer shows that to no callback."""
    if not inspect.isgenerator(batches) or inspect.getgeneratorstate(batches) != "GEN_CREATED":
        return None
    prepared: Any = inspect.getgeneratorlocals(batches).get("self")
    loader = prepared.base_dataloader if type(prepared) is DataLoaderShard else None
    if type(loader) is not DataLoader or isinstance(loader.dataset, IterableDataset):
        return None
    # A function that sets a worker up would change the wrapper, and not the dataset.
    is_set_up = getattr(loader.worker_init_fn, "func", loader.worker_init_fn) not in (
        None,
        seed_worker,
    )
    return None if loader.batch_sampler is None or is_set_up else loader


class _Indices:
    """Not a list, so that code which moves a batch to the device leaves it alone."""

    def __init__(self, values: list[int]) -> None:
        self.values = values


class _Indexed:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitems__(self, indices: list[int]) -> tuple[Any, _Indices]:
        fetch = getattr(self._dataset, "__getitems__", None)
        items = fetch(indices) if fetch else [self._dataset[index] for index in indices]
        return items, _Indices(indices)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getattr__(self, name: str) -> Any:
        """A worker may look its dataset up. While this is unpickled, it has none."""
        return getattr(vars(self).get("_dataset"), name)


def _collate(collate: Callable[[Any], Any], fetched: tuple[Any, _Indices]) -> Any:
    batch = collate(fetched[0])
    if isinstance(batch, MutableMapping):
        batch = copy.copy(batch)  # it may be one of the dataset's own items
        batch[_KEY] = fetched[1]
    return batch
