"""True fp32, bf16 and fp16, on a CPU as on CUDA, and the loss scale that fp16 needs."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal, Self

import torch
from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

from steadytrain.config.section import Section
from steadytrain.stability.kernels import without_cudnn_attention

Precision = Literal["fp32", "bf16", "fp16"]
DTYPES: dict[Precision, torch.dtype] = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}
HALF_DTYPES = (torch.bfloat16, torch.float16)
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
_NARROW_DTYPES = (*HALF_DTYPES, *FP8_DTYPES)
FP16_MAX = torch.finfo(torch.float16).max

_UNFUSED = ContextVar("unfused", default=False)

_aten = torch.ops.aten
_MATMULS = {
    _aten.mm.default,
    _aten.addmm.default,
    _aten.bmm.default,
    _aten.baddbmm.default,
    _aten.convolution.default,
    _aten.convolution_backward.default,
    _aten.mkldnn_rnn_layer.default,
    _aten.mkldnn_rnn_layer_backward.default,
}
_LINEAR = (_aten.mm.default, _aten.addmm.default)
_LEAST_IN_BUFFER, _LARGEST_COPY = 2**20, 2**24  # values
_MATMULS_INTO = {_aten.mm.out, _aten.addmm.out, _aten.bmm.out}  # as compiled code calls them
_CEILING = 2.0**24


def main_device(tensors: Iterable[Tensor]) -> torch.device:
    """The accelerator, if any of them is on one. An embedding, say, may be left on the CPU."""
    found = (tensor.device for tensor in tensors if not (tensor.is_cpu or tensor.is_meta))
    return next(found, torch.device("cpu"))


def autocast(device: torch.device, precision: Precision) -> AbstractContextManager[Any]:
    """For the forward pass."""
    if precision == "fp32":
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, DTYPES[precision])


def fast_matmuls(device: torch.device, precision: Precision) -> AbstractContextManager[Any]:
    """For forward and backward together. It acts only on a CPU without units for the precision."""
    return _RoundedMatmuls() if is_emulated(device, precision) else nullcontext()


def is_emulated(device: torch.device, precision: Precision) -> bool:
    if device.type != "cpu" or precision == "fp32":
        return False
    return not getattr(torch.ops.mkldnn, f"_is_mkldnn_{precision}_supported", lambda: False)()


@contextmanager
def inference(device: torch.device, precision: Precision) -> Iterator[None]:
    with torch.no_grad(), fast_matmuls(device, precision), autocast(device, precision):
        yield


@contextmanager
def evaluating(model: nn.Module, device: torch.device, precision: Precision) -> Iterator[None]:
    with eval_mode(model), inference(device, precision), without_cudnn_attention():
        yield


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}  # a frozen part stays frozen
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def no_autocast(like: Tensor) -> AbstractContextManager[Any]:
    if torch.compiler.is_compiling():
        return torch.autocast(like.device.type, enabled=False)
    return torch._C._DisableAutocast()  # the same, in a tenth of the host's time


def compute_dtype(like: Tensor) -> torch.dtype:
    """The dtype in which a matrix product of this tensor would run."""
    return autocast_dtype(like) or like.dtype


def autocast_dtype(like: Tensor) -> torch.dtype | None:
    device = device_type(like)
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def device_type(tensor: Tensor) -> str:
    """For autocast, which does not know the meta device, where offloaded weights wait."""
    if tensor.is_cpu:  # several times as fast as asking for the device
        return "cpu"
    return "cuda" if tensor.is_cuda else "cpu" if tensor.is_meta else tensor.device.type


def is_narrow(tensor: Tensor) -> bool:
    return tensor.dtype in _NARROW_DTYPES


def widen(tensor: Tensor) -> Tensor:
    """Half precision and fp8 become fp32. Everything else, fp64 and integers too, stays."""
    return tensor.float() if is_narrow(tensor) else tensor


def call_rounded(
    func: Any, args: Any, kwargs: Any, wide: Callable[[Tensor], Tensor] = widen
) -> Any:
    """Multiply half-precision operands in fp32 and round the result, as tensor cores do.

    The results overflow where native ones do, and come many times sooner. Operands that
    disagree go to the native kernel, which refuses them as it would in the user's own loop.
    """
    if func not in _MATMULS or args[0].dtype not in HALF_DTYPES:
        return func(*args, **kwargs)
    dtype = args[0].dtype
    is_recurrent = func.overloadpacket.__name__.startswith("mkldnn_rnn")  # its states may be fp32
    floats = (a for a in args if isinstance(a, Tensor) and a.is_floating_point())
    # Layerwise casting has put a weight back into fp8 by backward, and oneDNN accepts that.
    accepted = (dtype, *FP8_DTYPES) if func is _aten.convolution_backward.default else (dtype,)
    if not is_recurrent and any(operand.dtype not in accepted for operand in floats):
        return func(*args, **kwargs)
    result = call_widened(func, args, kwargs, wide)
    if isinstance(result, Tensor):
        return result.to(dtype)
    return tuple(
        part.to(dtype) if part is not None and part.is_floating_point() else part for part in result
    )


def call_widened(
    func: Any, args: Any, kwargs: Any, wide: Callable[[Tensor], Tensor] = widen
) -> Any:
    """An ATen operation on widened operands. A large matrix is widened a part at a time."""
    if func in _LINEAR and args[-1].numel() > _LARGEST_COPY:
        *biases, rows, matrix = args
        rows, columns = wide(rows), max(_LARGEST_COPY // len(matrix), 1)
        whole = [bias.expand(len(rows), matrix.shape[1]) for bias in biases]
        parts = zip(*(tensor.split(columns, 1) for tensor in (*whole, matrix)), strict=True)
        return torch.cat([func(*map(wide, b), rows, wide(part), **kwargs) for *b, part in parts], 1)

    def visit(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [visit(item) for item in value]
        return wide(value) if isinstance(value, Tensor) else value

    return func(*visit(args), **{key: visit(value) for key, value in kwargs.items()})


class _RoundedMatmuls(TorchDispatchMode):
    _buffer: Tensor | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.compile would run the model eagerly, and not say so

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in _MATMULS_INTO and args[0].dtype in HALF_DTYPES:
            return kwargs.pop("out").copy_(call_rounded(func.overloadpacket.default, args, kwargs))
        if func in _LINEAR and _LEAST_IN_BUFFER <= (matrix := args[-1]).numel() <= _LARGEST_COPY:
            return call_rounded(func, args, kwargs, partial(self._widened, matrix))
        return call_rounded(func, args, kwargs)

    def _widened(self, matrix: Tensor, tensor: Tensor) -> Tensor:
        """Weights share one buffer. A new copy of each would leave the heap full of holes."""
        if tensor is not matrix or type(tensor) not in (Tensor, nn.Parameter):
            return widen(tensor)
        if self._buffer is None:  # its pages take up memory only once they are used
            self._buffer = torch.empty(_LARGEST_COPY, dtype=torch.float32, device=tensor.device)
        rows, columns = tensor.shape
        strides = (1, rows) if tensor.stride(0) == 1 else (columns, 1)
        return self._buffer.as_strided(tensor.shape, strides).copy_(tensor)


@contextmanager
def unfused() -> Iterator[None]:
    """Our blocks run each operation alone, so that the doctor can tell which one failed."""
    token = _UNFUSED.set(True)
    try:
        yield
    finally:
        _UNFUSED.reset(token)


class LossScaleConfig(Section):
    initial: float = Field(2.0**14, gt=0, le=_CEILING)
    """The loss scale at the first step, in fp16."""
    floor: PositiveFloat = 1.0
    """Gradients that are not finite at this scale make a bad step, not an overflow."""
    growth_every: PositiveInt = 1000
    """The scale doubles after this many good steps without overflow."""

    @model_validator(mode="after")
    def _starts_above_floor(self) -> Self:
        if self.initial < self.floor:
            raise ValueError("initial must not be below floor")
        return self


class LossScale:
    """torch's GradScaler halves on every bad step, down to zero. This one is told of overflow."""

    def __init__(self, config: LossScaleConfig, enabled: bool) -> None:
        self._growth_every = config.growth_every
        self._ceiling = _CEILING if enabled else 1.0
        self.floor = config.floor if enabled else 1.0
        self.value = config.initial if enabled else 1.0
        self._good_steps = 0

    def lower(self) -> None:
        self.value = max(self.value / 2, self.floor)
        self._good_steps = 0

    def count_good_step(self) -> None:
        self._good_steps = (self._good_steps + 1) % self._growth_every
        if self._good_steps == 0:
            self.value = min(self.value * 2, self._ceiling)

    def state_dict(self) -> dict[str, float]:
        return {"value": self.value, "good_steps": self._good_steps}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.value = min(max(state["value"], self.floor), self._ceiling)
        self._good_steps = int(state["good_steps"])


def may_fuse() -> bool:
    """The compiler fuses by itself, and `vmap` and `jvp` have no rules for our fused functions."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return False
    is_transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    return not (is_transformed or torch.jit.is_tracing() or _UNFUSED.get())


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
