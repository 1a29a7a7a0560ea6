"""One message for each of the machine's limits, with the setting that helps."""

import errno
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from steadytrain.batching.dataset import Batch
from steadytrain.errors import InputError, MachineError, SteadytrainError, is_out_of_memory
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
        return memory_advice(error, config, trains=True)
    if isinstance(error, RuntimeError) and "Expected to have finished reduction" in str(error):
        return InputError(
            "A parameter got no gradient, which DDP has to be told of. Set "
            "trainer.find_unused_parameters=true."
        )
    return None


def name_lone_sample(error: Exception, batch: Batch, split: str) -> None:
    """For `memory_advice`: smaller batches cannot help if one sample alone does not fit."""
    if is_out_of_memory(error) and len(batch) == 1:
        file = f", from {batch.files[0]}" if batch.files else ""
        vars(error)["lone_sample"] = split, f"{batch.ids[0]}{file}"


@contextmanager
def previewing() -> Iterator[None]:
    """For `memory_advice`: no setting of the training step helps here."""
    try:
        yield
    except Exception as error:
        vars(error)["is_of_preview"] = True
        raise


def free_memory_of(error: BaseException, model: nn.Module) -> None:
    """If memory ran out, so that the run can still be saved."""
    if is_out_of_memory(error):
        traceback.clear_frames(error.__traceback__)  # they hold the activations
        model.zero_grad()


def memory_advice(error: BaseException, config: Config, trains: bool) -> MachineError:
    remedies, savings = config.memory_remedies, "Half precision also helps."
    if trains:
        savings = (
            "Half precision, trainer.activation_checkpointing=true and "
            "trainer.strategy=fsdp also help."
        )
    if vars(error).get("is_of_preview"):
        advice = f"A preview does not fit. {remedies.get('preview', 'Make it smaller.')}"
    elif "lone_sample" not in vars(error):
        advice = f"Set trainer.accumulate={2 * config.trainer.accumulate}, which keeps the result."
        advice += f" {remedies.get('step', savings)}"
    elif "step" in remedies:
        advice = f"One sample does not fit even alone. {remedies['step']}"
    else:
        split, sample = vars(error)["lone_sample"]
        has_limit = "max_seconds" in type(config.data).model_fields
        is_of_training = split == "train" or (split == "valid" and not config.data.valid)
        limit = ", or set data.max_seconds" * (has_limit and is_of_training)
        advice = (
            f"The {split} sample {sample} does not fit even alone. Shorten or remove it{limit}."
        )
        advice += f" {savings}"
    reason = (str(error).splitlines() or [type(error).__name__])[0]
    return MachineError(f"Out of memory. {advice} The error was: {reason}")
