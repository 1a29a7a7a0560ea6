"""Find the samples in a batch of any shape: stacked, packed end to end, or listed."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate, groupby, pairwise
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from steadytrain._util.tensors import children, map_tensors, rebuilt, tensors_in
from steadytrain.doctor.replay import batches as packing

_ID_KEYS = ("id", "ids", "sample_id", "sample_ids", "utt_id", "utt_ids")
_FILE_KEYS = ("file", "files", "path", "paths")

Take = Callable[[Sequence[int]], Any]
"""Gives a field of the batch with only these samples."""


@runtime_checkable
class NamedBatch(Protocol):
    """A recipe's `Batch`, which names its samples and can cut itself down."""

    ids: list[str]
    tensors: dict[str, Tensor]
    files: list[str] | None

    def __len__(self) -> int: ...

    def select(self, rows: Sequence[int]) -> Any: ...


class Piece(NamedTuple):
    """What one sample has of a tensor."""

    row: int
    name: str
    """The tensor's."""
    field: str
    """The same for the pieces that are alike in all samples."""
    values: Tensor


def named_tensors(batch: Any, name: str = "batch") -> Iterator[tuple[str, Tensor]]:
    if isinstance(batch, Tensor):
        yield name, batch
    for key, child in _inside(batch).items():
        yield from named_tensors(child, f"{name}[{key!r}]")


class Layout:
    """A reading of a batch as `count` samples. Fields that do not fit it are shared by all."""

    def __init__(self, batch: Any, count: int, is_list: bool = False) -> None:
        """`is_list` takes any list of that length for samples, where it could be one of fields."""
        self._batch, self.count, self._is_list = batch, count, is_list

    @classmethod
    def of(cls, batch: Any) -> "Layout":
        """The count that fits the most fields; of equal ones, the first."""
        if isinstance(batch, NamedBatch):
            return cls(batch, len(batch))
        fields = list(_fields(batch))
        counts = [*packing.stated_counts(fields), *map(_length, fields)]
        layouts = (cls(batch, count) for count in dict.fromkeys(counts) if count)
        return max(layouts, key=lambda layout: layout._fit, default=cls(batch, 0))

    def as_list(self) -> "Layout | None":
        """A list of like items may hold samples or fields, and only the loss function can tell."""
        counts = (
            () if isinstance(self._batch, NamedBatch) else dict.fromkeys(_list_lengths(self._batch))
        )
        layouts = (Layout(self._batch, count, is_list=True) for count in counts)
        # Where lists are nested, there are usually more samples than fields.
        best = max(layouts, key=lambda layout: (layout._fit, layout.count), default=None)
        is_new = best and best._split_fields.keys() != self._split_fields.keys()
        return best if best and is_new and best._fit >= self._fit else None

    @property
    def can_trim(self) -> bool:
        return bool(self._lengths)

    def cut(self, rows: Sequence[int], trims: bool = False) -> Any:
        """`trims` drops the padding that these rows do not need. Some losses refuse it."""
        sizes = {max(each): max(each[row] for row in rows) for each in self._lengths if trims}

        def trimmed(item: Any) -> Any:
            axis = _row_axis(item, len(rows)) if _is_dense(item) else None
            if axis is None or not sizes:
                return item
            kept = [None if dim == axis else sizes.get(size) for dim, size in enumerate(item.shape)]
            part = item[tuple(map(slice, kept))]
            return part.contiguous() if isinstance(part, Tensor) else part

        def visit(item: Any, name: str) -> Any:
            if name in self._split_fields:
                return trimmed(self._split_fields[name][1](rows))
            inner = {key: visit(child, f"{name}[{key!r}]") for key, child in children(item).items()}
            return rebuilt(item, inner) if inner else item

        if isinstance(self._batch, NamedBatch):
            selected = self._batch.select(rows)
            return replace(selected, tensors=map_tensors(trimmed, selected.tensors))
        return visit(self._batch, "batch")

    def pieces(self) -> Iterator[Piece]:
        for name, (item, take) in self._split_fields.items():
            for row in range(self.count if tensors_in(item) else 0):
                if isinstance(item, PackedSequence):
                    yield Piece(row, f"{name}[0]", name, take([row]).data)
                elif isinstance(item, Tensor):
                    part = take([row])
                    yield Piece(row, name, name, part[0] if part.is_nested else part.squeeze(0))
                else:
                    for inner, tensor in named_tensors(item[row], ""):
                        yield Piece(row, f"{name}[{row}]{inner}", name + inner, tensor)

    def ids(self) -> list[Any] | None:
        return self._batch.ids if isinstance(self._batch, NamedBatch) else self._column(_ID_KEYS)

    def files(self) -> list[str] | None:
        files = (
            self._batch.files if isinstance(self._batch, NamedBatch) else self._column(_FILE_KEYS)
        )
        return files and [str(file) for file in files]

    @cached_property
    def _split_fields(self) -> dict[str, tuple[Any, Take]]:
        """By name, each field that has a part for every sample."""
        found: dict[str, tuple[Any, Take]] = {}

        def visit(item: Any, name: str) -> None:
            if take := self._take(item):
                found[name] = item, take
                return
            for key, child in _inside(item).items() if tensors_in(item) or _is_record(item) else ():
                visit(child, f"{name}[{key!r}]")

        visit(self._batch, "batch")
        return found

    @property
    def _fit(self) -> int:
        return sum(len(tensors_in(item)) or 1 for item, _ in self._split_fields.values())

    @cached_property
    def _lengths(self) -> list[list[int]]:
        """The fields that could hold each sample's length."""
        vectors = filter(None, map(packing.whole_numbers, _fields(self._batch)))
        return [vector for vector in vectors if len(vector) == self.count]

    @cached_property
    def _segmentations(self) -> list[list[int]]:
        return [*packing.stated_lengths(_fields(self._batch), self.count), *self._lengths]

    def _take(self, item: Any) -> Take | None:
        if _is_ragged(item):
            return partial(_take_ragged, item) if _length(item) == self.count else None
        if isinstance(item, list | tuple):
            is_split = len(item) == self.count and self._holds_samples(item)
            return (lambda rows: type(item)(item[row] for row in rows)) if is_split else None
        if not _is_dense(item):
            return None
        if (axis := _row_axis(item, self.count)) is not None:
            return lambda rows: item[(slice(None),) * axis + (list(rows),)]
        return packing.take_packed(item, self._segmentations)

    def _holds_samples(self, items: Sequence[Any]) -> bool:
        if not _are_alike(items):
            return False
        tensors = tensors_in(items)
        may_be_fields = items is self._batch or all(_length(t) == self.count for t in tensors)
        return self._is_list or not (tensors and may_be_fields)

    def _column(self, keys: Sequence[str]) -> list[Any] | None:
        batch = self._batch
        for key in keys:
            if "batch" in self._split_fields and isinstance(batch, list | tuple):
                column = [children(sample).get(key) for sample in batch]
            else:
                column = children(batch).get(key)  # type: ignore[assignment]
            if isinstance(column, Tensor | np.ndarray) and column.ndim == 1:
                column = column.tolist()
            is_listed = isinstance(column, list | tuple) and len(column) == self.count
            if is_listed and all(value is not None for value in column):
                return [value if isinstance(value, int) else str(value) for value in column]
        return None


