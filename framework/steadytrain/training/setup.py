"""What a run builds before its first step: its data, its loader and its model."""

import logging
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from steadytrain._util.seeding import seed_torch
from steadytrain.batching.loading import Loader
from steadytrain.batching.order import Split
from steadytrain.batching.plan import log_plan
from steadytrain.batching.splits import load_splits, split_names
from steadytrain.distributed.cpu import tune_layers, tune_process
from steadytrain.distributed.parallel_model import ParallelModel
from steadytrain.distributed.ranks import ALONE, Ranks
from steadytrain.optim.selection import to_freeze
from steadytrain.recipe import Recipe
from steadytrain.schema import Config
from steadytrain.stability.precision import describe_weights, widen_trainable
from steadytrain.store.model_state import add_helpers, built_model, keeping_changes
from steadytrain.training.hooks import Hooks, Trainer
from steadytrain.training.progress import Progress
from steadytrain.training.warm_start import inherit

log = logging.getLogger(__name__)


def load_data(recipe: Recipe[Any], device: torch.device, is_new_run: bool) -> dict[str, Split]:
    """Call it before building the model, so that the data's encoders have the device's memory."""
    if is_new_run:
        inherit(recipe)
    splits = load_splits(recipe, split_names(recipe.config.data))
    recipe.config.close_choices()
    for dataset in {id(split.dataset): split.dataset for split in splits.values()}.values():
        dataset.prepare(device)
    return splits


def loader_for(config: Config, device: torch.device, ranks: Ranks = ALONE) -> Loader:
    accumulate, workers = config.trainer.accumulate, config.data.chosen_workers
    return Loader(config.seed, accumulate, workers, device, ranks.rank, ranks.size)


def build_model(
    recipe: Recipe[Any], train: Split, device: torch.device, owns_process: bool = False
) -> nn.Module:
    """With its helpers, on the device."""
    has_varying_shapes = train.dataset.sizes is not None or train.dataset.bucket_keys is not None
    precision = recipe.config.trainer.chosen_precision
    if owns_process:
        tune_process(precision, has_varying_shapes)
    seed_torch(recipe.config.seed, device)
    model = built_model(recipe)
    add_helpers(recipe, model)
    if device.type == "cpu":
        tune_layers(model, precision, has_varying_shapes)
    return model.to(device)


def choose_trainable(trainer: Trainer, hooks: Hooks) -> None:
    """Freeze what the config names, let the hooks freeze or thaw, and widen the rest to fp32."""
    model, optim = trainer.model, trainer.config.optim
    for parameter in () if optim.freeze_steps else to_freeze(model, optim.freeze, None):
        parameter.requires_grad_(False)
    with keeping_changes(model) if hooks else nullcontext():
        for hook in hooks.values():
            hook.on_start(trainer)
    if widened := widen_trainable(model):
        log.info("Widened %s trainable parameters to fp32", f"{widened:,}")


def announce(
    config: Config, splits: dict[str, Split], progress: Progress, model: ParallelModel
) -> None:
    """Log the plan. This also counts the epochs again, as the data may have changed."""
    epoch, batch = progress.position
    steps_in_epoch = len(splits["train"].epoch(config.seed, epoch))
    progress.epochs = epoch + min(batch / steps_in_epoch, 1) - progress.epochs_undone
    log_plan(splits, config.data, config.trainer, config.schedule.warmup_steps, steps_in_epoch)
    log.info("Model: %s, %s on %s", describe_weights(model.module), config.trainer.precision, model)
    model.flags.log_reach()
