"""For speed.py: the trainer, with more overrides, or `bare`: a plain loop on ready batches."""

import itertools
import sys
import tempfile
from contextlib import ExitStack
from typing import Any

import torch

from contest import Stopwatch, Terms
from steadytrain import Hook, Recipe
from steadytrain.batching.loading import Loader, Position
from steadytrain.batching.splits import load_splits
from steadytrain.cli import main as steadytrain
from steadytrain.data import Batch
from steadytrain.distributed.cpu_tuning import keep_freed_memory, limit_kernel_caches
from steadytrain.distributed.device import pick_device, using_device
from steadytrain.distributed.parallel_model import ParallelModel
from steadytrain.nn.linear import convolve_where_faster
from steadytrain.optim.ema import Ema
from steadytrain.recipe import load_recipe
from steadytrain.stability.backends import without_cudnn_attention
from steadytrain.stability.precision import autocast, fast_matmuls


def amount(batch: Batch) -> float:
    return float(batch["samples"].sum()) / 16_000 if "audio" in batch.tensors else len(batch)


class Timed(Hook):
    def on_start(self, trainer: Any) -> None:
        losses = trainer.recipe.losses

        def noted(model: torch.nn.Module, batch: Batch) -> Any:
            self.batch = batch
            return losses(model, batch)

        trainer.recipe.losses = noted

    def on_step(self, trainer: Any, result: Any) -> None:
        stopwatch(amount(self.batch))


def bare_loop(recipe: Recipe[Any], steps: int, settings: ExitStack) -> None:
    """The same model, optimizer, clipping, EMA, heap and kernels, and no check of the loss."""
    keep_freed_memory()
    config, split = recipe.config, load_splits(recipe, ["train", "valid"])["train"]
    device, precision = pick_device(config.trainer), config.trainer.precision
    loads = Loader(config.seed, 1, 0, device).for_training(split, Position())
    batches = [load.micro_batches[0] for load in itertools.islice(loads, steps)]
    amounts = list(map(amount, batches))
    model = recipe.build_model().to(device)
    if split.dataset.sizes is None:
        convolve_where_faster(model)
    else:
        limit_kernel_caches()
        settings.enter_context(without_cudnn_attention())
    ParallelModel(model, config.trainer, config.stability, device)  # compiles, if asked
    parameters, optimizers = list(model.parameters()), config.optim.build(model)
    ema = Ema(config.ema, model)
    for batch, size in zip(batches, amounts, strict=True):
        with fast_matmuls(device, precision):
            with autocast(device, precision):
                loss = recipe.losses(model, batch).values.mean()
            loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        ema.update()
        stopwatch(size)


if __name__ == "__main__":
    terms = Terms.given()
    recipe = load_recipe(terms.config)
    import torch._dynamo  # optimizers import it, and the peers' imports include it
    import torch.utils.tensorboard

    stopwatch = Stopwatch(terms)
    if sys.argv[2:] == ["bare"]:
        with using_device(recipe.config.trainer), ExitStack() as settings:
            bare_loop(recipe, terms.warm_up + terms.steps, settings)
    with tempfile.TemporaryDirectory() as run:
        timed = [f"run.dir={run}", "hooks.t._target_=__main__.Timed"]
        steadytrain(["train", *terms.overrides, *sys.argv[2:], *timed])
