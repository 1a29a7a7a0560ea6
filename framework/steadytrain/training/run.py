"""The parts of a run, put together, and what it stores. The loop drives them."""

import logging
from pathlib import Path
from typing import Any

import torch

from steadytrain.batching.loading import Loader
from steadytrain.batching.splits import load_splits
from steadytrain.distributed.device import pick_device
from steadytrain.distributed.parallel_model import ParallelModel
from steadytrain.distributed.ranks import Ranks
from steadytrain.guard.counters import Ledger
from steadytrain.guard.incidents import Clinic
from steadytrain.metrics.files import finite
from steadytrain.metrics.recorder import Recorder
from steadytrain.metrics.throughput import Throughput
from steadytrain.recipe import Recipe
from steadytrain.seeding import order_rng
from steadytrain.stability.weight_dtypes import describe_weights, widen_trainable
from steadytrain.storage import Weights, plain_assets, split_state
from steadytrain.store.run_folder import RunFolder
from steadytrain.store.training_state import TrainingState
from steadytrain.store.warm_start import warm_start
from steadytrain.training.best import review_best
from steadytrain.training.evaluation import Evaluator
from steadytrain.training.hooks import Hooks
from steadytrain.training.kernels import suit_kernels
from steadytrain.training.plan import log_plan
from steadytrain.training.progress import Progress
from steadytrain.training.recovery import Recovery
from steadytrain.training.step import Stepper

log = logging.getLogger(__name__)


