"""Find what to blame for a step that is not finite: samples, a random draw, or neither."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steadytrain._util.tensors import map_tensors, tensors_in
from steadytrain.doctor.cures.trial import OTHER_SEEDS, other_steps
from steadytrain.doctor.replay import tensors
from steadytrain.doctor.replay.batches import Piece
from steadytrain.doctor.replay.case import Case, Cut
from steadytrain.doctor.replay.outcome import Outcome
from steadytrain.doctor.replay.replayer import Replayer
from steadytrain.doctor.replay.trace import Finding
from steadytrain.doctor.report import Blame
from steadytrain.stability.precision import widen

_SINGLES_PROBED = 3
_SUSPECTS_CHECKED = 16  # checked one by one; if there are more, only a few are
_FIELDS_REPLACED = 6
# From finite inputs, these give NaN only if they have too few values.
_STATISTICS = {"mean", "std", "var", "std_mean", "var_mean", "median"}
# A finite value is corrupt if it is this many times the other rows' largest, and this large too.
_OUTLIER = 1e3
_ABSURD = 1e12  # even with no other row to compare it with


class Culprits(NamedTuple):
    blame: Blame
    rows: Sequence[int] = ()
    """Those that fail, by their own fault or by the draw's."""


def recognise_lists(replay: Replayer, whole: Outcome) -> None:
    """A list holds samples, and not fields, if the step computes more when it gets longer."""
    case = replay.case
    if any(layout.as_list() for layout in case.layouts):
        listed = replay.on(replace(case, are_lists=True))
        longer = listed.if_possible(rows=[0, *listed.case.rows], cut=Cut())
        case.are_lists = bool(longer and longer.flops.total > whole.flops.total)


class Isolator:
    def __init__(self, replay: Replayer, in_fp32: bool) -> None:
        self._replay, self._in_fp32 = replay, in_fp32
        self._case, self._rows = replay.case, replay.case.rows
        self._known: dict[tuple[int, ...], bool | None] = {tuple(self._rows): True}

    def others(self, rows: Sequence[int]) -> list[int]:
        return [row for row in self._rows if row not in rows]

    def culprits(self, finding: Finding | None) -> Culprits:
        """For a fault that no precision cures."""
        if rows := self.failing_rows(finding.rows if finding else []):
            return self.unless_drawn(rows)
        if self._passes_under_another_draw(None):
            return Culprits("draw")
        if len(self._rows) == 1 and self._is_the_lone_samples(finding):
            return Culprits("samples", self._rows)
        could_cut = len(self._rows) == 1 or None not in self._known.values()
        return Culprits("none" if could_cut else "unknown")

    def failing_rows(self, suspects: list[int]) -> list[int]:
        """Samples that fail alone, if the rest pass without them. Otherwise none.

        `suspects` are the rows that the trace points to. If they hold up, they save a bisection.
        """
        rows = self._rows
        suspects = [row for row in suspects if row < len(rows)]
        checked = _spread(suspects) if len(suspects) > _SUSPECTS_CHECKED else suspects
        none_passes = (self._fails([row]) is not False for row in checked)
        if suspects and self._passes_without(suspects) and all(none_passes):
            return suspects
        # If rows from across the batch each fail alone, the fault is the model's.
        if len(rows) < 2 or all(self._fails([row]) for row in _spread(rows)):
            return []
        found = self._bisect(rows)
        return found if found and self._passes_without(found) else []

    def unless_drawn(self, rows: list[int]) -> Culprits:
        """A failing sample is not to blame if it passes under another draw."""
        checked = _spread(rows) if len(rows) > _SINGLES_PROBED else rows
        innocent = [row for row in checked if self._passes_under_another_draw([row])]
        if innocent == checked:
            return Culprits("draw", rows)
        return Culprits("samples", [row for row in rows if row not in innocent])

    def _passes_without(self, rows: Sequence[int]) -> bool:
        others = self.others(rows)
        return bool(others) and self._fails(others) is False

    def _fails(self, rows: list[int]) -> bool | None:
        """None if the step cannot run on these rows, which proves nothing."""
        if tuple(rows) not in self._known:
            outcome = self._replay.if_possible(rows=rows, in_fp32=self._in_fp32)
            self._known[tuple(rows)] = None if outcome is None else not outcome.is_finite
        return self._known[tuple(rows)]

    def _bisect(self, failing: list[int]) -> list[int]:
        if len(failing) == 1:
            return failing
        halves = failing[: len(failing) // 2], failing[len(failing) // 2 :]
        return [row for half in halves if self._fails(half) for row in self._bisect(half)]

    def _passes_under_another_draw(self, rows: list[int] | None) -> bool:
        case = self._case
        for number, seed in enumerate(OTHER_SEEDS):
            redrawn = case.redraw(number) if case.redraw else None
            if not (redrawn or self._replay.draws_random_numbers):
                return False
            other = replace(case, other_seed=seed, micro_batches=redrawn or case.micro_batches)
            if self._passes(self._replay.on(other), rows):
                return True
        return False

    def _is_the_lone_samples(self, finding: Finding | None) -> bool:
        """With no other row to compare with, the step has to pass on another sample."""
        if finding and finding.origin.op in _STATISTICS:  # too few frames, or too few samples?
            return not self._passes(self._replay, self._rows, cut=Cut(fills=True))
        case = self._case
        made_up = (replace(case, micro_batches=each) for each in _stand_ins(case.micro_batches))
        return any(map(self._passes, other_steps(self._replay)[1])) or any(
            self._passes(self._replay.on(other)) for other in made_up
        )

    def _passes(self, replay: Replayer, rows: list[int] | None = None, **options: Any) -> bool:
        outcome = replay.aside().if_possible(rows=rows, in_fp32=self._in_fp32, **options)
        return bool(outcome and outcome.is_finite)


def _spread(rows: list[int]) -> list[int]:
    """A few rows from across the list."""
    last = len(rows) - 1
    return [rows[last * number // (_SINGLES_PROBED - 1)] for number in range(_SINGLES_PROBED)]


def _stand_ins(batch: Any) -> Iterator[Any]:
    """The batch with ordinary values in one tensor at a time, and then in all floating ones."""
    ordinary = {id(t): made for t in tensors_in(batch) if (made := _ordinary(t)) is not None}
    floating = {key: made for key, made in ordinary.items() if made.is_floating_point()}
    singles = [{key: made} for key, made in ordinary.items()][:_FIELDS_REPLACED]
    for replaced in [*singles, floating] if len(floating) > 1 else singles:
        yield map_tensors(lambda t, new=replaced: new.get(id(t), t), batch)  # type: ignore[misc]


def _ordinary(tensor: Tensor) -> Tensor | None:
    """Values at which no operation is singular. Tokens and lengths that look usual are kept."""
    if tensors.float_tensors(tensor):
        values = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0))
        return (0.1 + 0.8 * values).to(tensor)
    if tensor.layout != torch.strided or not tensor.numel():
        return None
    if tensor.dtype == torch.bool:
        return ~tensor if tensor.all() or not tensor.any() else None
    return torch.ones_like(tensor) if tensor.max() <= 0 else None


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
