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

from steadytrain.doctor.replay.tensors import float_tensors

ModuleOutputs = dict[tuple[str, int], Tensor]
"""By module and output, in the order in which they finish."""
_VALUES_KEPT, _BLOCK_VALUES = 8192, 2**21


def hookable_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    named = model.named_modules()
    return ((name, m) for name, m in named if not isinstance(m, torch.jit.ScriptModule))


@contextmanager
def recording(model: nn.Module, outputs: ModuleOutputs) -> Iterator[None]:
    counts, arena = Counter[str](), _Arena()

    def record(name: str, module: nn.Module, args: Any, output: Any) -> None:
        with _disable_current_modes():  # these operations are not the step's
            for tensor in float_tensors(output):
                if not tensor.is_complex():
                    outputs[name, counts[name]] = arena.copy(_sample(tensor.detach()))
                    counts[name] += 1

    with ExitStack() as hooks:
        for name, module in hookable_modules(model):
            hooks.enter_context(module.register_forward_hook(partial(record, name)))
        yield


class _Arena:
    """Many small tensors that outlive the activations between them would fragment the heap."""

    def __init__(self) -> None:
        self._free: dict[tuple[torch.dtype, torch.device], Tensor] = {}

    def copy(self, tensor: Tensor) -> Tensor:
        kind, count = (tensor.dtype, tensor.device), tensor.numel()
        if len(free := self._free.get(kind, tensor.new_empty(0))) < count:
            free = tensor.new_empty(_BLOCK_VALUES)
        self._free[kind] = free[count:]
        return free[:count].view(tensor.shape).copy_(tensor)


def _sample(tensor: Tensor) -> Tensor:
    """Few enough values to keep for every module, at a stride that meets every channel."""
    if tensor.numel() <= _VALUES_KEPT:
        return tensor
    stride = tensor.numel() // _VALUES_KEPT | 1
    while math.gcd(stride, tensor.numel()) > 1:
        stride += 2
    return tensor.flatten()[::stride]
