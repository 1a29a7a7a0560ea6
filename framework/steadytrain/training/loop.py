"""The training loop. Every rank runs it, and all take the same branches."""

import logging
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch

from steadytrain._util.files import plain_assets
from steadytrain._util.signals import Stopped, StopSignals
from steadytrain._util.tensors import local_shard
from steadytrain.batching.loading import Position, RankBatch
from steadytrain.batching.plan import log_corpora
from steadytrain.batching.problems import UnreadableSamples
from steadytrain.distributed.cpu import release_freed_memory
from steadytrain.distributed.device import pick_device
from steadytrain.distributed.parallel_model import ParallelModel
from steadytrain.distributed.ranks import Ranks
from steadytrain.doctor.diagnosis import Diagnosis
from steadytrain.doctor.report import Report
from steadytrain.errors import (
    InputError,
    SteadytrainError,
    TrainingError,
    describe,
    is_out_of_memory,
)
from steadytrain.guard.step import Step
from steadytrain.guard.verdict import Action, Verdict
from steadytrain.recipe import Recipe
from steadytrain.report.metrics import finite
from steadytrain.report.recorder import Recorder
from steadytrain.store.model_state import FrozenHelpers, has_helpers
from steadytrain.store.run_folder import RunFolder
from steadytrain.training.best import (
    note_validation,
    review_best,
    steps_to_average,
    stop_still_holds,
)
from steadytrain.training.checkpointing import Checkpointer
from steadytrain.training.collapse import CollapseWatch
from steadytrain.training.evaluation import Evaluator
from steadytrain.training.exchange import Exchange
from steadytrain.training.failures import explained, out_of_memory
from steadytrain.training.hooks import Hooks
from steadytrain.training.outcome import Baseline
from steadytrain.training.setup import (
    announce,
    build_model,
    choose_trainable,
    load_data,
    loader_for,
)
from steadytrain.training.step import RecipeStepper
from steadytrain.training.warm_start import warm_start

log = logging.getLogger(__name__)


class News(NamedTuple):
    """What a rank reports of a step, beside the guard's verdict."""

    minutes: float
    signal: str | None
    stop_request: str | None
    unreadable: list[str]


