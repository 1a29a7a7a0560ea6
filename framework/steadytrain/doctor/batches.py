"""Count, name and cut the rows of a batch of any shape."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from steadytrain.batching.dataset import Batch
from steadytrain.stability.nested import children, rebuilt

_ID_KEYS = ("id", "ids", "sample_id", "sample_ids", "utt_id", "utt_ids")
_FILE_KEYS = ("file", "files", "path", "paths")


def named_tensors(batch: Any, name: str = "batch") -> Iterator[tuple[str, Tensor]]:
    if isinstance(batch, Tensor):
        yield name, batch
    for key, child in children(batch.tensors if isinstance(batch, Batch) else batch).items():
        yield from named_tensors(child, f"{name}[{key!r}]")


def row_count(batch: Any) -> int:
    """The size that the most tensors have along a sample axis; of equal ones, the first."""
    if isinstance(batch, Batch):
        return len(batch)
    tensors = [tensor for _, tensor in named_tensors(batch) if tensor.ndim]
    sizes = dict.fromkeys(len(tensor) for tensor in tensors)
    return max(sizes, key=lambda n: sum(row_axis(t, n) is not None for t in tensors), default=0)


def row_axis(tensor: Tensor | np.ndarray, count: int) -> int | None:
    """The first dimension or, for (time, batch, features), the second."""
    if tensor.ndim and len(tensor) == count:
        return 0
    return 1 if tensor.ndim > 2 and tensor.shape[1] == count else None


def row_ids(batch: Any) -> list[Any] | None:
    return batch.ids if isinstance(batch, Batch) else _column(batch, _ID_KEYS)


def row_files(batch: Any) -> list[Any] | None:
    files = batch.files if isinstance(batch, Batch) else _column(batch, _FILE_KEYS)
    return files and [str(file) for file in files]


def cut(batch: Any, rows: Sequence[int]) -> Any:
    """Whatever has a row for each sample is cut down, and the rest is kept whole."""
    if isinstance(batch, Batch):
        return batch.select(rows)
    count = row_count(batch)

    def visit(item: Any) -> Any:
        if isinstance(item, Tensor | np.ndarray):
            axis = row_axis(item, count)
            return item if axis is None else item[(slice(None),) * axis + (list(rows),)]
        if isinstance(item, list | tuple) and len(item) == count and not row_count(item):
            return [item[row] for row in rows]
        inner = children(item)
        return rebuilt(item, {key: visit(child) for key, child in inner.items()}) if inner else item

    return visit(batch)


def _column(batch: Any, keys: Sequence[str]) -> list[Any] | None:
    fields = batch if isinstance(batch, Mapping) else children(batch)
    for key in keys:
        column = fields.get(key)
        if isinstance(column, Tensor | np.ndarray) and column.ndim == 1:
            column = column.tolist()
        if isinstance(column, list | tuple) and len(column) == row_count(batch):
            return [value if isinstance(value, int) else str(value) for value in column]
    return None
