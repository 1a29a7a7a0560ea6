"""A recipe's step, handed to the guard."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from steadytrain._util.seeding import dropout_seed
from steadytrain._util.tensors import local_shard
from steadytrain.batching.dataset import Batch, Dataset
from steadytrain.batching.loading import Filler
from steadytrain.distributed.parallel_model import ParallelModel
from steadytrain.distributed.ranks import Ranks
from steadytrain.doctor.replay.case import Case
from steadytrain.guard.step import Step
from steadytrain.guard.step_guard import StepGuard
from steadytrain.guard.verdict import StepKind, Verdict
from steadytrain.optim.ema import Ema
from steadytrain.optim.optimizers import Optimizers
from steadytrain.optim.selection import InitialFreeze, to_freeze
from steadytrain.recipe import Recipe
from steadytrain.schema import Config
from steadytrain.training.failures import name_lone_sample
from steadytrain.training.recipe_loss import RecipeLoss, total_weight
from steadytrain.training.rescues import Rescues


@dataclass
class StepResult:
    """What a hook is told of a step."""

    metrics: dict[str, float] = field(default_factory=dict)
    """`loss`, `grad_norm` before clipping, and the recipe's own. Empty if there was no update."""
    fault: str | None = None
    """What made the step bad, if it was."""
    was_finite: bool = True
    """False if the loss, a gradient or a buffer was not, which is when the doctor can help."""
    spike: str | None = None
    """What was far outside its recent range, if the step was a spike."""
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

    @classmethod
    def of(cls, verdict: Verdict) -> "StepResult":
        metrics = {"loss": verdict.loss, **verdict.metrics, "grad_norm": verdict.grad_norm}
        has_fault = not (verdict.updated or verdict.kind in (StepKind.SPIKE, StepKind.EMPTY))
        return cls(
            metrics if verdict.updated else {},
            fault=verdict.reason if has_fault else None,
            was_finite=verdict.kind is not StepKind.NON_FINITE,
            spike=verdict.reason if verdict.kind is StepKind.SPIKE else None,
            suspects=verdict.suspects,
            zeroed=verdict.zeroed,
            clamped=verdict.clamped,
            clipped=verdict.clipped,
            samples=verdict.samples,
            overflows=verdict.overflows,
        )


class WeightUpdate:
    """The optimizers and the EMA, which the guard steps as one optimizer."""

    def __init__(self, config: Config, model: nn.Module, ranks: Ranks) -> None:
        self.optimizers, self.ema = Optimizers(config.optim, model, ranks), Ema(config.ema, model)
        self.is_half_done = False
        """True after an exception during the update."""
        self.rescues = Rescues(config.optim.chosen_lr)
        steps = config.optim.freeze_steps or 0
        frozen = to_freeze(model, config.optim.freeze, steps) if steps else []
        self.freeze = InitialFreeze(frozen, steps, is_distributed=ranks.size > 1)

    @property
    def peak_lr(self) -> float:
        """Of the group with the highest."""
        return max(self.optimizers.peak_lrs) * self.rescues.lr_factor

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.freeze.without_frozen(self.optimizers.param_groups)

    def step(self) -> None:
        self.is_half_done = True
        self.freeze.drop_gradients()
        self.optimizers.step()
        self.ema.update()
        self.is_half_done = False


class RecipeStepper:
    """It weighs and seeds the micro-batches. The guard does the rest."""

    def __init__(
        self,
        recipe: Recipe[Any],
        model: ParallelModel,
        incidents: Path | None = None,
        dataset: Dataset | None = None,
    ) -> None:
        """With the `dataset`, the doctor can try a sample under other random draws."""
        config, self._loss = recipe.config, RecipeLoss(recipe, dataset)
        self._seed, self._module, self._ranks = config.seed, model.module, model.ranks
        self.update = WeightUpdate(config, model.module, model.ranks)
        self.guard = StepGuard(
            model,
            self.update,
            config.trainer.chosen_precision,
            config.stability,
            incidents,
            loss_scale=config.trainer.loss_scale.model_dump(),
            doctor=config.doctor.model_dump(),
        )

    def step(
        self,
        micro_batches: list[Batch],
        number: int,
        lr_factor: float = 1.0,
        weights: list[float | None] | None = None,
        gather: Callable[[Any], list[Any]] | None = None,
    ) -> Verdict:
        """`weights` and `gather` are those of a `StepExchange`, which saves a message."""
        self.update.optimizers.scale_learning_rates(lr_factor)
        if self.update.freeze.begin_step(number):
            self.guard.policy.forget_norms()
        if (dataset := self._loss.dataset) is not None:
            micro_batches = [dataset.at_step(batch, number) for batch in micro_batches]
        step = self._begin(micro_batches, number, weights)
        step.gather = gather
        try:
            return self.guard.take(step)
        except Exception as error:
            _name_unfinished_sample(error, step)
            raise

    def dry_run(self, micro_batches: list[Batch]) -> None:
        """Use the memory that a step on these would use, and change nothing."""
        trained = [p for p in self._module.parameters() if p.requires_grad]
        # The optimizer makes its state, two tensors a parameter at most, at its first update.
        copies = 0 if self.update.optimizers.state_dict() else 2
        _reserved = [torch.empty_like(local_shard(parameter)) for parameter in trained * copies]
        step = self._begin(micro_batches, 0)
        try:
            self.guard.dry_run(step)
        except Exception as error:
            _name_unfinished_sample(error, step)
            raise

    def case(self, micro_batches: list[Batch]) -> Case:
        """These as the first step."""
        step = self._begin(micro_batches, 1)
        return self._loss.case(
            step, self._module, self._loss.recipe.config.trainer.chosen_precision
        )

    def _begin(
        self, micro_batches: list[Batch], number: int, weights: list[Any] | None = None
    ) -> Step:
        ranks = self._ranks
        weights = weights or ranks.gather(total_weight(micro_batches) if micro_batches else None)
        if None in weights:  # nothing was readable
            micro_batches, weights = [], []
        factor = ranks.size / (sum(weights) or 1.0)  # the ranks' gradients are averaged
        factors = [0.0 if isinstance(batch, Filler) else factor for batch in micro_batches]
        step = self.guard.begin(self._loss, micro_batches, factors)
        step.number = number
        step.random_starts += [
            dropout_seed(self._seed, number, index, ranks.rank) for index in range(len(factors))
        ]
        return step


def _name_unfinished_sample(error: Exception, step: Step) -> None:
    for batch in step.micro_batches[len(step.losses) :][:1]:
        name_lone_sample(error, batch, "train")
