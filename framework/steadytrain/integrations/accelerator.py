"""An `Accelerator`, whether a script's or that of the transformers `Trainer`."""

from types import MethodType
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import convert_outputs_to_fp32
from accelerate.utils.operations import ConvertOutputsToFp32
from torch import nn

from steadytrain.integrations.host_guard import reserve_forward
from steadytrain.integrations.hosts import USE_DDP, refuse

_UNSUPPORTED = {
    "DEEPSPEED": "DeepSpeed",
    "FSDP": "FSDP",
    "MEGATRON_LM": "Megatron-LM",
    "XLA": "XLA",
}
_PARALLELISM = {"tp": "tensor", "cp": "context", "sp": "sequence", "dp_shard": "sharded data"}


def check_accelerator(accelerator: Accelerator) -> None:
    if name := _UNSUPPORTED.get(accelerator.distributed_type.name):
        refuse(name, USE_DDP)
    config = getattr(accelerator, "parallelism_config", None)
    for kind, name in _PARALLELISM.items():
        if getattr(config, f"{kind}_enabled", False):
            refuse(f"{name} parallelism", USE_DDP)
    if accelerator.mixed_precision == "fp8":
        refuse("fp8 mixed precision", "Use bf16 or fp16.")


def put_flags_inside_autocast(model: nn.Module) -> None:
    """`prepare` wraps a model's forward in autocast, and casts its outputs to fp32.

    Flags that were put around that wrapper would see no autocast, so it is made again around them.
    """
    for module in model.modules():
        if (autocast := _autocast_around(module.forward)) is None:
            continue
        attributes = vars(module)
        forward: Any = reserve_forward(module, attributes["_original_forward"])
        if forward:
            function = convert_outputs_to_fp32(autocast(forward.__func__))
            attributes.update(forward=MethodType(function, module), _original_forward=forward)


def _autocast_around(forward: object) -> torch.autocast | None:
    """None unless this is the very wrapper that `prepare` made."""
    wrapper = getattr(forward, "__wrapped__", None)
    if not isinstance(wrapper, ConvertOutputsToFp32):
        return None
    held = (
        cell.cell_contents for cell in getattr(wrapper.model_forward, "__closure__", None) or ()
    )
    return next((value for value in held if isinstance(value, torch.autocast)), None)


def mark_skipped(optimizer: Any, is_skipped: bool) -> None:
    """As its scaler does. Schedulers and `optimizer_step_was_skipped` read this."""
    optimizer._is_overflow = is_skipped
