"""A recipe's per-sample losses, as the guard takes them, and as an incident stores them."""

import logging
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from steadytrain._util.files import load_state, save_state
from steadytrain._util.seeding import other_sample_rng
from steadytrain.batching.dataset import Batch, Dataset
from steadytrain.batching.loading import Filler
from steadytrain.doctor.replay.case import Case
from steadytrain.errors import InputError
from steadytrain.guard.step import BatchLoss, ForwardLoss, LossTally, Step
from steadytrain.recipe import Losses, Recipe
from steadytrain.stability.precision import Precision
from steadytrain.stability.zero_infinity import watching_ctc
from steadytrain.store.weights import Weights, stored_state

log = logging.getLogger(__name__)

_CPU = torch.device("cpu")


@dataclass
class RecipeLoss(ForwardLoss):
    recipe: Recipe[Any]
    dataset: Dataset | None = None
    names_samples = True

    def forward(self, model: nn.Module, batch: Batch) -> tuple[Tensor, BatchLoss]:
        losses = guarded_losses(self.recipe, model, batch)
        kept = batch_loss(batch, losses)
        return kept_sum(losses), kept

    def tally(self, step: Step, values: list[np.ndarray], zeroed_rows: int) -> LossTally:
        tally = LossTally()
        for batch, loss, columns in zip(step.micro_batches, step.losses, values, strict=True):
            if not isinstance(batch, Filler):
                add_samples(tally, batch, loss.metric_names, columns)
        return tally

    def case(self, step: Step, model: nn.Module, precision: Precision) -> Case:
        micro_batches, seeds = _without_fillers(step)
        case = self._case(model, micro_batches, seeds, step.loss_scale)
        case.redraw = cache(partial(self._redrawn, micro_batches, case.device))
        return case

    def size_in_bytes(self, step: Step, model: nn.Module) -> int:
        inputs = [tensor for batch in step.micro_batches for tensor in batch.tensors.values()]
        return sum(tensor.nbytes for tensor in (*stored_state(model).values(), *inputs, *inputs))

    def save(self, step: Step, model: nn.Module, folder: Path) -> None:
        """All that a replay needs in a new process."""
        recipe, tensors = self.recipe, stored_state(model)
        Weights(tensors, recipe.config.to_values(), recipe.assets, recipe.frozen_base()).save(
            folder
        )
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

    def stored_case(self, folder: Path, model: nn.Module, device: torch.device) -> Case:
        """Also puts `model`, which has the incident's weights, in the modes that it had."""
        state = load_state(folder / "step")
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name not in state["frozen"])
        for name, module in model.named_modules():
            module.training = name not in state["in_eval_mode"]
        micro_batches, redrawn = (
            [Batch(**fields).to(device) for fields in state.get(key, ())]
            for key in ("micro_batches", "redrawn")
        )
        case = self._case(model, micro_batches, state["seeds"], state["loss_scale"])
        case.redraw = lambda number: redrawn or None
        return case

    def _redrawn(self, batches: list[Batch], device: torch.device, draw: int) -> list[Batch] | None:
        """A sample's noise and augmentation come with it from the dataset."""
        redrawn, seed = [], self.recipe.config.seed
        for indices in (batch.indices for batch in batches):
            if self.dataset is None or indices is None:
                return None
            rngs = [other_sample_rng(seed, draw, index) for index in indices]
            redrawn.append(self.dataset.batch(indices, rngs, training=True).to(device))
        return redrawn

    def _case(
        self, model: nn.Module, micro_batches: list[Batch], seeds: list[Any], loss_scale: float
    ) -> Case:
        config, weight = self.recipe.config, total_weight(micro_batches) or 1.0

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
    """The recipe's, with `zero_infinity` applied to any CTC loss that it calls."""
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


def total_weight(micro_batches: list[Batch]) -> float:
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
    return BatchLoss(values, tuple(losses.metrics))


def add_samples(
    tally: LossTally, batch: Batch, metric_names: tuple[str, ...], values: np.ndarray
) -> None:
    """`values` are those of `batch_loss`."""
    rows = zip(batch.ids, batch.sample_weights(), values.T.tolist(), strict=True)
    for sample, weight, (loss, is_zeroed, *metrics) in rows:
        if is_zeroed:
            tally.add_zeroed(sample, weight)
        else:
            tally.add_sample(sample, weight, loss, zip(metric_names, metrics, strict=True))


def _without_fillers(step: Step) -> tuple[list[Batch], list[Any]]:
    real = [n for n, batch in enumerate(step.micro_batches) if not isinstance(batch, Filler)]
    return [step.micro_batches[n] for n in real], [step.random_starts[n] for n in real]
