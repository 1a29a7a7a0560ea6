"""Say in which module an operation runs, and keep a sample of each module's output."""

import bisect
import math
import os
import sys
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from steadytrain.doctor.replay.tensors import float_tensors

_PACKAGE = Path(__file__).parents[2]
_NOT_THE_USERS = (
    f"{Path(torch.__file__).parent}{os.sep}",
    *(f"{_PACKAGE / name}{os.sep}" for name in ("distributed", "doctor", "guard", "stability")),
    *(str(_PACKAGE / name) for name in ("_util", "training/step.py", "integrations/host_guard.py")),
)
ModuleOutputs = dict[tuple[str, int], Tensor]
"""By module and output, in the order in which they finish."""
_VALUES_KEPT, _BLOCK_VALUES = 8192, 2**21


class Site(NamedTuple):
    is_backward: bool
    module: str | None
    op: str | None
    source: str | None
    after: str | None = None
    """The module that finished last before it."""


class Locator:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._stack: list[str] = []
        self._finished: str | None = None
        self._by_node: dict[int, Site] = {}  # by autograd's sequence number, in rising order
        self._outermost_frame: FrameType | None = None

    @contextmanager
    def watching(self, outermost_frame: FrameType) -> Iterator[None]:
        """Source lines are looked for below `outermost_frame`."""
        self._outermost_frame = outermost_frame
        with ExitStack() as hooks:
            for name, module in hookable_modules(self._model):
                enter = self._enter(name)
                hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))
            try:
                yield
            finally:
                self._outermost_frame = None

    def site(self, op: str | None) -> Site:
        node = torch._C._current_autograd_node()
        # Activation checkpointing runs forward code during backward.
        if node is None or self._stack or torch.is_grad_enabled():
            module = self._stack[-1] if self._stack else None
            site = Site(False, module, op, self._source(), self._finished)
            # An operation's node is made just before it runs, so it is the newest one.
            self._by_node.setdefault(torch._C._autograd._get_sequence_nr() - 1, site)
            return site
        forward = self._forward_site(node._sequence_nr())
        is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
        op = node.name() if is_custom else forward.op
        return forward._replace(is_backward=True, op=op, source=self._source() or forward.source)

    def _forward_site(self, number: int) -> Site:
        if number not in self._by_node:
            numbers = sorted(self._by_node)
            number = numbers[max(bisect.bisect(numbers, number) - 1, 0)]
        return self._by_node[number]

    def _enter(self, name: str) -> Any:
        return lambda *_: self._stack.append(name)

    def _leave(self, *_: Any) -> None:
        self.site(None)  # claims the node of a custom function that ran no torch operation
        self._finished = self._stack.pop() or self._finished

    def _source(self) -> str | None:
        return source_line(self._outermost_frame)


def source_line(outermost: FrameType | None = None) -> str | None:
    """The line of the user's code that is running, below the `outermost` frame."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not outermost:
        file = frame.f_code.co_filename
        if not file.startswith(_NOT_THE_USERS):
            return f"{file.rpartition(os.sep)[2]}:{frame.f_lineno}"
        frame = frame.f_back
    return None


def error_place(error: Exception) -> str:
    """The same for an exception that recurs, in the loop or in any replay."""
    lines = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
    users = [line for line in lines if not line[0].startswith(_NOT_THE_USERS)]
    return f"{type(error).__name__} {users[-1:]}"


def hookable_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    named = model.named_modules()
    return ((name, m) for name, m in named if not isinstance(m, torch.jit.ScriptModule))


@contextmanager
def recording(model: nn.Module, outputs: ModuleOutputs) -> Iterator[None]:
    counts, arena = Counter[str](), _Arena()

    def record(name: str, module: nn.Module, args: Any, output: Any) -> None:
        with _disable_current_modes():  # these operations are not the step's
            for tensor in float_tensors(output):
                if not tensor.is_complex():
                    outputs[name, counts[name]] = arena.copy(_sample(tensor.detach()))
                    counts[name] += 1

    with ExitStack() as hooks:
        for name, module in hookable_modules(model):
            hooks.enter_context(module.register_forward_hook(partial(record, name)))
        yield


class _Arena:
    """Many small tensors that outlive the activations between them would fragment the heap."""

    def __init__(self) -> None:
        self._free: dict[tuple[torch.dtype, torch.device], Tensor] = {}

    def copy(self, tensor: Tensor) -> Tensor:
        kind, count = (tensor.dtype, tensor.device), tensor.numel()
        if len(free := self._free.get(kind, tensor.new_empty(0))) < count:
            free = tensor.new_empty(_BLOCK_VALUES)
        self._free[kind] = free[count:]
        return free[:count].view(tensor.shape).copy_(tensor)


def _sample(tensor: Tensor) -> Tensor:
    """Few enough values to keep for every module, at a stride that meets every channel."""
    if tensor.numel() <= _VALUES_KEPT:
        return tensor
    stride = tensor.numel() // _VALUES_KEPT | 1
    while math.gcd(stride, tensor.numel()) > 1:
        stride += 2
    return tensor.flatten()[::stride]
