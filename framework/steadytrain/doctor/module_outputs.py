"""A sample of what each module returned, to compare between replays."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from steadytrain.doctor.tensors import float_tensors

ModuleOutputs = dict[tuple[str, int], Tensor]
"""By module and output, in the order in which they finish."""
_VALUES_KEPT = 8192


def hookable_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    named = model.named_modules()
    return ((name, m) for name, m in named if not isinstance(m, torch.jit.ScriptModule))


@contextmanager
def recording(model: nn.Module, outputs: ModuleOutputs) -> Iterator[None]:
    counts = Counter[str]()

    def record(name: str, module: nn.Module, args: Any, output: Any) -> None:
        with _disable_current_modes():  # these operations are not the step's
            for tensor in float_tensors(output):
                if not tensor.is_complex():
                    outputs[name, counts[name]] = _sample(tensor.detach())
                    counts[name] += 1

    with ExitStack() as hooks:
        for name, module in hookable_modules(model):
            hooks.enter_context(module.register_forward_hook(partial(record, name)))
        yield


def _sample(tensor: Tensor) -> Tensor:
    """Few enough values to keep for every module, at a stride that meets every channel."""
    if tensor.numel() <= _VALUES_KEPT:
        return tensor.clone()
    stride = tensor.numel() // _VALUES_KEPT | 1
    while math.gcd(stride, tensor.numel()) > 1:
        stride += 2
    return tensor.flatten()[::stride].clone()
