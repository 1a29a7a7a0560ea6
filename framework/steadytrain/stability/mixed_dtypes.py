"""Let fp32 values pass through code that was written for one half-precision dtype.

Elementwise operations promote by themselves. This mode handles those that reject mixed dtypes,
and skips the casts and clips that would take marked tensors back to half precision.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from steadytrain.stability.patching import Forward
from steadytrain.stability.precision import (
    FP8_DTYPES,
    FP16_MAX,
    HALF_DTYPES,
    autocast_dtype,
    widen,
)

_MARK = "_steadytrain_stays_wide"
_WIDENED_FROM = "_steadytrain_widened_from"
_VALUES_AT_ONCE = 2**19
_LOWEST_FP16_CLIP = 0.9 * FP16_MAX  # models clip at the limit, or a little below it


def kept_wide(tensor: Tensor) -> Tensor:
    """Upcasts to fp32, and marks the tensor to stay so. Sums and views inherit the mark."""
    if is_marked(tensor) or not tensor.is_floating_point():
        return tensor
    wide = widen(tensor)
    if wide is tensor:
        if tensor.is_nested or tensor.layout != torch.strided:
            return tensor
        wide = tensor.view_as(tensor)  # the caller's tensor gets no attribute
    setattr(wide, _MARK, True)
    return wide


def widened_branch(output: Tensor) -> Tensor:
    """Upcasts to fp32, and notes the old dtype for a block that only feeds it to another layer."""
    wide = widen(output)
    # torch.compile removes such a round trip, and inference tensors have no version counter.
    if wide is not output and not (torch.compiler.is_compiling() or wide.is_inference()):
        setattr(wide, _WIDENED_FROM, (output.dtype, wide._version))
    return wide


def rounded(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts to `dtype`, even if the tensor is marked to stay in fp32."""
    if tensor.dtype == dtype or not tensor.is_floating_point():
        return tensor
    return torch.empty_like(tensor, dtype=dtype).copy_(tensor)


def is_marked(value: Any) -> bool:
    return isinstance(value, Tensor) and getattr(value, _MARK, False)


def call_mixed(in_fp32: bool, forward: Forward, args: Any, kwargs: Any) -> Any:
    """Call `forward` under the mode. With `in_fp32`, mixed dtypes always resolve to fp32."""
    mode = _open_mode()
    if mode and (mode.in_fp32 or not in_fp32):
        return forward(*args, **kwargs)
    if torch.compiler.is_compiling():
        # Under activation checkpointing, torch.compile treats entering a mode as a side effect.
        unchecked = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
        return unchecked(_call_in_new_mode, in_fp32, forward, args, kwargs)
    if mode is None:
        return _call_in_new_mode(in_fp32, forward, args, kwargs)
    mode.in_fp32 = True  # a second mode would see every operation a second time
    try:
        return forward(*args, **kwargs)
    finally:
        mode.in_fp32 = False


def is_mixing() -> bool:
    return _open_mode() is not None


def outside_mode(work: Callable[..., Any], *args: Any) -> Any:
    """Only for speed: under the mode, even reading a tensor's dtype is a call into Python."""
    if torch.compiler.is_compiling() or not (depth := torch._C._len_torch_function_stack()):
        return work(*args)
    if not isinstance(torch._C._get_function_stack_at(depth - 1), _MixedDtypes):
        return work(*args)
    mode = torch._C._pop_torch_function_stack()
    try:
        return work(*args)
    finally:
        torch._C._push_on_torch_function_stack(mode)


def _open_mode() -> "_MixedDtypes | None":
    for depth in range(torch._C._len_torch_function_stack() - 1, -1, -1):
        if isinstance(mode := torch._C._get_function_stack_at(depth), _MixedDtypes):
            return mode
    return None


def _call_in_new_mode(in_fp32: bool, forward: Forward, args: Any, kwargs: Any) -> Any:
    with _MixedDtypes(in_fp32):
        return forward(*args, **kwargs)


