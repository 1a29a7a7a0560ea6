"""Small questions about a tensor's values."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from steadytrain._util.tensors import in_memory_order, tensors_in
from steadytrain.stability.precision import FP8_DTYPES


def float_tensors(value: Any) -> list[Tensor]:
    return [
        tensor
        for tensor in tensors_in(value)
        if (tensor.is_floating_point() or tensor.is_complex())
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and tensor.numel()
    ]


def with_same_strides(change: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """For a `change` of each value by itself. Fused attention refuses a mask with other strides."""
    if tensor.layout != torch.strided or tensor.is_nested or not tensor.numel():
        return change(tensor)
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    span = 1 + sum((size - 1) * stride for size, stride in steps)
    return change(tensor.as_strided([span], [1])).as_strided(tensor.shape, tensor.stride())


def extremes(tensor: Tensor) -> tuple[float, float]:
    """NaN if it holds any."""
    low, high = in_memory_order(_real(tensor)).aminmax()
    return low.item(), high.item()


def is_finite(tensor: Tensor) -> bool:
    return all(map(math.isfinite, extremes(tensor)))


def only_minus_infinity(tensor: Tensor) -> bool:
    """Whether -inf is its one kind of non-finite value, as in a mask."""
    low, high = extremes(tensor)
    return low == -math.inf and high < math.inf


def is_additive_mask(tensor: Tensor) -> bool:
    """Zeros and one constant, such as -1e9, fp16's minimum or -inf."""
    if tensor.is_complex() or not (lowest := tensor.min()) <= -1e3:
        return False
    return bool(((tensor == 0) | (tensor == lowest)).all())


def summary(tensor: Tensor) -> str:
    values = _real(tensor)
    if is_finite(values):  # as a weight is, which may be too large to copy
        finite, counts = values, {}
    else:
        finite = values.flatten()[values.isfinite().flatten()]
        counts = {"NaN": int(values.isnan().sum()), "inf": int(values.isinf().sum())}
    parts = ["{:.4g} to {:.4g}".format(*extremes(finite))] if finite.numel() else []
    parts += [f"{count} {kind}" for kind, count in counts.items() if count]
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}: {', '.join(parts)}"


def _real(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if tensor.dtype in FP8_DTYPES:  # few kernels take it
        return tensor.half()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
