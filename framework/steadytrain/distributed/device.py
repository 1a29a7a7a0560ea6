"""Pick the device, and refuse one that cannot do what is asked."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from steadytrain.distributed.config import ParallelConfig
from steadytrain.distributed.hardware import has_bf16_units
from steadytrain.errors import InputError
from steadytrain.seeding import random_state_kept
from steadytrain.stability.backends import tf32


def pick_device(config: ParallelConfig) -> torch.device:
    gpus = torch.cuda.device_count()
    device = torch.device(config.device.replace("auto", "cuda" if gpus else "cpu"))
    if device.type == "cuda" and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if device.index is not None or processes > gpus:
            raise InputError(
                f"Each of this node's {processes} processes needs its own GPU, and torch finds "
                f"{gpus}. Start fewer on each node, and set trainer.device to auto or cpu."
            )
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    if device.type == "cuda":
        if (device.index or 0) >= gpus:
            raise InputError(
                f"trainer.device={config.device}, but torch finds {gpus} GPUs. Use auto or cpu."
            )
        if config.precision == "bf16" and not has_bf16_units(device):
            raise InputError("This GPU has no units for bf16. Set trainer.precision=fp16 or auto.")
    return device


@contextmanager
def using_device(config: ParallelConfig) -> Iterator[None]:
    """Make it the current one, and set TF32. Both are restored, and the random state too."""
    device = pick_device(config)
    current = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    with current, tf32(config.tf32), random_state_kept(device):
        yield