class _MixedDtypes(TorchFunctionMode):
    def __init__(self, in_fp32: bool) -> None:
        super().__init__()
        self.in_fp32 = in_fp32

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if (rule := _RULES.get(name)) is None:
            return func(*args, **kwargs)
        if name == "unflatten" and torch.compiler.is_compiling():
            func = torch.unflatten  # torch 2.11 cannot compile the method under a mode
        # Shortcuts for most calls: a block makes hundreds, and each comes through here.
        if rule is _matmul and args and isinstance(args[0], Tensor) and autocast_dtype(args[0]):
            return func(*args, **kwargs)
        needs_mark = rule in _NEED_MARK_OR_FP8 or (rule is _cast and not self.in_fp32)
        if needs_mark and not kwargs and _are_ordinary(args):
            return func(*args)
        if kwargs.get("out") is not None or not (operands := _floats(args, kwargs)):
            return func(*args, **kwargs)
        return rule(func, args, kwargs, operands, self.in_fp32)


def _are_ordinary(args: Any) -> bool:
    for value in args:
        if isinstance(value, Tensor) and (hasattr(value, _MARK) or value.dtype in FP8_DTYPES):
            return False
    return True


def _matmul(func: Any, args: Any, kwargs: Any, operands: list[Tensor], in_fp32: bool) -> Any:
    """Runs in the weights' dtype, as it did before the residual stream was upcast."""
    if autocast_dtype(operands[0]):
        return func(*args, **kwargs)
    dtypes = [operand.dtype for operand in operands]
    if func.__name__ == "scaled_dot_product_attention" and dtypes[3:] == [torch.float32]:
        dtypes = dtypes[:3]  # an fp32 mask goes with any dtype
    usable = [dtype for dtype in dtypes if dtype not in FP8_DTYPES]
    is_uniform = len(usable) == len(dtypes) and all(dtype == dtypes[0] for dtype in dtypes)
    if is_uniform and not (in_fp32 and dtypes[0] in HALF_DTYPES):
        return func(*args, **kwargs)
    if in_fp32 and func.__name__ == "linear" and len(args) > 1 and _would_waste_memory(*args[:2]):
        product = _FrozenLinear.apply(widen(args[0]), args[1])
        bias = args[2] if len(args) > 2 else kwargs.get("bias")
        return product if bias is None else product + widen(bias)
    if in_fp32:
        return _call_with(widen, func, args, kwargs)
    of_weights = [t.dtype for t in operands if isinstance(t, nn.Parameter) and t.dtype in usable]
    target = [*of_weights, *(dtype for dtype in usable if dtype in HALF_DTYPES), torch.float32][0]
    return _call_with(lambda tensor: tensor.to(target), func, args, kwargs)


def _would_waste_memory(x: Tensor, weight: Tensor) -> bool:
    """Whether an fp32 copy of a frozen weight would be saved for backward, or be large on a CPU."""
    is_frozen_narrow = weight.dtype.itemsize < 4 and not weight.requires_grad
    return weight.ndim == 2 and is_frozen_narrow and (x.requires_grad or _is_large_on_cpu(weight))


def _is_large_on_cpu(weight: Tensor) -> bool:
    """A whole copy for each call would leave the heap full of holes."""
    return weight.is_cpu and weight.numel() > _VALUES_AT_ONCE


