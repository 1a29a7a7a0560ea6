"""Start, resume or recognise as finished the run that a config describes."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from steadytrain.config.changes import changes
from steadytrain.distributed.device import using_device
from steadytrain.distributed.process_group import joined
from steadytrain.distributed.ranks import ALONE, Ranks
from steadytrain.environment import environment_kept
from steadytrain.errors import InputError
from steadytrain.failures import explained
from steadytrain.html_report.history import read_records
from steadytrain.html_report.page import write_report
from steadytrain.jobs import RecipeGiven, assign_folders, load_job
from steadytrain.metrics.logs import RunLog, console_log
from steadytrain.metrics.streams import outliving_the_console
from steadytrain.metrics.wandb import WandbMirror
from steadytrain.recipe import Recipe
from steadytrain.schema import Config
from steadytrain.signals import StopSignals
from steadytrain.stability.backends import without_cudnn_attention
from steadytrain.store.lock import locked
from steadytrain.store.run_folder import RunFolder, is_report
from steadytrain.training.progress import Progress
from steadytrain.training.trainer import TrainingLoop

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunResult:
    """What `train` returns."""

    dir: Path
    summary: dict[str, Any]
    """As in summary.json."""
    history: list[dict[str, Any]] = field(repr=False)
    """The rows of metrics.jsonl."""


def train(
    *overrides: str, recipe: RecipeGiven = None, config_dir: Path | str | None = None
) -> RunResult:
    """Train or resume as `steadytrain train` does. Its errors are raised.

    `recipe` is a name, or a class that then needs no YAML file. Beside "recipe=NAME", a class takes
    that recipe's settings. A signal saves the run, and raises KeyboardInterrupt.
    """
    prints = not logging.getLogger().handlers
    with outliving_the_console(), console_log(prints), environment_kept():
        job = load_job(overrides, config_dir, recipe)
        recorded = [f"recipe={recipe}", *overrides] if isinstance(recipe, str) else overrides
        with joined(job.config.trainer) as ranks:
            assign_folders([job], [overrides], False, ranks)
            folder = RunFolder(job.config.run.dir)
            summary = launch(job, folder, ranks, recorded)
    if summary["status"] == "interrupted":  # so that a loop over runs stops too
        raise KeyboardInterrupt(f"The run is saved. To go on, give run.dir={folder.path}")
    return RunResult(folder.path, summary, read_records(folder.metrics))


def launch(
    recipe: Recipe[Any],
    folder: RunFolder,
    ranks: Ranks = ALONE,
    overrides: Sequence[str] = (),
    owns_process: bool = False,
) -> dict[str, Any]:
    """Returns what summary.json holds. `overrides` are only recorded."""
    config = recipe.config
    if finished := ranks.share(_finished(config, folder) if ranks.is_main else None):
        return finished
    with RunLog() as run_log, using_device(config.trainer), ExitStack() as held:
        try:
            if ranks.is_main:
                held.enter_context(locked(folder.path))
                _note_changes(config, folder)
            loop = TrainingLoop(recipe, folder, ranks, owns_process)
            if loop.has_varying_shapes:
                held.enter_context(without_cudnn_attention())
            with StopSignals() as signals:
                if ranks.is_main:
                    if config.wandb.project:
                        mirror = WandbMirror(config.wandb, config.to_values(), folder.summary)
                        loop.recorder.add_mirror(held.enter_context(mirror))
                    folder.open(config, overrides, loop.warm_starts)
                    run_log.write_to(folder.log)
                    held.callback(_report_if_ended, folder)
                return loop.run(signals)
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
