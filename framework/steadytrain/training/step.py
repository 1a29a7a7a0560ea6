"""One training step. A bad one never reaches weights, optimizer state, EMA or buffers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from steadytrain.batching.dataset import Batch
from steadytrain.distributed.parallel_model import ParallelModel
from steadytrain.errors import abridge
from steadytrain.guard.gradients import GradientPass, Gradients
from steadytrain.guard.loss_scale import LossScale
from steadytrain.guard.spikes import SpikeDetector
from steadytrain.optim.ema import Ema
from steadytrain.optim.optimizers import Optimizers
from steadytrain.recipe import Recipe
from steadytrain.stability import shards
from steadytrain.stability.buffers import BufferSnapshot
from steadytrain.training.recipe_guards import guarded_losses


@dataclass
class StepResult:
    metrics: dict[str, float] = field(default_factory=dict)
    """`loss`, `grad_norm` before clipping, and the recipe's own. Empty if there was no update."""
    fault: str | None = None
    """What made the step bad, if it was."""
    was_finite: bool = True
    """False if the loss, a gradient or a buffer was not, which is when the doctor can help."""
    spike: str | None = None
    """What was far outside its recent range, if a finite step was skipped for that."""
    suspects: list[str] = field(default_factory=list)
    """The samples whose loss was not finite or, in a spike, the one with the largest."""
    zeroed: list[str] = field(default_factory=list)
    clamped: dict[str, tuple[int, int]] = field(default_factory=dict)
    clipped: bool = False
    samples: int = 0
    """Those of all ranks whose loss counted."""
    overflows: int = 0
    """How often the loss scale was halved and the step taken again."""

    @property
    def updated(self) -> bool:
        return bool(self.metrics)


class Stepper:
    def __init__(self, recipe: Recipe[Any], placement: ParallelModel) -> None:
        config, model, self._placement = recipe.config, placement.model, placement
        self._modules, self._stability = list(model.named_modules()), config.stability
        self._pass = GradientPass(placement, partial(guarded_losses, recipe), config)
        self.optimizers = Optimizers(config.optim, model)
        self.ema = Ema(config.ema, model)
        self.loss_scale = LossScale(config.trainer.loss_scale, config.trainer.precision == "fp16")
        self.spikes = SpikeDetector(config.stability)
        self.is_updating = False
        """Still true after an exception that left the update half done."""

    def parts(self) -> dict[str, Any]:
        """Those with state, by their names in a checkpoint."""
        return {
            "optimizer": self.optimizers,
            "optimizer_shared": self.optimizers.shared_state,
            "ema": self.ema,
            "loss_scale": self.loss_scale,
            "spikes": self.spikes,
        }

    def __call__(self, micro_batches: list[Batch], step: int) -> StepResult:
        buffers, loss_scale = BufferSnapshot(self._modules), self.loss_scale.state_dict()
        try:
            return self._step(micro_batches, step, buffers)
        except BaseException:  # so that the step before can be saved
            buffers.restore()
            self.loss_scale.load_state_dict(loss_scale)
            raise

    def _step(self, micro_batches: list[Batch], step: int, buffers: BufferSnapshot) -> StepResult:
        def retry(loss_scale: float) -> Gradients:
            buffers.restore()
            return self._pass(micro_batches, step, loss_scale, buffers)

        gradients = self._pass(micro_batches, step, self.loss_scale.value, buffers)
        gradients, overflows = self._settle_loss_scale(gradients, retry)
        result = StepResult(
            fault=self._fault(gradients, micro_batches),
            suspects=gradients.samples.non_finite,
            was_finite=gradients.is_finite,
            zeroed=gradients.samples.zeroed,
            clamped=gradients.clamped,
            samples=gradients.samples.counted,
            overflows=overflows,
        )
        if result.fault or not gradients.samples.weight:
            buffers.restore()
            return result
        metrics = {**gradients.samples.means(), "grad_norm": gradients.norm}
        if spike := self.spikes.check(metrics["loss"], gradients.norm):
            buffers.restore()
            result.spike, result.suspects = spike, [gradients.samples.worst[1]]
            return result

        factor, limit = gradients.unscale, self._stability.clip_norm
        if limit is not None and gradients.norm > limit:
            factor, result.clipped = factor * limit / gradients.norm, True
        if factor != 1:
            torch._foreach_mul_(gradients.tensors, torch.tensor(factor))
        self.is_updating = True
        self.optimizers.step()
        self.ema.update()
        self.loss_scale.count_good_step()
        self.is_updating = False
        result.metrics = metrics
        return result

    def rehearse(self, micro_batches: list[Batch]) -> None:
        """Use the memory that a step on these would use, and change nothing."""
        buffers = BufferSnapshot(self._modules)
        trained = [p for p in self._placement.model.parameters() if p.requires_grad]
        # The optimizer makes its state, two tensors a parameter at most, at its first update.
        copies = 0 if self.optimizers.state_dict() else 2
        _reserved = [torch.empty_like(shards.local(parameter)) for parameter in trained * copies]
        self._pass(micro_batches, 0, self.loss_scale.value, buffers)
        buffers.restore()

    def _settle_loss_scale(
        self, gradients: Gradients, retry: Callable[[float], Gradients]
    ) -> tuple[Gradients, int]:
        """Lower the scale only for trouble that a pass at the floor does not have: overflow.

        A clamp turns overflow into finite values, so its infinities are held to the same test.
        """
        scale = self.loss_scale
        is_clean = gradients.is_finite and not gradients.clamped_infinities
        if is_clean or not gradients.forward_is_finite or scale.value == scale.floor:
            return gradients, 0
        at_floor = retry(scale.floor)
        if not at_floor.is_finite:
            return at_floor, 0

        def overflowed(attempt: Gradients) -> bool:
            return not attempt.is_finite or attempt.clamped_infinities > at_floor.clamped_infinities

        if not overflowed(gradients):
            return retry(scale.value), 0
        halvings = 0
        while overflowed(gradients) and scale.value > scale.floor:
            scale.lower()
            gradients, halvings = retry(scale.value), halvings + 1
        return gradients, halvings

    def _fault(self, gradients: Gradients, micro_batches: list[Batch]) -> str | None:
        culprits = gradients.samples.non_finite
        if culprits:
            fault = f"the loss is not finite for {abridge(culprits, 3)}"
        elif gradients.buffers_spoiled:
            fault = "a buffer, such as a running statistic, is not finite"
        elif not gradients.is_finite:
            fault = "the gradient's norm is not finite"
        elif self.optimizers.could_overflow():
            return "the update could overflow the weights; lower optim.lr"
        else:
            return None
        mine = {sample for batch in micro_batches for sample in batch.ids}
        can_tell = not culprits or not mine.isdisjoint(culprits)
        found = self._placement.guards.first_producer(not culprits) if can_tell else None
        producer = next(filter(None, self._placement.ranks.gather(found)), None)
        return f"{fault}; inf_check: {producer}" if producer else fault