class TrainingLoop:
    """One run. `_train` is the loop itself. Hooks get this object, as a `Trainer`."""

    def __init__(
        self, recipe: Recipe[Any], folder: RunFolder, ranks: Ranks, owns_process: bool = False
    ) -> None:
        """Read the data, build the model, and restore the newest checkpoint, if there is one.

        With `owns_process`, the loop may tune the process in ways that cannot be undone.
        """
        self.config = config = recipe.config
        self.recipe, self._folder, self._ranks = recipe, folder, ranks
        self._stop_request: str | None = None
        self._running: Step | None = None
        device = pick_device(config.trainer)

        # In a resumed run, `track` gives each part its stored state.
        self._checkpointer = checkpointer = Checkpointer(recipe, folder, ranks)
        self._progress = progress = checkpointer.progress
        self._hooks = checkpointer.track("hooks", Hooks(config.hooks))
        if self.step and not stop_still_holds(folder.checkpoints.config(self.step), config):
            progress.stopped = None

        self.splits = load_data(recipe, device, is_new_run=not self.step)
        train, valid = self.splits["train"], self.splits["valid"]
        self._loader = loader_for(config, device, ranks)
        progress.ranks_steps = not valid.is_trained_on

        self.model = checkpointer.track("model", build_model(recipe, train, device, owns_process))
        if has_helpers(self.model):
            checkpointer.track("helpers", FrozenHelpers(self.model, config.run.accept_data_change))
        self.warm_starts = [] if self.step else warm_start(recipe, self.model)
        choose_trainable(self, self._hooks)
        wrapped = ParallelModel(self.model, config.trainer, config.stability, device, ranks)
        self._stepper = RecipeStepper(recipe, wrapped, folder.incidents, train.dataset)
        self._guard = self._stepper.guard

        recorder = Recorder(folder, config.trainer.max_steps, ranks.is_main)
        self.recorder = checkpointer.track("recorder", recorder)
        unreadable = UnreadableSamples(len(train.indices), config.data.max_unreadable)
        self._unreadable = checkpointer.track("unreadable", unreadable)
        self._evaluator = Evaluator(recipe, wrapped, self._loader, self.splits, folder)
        self._baseline = checkpointer.track("baseline", Baseline(recipe, valid.fingerprint))
        self._collapse = checkpointer.track("collapse", CollapseWatch(recipe, train))
        checkpointer.track_stepper(self._stepper)
        recipe.assets |= plain_assets(recipe.assets)
        self._review_best()
        announce(config, self.splits, progress, wrapped)

    def run(self, signals: StopSignals) -> dict[str, Any]:
        """Train to the end, and return what summary.json holds."""
        progress, self._signals = self._progress, signals
        opening = f"Resuming after step {self.step} in" if self.step else "Run:"
        log.info("%s %s", opening, self.run_dir)
        try:
            self._dry_run()
            if not self.step:
                self._baseline.measure(self._evaluator, bool(self.warm_starts))
                self._checkpointer.save_start()
            batches = self._loader.for_training(self.splits["train"], progress.position)
            with (
                self.recorder.recording(progress.recorded_step, progress.share_done()),
                closing(batches),
            ):
                self._train(self._start_clock(batches))
            return self._finish()
        except Stopped as signal:
            self._checkpointer.end_write(on_all_ranks=True)
            if self.step:
                self._save(waits=True)
            opening = "Saved" if self.step else "At"
            log.info("%s step %d, and stopped on %s.", opening, self.step, signal)
            return self._write_summary("interrupted", stopped_on=str(signal))
        except (Exception, SystemExit) as error:
            if (cause := self._fail(error)) is not error:
                raise cause from None
            raise
        finally:
            self._checkpointer.end_write()  # the folder is locked only until this returns

    def _train(self, batches: "Iterator[RankBatch] | Exchange") -> None:
        progress, stepper = self._progress, self._stepper
        if progress.unreported:  # a row of metrics whose validation the last launch did not finish
            self._report_and_save()

        while not progress.is_over():
            with self.recorder.timing("waiting"):
                batch = next(batches)
            if self._collapse.is_rescued:
                batch = self._collapse.eased(batch)
            lr_factor = progress.next_lr_factor(batch.epochs) * stepper.rescues.lr_factor

            # The guard runs forward and backward, judges the step, and updates the weights.
            with self._advancing(batch), self.recorder.timing("stepping"):
                step = stepper.prepare(
                    batch.micro_batches, self.step, lr_factor, batch.total_weight
                )
                self._running = step
                verdict = self._guard.run_step(step)
                if verdict.updated:
                    stepper.ema.update()

            news = self._note_step(verdict)  # signals and requests to stop, from every rank
            if verdict.action is Action.ROLL_BACK:
                self._roll_back(verdict)
                continue

            # Log, validate, save and stop, when each is due.
            failure = verdict.error() if verdict.action is Action.STOP else self._find_failure(news)
            progress.unreported = self._row_of_metrics(verdict, step, lr_factor)
            if self._collapse.applies and not failure:
                self._check_for_collapse()
            self._report_and_save(failure)
            if failure:
                raise failure
            if news.signal and not progress.is_over():
                raise Stopped(news.signal)

    # What a hook may use

    @property
    def step(self) -> int:
        return self._progress.step

    @property
    def run_dir(self) -> Path:
        return self._folder.path

    @property
    def rank(self) -> int:
        return self._ranks.rank

    @property
    def counts(self) -> dict[str, int]:
        return self._guard.counts

    def stop(self, reason: str = "") -> None:
        self._stop_request = str(reason) or "a hook asked for it"

    # Before the first step

    def examine_first_step(self) -> Report:
        """The doctor's report on the first readable batch, for `steadytrain check --model`."""
        with closing(self._loader.for_training(self.splits["train"], Position())) as batches:
            batch = next(each for each in batches if each.micro_batches or each.epochs >= 1)
        if not batch.micro_batches:
            raise InputError(f"No training sample can be read. The last: {batch.unreadable[-1]}")
        step = self._stepper.prepare(batch.micro_batches, 1)
        case = step.loss.case(step, self.model, self.config.trainer.chosen_precision)
        case.loss_scale, budget = self._guard.loss_scale, self.config.doctor.max_replays
        while (report := Diagnosis(case, budget).report()).cause == "loss_scale_overflow":
            case.loss_scale = max(case.loss_scale / 8, 1.0)  # as training would lower it
        return report

    def _dry_run(self) -> None:
        """Try the largest batches and a preview, so that memory runs out now, if ever."""
        with self._ranks.together():
            largest = list(
                self._loader.largest(self.splits["train"], self._progress.position.epoch)
            )
        # The optimizer makes its state, two tensors a parameter at most, at its first update.
        trained = [p for p in self.model.parameters() if p.requires_grad]
        copies = 0 if self._stepper.optimizers.state_dict() else 2
        reserved = [torch.empty_like(local_shard(parameter)) for parameter in trained * copies]
        # A step needs the most memory once nothing is frozen any more.
        number = max(self.step, self.config.optim.freeze_steps or 0) + 2
        while largest:
            self._running = self._stepper.prepare(largest.pop(0).micro_batches, number)
            self._guard.dry_run(self._running)
        self._running = None
        del reserved
        self._evaluator.try_preview()

    def _start_clock(self, batches: Iterator[RankBatch]) -> "Iterator[RankBatch] | Exchange":
        self._started = time.monotonic() - 60 * self._progress.minutes
        self._first_step, self._unread = self.step + 1, list[str]()
        has_others = self._ranks.size > 1
        self._exchange = Exchange(self._ranks, batches, self._own_news) if has_others else None
        return self._exchange or batches

    # After each step

    @contextmanager
    def _advancing(self, batch: RankBatch) -> Iterator[None]:
        self._unread = batch.unreadable
        with self._progress.advancing(batch):
            yield
        self._running = None

    def _own_news(self) -> News:
        minutes = (time.monotonic() - self._started) / 60
        return News(minutes, self._signals.received, self._stop_request, self._unread)

    def _note_step(self, verdict: Verdict) -> News:
        """Pass the verdict to the recorder and the hooks. Return the news of all ranks, merged."""
        if self.step == self._first_step:  # start-up's encoders and checks needed more memory
            release_freed_memory()
        each = self._exchange.news(verdict.is_usual) if self._exchange else [self._own_news()]
        clocks, signals, requests, unreadable = zip(*each, strict=True)
        signal, request = (next(filter(None, values), None) for values in (signals, requests))
        self._progress.minutes = clocks[0]
        with self._ranks.holding():
            self.recorder.note_step(verdict, self._progress.share_done())
            for hook in self._hooks.values():
                hook.on_step(self, verdict)
        if signal or not verdict.is_usual:
            self._ranks.sync()  # so that a hook's failure comes before a rollback or a stop
        return News(clocks[0], signal, request, list(chain(*unreadable)))

    def _find_failure(self, news: News) -> SteadytrainError | None:
        """Note unreadable samples and requests to stop. Return an error if too many are
        unreadable."""
        if news.unreadable:
            for problem in self._unreadable.add(news.unreadable):
                self.recorder.event(self.step, "unreadable", reason=problem)
                self._guard.counters.count_unreadable(self.step, problem)
            if error := self._unreadable.take_error():
                return error
        self._note_stop_request(news.stop_request)
        return None

    def _note_stop_request(self, exchanged: str | None = None) -> None:
        """Ranks act only on a request that they have exchanged. One process need not wait."""
        request = exchanged if self._exchange else self._stop_request
        self._progress.stopped = self._progress.stopped or request

    def _row_of_metrics(
        self, verdict: Verdict, step: Step, lr_factor: float
    ) -> dict[str, Any] | None:
        """Return the training metrics and whether to validate, or None if no report is due."""
        limits, progress, stops = self.config.trainer, self._progress, verdict.action is Action.STOP
        # A stop that is not the schedule's end writes no record, so that resuming leaves no trace.
        is_last = bool(progress.stopped) or progress.share_of_schedule() >= 1
        decodes = is_last or self.step % (limits.decode_every or limits.validate_every) == 0
        validates = not stops and (decodes or self.step % limits.validate_every == 0)
        if not (stops or validates or self.step % limits.log_every == 0):
            return None
        training = {**self.counts, "lr": lr_factor * self.config.optim.chosen_lr}
        training["epoch"] = progress.position.epoch
        if limits.precision == "fp16":
            training["loss_scale"] = self._guard.loss_scale
        metrics = self.recorder.take_metrics() | {"time/minutes": progress.minutes}
        metrics |= {f"train/{name}": value for name, value in training.items()}
        if verdict.updated:
            batch, at_start = step.micro_batches[0], self._baseline.max_logit
            metrics |= self._evaluator.headroom(batch, self.step, is_last, at_start)
        return {"metrics": metrics, "validates": validates, "decodes": decodes}

    def _report_and_save(self, failure: SteadytrainError | None = None) -> None:
        progress = self._progress
        if row := progress.unreported:
            metrics = row["metrics"] | (self._validate(row["decodes"]) if row["validates"] else {})
            preview = self._evaluator.preview if row["validates"] else None
            with self._ranks.holding():
                if not self._ranks.held_failure:
                    for hook in self._hooks.values():
                        hook.on_metrics(self, metrics)
                    self.recorder.write_metrics(self.step, metrics, preview)
                    progress.unreported = None
                    self._checkpointer.finish_write(waits=False)
            if not failure:
                self._note_stop_request()
        # Only a checkpoint that is due can be rolled back to, so a signal changes no run's course.
        if is_due := progress.is_due_for_checkpoint():
            self._guard.policy.note_checkpoint(self.step)
        if (ends := bool(failure) or progress.is_over()) or is_due:
            with self._ranks.together():  # a failure of the last write has to reach all ranks
                self._checkpointer.finish_write()
            self._save(prune=not failure, waits=ends)

    def _validate(self, decodes: bool) -> dict[str, float]:
        self._ranks.sync()
        progress, scores = self._progress, self._evaluator.score("valid", self.step, decodes)
        note_validation(progress, scores, self.recipe)
        if decodes:  # or there are no new scores
            self._baseline.note_validation(self._evaluator.scores["valid"])
        if (keeps := self.config.checkpoint.keep_previewed) is None:
            keeps = bool(self.recipe.frozen_base())
        if keeps and self._ranks.share(self._evaluator.preview is not None):
            progress.previewed = sorted({*progress.previewed, self.step})
        return scores.metrics

    def _save(self, waits: bool, prune: bool = True) -> None:
        self.recorder.sync()
        self._checkpointer.save(prune)
        if waits:
            self._checkpointer.finish_write()

    def _roll_back(self, verdict: Verdict) -> None:
        reason, lr = verdict.reason, None
        if verdict.is_rescue and verdict.blow_up:
            reason = verdict.blow_up.reason
            lr = self._stepper.rescues.lr * verdict.blow_up.lr_to_try / self._stepper.peak_lr
        elif verdict.skipped:
            reason = f"{self.config.stability.max_bad_steps} steps in a row were bad"
        if self._go_back(verdict.rollback_to or 0, reason, lr):
            self._report_and_save()

    def _go_back(self, target: int, reason: str, lr: float | None) -> bool:
        """With a new peak `lr`, it is a rescue. False if the checkpoint is damaged."""
        step, lr, is_eased = self.step, lr and float(f"{lr:.2g}"), self._collapse.is_rescued
        if not self._checkpointer.roll_back(target, counts_epochs=lr is None):
            return False
        self._collapse.is_rescued = is_eased
        if lr is not None:
            self._stepper.rescues.add(step, target, reason, lr)
        self._review_best()
        self._guard.counters.count_rollback(step, target, reason, lr)
        self.recorder.note_rollback(step, target, reason, lr, self._progress.recorded_step)
        return True

    def _check_for_collapse(self) -> None:
        """Name a model that ignores its input. Under `heal`, go back and try another rate."""
        watch, progress = self._collapse, self._progress
        if not watch.is_due(progress):
            return
        self._ranks.sync()
        if not watch.note(self._evaluator.measure(watch.losses)):
            return
        reason, lr = str(watch.reason), self.recipe.lr_after_collapse(self._stepper.rescues.lr)
        target = (watch.has_used_input and progress.best_step) or 0
        heals = self.config.stability.heal and self._guard.policy.can_roll_back(target)
        if heals and lr and not progress.is_over() and self._go_back(target, reason, lr):
            watch.is_rescued = True
        else:
            log.warning("Step %d: %s", self.step, watch.describe(self._stepper.rescues.lr))
            self.recorder.event(self.step, "collapsed", reason=reason, lr_to_try=float(f"{lr:.2g}"))

    def _review_best(self) -> None:
        progress, checkpoints = self._progress, self._folder.checkpoints
        if self._ranks.is_main:
            review_best(progress, self.config, checkpoints, self.splits["valid"].fingerprint)
        best = self._ranks.share([progress.best, progress.score_to_beat])
        progress.best, progress.score_to_beat = best

    # At the end

    def _finish(self) -> dict[str, Any]:
        config, progress, checkpoints = self.config, self._progress, self._folder.checkpoints
        if self.counts["skipped_steps"] >= self.step and not self.counts["rollbacks"]:
            raise _no_model(
                f"All {self.step} steps were skipped, so nothing was learnt. "
                f"{self._folder.events} gives the reason for each."
            )
        if progress.stopped:
            log.info("Stopped at step %d: %s", self.step, progress.stopped)
        log_corpora(self.splits["train"], config.data, progress.epochs, "done")
        best = steps_to_average(progress, config, checkpoints) if self._ranks.is_main else []
        if best := self._ranks.share(best):
            with_buffers = not config.checkpoint.average_best
            self._evaluator.use_weights(checkpoints.average(best), with_buffers)
        if self._evaluator.scored_step != self.step:
            self._evaluator.score("valid", self.step)
        self._baseline.note_validation(self._evaluator.scores["valid"])
        if self._baseline.has_no_finite_loss:
            raise _no_model(
                "No validation loss is finite. If 'steadytrain check' finds the data sound, the "
                "run diverged: start a new one with a lower optim.lr."
            )
        for name in self.splits:
            if name.startswith("test"):
                self._evaluator.score(name, self.step)
        self._checkpointer.save_final_weights()
        for hook in self._hooks.values():
            hook.on_end(self)
        return self._write_summary("finished", averaged_steps=best)

    def _fail(self, error: BaseException) -> BaseException:
        """Save the last good step if possible, and return the error to show. This never raises."""
        step = self._running
        error = self._ranks.held_failure or error  # what that left behind may be the cause
        cause = error
        if is_out_of_memory(error):
            unfinished = step.micro_batches[len(step.losses) :] if step else []
            cause = out_of_memory(error, self.config, batch=next(iter(unfinished), None))
        self.model.zero_grad()  # in case memory has run out
        try:
            self.recorder.sync()
            self._checkpointer.save_after(
                error, is_half_updated=bool(step and step.has_begun_update)
            )
        except Exception as failure:
            log.warning("Step %d could not be saved: %s", self.step, describe(failure))
        try:
            message = describe(explained(cause, self.config) or cause)
            self._write_summary("failed", error=self.config.without_secrets(message))
        except OSError as failure:
            log.warning("%s could not be written: %s", self._folder.summary, failure.strerror)
        return cause

    def _write_summary(self, status: str, **more: Any) -> dict[str, Any]:
        self._guard.counters.log_totals(self.step)
        progress, preview = self._progress, self._evaluator.preview
        scores = list(self._evaluator.scores.values()) if status == "finished" else []
        watch = self._guard.policy.blow_ups
        summary = {
            "status": status,
            "outcome": self._baseline.outcome(watch, bool(self._collapse.reason)),
            **self._baseline.for_summary(),
            "step": self.step,
            "minutes": progress.minutes,
            "epochs": progress.epochs,
            "metrics": finite({key: value for s in scores for key, value in s.metrics.items()}),
            "notes": {key: note for each in scores for key, note in each.notes.items()},
            "stopped": progress.stopped,
            **monitor_of(self.recipe),
            **self.counts,
            "healed": self._guard.cures,
            "rescues": self._stepper.rescues.listed,
            "blow_up": watch.standing and watch.standing.describe(),
            "collapse": self._collapse.describe(self._stepper.rescues.lr),
            "best_step": progress.best_step,
            "averaged_steps": [],
            "examples": scores[-1].examples if scores else [],
            "preview": preview and preview.relative_to(self.run_dir).as_posix(),
        } | more
        if self._ranks.is_main:
            self._folder.write_summary(summary)
        return summary


def monitor_of(recipe: Recipe[Any]) -> dict[str, Any]:
    """For summary.json, so that runs can be ranked without their recipe's code."""
    return {"monitor": f"valid/{recipe.monitor}", "higher_is_better": recipe.higher_is_better}


def _no_model(reason: str) -> TrainingError:
    error = TrainingError(reason)
    error.can_go_on = False
    return error
