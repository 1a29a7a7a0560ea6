"""Trainable weights are kept in fp32, and frozen ones as they are stored."""

from collections import Counter
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from steadytrain.stability.precision import is_narrow


def widen_trainable(model: nn.Module) -> int:
    """Small updates round away in bf16, and Adam's epsilon is zero in fp16. Returns the count."""
    return _widen(model, lambda name, parameter: parameter.requires_grad)


def widen_as_stored(model: nn.Module, stored: Mapping[str, Tensor]) -> None:
    """Before loading, so that weights which were trained in fp32 are not rounded."""
    _widen(model, lambda name, _: name in stored and stored[name].dtype == torch.float32)


def describe_weights(model: nn.Module) -> str:
    trainable = sum(p.numel() for p in model.parameters() if p.requires_grad)
    frozen: Counter[str] = Counter()
    for parameter in model.parameters():
        if not parameter.requires_grad:
            frozen[str(parameter.dtype).removeprefix("torch.")] += parameter.numel()
    dtypes = f" in {' and '.join(frozen)}" * bool(frozen)
    total = trainable + frozen.total()
    return f"{total:,} parameters ({trainable:,} trainable, {frozen.total():,} frozen{dtypes})"


def _widen(model: nn.Module, is_wanted: Callable[[str, nn.Parameter], bool]) -> int:
    count = 0
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if is_narrow(parameter) and is_wanted(name, parameter):
            parameter.data = parameter.data.float()
            count += parameter.numel()
    return count