def _inside(item: Any) -> Mapping[Any, Any]:
    return children(item.tensors if isinstance(item, NamedBatch) else item)


def _fields(item: Any) -> Iterator[Any]:
    """Arrays, and lists of plain values."""
    is_plain_list = isinstance(item, list | tuple) and not _is_record(item)
    if _is_dense(item) or _is_ragged(item) or is_plain_list:
        yield item
        return
    for child in _inside(item).values():
        yield from _fields(child)


def _is_record(item: Any) -> bool:
    """Whether it holds more than plain values, such as strings or lists of numbers."""
    if not isinstance(item, list | tuple):
        return bool(_inside(item))
    return not _are_alike(item) or any(
        isinstance(child, Tensor | np.ndarray) or _is_record(child) for child in item[:1]
    )


def _list_lengths(item: Any) -> Iterator[int]:
    if isinstance(item, list | tuple) and _are_alike(item) and tensors_in(item):
        yield len(item)
    for child in children(item).values() if _is_record(item) else ():
        yield from _list_lengths(child)


def _are_alike(items: Sequence[Any]) -> bool:
    def kind(item: Any) -> Any:
        if isinstance(item, Tensor | np.ndarray):
            return item.dtype, item.ndim
        return frozenset(item) if isinstance(item, Mapping) else type(item)

    return not hasattr(items, "_fields") and len(set(map(kind, items))) == 1


def _is_dense(item: Any) -> bool:
    if isinstance(item, Tensor):
        return item.ndim > 0 and item.layout == torch.strided and not item.is_nested
    return isinstance(item, np.ndarray) and item.ndim > 0


def _is_ragged(item: Any) -> bool:
    return isinstance(item, PackedSequence) or (isinstance(item, Tensor) and item.is_nested)


def _length(item: Any) -> int:
    if isinstance(item, PackedSequence):
        return int(item.batch_sizes[0])
    return (item.size(0) if item.ndim else 0) if isinstance(item, Tensor) else len(item)


def _row_axis(array: Tensor | np.ndarray, count: int) -> int | None:
    """The first dimension or, for (time, batch, features) and (time, batch) tokens, the second."""
    if len(array) == count:
        return 0
    holds_tokens = array.ndim == 2 and packing.is_integer(array)
    return 1 if (array.ndim > 2 or holds_tokens) and array.shape[1] == count else None


def _take_ragged(item: Any, rows: Sequence[int]) -> Any:
    if isinstance(item, PackedSequence):
        parts = unpack_sequence(item)
        return pack_sequence([parts[row] for row in rows], enforce_sorted=False)
    parts = item.unbind()
    return torch.nested.as_nested_tensor([parts[row] for row in rows], layout=item.layout)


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
