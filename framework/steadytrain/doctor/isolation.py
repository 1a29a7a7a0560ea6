"""Find the samples to blame for a step that is not finite."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from steadytrain.doctor import tensors
from steadytrain.doctor.batches import named_tensors, row_axis
from steadytrain.doctor.case import Case
from steadytrain.doctor.replay import Replayer

# A finite value is corrupt if it is this many times the other rows' largest, and this large too.
_OUTLIER = 1e3
_ABSURD = 1e12  # even with no other row to compare it with
_SINGLES_PROBED = 3
_SUSPECTS_CHECKED = 16  # checked one by one; if there are more, only a few are


class Corruption(NamedTuple):
    rows: list[int]
    tensor: str
    values: str


def corrupt_input(case: Case, non_finite_in: str | None) -> Corruption | None:
    """Rows with wildly large values, or non-finite ones in the tensor that a trace has blamed."""
    by_name: dict[str, dict[int, Tensor]] = {}
    for part in case.parts():
        for name, tensor in named_tensors(part.batch):
            axis = row_axis(tensor, part.size) if tensors.float_tensors(tensor) else None
            if axis is not None and not tensors.is_additive_mask(tensor):
                numbered = enumerate(tensor.detach().unbind(axis), part.first_row)
                by_name.setdefault(name, {}).update(numbered)
    found: dict[int, tuple[str, Tensor]] = {}
    for name, rows in by_name.items():
        peaks = torch.stack([row.abs().nan_to_num(0, 0).max().double() for row in rows.values()])
        limit = min(_OUTLIER * max(float(peaks.median()), 1.0), _ABSURD)
        for (row, values), peak in zip(rows.items(), peaks.tolist(), strict=True):
            if peak >= limit or (name == non_finite_in and not tensors.is_finite(values)):
                found.setdefault(row, (name, values))
    if not found:
        return None
    name, values = found[min(found)]
    return Corruption(sorted(found), name, tensors.summary(values))


class Isolator:
    def __init__(self, replay: Replayer, in_fp32: bool) -> None:
        self._replay, self._in_fp32 = replay, in_fp32
        self._rows = replay.case.rows
        self._known: dict[tuple[int, ...], bool] = {tuple(self._rows): True}

    def others(self, rows: Sequence[int]) -> list[int]:
        return [row for row in self._rows if row not in rows]

    def culprits(self, suspects: list[int]) -> list[int]:
        """Samples that fail alone, if the rest pass without them. Otherwise none.

        `suspects` are the rows that the trace points to. If they hold up, they save a bisection.
        """
        checked = _spread(suspects) if len(suspects) > _SUSPECTS_CHECKED else suspects
        if suspects and self.passes_without(suspects) and all(self._fails([r]) for r in checked):
            return suspects
        rows = self._rows
        # If rows from across the batch each fail alone, the fault is the model's.
        if len(rows) < 2 or all(self._fails([row]) for row in _spread(rows)):
            return []
        found = self._bisect(rows)
        return found if found and self.passes_without(found) else []

    def passes_without(self, rows: Sequence[int]) -> bool:
        return not self._fails(self.others(rows))

    def _fails(self, rows: list[int]) -> bool:
        if tuple(rows) not in self._known:
            outcome = self._replay.if_possible(rows=rows, in_fp32=self._in_fp32)
            self._known[tuple(rows)] = outcome is None or not outcome.is_finite
        return self._known[tuple(rows)]

    def _bisect(self, failing: list[int]) -> list[int]:
        if len(failing) == 1:
            return failing
        halves = failing[: len(failing) // 2], failing[len(failing) // 2 :]
        return [row for half in halves if self._fails(half) for row in self._bisect(half)]


def _spread(rows: list[int]) -> list[int]:
    """A few rows from across the list."""
    last = len(rows) - 1
    return [rows[last * number // (_SINGLES_PROBED - 1)] for number in range(_SINGLES_PROBED)]
