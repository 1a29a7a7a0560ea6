"""Pick the device, and refuse one that cannot do what is asked."""

import os

import torch

from steadytrain.errors import InputError
from steadytrain.schema import TrainerConfig


def pick_device(config: TrainerConfig) -> torch.device:
    gpus = torch.cuda.device_count()
    device = torch.device(config.device.replace("auto", "cuda" if gpus else "cpu"))
    if device.type == "cuda" and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if device.index is not None or processes > gpus:
            raise InputError(
                f"Each of this node's {processes} processes needs its own GPU, and torch finds "
                f"{gpus}. Lower --nproc-per-node, and set trainer.device to auto or cpu."
            )
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    if device.type == "cuda":
        if (device.index or 0) >= gpus:
            raise InputError(
                f"trainer.device={config.device}, but torch finds {gpus} GPUs. Use auto or cpu."
            )
        torch.cuda.set_device(device.index or 0)
        if config.precision == "bf16" and not torch.cuda.is_bf16_supported(
            including_emulation=False
        ):
            raise InputError("This GPU has no units for bf16. Set trainer.precision=fp16.")
    return device
