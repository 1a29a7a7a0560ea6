"""Start, resume or recognise as finished the run that a config describes."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.types import RunMode

from steadytrain._util.process import environment_kept, outliving_the_console
from steadytrain._util.signals import StopSignals
from steadytrain.config.changes import changes, keep_choices
from steadytrain.current_job import (
    current_overrides,
    default_folder,
    load_composed,
    maybe_swept_keys,
)
from steadytrain.distributed.device import using_device
from steadytrain.distributed.process_group import joined
from steadytrain.distributed.ranks import ALONE, Ranks
from steadytrain.distributed.requeueing import HydraJob, hydra_job
from steadytrain.errors import InputError
from steadytrain.jobs import JobLoader, RecipeGiven, python_job
from steadytrain.recipe import Recipe
from steadytrain.report.history import read_records
from steadytrain.report.logs import RunLog, console_log
from steadytrain.report.page import write_report
from steadytrain.report.wandb import WandbMirror
from steadytrain.schema import Config
from steadytrain.stability.backends import without_cudnn_attention
from steadytrain.store.run_folder import RunFolder, is_report, locked, monitored, unused_folder
from steadytrain.store.weights import Weights
from steadytrain.training.failures import explained
from steadytrain.training.progress import Progress
from steadytrain.training.stopping import stop_still_holds
from steadytrain.training.trainer import TrainingLoop, monitor_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunResult:
    """What `train` returns."""

    dir: Path
    summary: dict[str, Any]
    """As in summary.json."""
    history: list[dict[str, Any]] = field(repr=False)
    """The rows of metrics.jsonl."""

    @property
    def score(self) -> float | None:
        """The recipe's monitored validation metric, for a sweeper. None without validation."""
        return monitored(self.summary)


def train(
    *overrides: str | Mapping[Any, Any],
    recipe: RecipeGiven = None,
    config_dir: Path | str | None = None,
) -> RunResult:
    """Train or resume as `steadytrain train` does. Its errors are raised.

    The first argument may be a config that your own Hydra application has composed. `recipe` is a
    name, or a class that then needs no YAML file. Beside "recipe=NAME", a class takes that recipe's
    settings. A signal saves the run, and raises KeyboardInterrupt.
    """
    prints = not logging.getLogger().handlers
    with outliving_the_console(), console_log(prints), environment_kept():
        if overrides and isinstance(config := overrides[0], Mapping):
            if config_dir is not None:
                raise InputError("A config is composed already, so leave out config_dir.")
            folder, summary = _train_composed(config, overrides[1:], recipe)
        else:
            folder, summary = _train_overrides(*python_job(overrides, config_dir, recipe))
    if summary["status"] == "interrupted":  # so that a loop over runs stops too
        raise KeyboardInterrupt(f"The run is saved. To go on, give run.dir={folder.path}")
    return RunResult(folder.path, summary, read_records(folder.metrics))


def _train_overrides(jobs: JobLoader, overrides: list[str]) -> tuple[RunFolder, dict[str, Any]]:
    first = jobs.load(overrides)
    if first.config.hydra.mode == RunMode.MULTIRUN:
        raise InputError("train() runs one job. Add hydra.mode=RUN, or use the command line.")
    with joined(first.recipe.config.trainer) as ranks:
        jobs.agree_on_folders(first, ranks)
        job = jobs.load(overrides)
        folder = job.checked_folder()
        return folder, launch(job.recipe, folder, ranks, overrides)


def _train_composed(
    config: Mapping[Any, Any], overrides: Sequence[Any], recipe_class: RecipeGiven
) -> tuple[RunFolder, dict[str, Any]]:
    recipe = load_composed(config, overrides, recipe_class)
    run, default = recipe.config.run, default_folder(recipe.config.recipe.name)
    with hydra_job(recipe.config.trainer) as job:
        run.dir = Path(job.ranks.share(str(run.dir or unused_folder(default))))
        folder = RunFolder(run.dir)
        folder.check_fits(recipe.config, also_fixed=maybe_swept_keys())
        return folder, launch_job(recipe, folder, job, [*current_overrides(), *overrides])


def launch_job(
    recipe: Recipe[Any],
    folder: RunFolder,
    job: HydraJob,
    overrides: Sequence[str],
    owns_process: bool = False,
) -> dict[str, Any]:
    """As `launch`, and a job that its scheduler stops is requeued."""
    summary = launch(recipe, folder, job.ranks, overrides, owns_process, job.signals())
    if summary["status"] == "interrupted":
        job.requeue_after(summary["stopped_on"])
    return summary


def launch(
    recipe: Recipe[Any],
    folder: RunFolder,
    ranks: Ranks = ALONE,
    overrides: Sequence[str] = (),
    owns_process: bool = False,
    signals: StopSignals | None = None,
) -> dict[str, Any]:
    """Returns what summary.json holds. `overrides` are only recorded."""
    config = recipe.config
    config.resolve_auto(ranks)
    if config.chosen_by_recipe:
        goes_on = ranks.is_main and folder.checkpoints.steps()
        keep_choices(ranks.share(folder.stored_config() if goes_on else None) or {}, config)
    if finished := ranks.share(_finished(config, folder) if ranks.is_main else None):
        if folder.weights.is_file():  # what is said about the run may need them
            recipe.assets = Weights.load_header(folder.weights).assets
        return monitor_of(recipe) | finished
    with (
        RunLog(config.without_secrets) as run_log,
        using_device(config.trainer),
        ExitStack() as held,
    ):
        try:
            if ranks.is_main:
                held.enter_context(locked(folder.path))
                _note_changes(config, folder)
            loop = TrainingLoop(recipe, folder, ranks, owns_process)
            if not loop.splits["train"].dataset.has_one_shape:
                held.enter_context(without_cudnn_attention())
            with signals or StopSignals() as stop_signals:
                if ranks.is_main:
                    if config.wandb.project:
                        mirror = WandbMirror(config.wandb, config.to_values(), folder.summary)
                        loop.recorder.add_mirror(held.enter_context(mirror))
                    folder.open(config, overrides, loop.warm_starts)
                    run_log.write_to(folder.log)
                    held.callback(_report_if_ended, folder)
                return loop.run(stop_signals)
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
    folder.check_fits(config)
    has_checkpoint = bool(folder.checkpoints.steps())
    if not folder.is_finished() or (config.run.force and not has_checkpoint):
        return None
    summary = folder.stored_summary() or {}
    done = Progress(summary["step"], summary["minutes"], summary.get("epochs", 0))
    if stop_still_holds(folder.stored_config() or {}, config):
        done.stopped = summary.get("stopped")
    if not done.is_over(config.trainer):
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