class _FrozenLinear(torch.autograd.Function):
    """Upcasts the weight again in backward, so that no fp32 copy of it is kept until then."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(weight)
        if _is_large_on_cpu(weight):
            parts = weight.split(max(_VALUES_AT_ONCE // weight.shape[1], 1))
            return torch.cat([torch.matmul(x, part.to(x.dtype).t()) for part in parts], -1)
        # Not a view of the matmul's result, as autograd would then reject an in-place activation.
        return torch.matmul(x, weight.to(x.dtype).t())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return gradient @ context.saved_tensors[0].to(gradient.dtype), None


def _promoted(func: Any, args: Any, kwargs: Any, operands: list[Tensor], in_fp32: bool) -> Any:
    """Norms and the like run in fp32 if operand dtypes differ, or autocast would reject them."""
    first = operands[0].dtype
    agree = all(operand.dtype == first for operand in operands)
    # torch's norms take half-precision input with fp32 weights, and return the input's dtype.
    has_wide_weights = func.__name__ in _NORMS and all(
        t.dtype == torch.float32 for t in operands[1:]
    )
    allowed = () if in_fp32 else [autocast_dtype(operands[0]) or first]
    is_usable = first.itemsize > 2 or (first in allowed and first not in FP8_DTYPES)
    joined = operands if func.__name__ in _JOINS else []
    if is_usable and (agree or has_wide_weights):
        return _pass_mark(func(*args, **kwargs), joined)
    copies = [widen(operand) for operand in operands]
    by_operand = list(zip(operands, copies, strict=True))
    result = _call_with(lambda t: next(c for o, c in by_operand if o is t), func, args, kwargs)
    if func.__name__ in _KEEP_STATISTICS:
        for operand, copy in by_operand[1:]:
            if copy is not operand and not isinstance(operand, nn.Parameter):
                operand.data.copy_(copy.detach())
    return _pass_mark(result, joined)


def _joined(func: Any, args: Any, kwargs: Any, operands: list[Tensor], in_fp32: bool) -> Any:
    """A branch's output that is concatenated with an MLP's hidden values goes into a matmul.

    Casting it back loses nothing, and costs far less than upcasting the hidden values.
    """
    if len(operands) == 2 and not (in_fp32 or torch.compiler.is_compiling()):
        branch, hidden = sorted(operands, key=lambda operand: -operand.dtype.itemsize)
        note = getattr(branch, _WIDENED_FROM, None)
        is_exact = note is not None and note == (hidden.dtype, branch._version)
        if is_exact and hidden.shape[-1:] > branch.shape[-1:]:
            return _call_with(lambda tensor: tensor.to(hidden.dtype), func, args, kwargs)
    return _promoted(func, args, kwargs, operands, in_fp32)


def _looked_up(func: Any, args: Any, kwargs: Any, operands: list[Tensor], in_fp32: bool) -> Any:
    """Only the rows that were looked up are upcast, not the table."""
    rows = func(*args, **kwargs)
    is_usable = rows.dtype not in FP8_DTYPES and autocast_dtype(rows) in (None, rows.dtype)
    return rows if is_usable and not in_fp32 else widen(rows)


def _written(func: Any, args: Any, kwargs: Any, operands: list[Tensor], in_fp32: bool) -> Any:
    """Values are written into a tensor in that tensor's dtype."""
    target = operands[0].dtype
    if not args or operands[0] is not args[0]:
        return func(*args, **kwargs)
    return _call_with(lambda tensor: tensor.to(target), func, args, kwargs)


def _summed(func: Any, args: Any, kwargs: Any, operands: list[Tensor], in_fp32: bool) -> Any:
    return _pass_mark(_arithmetic(func, args, kwargs, operands), operands)


def _scaled(func: Any, args: Any, kwargs: Any, operands: list[Tensor], in_fp32: bool) -> Any:
    """A stream times a number is still the stream. Times a tensor, it is being normalised."""
    result = _arithmetic(func, args, kwargs, operands)
    return _pass_mark(result, operands) if len(operands) == 1 else result


def _arithmetic(func: Any, args: Any, kwargs: Any, operands: list[Tensor]) -> Any:
    if any(operand.dtype in FP8_DTYPES for operand in operands):  # it does not promote
        return _call_with(lambda t: t.float() if t.dtype in FP8_DTYPES else t, func, args, kwargs)
    return func(*args, **kwargs)


def _viewed(func: Any, args: Any, kwargs: Any, operands: list[Tensor], in_fp32: bool) -> Any:
    return _pass_mark(func(*args, **kwargs), operands[:1])


