"""What to tell the user when memory runs out."""

from collections.abc import Iterator
from contextlib import contextmanager

from steadytrain.batching.dataset import Batch
from steadytrain.errors import MachineError, is_out_of_memory
from steadytrain.schema import Config


@contextmanager
def naming_lone_sample(batch: Batch, split: str) -> Iterator[None]:
    """Smaller batches cannot help if one sample alone does not fit."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) and len(batch) == 1:
            file = f", from {batch.files[0]}" if batch.files else ""
            vars(error)["lone_sample"] = split, f"{batch.ids[0]}{file}"
        raise


def memory_advice(error: BaseException, config: Config, trains: bool) -> MachineError:
    savings = "Half precision also helps."
    if trains:
        savings = (
            "Half precision, trainer.activation_checkpointing=true and "
            "trainer.strategy=fsdp also help."
        )
    if "lone_sample" in vars(error):
        split, sample = vars(error)["lone_sample"]
        has_limit = "max_seconds" in type(config.data).model_fields
        is_of_training = split == "train" or (split == "valid" and not config.data.valid)
        limit = ", or set data.max_seconds" * (has_limit and is_of_training)
        advice = (
            f"The {split} sample {sample} does not fit even alone. Shorten or remove it{limit}."
        )
    else:
        advice = f"Set trainer.accumulate={2 * config.trainer.accumulate}, which keeps the result."
    reason = (str(error).splitlines() or [type(error).__name__])[0]
    return MachineError(f"Out of memory. {advice} {savings} The error was: {reason}")
