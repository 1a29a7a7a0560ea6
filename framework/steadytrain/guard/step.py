"""A step, with all that is needed to take it again, and what the guard asks of its loss."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from steadytrain._util.seeding import RandomStart, RandomState, start_from
from steadytrain._util.tensors import tensors_in
from steadytrain.distributed.wrapped_model import WrappedModel
from steadytrain.doctor.replay.case import Case
from steadytrain.stability.buffers import BufferSnapshot
from steadytrain.stability.precision import Precision, autocast


@dataclass
class LossTally:
    weight: float = 0.0
    loss: float = 0.0
    counted: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    zeroed: list[str] = field(default_factory=list)
    zeroed_weight: float = 0.0
    non_finite: list[str] = field(default_factory=list)
    worst: tuple[float, str] = (-math.inf, "")
    """The largest finite loss for its weight, and that sample's id."""

    def add_sample(
        self, name: str, weight: float, loss: float, metrics: Iterable[tuple[str, float]] = ()
    ) -> None:
        if math.isfinite(loss):
            self._count(weight, loss, 1, metrics)
            self.worst = max(self.worst, (loss / (weight or 1), name))
        else:
            self.non_finite.append(name)

    def add_zeroed(self, name: str, weight: float) -> None:
        self.zeroed.append(name)
        self.zeroed_weight += weight

    @classmethod
    def merged(cls, parts: Iterable[dict[str, Any]]) -> "LossTally":
        """From the `vars` of each rank's tally."""
        total = cls()
        for part in (cls(**fields) for fields in parts):
            total._count(part.weight, part.loss, part.counted, part.metrics.items())
            total.zeroed += part.zeroed
            total.zeroed_weight += part.zeroed_weight
            total.non_finite += part.non_finite
            total.worst = max(total.worst, (part.worst[0], part.worst[1]))
        return total

    def means(self) -> dict[str, float]:
        """Over the samples that are neither zeroed nor non-finite; empty if there are none."""
        if not self.weight:
            return {}
        metrics = {name: total / self.counted for name, total in self.metrics.items()}
        return {"loss": self.loss / self.weight, **metrics}

    def _count(
        self, weight: float, loss: float, samples: int, metrics: Iterable[tuple[str, float]]
    ) -> None:
        self.weight += weight
        self.loss += loss
        self.counted += samples
        for name, value in metrics:
            self.metrics[name] = self.metrics.get(name, 0.0) + value


class BatchLoss(NamedTuple):
    """What is kept of a micro-batch's forward pass."""

    values: Tensor
    """Detached, and on the device until the whole step's are read."""
    metric_names: tuple[str, ...] = ()


@dataclass
class Step:
    number: int
    loss: "StepLoss"
    micro_batches: list[Any]
    buffers: BufferSnapshot
    """As they were before the step."""
    factors: list[float] | None = None
    """What each micro-batch's loss is multiplied by. None: their mean is taken."""
    random_starts: list[RandomStart] = field(default_factory=list)
    """For each micro-batch, its seed or the random state that its first forward pass met."""
    loss_scale: float = 1.0
    """That of the latest pass."""
    losses: list[BatchLoss] = field(default_factory=list)
    """Of the micro-batches that the latest pass has finished."""
    zeroed_before: int = 0
    """What `Guards.zeroed_samples` was before the latest pass."""
    error: str | None = None
    """The exception that a non-finite value caused in the latest pass, if one did."""
    gather: Callable[[Any], list[Any]] | None = None
    """In place of `Ranks.gather`, for a loop that sends news of its own with the measurements."""

    def factor(self, number: int) -> float:
        return 1 / len(self.micro_batches) if self.factors is None else self.factors[number]

    def start_micro_batch(self, number: int, device: torch.device) -> None:
        """Just before its forward pass, so that each pass draws the same random numbers."""
        if number < len(self.random_starts):
            start_from(self.random_starts[number], device)
        else:
            self.random_starts.append(RandomState.now(device))


class StepLoss(ABC):
    """A plain loop has a `ScalarLoss`, and another library's loop a `HostLoss`.

    The trainer has a `RecipeLoss`, which knows the samples.
    """

    names_samples = False
    """Whether its tally names the same sample alike in every step."""

    @abstractmethod
    def forward_and_backward(
        self, step: Step, number: int, model: WrappedModel, precision: Precision
    ) -> BatchLoss:
        """For one micro-batch, at the step's loss scale."""

    @abstractmethod
    def tally(self, step: Step, values: list[np.ndarray], zeroed_rows: int) -> LossTally:
        """From each `BatchLoss.values`, and the count of CTC rows that the flags have zeroed."""

    @abstractmethod
    def case(self, step: Step, model: nn.Module, precision: Precision) -> Case:
        """The step for the doctor to replay on `model`, which has no wrapper."""

    @abstractmethod
    def size_in_bytes(self, step: Step, model: nn.Module) -> int:
        """Of what `save` would write."""

    @abstractmethod
    def save(self, step: Step, model: nn.Module, folder: Path) -> None:
        """Into an incident's folder."""


class ForwardLoss(StepLoss):
    """It is only a forward pass. Autocast, the loss scale and backward are the guard's."""

    @abstractmethod
    def forward(self, model: nn.Module, batch: Any) -> tuple[Tensor, BatchLoss]:
        """The number to differentiate, and what to keep."""

    def forward_and_backward(
        self, step: Step, number: int, model: WrappedModel, precision: Precision
    ) -> BatchLoss:
        batch, factor = step.micro_batches[number], step.loss_scale * step.factor(number)
        kept: list[BatchLoss] = []

        def scaled_loss() -> Tensor:
            with autocast(model.device, precision):
                loss, batch_loss = self.forward(model.model, batch)
            kept.append(batch_loss)
            return loss if factor == 1 else loss * factor

        model.forward(scaled_loss).backward(retain_graph=has_graph(batch))
        return kept[0]


def has_graph(batch: Any) -> bool:
    """A second pass needs the graph that made the batch, if one did."""
    return any(tensor.grad_fn for tensor in tensors_in(batch))
