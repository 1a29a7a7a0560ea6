"""Speed and memory on particular CPUs, applied to a model from outside.

No result depends on this file, except for rounding. A layer opts in with `cpu_tuning`.
"""

import ctypes
import os
import platform
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from steadytrain._util.tensors import tensors_in
from steadytrain.stability.precision import (
    Precision,
    autocast_dtype,
    compute_dtype,
    is_emulated,
    may_fuse,
    no_autocast,
)

_FEWEST_ROWS = 2000  # fewer do not repay oneDNN's reordering of the weights
_ROW_MULTIPLE, _FEWEST_WEIGHTS = 64, 100_000
_LONG_SEQUENCE = 256  # from about here, bf16 units make up for the bf16 kernel's overhead
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MOST_BYTES_KEPT_FREE, _BYTES_WORTH_TRIMMING = 2**30, 2**18
_LARGEST_BLOCK_ON_THE_HEAP = 2**25  # glibc's limit. It stops rising to it once either is set


def tune_layers(model: nn.Module, precision: Precision, has_varying_shapes: bool) -> None:
    """For a model on a CPU. oneDNN builds a kernel for each shape, so the shapes decide."""
    mixins: dict[str, type] = {}
    if precision == "bf16" and not torch.cpu._is_amx_tile_supported():
        mixins["attention"] = _AttendsInFp32
    if has_varying_shapes and _builds_matmul_kernels(precision):
        mixins["linear"] = _PadsRows
    elif not has_varying_shapes and _convolves_faster():
        mixins["linear"] = _Convolves
    for module in model.modules():
        kind: type = type(module)
        if mixin := mixins.get(vars(kind).get("cpu_tuning", "")):  # a subclass has not opted in
            module.__class__ = _mixed_in(mixin, kind)


def tune_process(precision: Precision, has_varying_shapes: bool) -> None:
    """These settings cannot be undone, so only the command makes them, and not `train()`."""
    if platform.libc_ver()[0] == "glibc":  # keeping freed memory spares each step its page faults
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, _MOST_BYTES_KEPT_FREE)
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _LARGEST_BLOCK_ON_THE_HEAP)
    if has_varying_shapes:
        # The turnover of oneDNN's 1,024 cached kernels fragments the heap, which then grows for
        # thousands of steps. Matmuls on padded rows recur, so they get more room.
        capacity = "128" if _builds_matmul_kernels(precision) else "16"
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", capacity)
        os.environ.setdefault("LRU_CACHE_CAPACITY", "16")


def release_freed_memory() -> None:
    """Returns the heap's free pages to the system. It changes no setting, so any process may."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def on_a_trimmed_heap(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """On a CPU, autograd's small objects split up what earlier blocks freed, which wastes it."""
    inputs = tensors_in((args, kwargs)) if torch.is_grad_enabled() else []
    if inputs and inputs[0].is_cpu and inputs[0].nbytes >= _BYTES_WORTH_TRIMMING:
        release_freed_memory()
    return forward(*args, **kwargs)


def fast_inference() -> AbstractContextManager[Any]:
    """Runs any model's large fp32 linear layers on oneDNN, where that is twice as fast as MKL."""
    return _OneDnnLinear() if _convolves_faster() and not torch.is_grad_enabled() else nullcontext()


