"""One message for each of the machine's limits, with the setting that helps."""

import errno
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from steadytrain.batching.dataset import Batch
from steadytrain.errors import InputError, MachineError, SteadytrainError, is_out_of_memory
from steadytrain.recipe import Recipe
from steadytrain.schema import Config

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def explained(error: BaseException, config: Config) -> SteadytrainError | None:
    """One message for the machine's limits, and DDP's."""
    if isinstance(error, OSError) and error.errno in _NO_ROOM:
        return MachineError(
            f"Cannot write to {config.run.dir}: {error.strerror}. Its earlier checkpoints are "
            "intact. Free some space, and run the same command again to resume."
        )
    if is_out_of_memory(error):
        return out_of_memory(error, config)
    if isinstance(error, RuntimeError) and "Expected to have finished reduction" in str(error):
        return InputError(
            "A parameter got no gradient, which DDP has to be told of. Set "
            "trainer.find_unused_parameters=true."
        )
    return None


def out_of_memory(
    error: BaseException,
    config: Config,
    place: str = "train",
    batch: Batch | None = None,
    trains: bool = True,
) -> MachineError:
    """`place` is "preview", or the split of the `batch` that did not fit."""
    traceback.clear_frames(error.__traceback__)  # they hold the activations
    remedies, savings = config.memory_remedies, "Half precision also helps."
    if trains:
        savings = (
            "Half precision, trainer.activation_checkpointing=true and "
            "trainer.strategy=fsdp also help."
        )
    if place == "preview":
        advice = f"A preview does not fit. {remedies.get('preview', 'Make it smaller.')}"
    elif batch is None or len(batch) > 1:
        advice = f"Set trainer.accumulate={2 * config.trainer.accumulate}, which keeps the result."
        advice += f" {remedies.get('step', savings)}"
    elif "step" in remedies:
        advice = f"One sample does not fit even alone. {remedies['step']}"
    else:
        sample = batch.ids[0] + (f", from {batch.files[0]}" if batch.files else "")
        is_of_training = place == "train" or (place == "valid" and not config.data.valid)
        limit = config.data.size_limit if is_of_training else None
        advice = f"The {place} sample {sample} does not fit even alone. Shorten or remove it"
        advice += f", or set data.{limit}. {savings}" if limit else f". {savings}"
    reason = (str(error).splitlines() or [type(error).__name__])[0]
    return MachineError(f"Out of memory. {advice} The error was: {reason}")


@contextmanager
def advising_on_memory(
    recipe: Recipe[Any], place: str, batch: Batch | None = None
) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise out_of_memory(error, recipe.config, place, batch, not recipe.loaded_from) from None
