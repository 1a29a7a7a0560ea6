"""When a run saves, what it keeps, and how it returns to a checkpoint."""

import logging
from copy import deepcopy
from dataclasses import replace
from typing import Any

from torch import Tensor

from steadytrain._util.files import split_state
from steadytrain._util.tensors import is_sharded, unsharded
from steadytrain.config.changes import changes
from steadytrain.distributed.ranks import is_on_all_ranks
from steadytrain.errors import describe
from steadytrain.guard.verdict import Verdict
from steadytrain.recipe import Recipe
from steadytrain.store.run_folder import RunFolder
from steadytrain.store.training_state import Copy, TrainingState
from steadytrain.store.weights import Weights
from steadytrain.training.evaluation import Evaluator
from steadytrain.training.hooks import Hooks
from steadytrain.training.progress import Progress
from steadytrain.training.step import RecipeStepper

log = logging.getLogger(__name__)

_PICK_HELD_OUT = ("data.train", "data.root", "data.valid_share", "data.split_seed", "data.hold_out")
# What has happened is not undone with the weights. The guard restores part of its own state.
_SURVIVES_ROLLBACK = ("guard", "recorder", "unreadable", "rescues")


class Checkpointer:
    """Every rank calls it, and the main one writes."""

    def __init__(
        self,
        recipe: Recipe[Any],
        folder: RunFolder,
        state: TrainingState,
        progress: Progress,
        stepper: RecipeStepper,
        evaluator: Evaluator,
        hooks: Hooks,
    ) -> None:
        self._recipe, self._config = recipe, recipe.config
        self._base = recipe.frozen_base()
        self._folder, self._checkpoints = folder, folder.checkpoints
        self._state, self._ranks, self._progress = state, state.ranks, progress
        self._evaluator, self._hooks = evaluator, hooks
        self._update, self._policy = stepper.update, stepper.guard.policy
        state.track("optimizer", self._update.optimizers)
        state.track("optimizer_shared", self._update.optimizers.shared_state)
        state.track("ema", self._update.ema)
        self._rescues = state.track("rescues", self._update.rescues)
        self._guard = state.track("guard", stepper.guard)
        self._policy.allow_rollbacks(state)
        split_state(state.state_dict())  # what cannot be stored should fail now
        self.averaged_steps: list[int] = []

    @property
    def best_step(self) -> int | None:
        """A score on training data cannot show overfitting, so it makes no step the best."""
        return None if self._evaluator.splits["valid"].is_trained_on else self._progress.best_step

    def note_validation(self, metrics: dict[str, float]) -> None:
        config, progress, recipe = self._config, self._progress, self._recipe
        is_asked_for = config.checkpoint.average_best or config.trainer.early_stopping.patience
        if is_asked_for or not self._evaluator.splits["valid"].is_trained_on:
            progress.note_validation(metrics, recipe)
        if (keeps := config.checkpoint.keep_previewed) is None:
            keeps = bool(self._base)
        if keeps and self._ranks.share(self._evaluator.preview is not None):
            progress.previewed = sorted({*progress.previewed, progress.step})

    def plan_checkpoint(self) -> bool:
        """Whether this step is due for one. Only those can become the target of a rollback."""
        step, kept = self._progress.step, [*self._progress.best_steps, *self._progress.previewed]
        is_due = step % self._config.checkpoint.every_steps == 0 or step in kept
        if is_due:
            self._policy.note_checkpoint(step)
        return is_due

    def save(self, prune: bool) -> None:
        """In the background, so all that follows the write is decided now."""
        progress, best_step = self._progress, self.best_step
        step, kept = progress.step, [*progress.best_steps, *progress.previewed]
        targets = self._policy.steps_to_keep
        # No sooner than the checkpoint, or a resumed run would have a cure too early.
        healed = self._config.model_copy(deep=True) if self._guard.cures else None

        def tidy() -> None:
            self._checkpoints.link(best_step)
            if prune:
                best_then = (best for t in targets for best in self._checkpoints.best_steps_at(t))
                protected = [*kept, *targets, *best_then]
                self._checkpoints.prune(self._config.checkpoint.keep, protected)
            if healed:
                self._folder.write_config(healed)

        self._state.save(step, self._weights, tidy)

    def save_start(self) -> None:
        """Under `heal`, so that a blow-up can be undone before there is any other checkpoint."""
        if self._ranks.is_main:
            self._checkpoints.remove_start()  # that of a launch which left no checkpoint
        if self._config.stability.heal and self._config.stability.max_rollbacks:
            self._state.save(0, self._weights)

    def end_write(self, on_all_ranks: bool = False) -> None:
        """For a run that is ending anyway. A failed write is logged, and can be made again."""
        state = self._state
        try:
            state.writer.finish()
        except Exception as failure:
            log.warning("The last checkpoint could not be written: %s", describe(failure))
        if on_all_ranks and self._is_sharded():  # they have to agree on whether to gather
            state.saved_step = self._ranks.share(state.saved_step)

    def save_after(self, error: BaseException) -> None:
        """The last good step, if it can be had."""
        self.end_write(is_on_all_ranks(error))
        step, writer, trained = self._progress.step, self._state.writer, self._trained()
        if step == (self._state.saved_step or 0) and not self._update.is_half_done:
            return
        if self._is_sharded():
            if not is_on_all_ranks(error):
                log.warning("Step %d cannot be saved, because other ranks hold parts of it.", step)
                return
        elif not self._ranks.is_main:
            return
        self._hooks.drop_unstorable()
        if self._update.is_half_done or not all(unsharded(p).isfinite().all() for p in trained):
            self._state.save(step, self._weights, is_damaged=True)
            writer.finish()
            log.warning(
                "The weights are half updated or not finite, so they are saved as "
                "checkpoints/damaged-step-%08d. Resuming goes on after step %d.",
                *(step, self._state.saved_step or 0),
            )
        else:
            self.save(prune=False)
            writer.finish()
            log.info("Saved step %d.", step)

    def save_final_weights(self) -> None:
        with self._state.copying() as copy:
            weights = self._weights(copy)
        if self._ranks.is_main:
            weights.save(self._folder.path)
            self._checkpoints.link(self.best_step)
            self._checkpoints.remove_start()

    def roll_back(self, verdict: Verdict, reason: str) -> None:
        """The data and the clock go on from where they are."""
        progress, target = self._progress, verdict.rollback_to
        assert target is not None
        spent = replace(progress)
        self._guard.note_rollback(self._state.rewind(target, _SURVIVES_ROLLBACK)["guard"])
        progress.go_on_from(spent, counts_epochs=not verdict.is_rescue)
        if verdict.is_rescue and verdict.lr_to_try:
            lr = self._rescues.lr * verdict.lr_to_try / self._update.peak_lr
            self._rescues.add(verdict.step, target, reason, float(f"{lr:.2g}"))
        self.review_best()

    def review_best(self) -> None:
        """After a resume or a rollback. Scores compete only if they measure the same thing."""
        progress, fingerprint = self._progress, self._evaluator.splits["valid"].fingerprint
        if self._ranks.is_main:
            progress.best = [e for e in progress.best if self._checkpoints.path(e[1]).is_dir()]
            if progress.best and (reason := self._why_scores_differ(fingerprint)):
                log.warning("Earlier scores no longer compete for best, because %s.", reason)
                progress.best, progress.score_to_beat = [], None
            progress.best_data = fingerprint
        best = self._ranks.share([progress.best, progress.score_to_beat])
        progress.best, progress.score_to_beat = best

    def average_best(self) -> None:
        """If the config asks for it, the final weights become the mean of the best checkpoints."""
        count = self._config.checkpoint.average_best or 0
        if not count and self._config.trainer.early_stopping.patience:
            count = int(self._progress.best_step != self._progress.step)
        best = sorted(self._progress.best_steps[:count]) if self._ranks.is_main else []
        if steps := self._ranks.share([s for s in best if self._checkpoints.is_intact(s)]):
            action = "Averaging the checkpoints of steps" if count > 1 else "Using the best step,"
            log.info("%s %s", action, ", ".join(map(str, steps)))
            if len(steps) < count:
                log.warning("Those are fewer than %d. Lower trainer.validate_every.", count)
            self._evaluator.use_weights(tensors := self._checkpoints.average(steps))
            if not self._config.checkpoint.average_best:
                self._evaluator.use_buffers(tensors)
            self.averaged_steps = steps

    def _trained(self) -> list[Tensor]:
        return [p.detach() for group in self._update.param_groups for p in group["params"]]

    def _is_sharded(self) -> bool:
        return any(map(is_sharded, self._trained()))

    def _why_scores_differ(self, fingerprint: str) -> str:
        config, progress = self._config, self._progress
        keys, reason = [*config.changes_scores, "trainer.decode_samples"], ""
        if not (progress.best_data and fingerprint):
            keys += ["data.valid", *(() if config.data.valid else _PICK_HELD_OUT)]
        elif progress.best_data != fingerprint:
            reason = "the validation data has changed"
        return changes(self._checkpoints.config(progress.step), config, keys) or reason

    def _weights(self, copy: Copy) -> Weights:
        tensors = self._evaluator.inference_weights(copy)
        return Weights(tensors, self._config.to_values(), deepcopy(self._recipe.assets), self._base)
