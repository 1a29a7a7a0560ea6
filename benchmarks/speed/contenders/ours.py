"""The trainer, with more overrides, or a loop on ready batches that is `bare` or `guarded`."""

import itertools
import sys
import tempfile
from contextlib import ExitStack, closing
from typing import Any

import torch

from benchmarks.speed.contenders.contest import Stopwatch, Terms
from steadytrain import Hook, Recipe
from steadytrain.batching.loading import Loader, Position
from steadytrain.batching.splits import load_splits
from steadytrain.cli import main as steadytrain
from steadytrain.data import Batch
from steadytrain.distributed.cpu import tune_layers, tune_process
from steadytrain.distributed.device import pick_device, using_device
from steadytrain.distributed.parallel_model import ParallelModel
from steadytrain.optim.update import Ema
from steadytrain.recipe import load_recipe
from steadytrain.stability.kernels import without_cudnn_attention
from steadytrain.stability.precision import autocast, fast_matmuls
from steadytrain.training.step import RecipeStepper


def amount(batch: Batch) -> Any:
    """It stays on the device, since reading it would make each step wait for that."""
    return batch["samples"].sum() / 16_000 if "audio" in batch.tensors else len(batch)


class Timed(Hook):
    def on_start(self, trainer: Any) -> None:
        losses = trainer.recipe.losses

        def noted(model: torch.nn.Module, batch: Batch) -> Any:
            self.batch = batch
            return losses(model, batch)

        trainer.recipe.losses = noted
        stopwatch.built()

    def on_step(self, trainer: Any, result: Any) -> None:
        stopwatch(amount(self.batch))


def plain_loop(recipe: Recipe[Any], steps: int, settings: ExitStack, is_guarded: bool) -> None:
    """The same model, optimizer, clipping, EMA, heap and kernels. Only a guard checks the loss."""
    config, split = recipe.config, load_splits(recipe, ["train", "valid"])["train"]
    device, precision = pick_device(config.trainer), config.trainer.chosen_precision
    split.dataset.prepare(device)
    loader = Loader(config.seed, 1, config.data.workers, device)
    with closing(loader.for_training(split, Position())) as loads:
        batches = [load.micro_batches[0] for load in itertools.islice(loads, steps)]
    amounts = list(map(amount, batches))
    model = recipe.build_model()
    stopwatch.built()
    model.to(device)
    tune_process(precision, varies := split.dataset.sizes is not None)
    if device.type == "cpu":
        tune_layers(model, precision, varies)
    if varies:
        settings.enter_context(without_cudnn_attention())
    parallel = ParallelModel(model, config.trainer, config.stability, device)  # compiles, if asked
    if is_guarded:
        stepper = RecipeStepper(recipe, parallel)
        for number, (batch, size) in enumerate(zip(batches, amounts, strict=True), 1):
            stepper.step([batch], number)
            stopwatch(size)
        return
    parameters, optimizers = list(model.parameters()), config.optim.build(model)
    ema = Ema(config.ema.decay, model)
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
    import torch.utils.tensorboard  # the peers' imports include it

    if terms.config["recipe"]["name"] == "text_to_image":
        from diffusers import FluxPipeline, FluxTransformer2DModel  # noqa: F401 (as its peer does)
    if terms.config["recipe"]["name"] == "whisper":
        from transformers import WhisperForConditionalGeneration  # noqa: F401

    stopwatch = Stopwatch(terms)
    if sys.argv[2:] in (["bare"], ["guarded"]):
        with using_device(recipe.config.trainer), ExitStack() as settings:
            plain_loop(recipe, terms.warm_up + terms.steps, settings, sys.argv[2] == "guarded")
    with tempfile.TemporaryDirectory() as run:
        timed = [f"run.dir={run}", "hooks.t._target_=__main__.Timed"]
        steadytrain(["train", *terms.overrides, *sys.argv[2:], *timed])
