"""Sum per-sample losses over batches, the same way in training and in evaluation."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any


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
