"""A run that ends early: save its last good step, and say why it ended."""

import errno
import logging
import traceback
from typing import Any

from steadytrain.distributed.ranks import is_on_all_ranks
from steadytrain.errors import (
    InputError,
    MachineError,
    SteadytrainError,
    describe,
    is_out_of_memory,
)
from steadytrain.schema import Config
from steadytrain.signals import Stopped
from steadytrain.stability import shards
from steadytrain.training.out_of_memory import memory_advice
from steadytrain.training.run import Run

log = logging.getLogger(__name__)

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def stop(run: Run, signal: Stopped) -> dict[str, Any]:
    """Returns what summary.json holds."""
    if run.step:
        run.save_checkpoint(prune=True)
    log.info("%s step %d, and stopped on %s.", "Saved" if run.step else "At", run.step, signal)
    return run.write_summary("interrupted")


def fail(run: Run, error: BaseException) -> None:
    """It raises nothing more, so that the user sees `error`."""
    if is_out_of_memory(error):
        traceback.clear_frames(error.__traceback__)  # they hold the activations
        run.model.zero_grad()
    try:
        _save(run, error)
    except Exception as failure:
        log.warning("Step %d could not be saved: %s", run.step, describe(failure))
    try:
        run.write_summary("failed", describe(explained(error, run.config) or error))
    except OSError as failure:
        log.warning("%s could not be written: %s", run.folder.summary, failure.strerror)


def explained(error: BaseException, config: Config) -> SteadytrainError | None:
    """One message for the machine's limits, and DDP's."""
    if isinstance(error, OSError) and error.errno in _NO_ROOM:
        return MachineError(
            f"Cannot write to {config.run.dir}: {error.strerror}. Its earlier checkpoints are "
            "intact. Free some space, and run the same command again to resume."
        )
    if is_out_of_memory(error):
        return memory_advice(error, config, trains=True)
    if isinstance(error, RuntimeError) and "Expected to have finished reduction" in str(error):
        return InputError(
            "A parameter got no gradient, which DDP has to be told of. Set "
            "trainer.find_unused_parameters=true."
        )
    return None


def _save(run: Run, error: BaseException) -> None:
    if run.step == run.saved_step and not run.stepper.is_updating:
        return
    trained = [p.detach() for p in run.model.parameters() if p.requires_grad]
    if any(map(shards.is_sharded, trained)):
        if not is_on_all_ranks(error):
            log.warning("Step %d cannot be saved, because other ranks hold parts of it.", run.step)
            return
    elif not run.ranks.is_main:
        return
    run.hooks.drop_unstorable()
    if run.stepper.is_updating or not all(shards.whole(p).isfinite().all() for p in trained):
        run.save_damaged_checkpoint()
        log.warning(
            "The weights are half updated or not finite, so they are saved as "
            "checkpoints/damaged-step-%08d. Resuming goes on after step %d.",
            *(run.step, run.saved_step),
        )
    else:
        run.save_checkpoint(prune=False)
        log.info("Saved step %d.", run.step)
