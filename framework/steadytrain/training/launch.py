"""Start, resume or recognise as finished the run that a config describes."""

import errno
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from steadytrain.config.changes import changes
from steadytrain.doctor.budget import is_out_of_memory
from steadytrain.errors import InputError, MachineError, SteadytrainError
from steadytrain.recipe import Recipe
from steadytrain.report.page import write_report
from steadytrain.reporting.logs import RunLog
from steadytrain.schema import Config
from steadytrain.signals import StopSignals
from steadytrain.store.lock import locked
from steadytrain.store.run_folder import RunFolder
from steadytrain.training.loop import train_to_end
from steadytrain.training.ranks import ALONE, Ranks
from steadytrain.training.run import Run
from steadytrain.training.state import Progress
from steadytrain.training.wandb import WandbMirror

log = logging.getLogger(__name__)

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def launch(
    recipe: Recipe[Any], folder: RunFolder, ranks: Ranks = ALONE, overrides: Sequence[str] = ()
) -> dict[str, Any]:
    """Returns what summary.json holds. `overrides` are only recorded."""
    config = recipe.config
    if finished := ranks.share(_finished(config, folder) if ranks.is_main else None):
        return finished
    with RunLog() as run_log, ExitStack() as held:
        try:
            with _explained(config, folder):
                if ranks.is_main:
                    held.enter_context(locked(folder.path))
                    _note_changes(config, folder)
                run = Run(recipe, folder, ranks)
                with StopSignals() as signals:
                    if ranks.is_main:
                        if config.wandb.project:
                            run.hooks.add(held.enter_context(WandbMirror(config, folder)))
                        folder.open(config, overrides, run.warm_starts)
                        run_log.write_to(folder.log)
                        held.callback(_report_if_ended, folder)
                    return train_to_end(run, signals)
        except SteadytrainError as error:
            run_log.record(error)
            raise


def _report_if_ended(folder: RunFolder) -> None:
    try:
        if folder.summary.is_file():
            write_report([folder.path], folder.report)
    except Exception as error:  # the run itself is safe by now
        log.warning("The report could not be written: %r", error)


def _finished(config: Config, folder: RunFolder) -> dict[str, Any] | None:
    folder.check_fits(config)
    summary = folder.stored_summary()
    if not (summary and summary["status"] == "finished"):
        return None
    if not Progress(summary["step"], summary["minutes"]).is_over(config.trainer):
        if not folder.checkpoints.steps():
            raise InputError(f"{folder.path} has no checkpoint to go on from. Use another run.dir.")
        return None
    log.info("%s is finished. Raise its limit of steps or minutes to go on.", folder.path)
    wanted = config.to_values()
    keys = wanted.keys() - {"run", "stability" if summary["healed"] else ""}
    if unused := changes(folder.stored_config() or {}, wanted, keys):
        log.warning("Its results are not those of this config: %s", unused)
    return summary


def _note_changes(config: Config, folder: RunFolder) -> None:
    wanted = config.to_values()
    if changed := changes(folder.stored_config() or {}, wanted, wanted.keys() - {"run"}):
        log.info("Changed since the last launch: %s", changed)


@contextmanager
def _explained(config: Config, folder: RunFolder) -> Iterator[None]:
    """Turns the machine's limits, and DDP's, into one message."""
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise MachineError(
            f"Cannot write to {folder.path}: {error.strerror}. Its earlier checkpoints are intact. "
            "Free some space, and run the same command again to resume."
        ) from None
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise MachineError(
                f"Out of memory. Set trainer.accumulate={2 * config.trainer.accumulate}, which "
                "keeps the result, or trainer.activation_checkpointing=true. Half precision, "
                "shorter samples and trainer.strategy=fsdp also help. torch says: "
                + (str(error).splitlines() or ["nothing"])[0]
            ) from None
        if "Expected to have finished reduction" in str(error):
            raise InputError(
                "A parameter got no gradient, which DDP has to be told of. Set "
                "trainer.find_unused_parameters=true."
            ) from None
        raise
