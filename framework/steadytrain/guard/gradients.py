"""Forward and backward over a step: a function of weights, micro-batches, seed and flags."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from steadytrain.batching.dataset import Batch
from steadytrain.batching.loading import Filler
from steadytrain.distributed.parallel_model import ParallelModel
from steadytrain.guard.tally import LossTally, sample_columns
from steadytrain.recipe import Losses
from steadytrain.schema import Config
from steadytrain.seeding import dropout_seed, seed_torch
from steadytrain.stability import shards
from steadytrain.stability.buffers import BufferSnapshot
from steadytrain.stability.precision import autocast, fast_matmuls
from steadytrain.training.out_of_memory import naming_lone_sample


@dataclass(frozen=True)
class Gradients:
    """What a pass found."""

    tensors: list[Tensor]
    """This rank's share of the model's own gradients, still scaled. The next pass replaces them."""
    samples: LossTally
    unscale: float
    """The factor that makes them the gradients of the mean loss over the samples kept."""
    norm: float
    clamped: dict[str, tuple[int, int]]
    """By module: the values clamped, and the infinite ones among them."""
    buffers_spoiled: bool

    @property
    def clamped_infinities(self) -> int:
        return sum(infinite for _, infinite in self.clamped.values())

    @property
    def forward_is_finite(self) -> bool:
        return not (self.samples.non_finite or self.buffers_spoiled)

    @property
    def is_finite(self) -> bool:
        return self.forward_is_finite and math.isfinite(self.norm)


def total_weight(micro_batches: list[Batch]) -> float:
    return sum(sum(batch.sample_weights()) for batch in micro_batches)


def kept_sum(losses: Losses) -> Tensor:
    values = losses.values.float()
    return (values if losses.zeroed is None else values.masked_fill(losses.zeroed, 0)).sum()


class GradientPass:
    """Each rank passes its own micro-batches, and all get the same answer."""

    def __init__(
        self, placement: ParallelModel, losses: Callable[[nn.Module, Batch], Losses], config: Config
    ) -> None:
        self._placement, self._losses = placement, losses
        self._ranks, self._device = placement.ranks, placement.device
        self._seed, self._precision = config.seed, config.trainer.precision
        self._parameters = list(placement.model.parameters())
        self._is_sharded = any(map(shards.is_sharded, self._parameters))

    def __call__(
        self, micro_batches: list[Batch], step: int, loss_scale: float, buffers: BufferSnapshot
    ) -> Gradients:
        for parameter in self._parameters:
            parameter.grad = None
        weights = self._ranks.gather(total_weight(micro_batches) if micro_batches else None)
        if None in weights:  # nothing was readable
            return Gradients([], LossTally(), 1.0, 0.0, {}, buffers_spoiled=False)
        # Zeroed samples show only after forward, so `unscale` takes them out of the denominator.
        weight, scale = sum(weights) or 1.0, loss_scale * self._ranks.size  # ranks are averaged
        self._placement.guards.begin_step(scale)
        losses = [
            self._pass(batch, step, number, scale / weight, number + 1 == len(micro_batches))
            for number, batch in enumerate(micro_batches)
        ]
        tensors = [shards.local(p.grad) for p in self._parameters if p.grad is not None]
        reports = self._ranks.gather(self._report(micro_batches, losses, tensors, buffers))

        samples = LossTally.merged(report["samples"] for report in reports)
        unscale = weight / (samples.weight or weight) / loss_scale
        norms = [report["norm"] for report in reports]
        clamped: dict[str, tuple[int, int]] = {}
        for name, values, infinite in (row for report in reports for row in report["clamped"]):
            before = clamped.get(name, (0, 0))
            clamped[name] = before[0] + int(values), before[1] + int(infinite)
        return Gradients(
            tensors,
            samples,
            unscale,
            norm=(math.hypot(*norms) if self._is_sharded else norms[0]) * unscale,
            clamped=clamped,
            buffers_spoiled=any(report["spoiled"] for report in reports),
        )

    def _pass(
        self, batch: Batch, step: int, number: int, factor: float, is_last: bool
    ) -> tuple[list[str], Tensor]:
        """The names of the recipe's metrics, and `sample_columns`."""
        found = []

        def scaled_loss() -> Tensor:
            with autocast(self._device, self._precision):
                losses = self._losses(self._placement.model, batch)
            found.append((list(losses.metrics), sample_columns(batch, losses)))
            return kept_sum(losses) * (0 if isinstance(batch, Filler) else factor)

        seed_torch(dropout_seed(self._seed, step, number, self._ranks.rank), self._device)
        with (
            fast_matmuls(self._device, self._precision),
            self._placement.accumulating(is_last),
            naming_lone_sample(batch, "train"),
        ):
            self._placement.forward(scaled_loss).backward()
        return found[0]

    def _report(
        self,
        micro_batches: list[Batch],
        losses: list[tuple[list[str], Tensor]],
        tensors: list[Tensor],
        buffers: BufferSnapshot,
    ) -> dict[str, Any]:
        clamped = self._placement.guards.clamp_counts()
        host = self._to_host(
            {number: columns for number, (_, columns) in enumerate(losses)}
            | {("clamped", name): counts for name, counts in clamped.items()}
            | {"norm": torch.stack(torch._foreach_norm(tensors)).norm()}
            | {"spoiled": buffers.count_spoiled()}
        )
        samples = LossTally()
        for number, batch in enumerate(micro_batches):
            if not isinstance(batch, Filler):
                samples.add(batch, losses[number][0], host[number])
        counts = ([name, *host["clamped", name].tolist()] for name in clamped)
        return {
            "samples": vars(samples),
            "norm": float(host["norm"]),
            "clamped": [row for row in counts if row[1]],
            "spoiled": bool(host["spoiled"]),
        }

    def _to_host(self, tensors: Mapping[Any, Tensor]) -> dict[Any, np.ndarray]:
        """In one transfer, so that the step waits for the device once."""
        flat = [t.to(self._device, non_blocking=True).view(-1) for t in tensors.values()]
        values, found, start = torch.cat(flat).cpu().numpy(), {}, 0
        for key, tensor in tensors.items():
            found[key] = values[start : start + tensor.numel()].reshape(tensor.shape)
            start += tensor.numel()
        return found
