"""Sum per-sample losses over batches, the same way in training and in evaluation."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from steadytrain.batching.dataset import Batch
from steadytrain.errors import InputError
from steadytrain.recipe import Losses


def sample_columns(batch: Batch, losses: Losses) -> Tensor:
    """Each sample's loss, zeroed mark and metrics, as one tensor to take off the device."""
    zeroed = torch.zeros_like(losses.values) if losses.zeroed is None else losses.zeroed
    columns = {"values": losses.values, "zeroed": zeroed, **losses.metrics}
    for name, column in columns.items():
        if column.shape != (len(batch),):
            raise InputError(
                f"The recipe's Losses has '{name}' of shape {tuple(column.shape)}. Return one "
                f"value for each of the {len(batch)} samples, not their mean."
            )
    return torch.stack([column.detach().float() for column in columns.values()])


@dataclass
class LossTally:
    weight: float = 0.0
    loss: float = 0.0
    counted: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    zeroed: list[str] = field(default_factory=list)
    non_finite: list[str] = field(default_factory=list)
    worst: tuple[float, str] = (-math.inf, "")
    """The largest finite loss for its weight, and that sample's id."""

    def add(self, batch: Batch, metric_names: list[str], columns: np.ndarray) -> None:
        rows = zip(batch.ids, batch.sample_weights(), columns.T.tolist(), strict=True)
        for sample, weight, (loss, is_zeroed, *metrics) in rows:
            if is_zeroed:
                self.zeroed.append(sample)
            elif not math.isfinite(loss):
                self.non_finite.append(sample)
            else:
                self._count(weight, loss, 1, zip(metric_names, metrics, strict=True))
                self.worst = max(self.worst, (loss / (weight or 1), sample))

    @classmethod
    def merged(cls, parts: Iterable[dict[str, Any]]) -> "LossTally":
        """From the `vars` of each rank's tally."""
        total = cls()
        for part in (cls(**fields) for fields in parts):
            total._count(part.weight, part.loss, part.counted, part.metrics.items())
            total.zeroed += part.zeroed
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
