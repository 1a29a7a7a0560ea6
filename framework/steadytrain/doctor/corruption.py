"""What is wrong with a sample's own values."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch

from steadytrain.doctor import tensors
from steadytrain.doctor.batches import Piece
from steadytrain.doctor.case import Case
from steadytrain.stability.precision import widen

# A finite value is corrupt if it is this many times the other rows' largest, and this large too.
_OUTLIER = 1e3
_ABSURD = 1e12  # even with no other row to compare it with


class Corruption(NamedTuple):
    rows: list[int]
    tensor: str
    values: str


def corrupt_input(case: Case, non_finite_in: str | None) -> Corruption | None:
    """Rows with wildly large values, or non-finite ones in the tensor that a trace has blamed."""
    found: dict[int, Piece] = {}
    for field in _by_field(case):
        pieces = [piece for piece in field if tensors.float_tensors(piece.values)]
        values = [widen(piece.values.detach()).flatten() for piece in pieces]
        if not pieces or tensors.is_additive_mask(torch.cat(values)):
            continue
        is_traced = any(piece.name == non_finite_in for piece in pieces)
        peaks = torch.stack([each.abs().nan_to_num(0, 0).max().double() for each in values])
        limit = min(_OUTLIER * max(float(peaks.median()), 1.0), _ABSURD)
        for piece, peak in zip(pieces, peaks.tolist(), strict=True):
            if peak >= limit or (is_traced and not tensors.is_finite(piece.values)):
                found.setdefault(piece.row, piece)
    if not found:
        return None
    first = found[min(found)]
    return Corruption(sorted(found), first.name, tensors.summary(first.values))


def constant_fields(case: Case, rows: list[int]) -> Iterator[str]:
    """Describes each tensor that holds a single value in these rows, and in no other."""
    for field in _by_field(case):
        constants = {piece.row: _constant(piece) for piece in field}
        is_constant = {row for row, value in constants.items() if value is not None}
        if is_constant == set(rows):
            name = next(piece.name for piece in field if piece.row == rows[0])
            yield f"{name} holds only {constants[rows[0]]:g}"


def _by_field(case: Case) -> list[list[Piece]]:
    fields = defaultdict(list)
    for piece in case.pieces():
        fields[piece.field].append(piece)
    return list(fields.values())


def _constant(piece: Piece) -> float | None:
    values = widen(piece.values.detach()).flatten()
    is_constant = len(values) > 1 and not values.is_complex() and (values == values[0]).all()
    return float(values[0]) if is_constant else None
