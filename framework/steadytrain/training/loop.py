"""The training loop. Every rank runs it, and all take the same branches."""

import logging
import time
from contextlib import closing
from typing import Any

from steadytrain.data.dataset import Batch
from steadytrain.data.loading import Load
from steadytrain.errors import SteadytrainError, TrainingError
from steadytrain.signals import StopSignals
from steadytrain.training.recovery import RolledBack
from steadytrain.training.run import Run
from steadytrain.training.step import StepResult

log = logging.getLogger(__name__)


def train_to_end(run: Run, signals: StopSignals) -> dict[str, Any]:
    """Returns what summary.json holds."""
    for load in run.loader.largest(run.splits["train"], run.progress.position.epoch):
        run.stepper.rehearse(load.micro_batches)  # so that memory runs out now, if ever
    try:
        with run.recorder:
            if not _take_steps(run, signals):
                return run.write_summary("interrupted")
        run.average_best()
        if "valid" not in run.evaluate.scores:
            run.evaluate("valid", run.step)
        if run.recovery.bad_in_a_row and "valid/loss" not in run.evaluate.scores["valid"].metrics:
            raise TrainingError("The run diverged: no validation loss is finite.")
    except TrainingError:
        run.write_summary("failed")
        raise
    if "test" in run.splits:
        run.evaluate("test", run.step)
    run.save_weights()
    for hook in run.hooks:
        hook.on_end(run)
    return run.write_summary("finished")


def _take_steps(run: Run, signals: StopSignals) -> bool:
    """False if a signal stopped the run before its end."""
    config, limits, progress = run.config, run.config.trainer, run.progress
    started = time.monotonic() - 60 * progress.minutes
    with closing(run.loader.for_training(run.splits["train"], progress.position)) as loads:
        while not progress.is_over(limits):
            with run.pace.timing("waiting"):
                load = next(loads)
            rate = config.schedule.factor(progress.share_done(limits))
            run.stepper.optimizers.scale_rates(rate)
            progress.step, progress.position = progress.step + 1, load.following
            run.evaluate.scores.clear()
            with run.pace.timing("stepping"):
                result, cure = _take_step(run, load.micro_batches)
            run.pace.samples += result.samples

            mine = [(time.monotonic() - started) / 60, signals.received, load.unreadable]
            clocks, received, unreadable = zip(*run.ranks.gather(mine), strict=True)
            progress.minutes, signal = clocks[0], next(filter(None, received), None)
            run.ledger.enter(progress.step, result)
            for hook in run.hooks:
                hook.on_step(run, result)
            run.recorder.advance(result.metrics.get("loss"))

            failure: SteadytrainError | None
            try:
                failure = run.recovery.judge(result, cure)
            except RolledBack:
                run.recorder.rewind()
                continue
            failure = failure or run.ledger.enter_unreadable(progress.step, unreadable)
            _report(run, load, result, rate, failed=isinstance(failure, TrainingError))

            is_due = progress.step % config.checkpoint.every_steps == 0
            if is_due := is_due or progress.step in progress.best_steps:
                run.recovery.note_checkpoint()
            if is_due or signal or failure or progress.is_over(limits):
                run.save_checkpoint(prune=not failure)
            if failure:
                raise failure
            if signal and not progress.is_over(limits):
                log.info("Saved step %d, and stopped on %s.", progress.step, signal)
                return False
    return True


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


def _report(run: Run, load: Load, result: StepResult, rate: float, failed: bool) -> None:
    """Validate and write metrics, if this step is one for that."""
    limits, progress = run.config.trainer, run.progress
    # A stop that is not the schedule's end writes no record, so that going on leaves no trace.
    is_last = progress.step == limits.max_steps if limits.max_steps else progress.is_over(limits)
    validates = not failed and (is_last or progress.step % limits.validate_every == 0)
    if not (failed or validates or progress.step % limits.log_every == 0):
        return
    training = run.ledger.take_metrics()
    training |= {"lr": rate * run.config.optim.lr, "epoch": progress.position.epoch}
    if limits.precision == "fp16":
        training["loss_scale"] = run.stepper.loss_scale.value
    metrics = {f"train/{name}": value for name, value in training.items()}
    metrics |= {"time/minutes": progress.minutes, **run.pace.take_metrics()}
    if result.updated:
        metrics |= run.clinic.watch(progress.step, load.micro_batches[0], is_last)
    if validates:
        metrics |= run.evaluate("valid", progress.step)
        progress.note_validation(metrics, run.recipe)
    for hook in run.hooks:
        hook.on_metrics(run, metrics)
    run.recorder.metrics(metrics, run.evaluate.preview if validates else None)
