"""A place where non-finite values first appear."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from steadytrain.doctor.replay import tensors
from steadytrain.doctor.replay.case import Part
from steadytrain.doctor.replay.sites import Site
from steadytrain.doctor.report import Origin
from steadytrain.stability.zero_infinity import shortfalls


@dataclass(eq=False)
class Finding:
    origin: Origin
    site: Site | None = None
    is_intended: bool = False
    """True for a mask. It is not a fault itself, but an operation on it can cause one."""
    looks_like_mask: bool = False
    dtype: torch.dtype | None = None
    met_zero: bool = False
    """Whether an input held an exact zero, which points to underflow or a singularity."""
    largest_input: float = 0.0
    """The largest absolute input value; infinite if an input held a mask."""
    rows: list[int] = field(default_factory=list)
    """The rows whose output is not finite. A guess, until a replay confirms it."""
    shortfalls: dict[int, tuple[int, int]] = field(default_factory=dict)
    """For a CTC loss: the frames that each short row had, and the frames it needed."""
    order: int = 0

    @classmethod
    def at(cls, site: Site, inputs: Any = (), output: Tensor | None = None) -> "Finding":
        operands = tensors.float_tensors(inputs)
        origin = Origin(
            "backward" if site.is_backward else "forward",
            site.module,
            site.op,
            site.source,
            inputs=tuple(map(tensors.summary, operands[:4])),
            output=None if output is None else tensors.summary(output),
        )
        return cls(
            origin,
            site,
            looks_like_mask=output is not None and tensors.only_minus_infinity(output),
            dtype=None if output is None else output.dtype,
            met_zero=any(bool((operand == 0).any()) for operand in operands),
            largest_input=max((abs(x) for t in operands for x in tensors.extremes(t)), default=0),
        )

    def rank(self) -> tuple[bool, bool, int]:
        """Lowest for the likeliest cause: a fault before a mask, then the earliest."""
        return self.is_intended, self.looks_like_mask, self.order

    @property
    def place(self) -> str:
        """A key that identifies the same fault in another replay or another step."""
        origin = self.origin
        return f"{origin.phase} {origin.tensor or origin.module} {origin.op} {origin.source}"


def spoiled_rows(output: Tensor, part: Part) -> list[int]:
    """The non-finite rows, if the first dimension is the batch, perhaps merged with others."""
    if not (part.size and output.ndim) or len(output) % part.size:
        return []
    is_spoiled = ~output.isfinite().reshape(part.size, -1).all(1)
    return [part.first_row + row for row in is_spoiled.nonzero().flatten().tolist()]


def ctc_shortfalls(args: Any, first_row: int) -> dict[int, tuple[int, int]]:
    """The frames that each short row has and needs, from the CTC kernel's arguments."""
    return {first_row + row: frames for row, frames in shortfalls(*args[1:4]).items()}
