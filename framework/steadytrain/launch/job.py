"""Start, resume or recognise as finished the run that a job describes."""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from steadytrain._util.signals import StopSignals
from steadytrain.config.changes import changes
from steadytrain.distributed.device import using_device
from steadytrain.distributed.ranks import Ranks
from steadytrain.errors import InputError
from steadytrain.launch.slurm import job_ranks, requeue, stop_signals
from steadytrain.recipe import Recipe
from steadytrain.report.logs import RunLog
from steadytrain.report.page import write_report
from steadytrain.report.wandb import WandbMirror
from steadytrain.schema import Config
from steadytrain.stability.kernels import without_cudnn_attention
from steadytrain.store.run_folder import RunFolder, is_report, locked, unused_folder
from steadytrain.store.weights import Weights
from steadytrain.training.best import stop_still_holds
from steadytrain.training.failures import explained
from steadytrain.training.loop import TrainingLoop, monitor_of
from steadytrain.training.progress import Progress

log = logging.getLogger(__name__)


@dataclass
class Job:
    recipe: Recipe[Any]
    """The recipe's `config.run.dir` is the run's folder."""
    overrides: Sequence[str] = ()
    """The overrides as typed, which launches.json records."""
    has_new_folder: bool = False
    """True if the user named no folder. If the default folder exists, a number is added to it."""
    swept_keys: Collection[str] = ()
    """Keys on which a run in the folder must agree with this job, or it belongs to another job."""
    owns_process: bool = False
    """Whether the process may be tuned in ways that cannot be undone."""

    # `launch` sets these, for a caller that reports an error.
    ranks: Ranks = field(default_factory=Ranks, init=False)
    has_started: bool = field(default=False, init=False)

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.recipe.config.run.dir)


def launch(job: Job) -> dict[str, Any]:
    """Join the other ranks, check the folder, and train. Return what summary.json holds."""
    recipe, config, exit_status = job.recipe, job.recipe.config, None
    with job_ranks(config.trainer) as ranks:
        job.ranks = ranks
        _settle_config(job)
        folder = job.folder
        if finished := ranks.share(_finished(config, folder) if ranks.is_main else None):
            if folder.weights.is_file():  # the recipe's `next_command` may read its assets
                recipe.assets = Weights.load_header(folder.weights).assets
            return finished | monitor_of(recipe)

        with _opened(job) as (loop, signals):
            summary = loop.run(signals)
        if summary["status"] == "interrupted":
            exit_status = requeue(summary["stopped_on"], ranks)
    if exit_status is not None:  # a result would tell submitit that the job is over
        raise SystemExit(exit_status)
    return summary


def _settle_config(job: Job) -> None:
    """Agree on the folder, check that a run in it fits the config, and fill in each `auto`."""
    config, ranks = job.recipe.config, job.ranks
    place = unused_folder(config.run.dir) if job.has_new_folder else config.run.dir
    config.run.dir = Path(ranks.share(str(place)))
    job.folder.check_fits(config, job.swept_keys)
    config.resolve_auto(ranks)
    if config.chosen_by_recipe:  # a resumed run keeps the values that its recipe chose at first
        resumes = ranks.is_main and job.folder.checkpoints.steps()
        if stored := ranks.share(job.folder.stored_config() if resumes else None):
            config.keep_choices(stored)


@contextmanager
def _opened(job: Job) -> Iterator[tuple[TrainingLoop, StopSignals]]:
    """Lock the folder and build the loop. Nothing is written unless that succeeds."""
    config, folder, is_main = job.recipe.config, job.folder, job.ranks.is_main
    with (
        RunLog(config.without_secrets) as run_log,
        using_device(config.trainer),
        ExitStack() as held,
    ):
        try:
            if is_main:
                held.enter_context(locked(folder.path))
                _note_changes(config, folder)
            loop = TrainingLoop(job.recipe, folder, job.ranks, job.owns_process)
            if not loop.splits["train"].dataset.has_one_shape:
                held.enter_context(without_cudnn_attention())
            with stop_signals() as signals:
                if is_main:
                    if config.wandb.project:
                        mirror = WandbMirror(config.wandb, config.to_values(), folder.summary)
                        loop.recorder.mirrors.append(held.enter_context(mirror))
                    folder.open(config, job.overrides, loop.warm_starts)
                    run_log.write_to(folder.log)
                    held.callback(_report_if_ended, folder)
                    job.has_started = True
                yield loop, signals
        except Exception as error:
            explanation = explained(error, config)
            run_log.record(explanation or error)
            if explanation:
                raise explanation from None
            raise


def _report_if_ended(folder: RunFolder) -> None:
    try:
        if folder.summary.is_file() and folder.report.exists() and not is_report(folder.report):
            log.warning("%s is not a report of ours, so it is left as it is.", folder.report)
        elif folder.summary.is_file():
            write_report([folder.path], folder.report)
    except Exception as error:  # the run itself is safe by now
        log.warning("The report could not be written: %r", error)


def _finished(config: Config, folder: RunFolder) -> dict[str, Any] | None:
    has_checkpoint = bool(folder.checkpoints.steps())
    if not folder.is_finished() or (config.run.force and not has_checkpoint):
        return None
    summary = folder.stored_summary() or {}
    done = Progress(config, summary["step"], summary["minutes"], summary["epochs"])
    if stop_still_holds(folder.stored_config() or {}, config):
        done.stopped = summary["stopped"]
    if not done.is_over():
        if not has_checkpoint:
            raise InputError(
                f"{folder.path} has no checkpoint to resume from. Use another run.dir, perhaps "
                f"with run.init_from={folder.path}"
            )
        return None
    log.info("%s is finished. Raise its limit of steps or minutes to go on.", folder.path)
    keys = config.to_values().keys() - {"run", "stability" if summary["healed"] else ""}
    if unused := changes(folder.stored_config() or {}, config, keys):
        log.warning("Its results are not those of this config: %s", unused)
    return summary


def _note_changes(config: Config, folder: RunFolder) -> None:
    stored = folder.stored_config()
    if stored and (changed := changes(stored, config, config.to_values().keys() - {"run"})):
        log.info("Changed since the last launch: %s", changed)
