"""The training loop. Every rank runs it, and all take the same branches."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

from torch import nn

from steadytrain._util.files import plain_assets
from steadytrain._util.seeding import seed_torch
from steadytrain._util.signals import Stopped, StopSignals
from steadytrain.batching.loading import Loader, Position, RankBatch
from steadytrain.batching.plan import log_corpora, log_plan
from steadytrain.batching.problems import UnreadableSamples
from steadytrain.batching.splits import load_splits, split_names
from steadytrain.distributed.cpu import release_freed_memory, tune_layers, tune_process
from steadytrain.distributed.device import pick_device
from steadytrain.distributed.parallel_model import ParallelModel
from steadytrain.distributed.ranks import Ranks
from steadytrain.doctor.replay.case import Case
from steadytrain.errors import InputError, SteadytrainError, TrainingError, describe
from steadytrain.guard.verdict import Action, Verdict
from steadytrain.optim.selection import freeze
from steadytrain.recipe import Recipe
from steadytrain.report.metrics import finite
from steadytrain.report.recorder import Recorder, Throughput
from steadytrain.stability.weight_dtypes import describe_weights, widen_trainable
from steadytrain.store.run_folder import RunFolder
from steadytrain.store.training_state import TrainingState
from steadytrain.store.weights import built_model, keeping_changes, refuse_other_base
from steadytrain.training.checkpointing import Checkpointer
from steadytrain.training.evaluation import Evaluator
from steadytrain.training.exchange import StepExchange
from steadytrain.training.failures import explained, free_memory_of
from steadytrain.training.hooks import Hooks
from steadytrain.training.outcome import Baseline, start_stride
from steadytrain.training.progress import Progress
from steadytrain.training.step import RecipeStepper, StepResult
from steadytrain.training.stopping import stop_if_stalled, stop_still_holds
from steadytrain.training.warm_start import inherit, warm_start

log = logging.getLogger(__name__)


class TrainingLoop:
    """Building it reads the data and the newest checkpoint, and checks all that can be checked."""

    def __init__(
        self, recipe: Recipe[Any], folder: RunFolder, ranks: Ranks, owns_process: bool = False
    ) -> None:
        """Only one that `owns_process` may tune it in ways that cannot be undone."""
        self.config = config = recipe.config
        self.recipe, self._folder, self._ranks = recipe, folder, ranks
        self._limits, self._device = config.trainer, pick_device(config.trainer)
        self._state = state = TrainingState(folder.checkpoints, ranks)
        self._progress = state.track("progress", Progress())
        self._hooks = state.track("hooks", Hooks(config.hooks))
        recipe.assets = state.assets or recipe.assets
        if state.base:
            refuse_other_base(state.base, recipe.frozen_base())
        self._stop_request: str | None = None
        if not self.step:
            inherit(recipe)
        elif not stop_still_holds(folder.checkpoints.config(self.step), config):
            self._progress.stopped = None
        self.splits = load_splits(recipe, split_names(config.data))
        train = self.splits["train"].dataset
        self._has_varying_shapes = train.sizes is not None or train.bucket_keys is not None
        for dataset in {id(s.dataset): s.dataset for s in self.splits.values()}.values():
            dataset.prepare(self._device)  # first, so that its encoders have the device's memory
        self.model = self._build_model(owns_process)
        self.warm_starts = [] if self.step else warm_start(recipe, self.model)
        if not config.optim.freeze_steps:
            freeze(self.model, config.optim.freeze)
        with keeping_changes(self.model) if config.hooks else nullcontext():
            self._hooks.on_start(self)
        if widened := widen_trainable(self.model):  # after the hooks, which may freeze or thaw
            log.info("Widened %s trainable parameters to fp32", f"{widened:,}")

        parallel = ParallelModel(self.model, self._limits, config.stability, self._device, ranks)
        self._stepper = stepper = RecipeStepper(recipe, parallel, folder.incidents, train)
        self._counters, self._rescues = stepper.guard.counters, stepper.update.rescues
        self.recorder = state.track(
            "recorder", Recorder(folder, self._limits.max_steps, ranks.is_main)
        )
        unreadable = UnreadableSamples(self.splits["train"], config.data.max_unreadable)
        self._unreadable = state.track("unreadable", unreadable)
        accumulate, workers = self._limits.accumulate, config.data.chosen_workers
        self._loader = Loader(
            config.seed, accumulate, workers, self._device, ranks.rank, ranks.size
        )
        average = stepper.update.ema.average
        self._evaluator = Evaluator(recipe, parallel, average, self._loader, self.splits, folder)
        baseline = Baseline(recipe, self.splits["valid"].fingerprint)
        self._baseline = state.track("baseline", baseline)
        self._checkpointer = Checkpointer(
            recipe, folder, state, self._progress, stepper, self._evaluator, self._hooks
        )
        self._throughput = Throughput()
        recipe.assets |= plain_assets(recipe.assets)
        self._checkpointer.review_best()
        self._announce(parallel)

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
        return dict(self._counters.counts)

    def stop(self, reason: str = "") -> None:
        self._stop_request = str(reason) or "a hook asked for it"

    def run(self, signals: StopSignals) -> dict[str, Any]:
        """Returns what summary.json holds."""
        progress = self._progress
        opening = f"Resuming after step {self.step} in" if self.step else "Run:"
        log.info("%s %s", opening, self.run_dir)
        try:
            self._dry_run()
            if not self.step:
                self._measure_start()
                self._checkpointer.save_start()
            batches = self._loader.for_training(self.splits["train"], progress.position)
            recording = self.recorder.recording(progress.recorded_step, self._share_done())
            with recording, closing(batches):
                self._train(batches, signals)
            return self._finish()
        except Stopped as signal:
            self._checkpointer.end_write(on_all_ranks=True)
            if self.step:
                self._save(prune=True)
            opening = "Saved" if self.step else "At"
            log.info("%s step %d, and stopped on %s.", opening, self.step, signal)
            return self._write_summary("interrupted", stopped_on=str(signal))
        except (Exception, SystemExit) as error:
            self._fail(error)
            raise
        finally:
            self._checkpointer.end_write()  # the folder is locked only until this returns

    def first_step(self) -> Case:
        """For the doctor to replay."""
        with closing(self._loader.for_training(self.splits["train"], Position())) as batches:
            readable = next(batch for batch in batches if batch.micro_batches or batch.epochs >= 1)
        if not readable.micro_batches:
            raise InputError(f"No training sample can be read. The last: {readable.unreadable[-1]}")
        return self._stepper.case(readable.micro_batches)

    def _train(self, batches: Iterator[RankBatch], signals: StopSignals) -> None:
        progress, limits = self._progress, self._limits
        started = time.monotonic() - 60 * progress.minutes
        unread: list[str] = []
        first_step = self.step + 1

        def status() -> list[Any]:
            return [(time.monotonic() - started) / 60, signals.received, unread, self._stop_request]

        self._exchange = exchange = StepExchange(self._ranks, status)
        if progress.unreported:  # the last launch ended in this step's validation
            self._report_and_save()
        while not progress.is_over(limits):
            with self._throughput.timing("waiting"):
                batch, weights = exchange.next_batch(batches, self.step + 1 == limits.max_steps)
            unread = batch.unreadable
            lr_factor = progress.next_lr_factor(limits, self.config.schedule, batch.epochs)
            lr_factor *= self._rescues.lr_factor
            self._evaluator.forget_scores()
            with (
                self._throughput.timing("stepping"),
                progress.advancing(batch),
                exchange.held_failure_first(),
            ):
                arguments = batch.micro_batches, self.step, lr_factor, weights, exchange.gather
                verdict = self._stepper.step(*arguments)
            self._throughput.add(verdict.samples)
            if self.step == first_step:  # start-up's encoders and checks needed more than a step
                release_freed_memory()

            statuses = exchange.statuses(verdict.is_usual)
            clocks, received, unreadable, stop_requests = zip(*statuses, strict=True)
            progress.minutes, signal = clocks[0], next(filter(None, received), None)
            result = StepResult.of(verdict)
            self.recorder.note_step(verdict, result.metrics)
            with exchange.holding():
                self._hooks.on_step(self, result)
                self.recorder.show_progress(
                    self.step, self._share_done(), result.metrics.get("loss")
                )
                self._state.writer.check()
            if signal or not verdict.is_usual:
                exchange.settle()

            if verdict.action is Action.ROLL_BACK:
                self._roll_back(verdict)
                continue
            stops = verdict.action is Action.STOP
            failure = verdict.error() if stops else self._note_unreadable(unreadable)
            if not failure:
                self._note_stop_requests(stop_requests)
            progress.unreported = self._row(batch, verdict, lr_factor)
            self._report_and_save(failure)
            if failure:
                raise failure
            if signal and not progress.is_over(limits):
                raise Stopped(signal)

    def _note_stop_requests(self, exchanged: Sequence[str | None] = ()) -> None:
        """Ranks act only on requests that they have exchanged. A lone one need not wait."""
        requests = [self._stop_request] if self._ranks.size == 1 else exchanged
        self._progress.stopped = self._progress.stopped or next(filter(None, requests), None)

    def _row(self, batch: RankBatch, verdict: Verdict, lr_factor: float) -> dict[str, Any] | None:
        """The training metrics and whether to validate, if this step is one to report."""
        limits, progress, stops = self._limits, self._progress, verdict.action is Action.STOP
        # A stop that is not the schedule's end writes no record, so that resuming leaves no trace.
        is_last = bool(progress.stopped) or progress.share_of_schedule(limits) >= 1
        decodes = is_last or self.step % (limits.decode_every or limits.validate_every) == 0
        validates = not stops and (decodes or self.step % limits.validate_every == 0)
        if not (stops or validates or self.step % limits.log_every == 0):
            return None
        training = self.recorder.take_means() | self.counts
        training |= {
            "lr": lr_factor * self.config.optim.chosen_lr,
            "epoch": progress.position.epoch,
        }
        if limits.precision == "fp16":
            training["loss_scale"] = self._stepper.guard.loss_scale
        metrics = {f"train/{name}": value for name, value in training.items()}
        metrics |= {"time/minutes": progress.minutes, **self._throughput.take_metrics()}
        if verdict.updated:
            at_start = self._baseline.max_logit
            metrics |= self._evaluator.headroom(
                batch.micro_batches[0], self.step, is_last, at_start
            )
        return {"metrics": metrics, "validates": validates, "decodes": decodes}

    def _report_and_save(self, failure: SteadytrainError | None = None) -> None:
        """Whichever of these is due."""
        progress, exchange = self._progress, self._exchange
        if row := progress.unreported:
            metrics, preview = dict(row["metrics"]), None
            if row["validates"]:
                exchange.settle()
                metrics |= self._evaluator.score("valid", self.step, row.get("decodes", True))
                self._checkpointer.note_validation(metrics)
                if row.get("decodes", True):  # or there are no new scores
                    self._baseline.note_validation(self._evaluator.scores["valid"])
                stop_if_stalled(progress, metrics, self.recipe)
                preview = self._evaluator.preview
            with exchange.holding():
                if not exchange.has_failed:
                    self._hooks.on_metrics(self, metrics)
                    self.recorder.write_metrics(self.step, metrics, preview)
                    progress.unreported = None
            if not failure:
                self._note_stop_requests()
        ends = bool(failure) or progress.is_over(self._limits)
        if self._checkpointer.plan_checkpoint() or ends:
            with exchange.holding():
                self._state.writer.finish()  # so that a failure of the last write reaches all ranks
            exchange.settle()
            self._save(prune=not failure, waits=ends)

    def _roll_back(self, verdict: Verdict) -> None:
        reason = verdict.reason
        if verdict.is_rescue and verdict.blow_up:
            reason = verdict.blow_up.reason
        elif verdict.skipped:
            reason = f"{self.config.stability.max_bad_steps} steps in a row were bad"
        self._checkpointer.roll_back(verdict, reason)
        facts = verdict.step, self.step, reason, self._rescues.lr if verdict.is_rescue else None
        self._counters.count_rollback(*facts)
        self.recorder.note_rollback(*facts, self._progress.recorded_step)
        self._report_and_save()

    def _note_unreadable(self, by_rank: tuple[list[str], ...]) -> SteadytrainError | None:
        """The reason to stop, if too many samples have turned out unreadable."""
        for problem in self._unreadable.add(by_rank):
            self.recorder.event(self.step, "unreadable", reason=problem)
            self._counters.count_unreadable(self.step, problem)
        return self._unreadable.take_error()

    def _finish(self) -> dict[str, Any]:
        if self.counts["skipped_steps"] >= self.step and not self.counts["rollbacks"]:
            raise _no_model(
                f"All {self.step} steps were skipped, so nothing was learnt. "
                f"{self._folder.events} gives the reason for each."
            )
        if self._progress.stopped:
            log.info("Stopped at step %d: %s", self.step, self._progress.stopped)
        log_corpora(self.splits["train"], self.config.data, self._progress.epochs, "done")
        self._checkpointer.average_best()
        self._evaluator.latest("valid", self.step)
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
        self._hooks.on_end(self)
        return self._write_summary("finished")

    def _fail(self, error: BaseException) -> None:
        """It raises nothing more, so that the user sees `error`."""
        free_memory_of(error, self.model)
        try:
            self.recorder.sync()
            self._checkpointer.save_after(error)
        except Exception as failure:
            log.warning("Step %d could not be saved: %s", self.step, describe(failure))
        try:
            message = describe(explained(error, self.config) or error)
            self._write_summary("failed", error=self.config.without_secrets(message))
        except OSError as failure:
            log.warning("%s could not be written: %s", self._folder.summary, failure.strerror)

    def _save(self, prune: bool, waits: bool = True) -> None:
        self.recorder.sync()
        self._checkpointer.save(prune)
        if waits:
            self._state.writer.finish()

    def _write_summary(self, status: str, **cause: str) -> dict[str, Any]:
        self._counters.log_totals(self.step)
        progress, preview = self._progress, self._evaluator.preview
        scores = list(self._evaluator.scores.values()) if status == "finished" else []
        watch = self._stepper.guard.policy.blow_ups
        summary = {
            "status": status,
            "outcome": self._baseline.outcome(watch),
            **self._baseline.for_summary(),
            "step": self.step,
            "minutes": progress.minutes,
            "epochs": progress.epochs,
            "metrics": finite({key: value for s in scores for key, value in s.metrics.items()}),
            "notes": {key: note for each in scores for key, note in each.notes.items()},
            "stopped": progress.stopped,
            **monitor_of(self.recipe),
            **self.counts,
            "healed": self._stepper.guard.cures,
            "rescues": self._rescues.listed,
            "blow_up": watch.standing and watch.standing.describe(),
            "best_step": self._checkpointer.best_step,
            "averaged_steps": self._checkpointer.averaged_steps,
            "examples": scores[-1].examples if scores else [],
            "preview": preview and preview.relative_to(self.run_dir).as_posix(),
        } | cause
        if self._ranks.is_main:
            self._folder.write_summary(summary)
        return summary

    def _build_model(self, owns_process: bool) -> nn.Module:
        tuning = self._limits.chosen_precision, self._has_varying_shapes
        if owns_process:
            tune_process(*tuning)
        seed_torch(self.config.seed, self._device)
        model = self._state.track("model", built_model(self.recipe).to(self._device))
        if self._device.type == "cpu":
            tune_layers(model, *tuning)
        return model

    def _dry_run(self) -> None:
        """On the largest batches and a preview, so that memory runs out now, if ever."""
        with self._ranks.together():
            largest = list(
                self._loader.largest(self.splits["train"], self._progress.position.epoch)
            )
        while largest:
            self._stepper.dry_run(largest.pop(0).micro_batches)
        self._evaluator.try_preview()

    def _measure_start(self) -> None:
        is_pretrained = bool(self.warm_starts or self.recipe.frozen_base())
        stride = start_stride(len(self.splits["valid"].indices), is_pretrained)
        metrics, name = self._evaluator.score_start(stride), f"valid/{self.recipe.monitor}"
        self._baseline.note_start(metrics, stride, self._evaluator.first_logit())
        if name in self._baseline.before:
            log.info("Before training, %s is %.4g", name, metrics[name])

    def _share_done(self) -> float:
        return self._progress.share_of_first_limit(self._limits)

    def _announce(self, parallel: ParallelModel) -> None:
        config, limits, (epoch, batch) = self.config, self._limits, self._progress.position
        steps_in_epoch = len(self.splits["train"].epoch(config.seed, epoch))
        read = epoch + min(batch / steps_in_epoch, 1)
        self._progress.epochs = read - self._progress.epochs_undone
        log_plan(self.splits, config.data, limits, config.schedule.warmup_steps, steps_in_epoch)
        log.info("Model: %s, %s on %s", describe_weights(self.model), limits.precision, parallel)
        parallel.flags.log_reach()


def monitor_of(recipe: Recipe[Any]) -> dict[str, Any]:
    """For summary.json, so that runs can be ranked without their recipe's code."""
    return {"monitor": f"valid/{recipe.monitor}", "higher_is_better": recipe.higher_is_better}


def _no_model(reason: str) -> TrainingError:
    error = TrainingError(reason)
    error.can_go_on = False
    return error
