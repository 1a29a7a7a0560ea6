"""The training loop. Every rank runs it, and all take the same branches."""

import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from steadytrain.batching.dataset import Batch
from steadytrain.batching.loading import RankBatch
from steadytrain.errors import SteadytrainError, TrainingError
from steadytrain.signals import Stopped, StopSignals
from steadytrain.training import ending
from steadytrain.training.recovery import RolledBack
from steadytrain.training.run import Run
from steadytrain.training.step import StepResult


def train_to_end(run: Run, signals: StopSignals) -> dict[str, Any]:
    """Returns what summary.json holds."""
    try:
        _dry_run(run)
        loads = run.loader.for_training(run.splits["train"], run.progress.position)
        with run.recorder, closing(loads):
            _take_steps(run, loads, signals)
        return _finish(run)
    except Stopped as signal:
        return ending.stop(run, signal)
    except (Exception, SystemExit) as error:
        ending.fail(run, error)
        raise


def _dry_run(run: Run) -> None:
    """So that memory runs out now, if ever."""
    with run.ranks.together():
        largest = list(run.loader.largest(run.splits["train"], run.progress.position.epoch))
    while largest:
        run.stepper.rehearse(largest.pop(0).micro_batches)


def _take_steps(run: Run, loads: Iterator[RankBatch], signals: StopSignals) -> None:
    limits, progress = run.config.trainer, run.progress
    started = time.monotonic() - 60 * progress.minutes
    if progress.unreported:  # the last launch ended in this step's validation
        _report_and_save(run)
    while not progress.is_over(limits):
        with run.pace.timing("waiting"), run.ranks.together():
            load = next(loads)
        rate = progress.next_rate(limits, run.config.schedule, load.epochs)
        run.stepper.optimizers.scale_rates(rate)
        with run.pace.timing("stepping"):
            result, cure = _advance(run, load)
        run.pace.samples += result.samples

        mine = [(time.monotonic() - started) / 60, signals.received, load.unreadable]
        clocks, received, unreadable = zip(*run.ranks.gather(mine), strict=True)
        progress.minutes, signal = clocks[0], next(filter(None, received), None)
        run.ledger.enter(progress.step, result)
        with run.ranks.together():
            for hook in run.hooks:
                hook.on_step(run, result)
            run.recorder.advance(result.metrics.get("loss"))

        failure: SteadytrainError | None
        try:
            failure = run.recovery.judge(result, cure)
        except RolledBack:
            run.review_best()
            run.recorder.rewind()
            _report_and_save(run)
            continue
        failure = failure or run.ledger.enter_unreadable(progress.step, unreadable)
        progress.unreported = _row(run, load, result, rate, isinstance(failure, TrainingError))
        _report_and_save(run, failure)
        if failure:
            raise failure
        if signal and not progress.is_over(limits):
            raise Stopped(signal)


def _advance(run: Run, load: RankBatch) -> tuple[StepResult, list[str]]:
    """A step that raises has not been taken."""
    progress = run.progress
    before = progress.step, progress.position, progress.epochs
    progress.step, progress.position, progress.epochs = run.step + 1, load.following, load.epochs
    run.evaluate.scores.clear()
    try:
        return _take_step(run, load.micro_batches)
    except BaseException:
        progress.step, progress.position, progress.epochs = before
        raise


def _take_step(run: Run, micro_batches: list[Batch]) -> tuple[StepResult, list[str]]:
    """Also the cure, if the step was bad and the doctor has proven one that is not applied."""
    result = run.stepper(micro_batches, run.step)
    if result.was_finite:
        return result, []
    cure = run.clinic.attend(run.step, micro_batches, run.stepper.loss_scale.value)
    if not (cure and run.config.stability.heal):
        return result, cure
    run.clinic.heal(run.step, cure)
    run.recorder.event(run.step, "healed", cure=cure)
    return run.stepper(micro_batches, run.step), []


def _row(
    run: Run, load: RankBatch, result: StepResult, rate: float, failed: bool
) -> dict[str, Any] | None:
    """The training metrics and whether to validate, if this step is one to report."""
    limits, progress = run.config.trainer, run.progress
    # A stop that is not the schedule's end writes no record, so that going on leaves no trace.
    is_last = progress.share_of_schedule(limits) >= 1
    validates = not failed and (is_last or progress.step % limits.validate_every == 0)
    if not (failed or validates or progress.step % limits.log_every == 0):
        return None
    training = run.ledger.take_metrics()
    training |= {"lr": rate * run.config.optim.lr, "epoch": progress.position.epoch}
    if limits.precision == "fp16":
        training["loss_scale"] = run.stepper.loss_scale.value
    metrics = {f"train/{name}": value for name, value in training.items()}
    metrics |= {"time/minutes": progress.minutes, **run.pace.take_metrics()}
    if result.updated:
        metrics |= run.clinic.watch(progress.step, load.micro_batches[0], is_last)
    return {"metrics": metrics, "validates": validates}


def _report_and_save(run: Run, failure: SteadytrainError | None = None) -> None:
    """Whichever of these is due."""
    progress = run.progress
    if row := progress.unreported:
        metrics = dict(row["metrics"])
        if row["validates"]:
            metrics |= run.evaluate("valid", progress.step)
            progress.note_validation(metrics, run.recipe)
        with run.ranks.together():
            for hook in run.hooks:
                hook.on_metrics(run, metrics)
            run.recorder.metrics(metrics, run.evaluate.preview if row["validates"] else None)
        progress.unreported = None
    is_due = progress.step % run.config.checkpoint.every_steps == 0
    if is_due := is_due or progress.step in progress.best_steps:
        run.recovery.note_checkpoint()
    if is_due or failure or progress.is_over(run.config.trainer):
        run.save_checkpoint(prune=not failure)


def _finish(run: Run) -> dict[str, Any]:
    counts = run.ledger.counts
    if counts["skipped_steps"] >= run.step and not counts["rollbacks"]:
        raise _no_model(
            f"All {run.step} steps were skipped, so nothing was learnt. {run.folder.events} gives "
            "the reason for each."
        )
    run.average_best()
    if "valid" not in run.evaluate.scores:
        run.evaluate("valid", run.step)
    metrics = run.evaluate.scores["valid"].metrics
    if "valid/loss" not in metrics and "valid/non_finite_samples" in metrics:
        raise _no_model(
            "No validation loss is finite. If 'steadytrain check' finds the data sound, the run "
            "diverged: start a new one with a lower optim.lr."
        )
    if "test" in run.splits:
        run.evaluate("test", run.step)
    run.save_weights()
    for hook in run.hooks:
        hook.on_end(run)
    return run.write_summary("finished")


def _no_model(reason: str) -> TrainingError:
    error = TrainingError(reason)
    error.can_go_on = False
    return error
