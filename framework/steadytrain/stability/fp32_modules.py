"""Run chosen modules in fp32, whatever autocast says and however their weights are stored."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from steadytrain._util.tensors import map_tensors, tensors_in
from steadytrain.stability.mixed_dtypes import call_mixed, kept_wide, outside_mode
from steadytrain.stability.patching import Forward, Patch, is_patchable, patch
from steadytrain.stability.precision import device_type, is_narrow, widen


def run_in_fp32(modules: Iterable[nn.Module]) -> list[Patch]:
    """Patches their submodules too, as activation checkpointing or `encode` may call them."""
    parts = dict.fromkeys(part for module in modules for part in module.modules())
    return [patch(part, in_fp32) for part in parts if is_patchable(part)]


def in_fp32(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Weights are upcast as each operation needs them, so the stored ones never change."""
    args, kwargs, device = outside_mode(_widened_inputs, args, kwargs)
    with torch.autocast(device, enabled=False):
        return outside_mode(map_tensors, kept_wide, call_mixed(True, forward, args, kwargs))


def _widened_inputs(args: Any, kwargs: Any) -> tuple[Any, Any, str]:
    """The inputs in fp32, and the device type whose autocast would act on them."""
    tensors = tensors_in((args, kwargs))
    if any(map(is_narrow, tensors)):
        args, kwargs = map_tensors(widen, (args, kwargs))
    devices = [device_type(tensor) for tensor in tensors]
    others = [device for device in devices if device != "cpu"]
    # A module with no tensor among its inputs may still have its weights on the GPU.
    is_on_gpu = not devices and torch.is_autocast_enabled("cuda")
    return args, kwargs, others[0] if others else "cuda" if is_on_gpu else "cpu"