class Run:
    """Building it reads the data and the newest checkpoint, and checks all that can be checked."""

    def __init__(self, recipe: Recipe[Any], folder: RunFolder, ranks: Ranks) -> None:
        self.config = config = recipe.config
        self.recipe, self.folder, self.ranks = recipe, folder, ranks
        device = pick_device(config.trainer)
        self._state = state = TrainingState(folder.checkpoints, ranks)
        self.progress = state.track("progress", Progress())
        self.hooks = state.track("hooks", Hooks(config.hooks))
        recipe.assets = state.assets or recipe.assets
        self.splits = load_splits(recipe, ["train", "valid", "test"])
        torch.manual_seed(config.seed)
        self.model = state.track("model", recipe.build_model().to(device))
        suit_kernels(self.model, self.splits["train"].dataset)
        self.warm_starts = [] if self.step else warm_start(recipe, self.model)
        for dataset in {
            id(split.dataset): split.dataset for split in self.splits.values()
        }.values():
            dataset.prepare(device)
        for hook in self.hooks:
            hook.on_start(self)
        if widened := widen_trainable(self.model):  # after the hooks, which may freeze or thaw
            log.info("Widened %s trainable parameters to fp32", f"{widened:,}")

        self._placement = placement = ParallelModel(self.model, config, device, ranks)
        self.stepper = Stepper(recipe, placement)
        for name, part in self.stepper.parts().items():
            state.track(name, part)
        recorder = Recorder(folder, config.trainer, self.progress, ranks.is_main)
        self.recorder = state.track("recorder", recorder)
        ledger = Ledger(config, len(self.splits["train"].indices), recorder.event)
        self.ledger = state.track("ledger", ledger)
        self.clinic = state.track("clinic", Clinic(recipe, placement, folder.path))
        recovery = Recovery(config.stability, state, self.progress, self.ledger)
        self.recovery = state.track("recovery", recovery)
        accumulate, workers = config.trainer.accumulate, config.data.workers
        self.loader = Loader(config.seed, accumulate, workers, device, ranks.rank, ranks.size)
        weights = self.stepper.ema.average
        self.evaluate = Evaluator(recipe, placement, weights, self.loader, self.splits, folder)
        self.pace = Throughput()
        self._averaged: list[int] = []
        split_state(state.state_dict())  # what cannot be stored should fail now
        recipe.assets |= plain_assets(recipe.assets)
        epoch, batch = self.progress.position
        steps_in_epoch = len(self.splits["train"].batches(order_rng(config.seed, epoch)))
        self.progress.epochs = epoch + min(batch / steps_in_epoch, 1)
        self.review_best()
        self._announce(device, steps_in_epoch)

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def run_dir(self) -> Path:
        return self.folder.path

    @property
    def rank(self) -> int:
        return self.ranks.rank

    @property
    def saved_step(self) -> int:
        return self._state.saved_step or 0

    def review_best(self) -> None:
        progress = self.progress
        if self.ranks.is_main:
            review_best(progress, self.splits["valid"], self.config, self.folder.checkpoints)
        progress.best = self.ranks.share(progress.best)

    def save_checkpoint(self, prune: bool) -> None:
        self.recorder.sync()
        self._state.save(self.step, self._weights())
        if not self.ranks.is_main:
            return
        self.folder.checkpoints.link(self.progress.best_step)
        if prune:
            good_step = self.recovery.good_step
            protected = [*self.progress.best_steps, good_step]
            protected += self.folder.checkpoints.best_steps_at(good_step)
            self.folder.checkpoints.prune(self.config.checkpoint.keep, protected)
        if self.clinic.healed:  # no sooner, or a resumed run would have a cure too early
            self.folder.write_config(self.config)

    def save_damaged_checkpoint(self) -> None:
        """Under a name that no launch resumes from."""
        self._state.save(self.step, self._weights(), is_damaged=True)

    def average_best(self) -> None:
        """If the config asks for it, the final weights become the mean of the best checkpoints."""
        checkpoints, count = self.folder.checkpoints, self.config.checkpoint.average_best or 0
        best = sorted(self.progress.best_steps[:count]) if self.ranks.is_main else []
        if steps := self.ranks.share([step for step in best if checkpoints.is_intact(step)]):
            log.info("Averaging the checkpoints of steps %s", ", ".join(map(str, steps)))
            if len(steps) < count:
                log.warning("Those are fewer than %d. Lower trainer.validate_every.", count)
            mean, device = checkpoints.average(steps), self._placement.device
            self.evaluate.weights = {name: tensor.to(device) for name, tensor in mean.items()}
            self.evaluate.scores.clear()
            self._averaged = steps

    def save_weights(self) -> None:
        weights = self._weights()
        if self.ranks.is_main:
            weights.save(self.run_dir)
            self.folder.checkpoints.link(self.progress.best_step)

    def write_summary(self, status: str, error: str | None = None) -> dict[str, Any]:
        self.ledger.log_totals(self.step)
        scores = list(self.evaluate.scores.values()) if status == "finished" else []
        preview = self.evaluate.preview
        summary = {
            "status": status,
            "step": self.step,
            "minutes": self.progress.minutes,
            "epochs": self.progress.epochs,
            "metrics": finite({key: value for s in scores for key, value in s.metrics.items()}),
            **self.ledger.counts,
            "healed": self.clinic.healed,
            "best_step": self.progress.best_step,
            "averaged_steps": self._averaged,
            "examples": scores[-1].examples if scores else [],
            "preview": preview and preview.relative_to(self.run_dir).as_posix(),
        } | ({"error": error} if error else {})
        if self.ranks.is_main:
            self.folder.write_summary(summary)
        return summary

    def _weights(self) -> Weights:
        with self._placement.gathered(self.evaluate.weights, shares_buffers=False) as model:
            return Weights(model.state_dict(), self.config.to_values(), self.recipe.assets)

    def _announce(self, device: torch.device, steps_in_epoch: int) -> None:
        trainer, size = self.config.trainer, self.ranks.size
        place = f"{size} {device.type} processes under {trainer.strategy}" if size > 1 else device
        log_plan(self.splits, self.config, steps_in_epoch)
        log.info("Model: %s, %s on %s", describe_weights(self.model), trainer.precision, place)
        self._placement.guards.log_reach()
        opening = f"Resuming after step {self.step} in" if self.step else "Run:"
        log.info("%s %s", opening, self.run_dir)
