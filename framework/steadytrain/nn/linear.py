"""Linear layers that run faster on some CPUs: through oneDNN, or on padded rows."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from steadytrain.nn.fused import may_fuse
from steadytrain.stability.precision import autocast_dtype, compute_dtype

_FEWEST_ROWS = 2000  # fewer do not repay oneDNN's reordering of the weights
_ROW_MULTIPLE, _FEWEST_WEIGHTS = 64, 100_000


class Linear(nn.Linear):
    """An `nn.Linear` that the trainer tunes for the CPU. The results differ only by rounding."""

    convolves = False  # when it trains on many fp32 rows
    pads_rows = False  # when it trains in bf16

    def forward(self, x: Tensor) -> Tensor:
        if self.pads_rows and autocast_dtype(x) == torch.bfloat16 and may_fuse():
            return _on_padded_rows(x, self.weight, self.bias)
        if not self.convolves:
            return functional.linear(x, self.weight, self.bias)
        has_many_rows = x.numel() >= _FEWEST_ROWS * self.in_features
        is_fp32 = compute_dtype(x) == self.weight.dtype == torch.float32
        if not (self.training and has_many_rows and is_fp32):
            return super().forward(x)
        if torch.compiler.is_compiling():
            return _opaque_convolve(x, self.weight, self.bias)
        if is_in_torch_dispatch_mode(False):  # the doctor should name the matmul as written
            return super().forward(x)
        return _convolve(x, self.weight, self.bias)


def convolve_where_faster(model: nn.Module) -> None:
    """For data of one shape, since oneDNN builds a kernel for each."""
    if _convolves_faster():
        for module in model.modules():
            if isinstance(module, Linear) and module.weight.is_cpu:
                module.convolves = True


def pad_rows(model: nn.Module) -> None:
    """For data of many shapes on a CPU with bf16 units, where oneDNN builds a matmul for each."""
    for module in model.modules():
        if isinstance(module, Linear):
            module.pads_rows = True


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


def _on_padded_rows(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    padded = functional.pad(rows, (0, 0, 0, -len(rows) % _ROW_MULTIPLE))
    return functional.linear(padded, weight, bias)[: len(rows)].view(*x.shape[:-1], len(weight))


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