class _OneDnnLinear(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and len(args) == 3:
            x, weight, _ = args
            is_fp32 = compute_dtype(x) == weight.dtype == torch.float32
            if is_fp32 and x.is_cpu and weight.numel() >= _FEWEST_WEIGHTS:
                return torch.ops.mkldnn._linear_pointwise(*args, "none", [], "")
        return func(*args, **kwargs or {})


class _AttendsInFp32(nn.Module):
    """Without Intel's AMX, a CPU's fused kernel has a high cost for each head in bf16."""

    def attend(self, projected: Tensor, *arguments: Tensor | None) -> Tensor:
        attend = super().attend  # type: ignore[misc]
        is_short = projected.shape[1] < _LONG_SEQUENCE
        is_candidate = projected.dtype == torch.bfloat16 and may_fuse()
        if not (is_candidate and (is_short or not torch.cpu._is_avx512_bf16_supported())):
            return attend(projected, *arguments)
        with no_autocast(projected):
            return attend(projected.float(), *arguments).to(projected.dtype)


class _PadsRows(nn.Linear):
    """Trains in bf16 on a multiple of 64 rows, so that oneDNN's kernels recur."""

    def forward(self, x: Tensor) -> Tensor:
        if not (autocast_dtype(x) == torch.bfloat16 and may_fuse()):
            return functional.linear(x, self.weight, self.bias)
        rows = x.reshape(-1, x.shape[-1])
        padded = functional.pad(rows, (0, 0, 0, -len(rows) % _ROW_MULTIPLE))
        products = functional.linear(padded, self.weight, self.bias)
        return products[: len(rows)].view(*x.shape[:-1], self.out_features)


class _Convolves(nn.Linear):
    """Trains on many fp32 rows as a convolution."""

    def forward(self, x: Tensor) -> Tensor:
        has_many_rows = x.numel() >= _FEWEST_ROWS * self.in_features
        if (
            self.training
            and has_many_rows
            and compute_dtype(x) == self.weight.dtype == torch.float32
        ):
            if torch.compiler.is_compiling():
                return _opaque_convolve(x, self.weight, self.bias)
            if not is_in_torch_dispatch_mode(False):  # the doctor names the matmul as written
                return _convolve(x, self.weight, self.bias)
        return functional.linear(x, self.weight, self.bias)


@cache
def _mixed_in(mixin: type, kind: type) -> Any:
    if issubclass(kind, mixin):
        return kind
    # These marks count only in a class's own body.
    marks = {k: v for k, v in vars(kind).items() if k.startswith(("cpu_", "calls_layers_"))}
    return type(kind.__name__, (mixin, kind), marks)


def _builds_matmul_kernels(precision: Precision) -> bool:
    """A CPU's native bf16 matmuls go through oneDNN."""
    return precision == "bf16" and not is_emulated(torch.device("cpu"), precision)


def _convolves_faster() -> bool:
    """On AMD's CPUs with AVX-512, oneDNN's convolutions outrun MKL's matmuls."""
    backends = torch.backends
    if not (backends.mkl.is_available() and backends.cpu.get_cpu_capability() == "AVX512"):
        return False
    try:
        with Path("/proc/cpuinfo").open("rb") as listing:
            return b"AuthenticAMD" in listing.read(200)
    except OSError:
        return False


def _as_picture(rows: Tensor) -> Tensor:
    return rows.reshape(1, rows.shape[0], -1, rows.shape[-1]).permute(0, 3, 1, 2)  # channels last


def _as_rows(picture: Tensor, like: Tensor) -> Tensor:
    return picture.permute(0, 2, 3, 1).contiguous().view(*like.shape[:-1], picture.shape[1])


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _as_rows(functional.conv2d(_as_picture(x), weight[:, :, None, None], bias), x)


def _gradients(grad: Tensor, x: Tensor, weight: Tensor, wanted: list[bool]) -> list[Tensor]:
    """The wanted ones of those of the input, the weight and the bias."""
    tensors = _as_picture(grad), _as_picture(x), weight[:, :, None, None]
    of_x, of_weight, of_bias = torch.ops.aten.convolution_backward(
        *tensors, weight.shape[:1], [1, 1], [0, 0], [1, 1], False, [0, 0], 1, wanted
    )
    return (
        ([_as_rows(of_x, x)] if wanted[0] else [])
        + ([of_weight.flatten(1).contiguous()] if wanted[1] else [])
        + ([of_bias] if wanted[2] else [])
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    found = iter(_opaque_gradients(grad, *ctx.saved_tensors, list(ctx.needs_input_grad)))
    return tuple(next(found) if is_wanted else None for is_wanted in ctx.needs_input_grad)


# The compiler would copy a convolution's operands between layouts, at the cost of the whole gain.
_opaque_convolve = torch.library.custom_op("steadytrain::convolve", _convolve, mutates_args=())
_opaque_gradients = torch.library.custom_op("steadytrain::gradients", _gradients, mutates_args=())
_opaque_convolve.register_fake(_convolve)
_opaque_gradients.register_fake(_gradients)
_opaque_convolve.register_autograd(_backward, setup_context=_save)
