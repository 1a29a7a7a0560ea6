"""The recipe under test, with a batch and models to try it on."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from steadytrain._util.seeding import order_rng, sample_rng
from steadytrain.batching.dataset import Batch
from steadytrain.batching.splits import load_splits
from steadytrain.config.compose import amend
from steadytrain.distributed.parallel_model import ParallelModel
from steadytrain.recipe import Recipe, load_recipe
from steadytrain.stability.applying import RunGuards
from steadytrain.stability.precision import widen, widen_trainable
from steadytrain.store.model_state import add_helpers
from steadytrain.training.step import RecipeStepper, guarded_losses
from steadytrain.training.warm_start import inherit

CPU = torch.device("cpu")
_SAMPLES = 6
_SETTINGS = [
    *("trainer.device=cpu", "trainer.precision=fp32", "trainer.compile=false", "data.workers=0"),
    *("trainer.max_steps=4", "stability.spike_factor=null", "checkpoint.average_best=null"),
    *("doctor.enabled=false", "stability.heal=false"),
]


class Breach(Exception):
    """What the recipe does wrong, and the fix."""


class Subject:
    def __init__(self, values: dict[str, Any], scratch: Path) -> None:
        self._values, self.scratch = amend(values, _SETTINGS), scratch
        self.recipe = self.fresh_recipe()
        inherit(self.recipe)
        split = load_splits(self.recipe, ["train", "valid"])["train"]
        self._dataset = split.dataset
        self._dataset.prepare(CPU)
        # From across the data, and not a planned batch, so that their lengths differ.
        bucket = max(split.by_bucket(), key=len)
        self.indices: list[int] = order_rng(0, 0).permutation(bucket)[:_SAMPLES].tolist()

    def fresh_recipe(self) -> Recipe[Any]:
        return load_recipe(self._values)

    def variant(self, *overrides: str) -> Recipe[Any]:
        """It has the assets, and reads no data."""
        return load_recipe(amend(self.recipe.config.to_values(), overrides), self.recipe.assets)

    def batch(self, indices: Sequence[int] | None = None, training: bool = True) -> Batch:
        indices = indices or self.indices
        batch = self._dataset.batch(indices, [sample_rng(0, 0, i) for i in indices], training)
        return replace(batch, step=int(training))

    def model(self, recipe: Recipe[Any] | None = None, is_stirred: bool = True) -> nn.Module:
        """Stirred, no weight is zero, so no gate hides what lies behind it."""
        torch.manual_seed(0)
        try:
            add_helpers(recipe or self.recipe, model := (recipe or self.recipe).build_model())
        except (AttributeError, KeyError) as error:
            if recipe is None:
                raise
            raise Breach(
                f"the model cannot be built without its data ({error!r}). `build_model` may use "
                "only `config` and `assets`, so put what `dataset` learns into `self.assets`."
            ) from error
        widen_trainable(model)
        with torch.no_grad():
            for parameter in model.parameters() if is_stirred else ():
                parameter.copy_(widen(parameter) + 0.05 * torch.randn(parameter.shape))
        RunGuards(model, (recipe or self.recipe).config.stability)
        return model

    def stepper(self, model: nn.Module) -> RecipeStepper:
        config = self.recipe.config
        return RecipeStepper(
            self.recipe, ParallelModel(model, config.trainer, config.stability, CPU)
        )

    def losses(self, model: nn.Module, batch: Batch, seed: int = 0) -> Tensor:
        torch.manual_seed(seed)
        with torch.no_grad():
            losses = guarded_losses(self.recipe, model, batch)
        values = losses.values.float()
        return values if losses.zeroed is None else values.masked_fill(losses.zeroed, 0)


def first_difference(found: dict[str, Tensor], expected: dict[str, Tensor]) -> str | None:
    """The name of a tensor that is not the same in both, bit for bit."""
    for name in (*expected, *found):
        one, other = found.get(name), expected.get(name)
        if one is None or other is None or one.shape != other.shape:
            return name
        if not ((one == other) | (one.isnan() & other.isnan())).all():
            return name
    return None
