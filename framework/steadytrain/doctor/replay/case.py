"""A step to replay."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from steadytrain._util.seeding import RandomStart
from steadytrain._util.tensors import tensors_in
from steadytrain.doctor.replay.batches import Layout, Piece
from steadytrain.stability.flags import Stability
from steadytrain.stability.precision import DTYPES, HALF_DTYPES, Precision, main_device

LossFunction = Callable[[Any, Any], Tensor]


class Part(NamedTuple):
    """A micro-batch, or some of its rows."""

    number: int
    batch: Any
    first_row: int
    size: int
    kept: list[int] | None


class Cut(NamedTuple):
    """A way to leave rows out of a batch."""

    trims: bool = False
    """Drop the padding that no row needs, as a transducer loss demands."""
    fills: bool = False
    """Repeat the rows up to the batch's size, for BatchNorm or a fixed shape."""


CUTS = (Cut(), Cut(trims=True), Cut(fills=True), Cut(trims=True, fills=True))


@dataclass
class Case:
    model: nn.Module
    loss_fn: LossFunction | Sequence[LossFunction]
    """Or one for each micro-batch."""
    micro_batches: Sequence[Any]
    autocast: Precision
    """What a replay turns on. The loss may have its own autocast, or half-precision weights."""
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
    redraw: Callable[[int], Sequence[Any] | None] | None = None
    """For batches that hold random draws: from a number, the same samples with other draws."""
    can_scale_loss: bool = True
    """False if the loop has no loss scale, so that a cure has to hold without one."""
    is_compiled: bool = False
    """Whether the model, called outside a replay, runs compiled code."""
    fails_only_compiled: bool = False
    """The loop has taken the step again: it failed compiled, and was finite without."""
    trained: Sequence[str] | None = None
    """The names of the parameters that should learn. None: all that require a gradient."""
    optimizers: Sequence[Any] = ()
    """Those whose update to try, on a copy."""
    seen: Precision | None = None
    """The half precision that a replay has found the step to compute in."""
    are_lists: bool = False
    """Whether the micro-batches have turned out to hold their samples in lists."""
    checks_dtypes: bool = False
    """Whether the model has turned out to run in fp32 only if all its weights are stored so."""
    _layouts: dict[bool, list[Layout]] = field(default_factory=dict, init=False)

    @property
    def precision(self) -> Precision:
        return self.seen or self.autocast

    def note_dtypes(self, dtypes: Iterable[torch.dtype | None]) -> None:
        """Those that the step computed in, the main one first."""
        half = [dtype for dtype in dtypes if dtype in HALF_DTYPES]
        if half and DTYPES[self.precision] not in half:
            self.seen = "fp16" if half[0] == torch.float16 else "bf16"

    def loss(self, part: Part) -> Tensor:
        loss_fn = self.loss_fn if callable(self.loss_fn) else self.loss_fn[part.number]
        return loss_fn(self.model, part.batch)

    @cached_property
    def device(self) -> torch.device:
        return main_device([*self.model.parameters(), *tensors_in(self.micro_batches)])

    @property
    def layouts(self) -> list[Layout]:
        if self.are_lists not in self._layouts:
            plain = map(Layout.of, self.micro_batches)
            found = [(self.are_lists and layout.as_list()) or layout for layout in plain]
            self._layouts[self.are_lists] = found
        return self._layouts[self.are_lists]

    @property
    def rows(self) -> list[int]:
        """Numbered through all micro-batches."""
        return list(range(sum(layout.count for layout in self.layouts)))

    def allows(self, cut: Cut) -> bool:
        return not cut.trims or any(layout.can_trim for layout in self.layouts)

    def parts(self, rows: Sequence[int] | None = None, cut: Cut = CUTS[0]) -> Iterator[Part]:
        first = 0
        for number, layout in enumerate(self.layouts):
            size = layout.count
            if rows is None:
                yield Part(number, self.micro_batches[number], first, size, None)
            elif kept := [row - first for row in rows if first <= row < first + size]:
                kept = list(islice(cycle(kept), max(size, 2))) if cut.fills else kept
                yield Part(number, layout.cut(kept, cut.trims), first, size, kept)
            first += size

    def pieces(self) -> Iterator[Piece]:
        for part, layout in zip(self.parts(), self.layouts, strict=True):
            yield from (each._replace(row=part.first_row + each.row) for each in layout.pieces())

    def ids(self, rows: Sequence[int]) -> list[str | int]:
        ids = [name for layout in self.layouts for name in layout.ids() or []]
        return [ids[row] if len(ids) == len(self.rows) else row for row in rows]

    def files(self, rows: Sequence[int]) -> list[str]:
        files = [file for layout in self.layouts for file in layout.files() or []]
        files = files or list(self.sources)
        return list(dict.fromkeys(files[row] for row in rows if len(files) == len(self.rows)))
