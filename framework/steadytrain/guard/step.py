"""A step, with all that is needed to run it again, and the losses that it gives."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from steadytrain._util.seeding import RandomStart, RandomState, start_from
from steadytrain._util.tensors import tensors_in
from steadytrain.doctor.replay.case import Case
from steadytrain.stability.buffers import BufferSnapshot
from steadytrain.stability.precision import Precision


class BatchLoss(NamedTuple):
    """What the guard keeps of one micro-batch's forward pass."""

    values: Tensor
    """The detached mean loss. With `ids`, a row each of losses, zeroed marks and metrics."""
    ids: Sequence[str] = ()
    weights: Sequence[float] = ()
    metric_names: Sequence[str] = ()


class StepLoss(ABC):
    """The trainer's is a `RecipeLoss`, a plain loop's a `ScalarLoss`, and a host's a `HostLoss`.

    A healthy step calls only `forward`. The other methods serve the doctor.
    """

    @abstractmethod
    def forward(self, model: nn.Module, batch: Any) -> tuple[Tensor, BatchLoss]:
        """The number to differentiate, and what to keep. It runs under the guard's autocast."""

    @abstractmethod
    def case(self, step: "Step", model: nn.Module, precision: Precision) -> Case:
        """The step for the doctor to replay on `model`, which has no wrapper."""

    @abstractmethod
    def size_in_bytes(self, step: "Step", model: nn.Module) -> int:
        """The size of what `save` would write."""

    @abstractmethod
    def save(self, step: "Step", model: nn.Module, folder: Path) -> None:
        """Write the step into an incident's folder."""


@dataclass
class Step:
    number: int
    loss: StepLoss
    micro_batches: list[Any]
    factors: list[float]
    """What each micro-batch's loss is multiplied by, so that the products add up to the mean."""
    random_starts: list[RandomStart] = field(default_factory=list)
    """Each micro-batch's seed. Without seeds, the first pass notes the random states here."""
    peak_lr: float = 0.0
    """The schedule's highest learning rate, if the optimizers do not hold it."""

    # The guard sets the rest.
    buffers: BufferSnapshot = field(init=False)
    """The model's buffers before the step."""
    loss_scale: float = field(default=1.0, init=False)
    losses: list[BatchLoss] = field(default_factory=list, init=False)
    """One for each micro-batch that the latest pass has finished."""
    zeroed_before: int = field(default=0, init=False)
    """`Guards.zeroed_samples` before the latest pass."""
    error: str | None = field(default=None, init=False)
    """The exception that a non-finite value caused in the latest pass."""
    overflows: int = field(default=0, init=False)
    """How often the loss scale was halved."""
    has_begun_update: bool = field(default=False, init=False)

    def seed(self, number: int, device: torch.device) -> None:
        """Call it before a micro-batch's forward pass, so that every pass draws alike."""
        if number < len(self.random_starts):
            start_from(self.random_starts[number], device)
        else:
            self.random_starts.append(RandomState.now(device))


@dataclass
class LossTally:
    """Sums of samples' losses, made in the same way in training and in evaluation."""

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

    def add_batch(self, loss: BatchLoss, values: np.ndarray) -> None:
        """`values` are `loss.values`, on the host."""
        rows = zip(loss.ids, loss.weights, values.T.tolist(), strict=True)
        for name, weight, (value, is_zeroed, *metrics) in rows:
            if is_zeroed:
                self.zeroed.append(name)
                self.zeroed_weight += weight
            else:
                self.add_sample(name, weight, value, zip(loss.metric_names, metrics, strict=True))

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


def has_graph(batch: Any) -> bool:
    """A second pass needs the graph that made the batch, if one did."""
    return any(tensor.grad_fn for tensor in tensors_in(batch))
