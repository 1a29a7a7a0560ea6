"""Training steps in fewer kernel launches, for the eager mode of our own blocks.

The results are those of the plain operations, which run wherever `may_fuse` is false.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from steadytrain.stability.backends import is_unfused
from steadytrain.stability.precision import no_autocast


def may_fuse() -> bool:
    """The compiler fuses by itself, and `vmap` and `jvp` have no rules for these functions."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return False
    is_transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    return not (is_transformed or torch.jit.is_tracing() or is_unfused())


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
