"""Clamp gradients while backward runs, before a huge one reaches the layers below."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from steadytrain._util.tensors import map_tensors
from steadytrain.stability.flags import ClampBounds, ClampSpec


def clamp_grad(tensor: Tensor, bounds: ClampSpec, loss_scale: float = 1.0) -> Tensor:
    """A copy of `tensor` whose gradient is clamped during backward. NaN passes through.

    `bounds` is 5 for [-5, 5], or [-1, 5], or [-1, 5, True] to warn when an infinite value is
    clamped. They are in unscaled units: pass the loss scale if you use one.
    """
    parsed = ClampBounds.parse(bounds)

    def clamp(gradient: Tensor) -> Tensor:
        if parsed.warn and gradient.isinf().any():
            warnings.warn("clamp_grad clamped an infinite gradient", RuntimeWarning, stacklevel=1)
        return _clamped(gradient, parsed, loss_scale)

    return _with_gradient_hook(tensor, clamp)


class GradClamp:
    """Clamps gradients at module boundaries, and counts the changed values on the device."""

    def __init__(self, bounds: ClampBounds) -> None:
        self.bounds = bounds
        self.loss_scale = 1.0
        self.counts: dict[
            str, Tensor
        ] = {}  # by module: values clamped, and the infinite among them

    def attach(self, name: str, module: nn.Module) -> list[RemovableHandle]:
        def clamp(gradient: Tensor) -> Tensor:
            clamped = _clamped(gradient, self.bounds, self.loss_scale)
            changed = (clamped - gradient).abs() > 0  # not `!=`, which NaN would satisfy
            counts = torch.stack([changed.sum(), gradient.isinf().sum()])
            self.counts[name] = self.counts.get(name, 0) + counts
            return clamped

        return hook_border_gradients(module, clamp)


def hook_border_gradients(
    module: nn.Module, hook: Callable[[Tensor], Tensor]
) -> list[RemovableHandle]:
    """Pass each gradient that enters or leaves the module through `hook`."""

    def hooked(value: Any) -> Any:
        return map_tensors(lambda tensor: _with_gradient_hook(tensor, hook), value)

    return [
        module.register_forward_pre_hook(lambda _, *inputs: hooked(inputs), with_kwargs=True),
        module.register_forward_hook(lambda _, __, output: hooked(output)),
    ]


def _clamped(gradient: Tensor, bounds: ClampBounds, loss_scale: float) -> Tensor:
    limit = torch.finfo(gradient.dtype).max
    return gradient.clamp(
        max(bounds.low * loss_scale, -limit), min(bounds.high * loss_scale, limit)
    )


def _with_gradient_hook(tensor: Tensor, hook: Callable[[Tensor], Tensor]) -> Tensor:
    if not (tensor.requires_grad and tensor.is_floating_point() and torch.is_grad_enabled()):
        return tensor
    # A copy, as a view would lose its hook to a later in-place operation.
    copied = tensor.clone()
    copied.register_hook(lambda gradient: None if gradient is None else hook(gradient))
    return copied
