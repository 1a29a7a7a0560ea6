"""A recipe's step: its losses as the guard takes them, and the `Step` made from a batch."""

import logging
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from steadytrain._util.files import save_state
from steadytrain._util.seeding import dropout_seed, other_sample_rng
from steadytrain.batching.dataset import Batch, Dataset
from steadytrain.batching.loading import Filler
from steadytrain.distributed.parallel_model import ParallelModel
from steadytrain.doctor.replay.case import Case
from steadytrain.errors import InputError
from steadytrain.guard.step import BatchLoss, Step, StepLoss
from steadytrain.guard.step_guard import StepGuard
from steadytrain.guard.verdict import Verdict
from steadytrain.optim.selection import to_freeze
from steadytrain.optim.update import Ema, Optimizers
from steadytrain.recipe import Losses, Recipe
from steadytrain.stability.precision import Precision
from steadytrain.stability.zero_infinity import watching_ctc
from steadytrain.store.model_state import stored_state
from steadytrain.store.weights import Weights
from steadytrain.training.progress import Rescues

log = logging.getLogger(__name__)

_CPU = torch.device("cpu")


class RecipeStepper:
    """It builds the optimizers, the EMA and the guard, and prepares each step for the guard."""

    def __init__(
        self,
        recipe: Recipe[Any],
        model: ParallelModel,
        incidents: Path | None = None,
        dataset: Dataset | None = None,
    ) -> None:
        """With the `dataset`, the doctor can try a sample under other random draws."""
        self._config = config = recipe.config
        self.model, self._loss = model, RecipeLoss(recipe, dataset)
        is_bf16 = config.trainer.precision == "bf16"
        self.optimizers = Optimizers(config.optim, model.module, model.ranks, is_bf16)
        self.ema, self.rescues = (
            Ema(config.ema.decay, model.module),
            Rescues(config.optim.chosen_lr),
        )
        model.inference_weights = self.ema.average
        self.guard = StepGuard(
            model,
            self.optimizers.all,
            config.trainer.chosen_precision,
            config.stability,
            incidents,
            loss_scale=config.trainer.loss_scale.model_dump(),
            doctor=config.doctor.model_dump(),
        )
        steps = config.optim.freeze_steps
        self._frozen_at_first = to_freeze(model.module, config.optim.freeze, steps) if steps else []

    @property
    def peak_lr(self) -> float:
        """The peak learning rate of the group with the highest one."""
        return max(self.optimizers.peak_lrs) * self.rescues.lr_factor

    def prepare(
        self,
        micro_batches: list[Batch],
        number: int,
        lr_factor: float = 1.0,
        total_weight: float | None = None,
    ) -> Step:
        """Set the learning rate, and weigh and seed this rank's micro-batches."""
        self.optimizers.scale_learning_rates(lr_factor)
        self._freeze_or_thaw(number)
        ranks, seed = self.model.ranks, self._config.seed
        batches = [self._loss.at_step(batch, number) for batch in micro_batches]
        # The loss is the mean over all ranks' samples, and DDP averages the ranks' gradients.
        factor = ranks.size / (total_weight or weight_of(batches) or 1.0)
        factors = [0.0 if isinstance(batch, Filler) else factor for batch in batches]
        seeds = [dropout_seed(seed, number, index, ranks.rank) for index in range(len(batches))]
        return Step(number, self._loss, batches, factors, [*seeds], self.peak_lr)

    def step(self, micro_batches: list[Batch], number: int, lr_factor: float = 1.0) -> Verdict:
        """One step outside a run, for checks and benchmarks."""
        if (verdict := self.guard.run_step(self.prepare(micro_batches, number, lr_factor))).updated:
            self.ema.update()
        return verdict

    def _freeze_or_thaw(self, number: int) -> None:
        if not (parameters := self._frozen_at_first):
            return
        last = self._config.optim.freeze_steps or 0
        self.guard.parameters.set_frozen(parameters if number <= last else ())
        # DDP and FSDP fix at the start which gradients they exchange, so there they are computed.
        for parameter in parameters if self.model.ranks.size == 1 else ():
            parameter.requires_grad_(number > last)
        if number == last + 1:
            self.guard.policy.forget_norms()


