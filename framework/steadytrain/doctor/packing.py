"""Samples that lie end to end in one array, and the fields that say where each one ends."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, groupby, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor


def is_integer(array: Tensor | np.ndarray) -> bool:
    if isinstance(array, np.ndarray):
        return np.issubdtype(array.dtype, np.integer)
    return array.dtype in (torch.int16, torch.int32, torch.int64)


def whole_numbers(field: Any) -> list[int] | None:
    """The values of a vector, or of one with a leading 1, if none is negative or a fraction."""
    if isinstance(field, Tensor | np.ndarray) and not getattr(field, "is_nested", False):
        is_vector = field.ndim == 1 or (field.ndim == 2 and len(field) == 1)
        field = field.reshape(-1).tolist() if is_vector and is_integer(field) else None
    is_whole = isinstance(field, list | tuple) and all(type(n) is int and n >= 0 for n in field)
    return list(field) if is_whole else None


def stated_counts(fields: Sequence[Any]) -> Iterator[int]:
    """Of the samples that offsets or positions describe. Owners could be sorted labels."""
    for values in filter(None, map(whole_numbers, fields)):
        lengths = _from_offsets(values) or _from_positions(values)
        # Sorted labels or ids could pass for offsets, but no other field is as long as their last.
        if lengths[1:] and any(sum(lengths) in getattr(f, "shape", ())[:2] for f in fields):
            yield len(lengths)


def stated_lengths(fields: Iterable[Any], count: int) -> Iterator[list[int]]:
    for values in filter(None, map(whole_numbers, fields)):
        for read in (_from_offsets, _from_positions, _from_owners):
            if len(lengths := read(values)) == count:
                yield lengths


def take_packed(array: Any, segmentations: Sequence[list[int]]) -> Callable[..., Any] | None:
    """A function from rows to their part of `array`, if one of these lists of lengths fits it."""
    values = whole_numbers(array) or []
    for lengths in segmentations:
        total = sum(lengths)
        is_packed = next((size for size in array.shape if size != 1), 1) == total
        if _from_offsets(values) == lengths:
            return lambda rows, each=lengths: _like(array, _offsets(each[row] for row in rows))
        if _from_owners(values) == lengths:
            return lambda rows, each=lengths: _like(array, _owners(each[row] for row in rows))
        if is_packed or array.shape[-1] == total:
            return lambda rows, each=lengths: _segments(array, each, rows)
    return None


def _segments(array: Any, lengths: list[int], rows: Sequence[int]) -> Any:
    starts = _offsets(lengths)
    kept = [index for row in rows for index in range(starts[row], starts[row + 1])]
    for dim, size in enumerate(array.shape):
        if size == starts[-1]:  # an attention mask has two such dimensions
            array = array[(slice(None),) * dim + (kept,)]
    return array


def _from_offsets(values: list[int]) -> list[int]:
    """As flash attention's cu_seqlens: 0, 3, 5."""
    lengths = [end - start for start, end in pairwise(values)]
    return lengths if values[:1] == [0] and lengths and min(lengths) > 0 < max(lengths) - 1 else []


def _from_positions(values: list[int]) -> list[int]:
    """As position ids: 0, 1, 2, 0, 1."""
    counts_up = all(later in (0, earlier + 1) for earlier, later in pairwise([-1, *values]))
    lengths = [last + 1 for last, later in pairwise([*values, 0]) if not later]
    # Labels of a few classes can count up by chance, but seldom far.
    return lengths if counts_up and max(lengths, default=0) > 3 else []


def _from_owners(values: list[int]) -> list[int]:
    """As segment ids: 0, 0, 0, 1, 1."""
    runs = [(owner, len(list(run))) for owner, run in groupby(values)]
    is_numbered = [owner for owner, _ in runs] == list(range(len(runs)))
    return [length for _, length in runs] if is_numbered else []


def _offsets(lengths: Iterable[int]) -> list[int]:
    return list(accumulate(lengths, initial=0))


def _owners(lengths: Iterable[int]) -> list[int]:
    return [owner for owner, length in enumerate(lengths) for _ in range(length)]


def _like(array: Any, values: list[int]) -> Any:
    made = array.new_tensor(values) if isinstance(array, Tensor) else np.array(values, array.dtype)
    return made.reshape(*array.shape[:-1], -1)
