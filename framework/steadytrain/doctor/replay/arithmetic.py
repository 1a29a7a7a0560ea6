"""How a replay computes: as in the user's loop, in fp32, or in fp32 with half precision's digits.

This acts below autograd, which therefore saves the stored weights, and never a wide copy of them.
"""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from steadytrain._util.tensors import map_tensors
from steadytrain.doctor.replay.tensors import float_tensors, is_finite, with_same_strides
from steadytrain.stability.precision import (
    DTYPES,
    HALF_DTYPES,
    call_rounded,
    call_widened,
    is_emulated,
    widen,
)

_aten = torch.ops.aten
_LOOKUPS = {_aten.embedding, _aten.index_select, _aten.index}
# Some CPUs have fp16 matmuls, but no fp16 LSTM.
_RECURRENT = {_aten.mkldnn_rnn_layer.default, _aten.mkldnn_rnn_layer_backward.default}
_FIRST_FACTOR = {_aten.mm: 0, _aten.bmm: 0, _aten.addmm: 1, _aten.baddbmm: 1}


class Arithmetic:
    def __init__(
        self,
        device: torch.device,
        in_fp32: bool = False,
        digits_of: torch.dtype | None = None,
        keeps_finite: bool = False,
    ) -> None:
        """With `digits_of`, fp32 matmuls round as that dtype's do, but never leave their range.

        `keeps_finite` replaces each non-finite value that an operation takes or gives.
        """
        self._emulated = {dtype for name, dtype in DTYPES.items() if is_emulated(device, name)}
        self.in_fp32, self._digits_of, self._keeps_finite = in_fp32, digits_of, keeps_finite

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        if not self._keeps_finite or func.is_view:
            return self._compute(func, args, kwargs)
        if not func._schema.is_mutable:
            args, kwargs = map_tensors(_made_finite, (args, kwargs))
        result = self._compute(func, args, kwargs)
        for output in float_tensors(result):
            if not is_finite(output):
                output.copy_(_made_finite(output))
        return result

    def _compute(self, func: Any, args: Any, kwargs: Any) -> Any:
        if not self.in_fp32:
            is_slow = bool(args) and getattr(args[0], "dtype", None) in self._emulated
            emulates = is_slow or func in _RECURRENT
            return call_rounded(func, args, kwargs) if emulates else func(*args, **kwargs)
        if kwargs.get("dtype") in HALF_DTYPES:  # the model's own `x.half()`
            kwargs = kwargs | {"dtype": torch.float32}
        if func.is_view or func._schema.is_mutable:
            return func(*args, **kwargs)
        if getattr(func, "overloadpacket", None) in _LOOKUPS:
            return widen(func(*args, **kwargs))
        rounds = self._digits_of and _is_matmul(func)
        wide: Callable[[Tensor], Tensor] = self._rounded if rounds else widen
        if is_fused_attention(func):
            wide = partial(with_same_strides, wide)
        result = call_widened(func, args, kwargs, wide)
        if not rounds:
            return result
        if isinstance(result, Tensor):
            return self._rounded(result)
        return (result[0] if result[0] is None else self._rounded(result[0]), *result[1:])

    def _rounded(self, tensor: Tensor) -> Tensor:
        if tensor.dtype != torch.float32 or self._digits_of is None:
            return widen(tensor)
        kept_bits = -round(math.log2(torch.finfo(self._digits_of).eps))
        last_place = 1 << (23 - kept_bits)
        bits = (tensor.view(torch.int32) + last_place // 2).bitwise_and_(-last_place)
        return bits.view(torch.float32)


class MatmulFlops:
    def __init__(self) -> None:
        self._by_dtype: Counter[torch.dtype] = Counter()

    @property
    def total(self) -> int:
        return self._by_dtype.total()

    @property
    def half_share(self) -> float | None:
        half = sum(self._by_dtype[dtype] for dtype in HALF_DTYPES)
        return half / self.total if self.total else None

    @property
    def half_dtypes(self) -> list[torch.dtype]:
        """The most used first."""
        return [dtype for dtype, n in self._by_dtype.most_common() if n and dtype in HALF_DTYPES]

    def count(self, func: Any, args: Any, result: Any) -> None:
        """Of the forward pass."""
        packet = func.overloadpacket
        if packet in _FIRST_FACTOR:
            self._by_dtype[result.dtype] += result.numel() * args[_FIRST_FACTOR[packet]].shape[-1]
        elif packet is _aten.convolution:
            positions = args[0] if args[6] else result  # a transposed one spreads each input
            self._by_dtype[result.dtype] += positions.numel() * args[1][0].numel()
        elif is_fused_attention(func) and not args[0].is_nested:
            self._by_dtype[args[0].dtype] += 2 * args[0].numel() * args[1].shape[-2]


def _made_finite(tensor: Tensor) -> Tensor:
    """Probabilities, scales and lengths can all be 1."""
    is_spoiled = float_tensors(tensor) and not is_finite(tensor)
    return tensor.nan_to_num(1.0, 1.0, 1.0) if is_spoiled else tensor


def is_fused_attention(func: Any) -> bool:
    """Forward or backward."""
    return func.__name__.startswith("_scaled_dot_product")


def _is_matmul(func: Any) -> bool:
    name = func.overloadpacket.__name__
    is_attention = is_fused_attention(func) and "backward" not in name
    return is_attention or func.overloadpacket in _FIRST_FACTOR or name.startswith("convolution")
