"""Training steps in fewer kernel launches, for the eager mode of our own blocks.

The results are those of the plain operations, which run wherever `may_fuse` is false.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from steadytrain.stability.mixed_dtypes import is_mixing
from steadytrain.stability.precision import autocast_dtype, may_fuse, no_autocast

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d)


class GatedAdd(torch.autograd.Function):
    """`stream + gate * branch`, where only `branch` may be in half precision."""

    @staticmethod
    def forward(context: Any, stream: Tensor, branch: Tensor, gate: Tensor) -> Tensor:
        context.save_for_backward(branch, gate)
        with no_autocast(stream):  # it would cast `branch` in a kernel of its own
            return torch.addcmul(stream, gate, branch)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        branch, gate = context.saved_tensors
        of_gate = (grad * branch).sum_to_size(gate.shape)
        if torch.is_grad_enabled():  # for a second derivative, which `out=` does not allow
            return grad, grad * gate, of_gate
        return grad, torch.mul(grad, gate, out=torch.empty_like(branch)), of_gate


class ScaleAndShift(torch.autograd.Function):
    """`(x * factor + shift).to(dtype)`, for operands of one dtype and of (batch, 1, width)."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, shift: Tensor, factor: Tensor, dtype: torch.dtype
    ) -> Tensor:
        context.save_for_backward(x, factor)
        return torch.addcmul(shift, x, factor, out=torch.empty_like(x, dtype=dtype))

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, factor = context.saved_tensors
        if _copies_mixed_operands(grad):
            grad = grad.to(x.dtype)
        of_shift = grad.sum(1, keepdim=True, dtype=x.dtype)
        of_factor = (grad * x).sum(1, keepdim=True)
        return grad * factor, of_shift, of_factor, None


class CastAll(torch.autograd.Function):
    """Casts fp32 tensors in one launch, and their gradients in another."""

    @staticmethod
    def forward(context: Any, dtype: torch.dtype, *tensors: Tensor) -> tuple[Tensor, ...]:
        return _cast_all(tensors, dtype)

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return None, *grads  # autograd casts each, and can differentiate that
        return None, *_cast_all(grads, torch.float32)


def _copies_mixed_operands(like: Tensor) -> bool:
    """A GPU's kernel converts values as it reads them. A CPU's makes a converted copy first."""
    return like.is_cpu


def _cast_all(tensors: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, ...]:
    memory = tensors[0].new_empty(sum(tensor.numel() for tensor in tensors), dtype=dtype)
    copies = torch._utils._unflatten_dense_tensors(memory, tensors)
    torch._foreach_copy_(copies, list(tensors))
    return tuple(copies)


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
        is_layer = type(child) in _LAYERS or vars(type(child)).get("cpu_tuning") == "linear"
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
