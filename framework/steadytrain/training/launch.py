"""Start, resume or recognise as finished the run that a config describes."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from steadytrain.config.changes import changes
from steadytrain.distributed.ranks import ALONE, Ranks
from steadytrain.errors import InputError
from steadytrain.html_report.page import write_report
from steadytrain.metrics.logs import RunLog
from steadytrain.metrics.wandb import WandbMirror
from steadytrain.recipe import Recipe
from steadytrain.schema import Config
from steadytrain.signals import StopSignals
from steadytrain.stability.backends import tf32, without_cudnn_attention
from steadytrain.store.lock import locked
from steadytrain.store.run_folder import RunFolder, is_report
from steadytrain.training.ending import explained
from steadytrain.training.loop import train_to_end
from steadytrain.training.progress import Progress
from steadytrain.training.run import Run

log = logging.getLogger(__name__)


def launch(
    recipe: Recipe[Any], folder: RunFolder, ranks: Ranks = ALONE, overrides: Sequence[str] = ()
) -> dict[str, Any]:
    """Returns what summary.json holds. `overrides` are only recorded."""
    config = recipe.config
    if finished := ranks.share(_finished(config, folder) if ranks.is_main else None):
        return finished
    with RunLog() as run_log, tf32(config.trainer.tf32), ExitStack() as held:
        try:
            if ranks.is_main:
                held.enter_context(locked(folder.path))
                _note_changes(config, folder)
            run = Run(recipe, folder, ranks)
            if run.splits["train"].dataset.sizes is not None:
                held.enter_context(without_cudnn_attention())
            with StopSignals() as signals:
                if ranks.is_main:
                    if config.wandb.project:
                        run.hooks.add(held.enter_context(WandbMirror(config, folder)))
                    folder.open(config, overrides, run.warm_starts)
                    run_log.write_to(folder.log)
                    held.callback(_report_if_ended, folder)
                return train_to_end(run, signals)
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
                f"{folder.path} has no checkpoint to go on from. Use another run.dir, perhaps with "
                f"run.init_from={folder.path}"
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
