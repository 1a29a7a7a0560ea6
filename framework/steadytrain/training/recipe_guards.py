"""The flags as a recipe gets them."""

import logging
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from steadytrain.batching.dataset import Batch
from steadytrain.recipe import Losses, Recipe
from steadytrain.stability.guards import Guards
from steadytrain.stability.zero_infinity import watching_ctc

log = logging.getLogger(__name__)


class RecipeGuards(Guards):
    """Frozen weights of any dtype run at the trainer's precision. The run logs what is reached."""

    _fp32_without_autocast = True

    def _attach_ctc(self) -> None:
        """`guarded_losses` does this job, and knows the samples."""

    def log_reach(self) -> None:
        """What is new since the last call."""
        super()._log_reach()

    def _log_reach(self) -> None:
        """A run has copies of the model, and ranks, that would each say the same."""

    def _was_asked_for(self, flag: str) -> bool:
        return False  # they are on by default, and few models have work for them all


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
