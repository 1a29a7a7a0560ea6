"""Autocast casts each weight in a kernel of its own. A block can cast all of its own at once."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from steadytrain.nn.fused import CastAll, may_fuse
from steadytrain.nn.linear import Linear
from steadytrain.stability.mixed_dtypes import is_mixing
from steadytrain.stability.precision import autocast_dtype

_LAYERS = (Linear, nn.Linear, nn.Conv1d, nn.Conv2d)


def cast_together(x: Tensor, *parts: nn.Module) -> AbstractContextManager[torch.dtype | None]:
    """Inside it, the linear layers and convolutions of `parts` have weights in autocast's dtype.

    A part's class has to say `calls_layers_under_autocast = True`, in its own body, and promise
    with that to call each layer. A part with a hook or a wrapper, such as that of `fp32_modules`,
    is left to autocast. It yields the dtype, unless some part was left.
    """
    if not (may_fuse() and (dtype := autocast_dtype(x))) or is_mixing():
        return nullcontext()
    found = [_layers(part) for part in parts]
    layers = [layer for of_part in found for layer in of_part or ()]
    return _HalfWeights(layers, dtype, is_complete=None not in found)


def _layers(part: nn.Module) -> list[nn.Module] | None:
    if not vars(type(part)).get("calls_layers_under_autocast") or _is_watched(part):
        return None
    layers = []
    for child in part._modules.values():
        if child is None:
            continue
        is_layer = type(child) in _LAYERS
        if _is_watched(child) or not (is_layer or hasattr(type(child), "stability_flag")):
            return None
        if is_layer:
            layers.append(child)
    return layers


def _is_watched(module: nn.Module) -> bool:
    hooks = module._forward_pre_hooks or module._forward_hooks or module._backward_hooks
    return bool(hooks) or "forward" in vars(module)


class _HalfWeights:
    """An instance attribute hides the parameter of the same name, which stays where it is."""

    def __init__(self, layers: list[nn.Module], dtype: torch.dtype, is_complete: bool) -> None:
        self._dtype, self._is_complete = dtype, is_complete
        self._slots = [
            (vars(layer), name, weight)
            for layer in layers
            for name, weight in layer._parameters.items()
            if type(weight) is nn.Parameter
            and weight.requires_grad
            and weight.dtype == torch.float32
        ]

    def __enter__(self) -> torch.dtype | None:
        if self._slots:
            copies = CastAll.apply(self._dtype, *(weight for *_, weight in self._slots))
            for (attributes, name, _), copy in zip(self._slots, copies, strict=True):
                attributes[name] = copy
        return self._dtype if self._is_complete else None

    def __exit__(self, *exception: Any) -> None:
        for attributes, name, _ in self._slots:
            attributes.pop(name, None)
