"""A step to replay."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from steadytrain.doctor import batches
from steadytrain.seeding import RandomStart
from steadytrain.stability.flags import Stability
from steadytrain.stability.nested import tensors_in
from steadytrain.stability.precision import Precision

LossFunction = Callable[[Any, Any], Tensor]


class Part(NamedTuple):
    """A micro-batch, or some of its rows."""

    number: int
    batch: Any
    first_row: int
    size: int
    kept: list[int] | None


@dataclass
class Case:
    model: nn.Module
    loss_fn: LossFunction | Sequence[LossFunction]
    """Or one for each micro-batch."""
    micro_batches: Sequence[Any]
    precision: Precision
    loss_scale: float = 1.0
    seeds: Sequence[RandomStart] | None = None
    """For each micro-batch. None: go on from the random state of the moment."""
    factors: Sequence[float] | None = None
    """What each micro-batch's loss is multiplied by."""
    loss_is_mean: bool = True
    """Whether the loss of fewer rows is divided by fewer, which would inflate their gradients."""
    stability: Stability | None = None
    """Flags that the loss reads, and that no module of the model holds."""
    deadline: float = math.inf
    """No replay starts after this time of `time.monotonic`."""
    more_batches: Sequence[Any] = ()
    """Those on which a cure has to hold too."""
    other_seed: int | None = None
    """Draw other random numbers than the step did."""
    sources: Sequence[str] = ()
    """Where each row comes from, for batches that name no files."""
    needs_autocast: bool = True
    """False if the loss reaches `precision` itself, by its own autocast or its weights' dtype."""
    can_scale_loss: bool = True
    """False if the loop has no loss scale, so that a cure has to hold without one."""
    is_compiled: bool = False
    """Whether the model, called outside a replay, runs compiled code."""
    fails_only_compiled: bool = False
    """The loop has taken the step again: it failed compiled, and was finite without."""

    def loss(self, part: Part) -> Tensor:
        loss_fn = self.loss_fn if callable(self.loss_fn) else self.loss_fn[part.number]
        return loss_fn(self.model, part.batch)

    @cached_property
    def device(self) -> torch.device:
        tensors = [*self.model.parameters(), *tensors_in(self.micro_batches)]
        return tensors[0].device if tensors else torch.device("cpu")

    @cached_property
    def sizes(self) -> list[int]:
        return [batches.row_count(batch) for batch in self.micro_batches]

    @property
    def rows(self) -> list[int]:
        """Numbered through all micro-batches."""
        return list(range(sum(self.sizes)))

    def parts(self, rows: Sequence[int] | None = None) -> Iterator[Part]:
        first = 0
        for number, (batch, size) in enumerate(zip(self.micro_batches, self.sizes, strict=True)):
            if rows is None:
                yield Part(number, batch, first, size, None)
            elif kept := [row - first for row in rows if first <= row < first + size]:
                yield Part(number, batches.cut(batch, kept), first, size, kept)
            first += size

    def ids(self, rows: Sequence[int]) -> list[str | int]:
        ids = [name for batch in self.micro_batches for name in batches.row_ids(batch) or []]
        return [ids[row] if len(ids) == len(self.rows) else row for row in rows]

    def files(self, rows: Sequence[int]) -> list[str]:
        files = [file for batch in self.micro_batches for file in batches.row_files(batch) or []]
        files = files or list(self.sources)
        return list(dict.fromkeys(files[row] for row in rows if len(files) == len(self.rows)))