def _cast(func: Any, args: Any, kwargs: Any, operands: list[Tensor], in_fp32: bool) -> Any:
    result, source = func(*args, **kwargs), args[0]
    stays_wide = is_marked(source) or (in_fp32 and not isinstance(source, nn.Parameter))
    if stays_wide and isinstance(result, Tensor) and result.dtype in HALF_DTYPES:
        result = source.to(result.device, torch.float32)
    return _pass_mark(result, [source])


def _clipped(func: Any, args: Any, kwargs: Any, operands: list[Tensor], in_fp32: bool) -> Any:
    bounds = [bound for bound in (*args[1:], *kwargs.values()) if bound is not None]
    is_for_fp16 = all(
        isinstance(bound, int | float) and _LOWEST_FP16_CLIP <= abs(bound) <= FP16_MAX
        for bound in bounds
    )
    if bounds and is_for_fp16 and (in_fp32 or is_marked(operands[0])):
        return operands[0]
    return _pass_mark(func(*args, **kwargs), operands[:1])


def _pass_mark(result: Any, operands: list[Tensor]) -> Any:
    if any(map(is_marked, operands)):
        if isinstance(result, tuple) and torch.compiler.is_compiling():
            result = tuple(part.view_as(part) for part in result)  # 2.11 cannot mark these parts
        for part in result if isinstance(result, tuple | list) else [result]:
            if isinstance(part, Tensor) and part.dtype == torch.float32 and not is_marked(part):
                setattr(part, _MARK, True)
    return result


def _floats(args: Any, kwargs: Any) -> list[Tensor]:
    found = []
    for value in (*args, *kwargs.values()):
        for item in value if isinstance(value, tuple | list) else [value]:
            if isinstance(item, Tensor) and item.dtype.is_floating_point:
                found.append(item)
    return found


def _call_with(change: Callable[[Tensor], Tensor], func: Any, args: Any, kwargs: Any) -> Any:
    def visit(value: Any) -> Any:
        if isinstance(value, Tensor):
            return change(value) if value.dtype.is_floating_point else value
        return type(value)(map(visit, value)) if type(value) in (tuple, list) else value

    return func(*map(visit, args), **{key: visit(value) for key, value in kwargs.items()})


# Keyed by name, which `torch`, `functional` and the tensor method all share.
_KEEP_STATISTICS = ("batch_norm", "instance_norm")
_NORMS = ("layer_norm", "group_norm", "rms_norm", *_KEEP_STATISTICS)
_JOINS = ("cat", "concat", "stack", "lerp", "addcmul")
_NAMES: dict[Callable[..., Any], str] = {
    _matmul: "linear bilinear matmul __matmul__ __rmatmul__ mm bmm addmm baddbmm einsum tensordot "
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d lstm gru rnn_tanh "
    "rnn_relu lstm_cell gru_cell grouped_mm _grouped_mm scaled_dot_product_attention "
    "multi_head_attention_forward",
    _promoted: " ".join([*_NORMS, "stack lerp addcmul prelu grid_sample stft"]),
    _joined: "cat concat",
    _looked_up: "embedding",
    _written: "__setitem__ index_put index_put_ index_add index_add_ index_copy index_copy_ "
    "scatter scatter_ scatter_add scatter_add_ masked_scatter masked_scatter_",
    _summed: "add __add__ __radd__ sub __sub__ __rsub__",
    _scaled: "mul __mul__ __rmul__ div __truediv__",
    _viewed: "__getitem__ view reshape flatten unflatten transpose permute squeeze unsqueeze split "
    "split_with_sizes chunk contiguous clone dropout nan_to_num masked_fill",
    _cast: "to type type_as half bfloat16",
    _clipped: "clamp clamp_ clip clip_",
}
_NEED_MARK_OR_FP8 = (_summed, _scaled, _viewed)
_RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}
