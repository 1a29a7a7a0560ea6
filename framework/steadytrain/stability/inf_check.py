"""Record the range of each module's outputs and gradients, to read only if the step is bad."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from steadytrain._util.tensors import in_memory_order, local_shard, tensors_in
from steadytrain.stability.layout import describe
from steadytrain.stability.precision import FP8_DTYPES

_Range = tuple[Tensor, Tensor]


class InfCheck:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._values: list[tuple[str | None, _Range]] = []  # None: the model's input
        self._without_grad: dict[tuple[str | None, int], int] = {}  # places in `_values`
        self._gradients: dict[str, list[_Range]] = {}  # by module, in the order of forward
        # A bias's gradient is the sum of its output's, so those outputs need no hook in backward.
        self._biases: dict[str, Any] = {
            name: module.bias
            for name, module in model.named_modules()
            if isinstance(getattr(module, "bias", None), nn.Parameter)
            and not list(module.children())
        }
        self._last: Tensor | None = None
        self._last_version = 0

    def attach(self) -> list[RemovableHandle]:
        watch_outputs = [
            module.register_forward_hook(partial(self._record_output, name))
            for name, module in self._model.named_modules()
        ]
        watch_input = self._model.register_forward_pre_hook(self._record_input, with_kwargs=True)
        return [watch_input, *watch_outputs]

    def clear(self) -> None:
        self._values.clear()
        self._without_grad.clear()
        self._gradients.clear()
        self._last = None

    def first_producer(self, loss_is_finite: bool) -> str | None:
        """Where the first non-finite value arose. Reading this syncs with the device."""
        if not loss_is_finite:
            return self._in_forward() or "the loss is the first non-finite value"
        return self._in_backward() or self._in_parameters() or self._in_forward()

    def _record_input(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        for number, tensor in enumerate(_watched((args, kwargs))):
            self._record(None, number, tensor)

    def _record(self, name: str | None, number: int, tensor: Tensor) -> None:
        """Calls without gradients share one record, so that a long evaluation adds none."""
        (low, high), place = _range(tensor), len(self._values)
        if not torch.is_grad_enabled():
            place = self._without_grad.setdefault((name, number), place)
        if place < len(self._values):
            before = self._values[place][1]
            low, high = (
                low.minimum(before[0].to(low.device)),
                high.maximum(before[1].to(low.device)),
            )
        self._values[place : place + 1] = [(name, (low, high))]

    def _record_output(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        for number, tensor in enumerate(_watched(output)):
            version = -1 if tensor.is_inference() else tensor._version
            if (
                self._last is not None
                and (self._last is tensor or self._last is tensor._base)
                and version == self._last_version >= 0
            ):
                continue  # a parent that returns its child's output, or parts of it
            self._last, self._last_version = tensor, version
            self._record(name, number, tensor)
            if node := tensor.grad_fn:  # far cheaper to hook than the tensor
                ranges = self._gradients.setdefault(name, [])
                if name not in self._biases or not self._biases[name].requires_grad:
                    node.register_prehook(partial(_record_gradient, ranges, tensor.output_nr))

    def _in_forward(self) -> str | None:
        kinds = [_kind(extremes) for _, extremes in self._values]
        for (name, _), kind, following in zip(
            self._values, kinds, [*kinds[1:], "end"], strict=False
        ):
            is_mask = kind == "-inf" and following in (None, "-inf")
            if kind and not is_mask:
                where = "the model's input" if name is None else f"the output of {describe(name)}"
                return f"{where} is the first to hold {kind} (forward)"
        return None

    def _in_backward(self) -> str | None:
        source = "the loss"
        for name, ranges in reversed(self._gradients.items()):
            summed = self._biases[name].grad if name in self._biases else None
            kinds = map(_kind, ranges if summed is None else [_range(summed)])
            if kind := next(filter(None, kinds), None):
                where = f"the gradient from {source} to {describe(name)}"
                return f"{where} is the first to hold {kind} (backward)"
            source = describe(name)
        return None

    def _in_parameters(self) -> str | None:
        for name, parameter in reversed(list(self._model.named_parameters())):
            if parameter.grad is not None and (kind := _kind(_range(parameter.grad))):
                return f"the gradient of parameter '{name}' is the first to hold {kind} (backward)"
        return None


def _record_gradient(ranges: list[_Range], index: int, gradients: Any) -> None:
    if gradients[index] is not None:
        ranges.append(_range(gradients[index]))


def _watched(value: Any) -> list[Tensor]:
    if torch.compiler.is_exporting():
        return []
    return [t for t in tensors_in(value) if t.is_floating_point() and t.numel()]


def _range(tensor: Tensor) -> _Range:
    tensor = local_shard(tensor.detach())
    if not tensor.numel():  # some ranks get no shard of a small parameter
        tensor = tensor.new_zeros(1)
    return in_memory_order(tensor.float() if tensor.dtype in FP8_DTYPES else tensor).aminmax()


def _kind(extremes: _Range) -> str | None:
    low, high = map(float, extremes)
    if math.isnan(low) or math.isnan(high):
        return "NaN"
    return "inf" if high == math.inf else "-inf" if low == -math.inf else None