@dataclass
class RecipeLoss(StepLoss):
    """Each sample's loss with its id, and the step as an incident stores it."""

    recipe: Recipe[Any]
    dataset: Dataset | None = None

    def forward(self, model: nn.Module, batch: Batch) -> tuple[Tensor, BatchLoss]:
        losses = guarded_losses(self.recipe, model, batch)
        kept = batch_loss(batch, losses)
        return kept_sum(losses), kept

    def at_step(self, batch: Batch, number: int) -> Batch:
        batch = replace(batch, step=number)
        return batch if self.dataset is None else self.dataset.at_step(batch, number)

    def case(self, step: Step, model: nn.Module, precision: Precision) -> Case:
        micro_batches, seeds = _without_fillers(step)
        case = self._case(model, micro_batches, seeds, step.loss_scale)
        case.redraw = cache(partial(self._redrawn, micro_batches, case.device))
        return case

    def size_in_bytes(self, step: Step, model: nn.Module) -> int:
        inputs = [tensor for batch in step.micro_batches for tensor in batch.tensors.values()]
        return sum(tensor.nbytes for tensor in (*stored_state(model).values(), *inputs, *inputs))

    def save(self, step: Step, model: nn.Module, folder: Path) -> None:
        """Write all that a replay needs in a new process."""
        Weights.of(self.recipe, model, stored_state(model)).save(folder)
        micro_batches, seeds = _without_fillers(step)
        state = {
            "step": step.number,
            "micro_batches": [vars(batch) for batch in micro_batches],
            "redrawn": [vars(batch) for batch in self._redrawn(micro_batches, _CPU, 0) or ()],
            "loss_scale": step.loss_scale,
            "seeds": seeds,
            "cudnn_attention": torch.backends.cuda.cudnn_sdp_enabled(),
            "frozen": [name for name, p in model.named_parameters() if not p.requires_grad],
            "in_eval_mode": [name for name, module in model.named_modules() if not module.training],
        }
        save_state(state, folder / "step")

    def stored_case(self, state: dict[str, Any], model: nn.Module, device: torch.device) -> Case:
        """Rebuild what `save` stored as `state`. It also restores the modes of `model`."""
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name not in state["frozen"])
        for name, module in model.named_modules():
            module.training = name not in state["in_eval_mode"]
        micro_batches, redrawn = (
            [Batch(**fields).to(device) for fields in state[key]]
            for key in ("micro_batches", "redrawn")
        )
        case = self._case(model, micro_batches, state["seeds"], state["loss_scale"])
        case.redraw = lambda number: redrawn or None
        return case

    def _redrawn(self, batches: list[Batch], device: torch.device, draw: int) -> list[Batch] | None:
        """A sample's noise and augmentation come with it from the dataset."""
        redrawn, seed = [], self.recipe.config.seed
        for batch in batches:
            if self.dataset is None or (indices := batch.indices) is None:
                return None
            rngs = [other_sample_rng(seed, draw, index) for index in indices]
            drawn = self.dataset.batch(indices, rngs, training=True).to(device)
            redrawn.append(self.at_step(drawn, batch.step))
        return redrawn

    def _case(
        self, model: nn.Module, micro_batches: list[Batch], seeds: list[Any], loss_scale: float
    ) -> Case:
        config, weight = self.recipe.config, weight_of(micro_batches) or 1.0

        def loss(model: nn.Module, batch: Batch) -> Tensor:
            return kept_sum(guarded_losses(self.recipe, model, batch)) / weight

        return Case(
            model,
            loss,
            micro_batches,
            config.trainer.chosen_precision,
            loss_scale,
            seeds,
            loss_is_mean=False,
            stability=config.stability,
        )


def guarded_losses(recipe: Recipe[Any], model: nn.Module, batch: Batch) -> Losses:
    """The recipe's losses, with `zero_infinity` applied to any CTC loss that it calls."""
    if not recipe.config.stability.zero_infinity:
        return recipe.losses(model, batch)
    with watching_ctc() as watch:
        losses = recipe.losses(model, batch)
    for size, rows in watch.zeroed:
        if size != len(batch):
            log.warning(
                "stability.zero_infinity left rows %s out of a CTC loss of %d rows, in the batch "
                "of %s.",
                *(rows, size, ", ".join(batch.ids)),
            )
            continue
        zeroed = torch.tensor([row in rows for row in range(size)], device=losses.values.device)
        losses = replace(losses, zeroed=zeroed if losses.zeroed is None else zeroed | losses.zeroed)
    return losses


def weight_of(micro_batches: list[Batch]) -> float:
    return sum(sum(batch.sample_weights()) for batch in micro_batches)


def kept_sum(losses: Losses) -> Tensor:
    values = losses.values.float()
    return (values if losses.zeroed is None else values.masked_fill(losses.zeroed, 0)).sum()


def batch_loss(batch: Batch, losses: Losses) -> BatchLoss:
    """Each sample's loss, zeroed mark and metrics, as one tensor to take off the device."""
    zeroed = torch.zeros_like(losses.values) if losses.zeroed is None else losses.zeroed
    columns = [("values", losses.values), ("zeroed", zeroed), *losses.metrics.items()]
    for name, column in columns:
        if column.shape != (len(batch),):
            raise InputError(
                f"The recipe's Losses has '{name}' of shape {tuple(column.shape)}. Return one "
                f"value for each of the {len(batch)} samples, not their mean."
            )
    values = torch.stack([column.detach().float() for _, column in columns])
    return BatchLoss(values, batch.ids, batch.sample_weights(), tuple(losses.metrics))


def _without_fillers(step: Step) -> tuple[list[Batch], list[Any]]:
    real = [n for n, batch in enumerate(step.micro_batches) if not isinstance(batch, Filler)]
    return [step.micro_batches[n] for n in real], [step.random_starts[n] for n in real]
