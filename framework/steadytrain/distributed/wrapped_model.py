"""A model as the guard sees it, whatever it is wrapped in."""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from steadytrain._util.tensors import is_sharded, tensors_in
from steadytrain.distributed.ranks import ALONE, Ranks
from steadytrain.stability.applying import Guards
from steadytrain.stability.cures import apply_flags, stabilize
from steadytrain.stability.flags import Stability
from steadytrain.stability.kernels import is_compiled
from steadytrain.stability.patching import Forward, forward_code
from steadytrain.stability.precision import main_device

_DIAGNOSIS_SECONDS = 300.0  # half of NCCL's default timeout


class WrappedModel:
    """A user's model. It, or its parts, may be under DDP, `torch.compile` or FSDP2.

    `ParallelModel` is the trainer's, which does its own wrapping.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        """What the loss is given."""
        self._wrappers: list[nn.Module] = []
        while isinstance(model, DistributedDataParallel) or "_orig_mod" in model._modules:
            self._wrappers.append(model)
            (model,) = model.children()
        self.module = model
        """Inside any wrapper."""
        self._parameters = list(model.parameters())
        self.device = main_device(self._parameters)
        self.is_sharded = any(map(is_sharded, model.parameters()))
        self.can_replay = not self.is_sharded
        """Whether one rank can run the model alone, inside `gathered`."""
        self._wrappers += [m for m in model.modules() if isinstance(m, DistributedDataParallel)]
        self._ddps = [w for w in self._wrappers if isinstance(w, DistributedDataParallel)]
        self.ranks = ALONE
        if self._ddps or self.is_sharded:
            self.ranks = Ranks.of(self._ddps[0].process_group if self._ddps else None, self.device)
        self.diagnosis_seconds = _DIAGNOSIS_SECONDS if self.ranks.size > 1 else math.inf
        """How long the other ranks may be kept waiting."""
        self.call: Callable[[Callable[[], Any]], Any] = operator.call
        """Calls a function that runs the model. The trainer's DDP and FSDP have to see that."""

    @property
    def flags(self) -> Guards:
        """Other code may have replaced those that `apply_flags` made."""
        return Guards.of(self.module) or self._flags

    def follow_device(self, batch: Any) -> None:
        """Before each step. The model may have moved, or may bring its weights to the batch."""
        self.device = main_device(chain(self._parameters, tensors_in(batch)))

    def apply_flags(self, stability: Stability | None) -> Stability:
        self._flags = apply_flags(self.module, stability)
        self._bypass_compiled_wrappers()
        return self._flags.stability

    def apply_cure(self, cure: list[str]) -> None:
        stabilize(self.module, cure, self._flags.stability)
        self._bypass_compiled_wrappers()
        self._discard_compiled_code()

    def runs_compiled(self) -> bool:
        return self._is_compiled() and not self.flags.stability.disable_compile

    @contextmanager
    def accumulating(self, is_last: bool) -> Iterator[None]:
        """DDP exchanges gradients once a step. FSDP does so each time, to keep them sharded."""
        with ExitStack() as stack:
            for ddp in () if is_last else self._ddps:
                stack.enter_context(ddp.no_sync())
            yield

    @contextmanager
    def gathered(self) -> Iterator[nn.Module]:
        """The module for one rank to run alone and eagerly. Its wrappers only pass calls on."""
        with ExitStack() as stack:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            for wrapper in self._wrappers:
                attributes, (inner,) = vars(wrapper), wrapper.children()
                if "forward" in attributes:
                    stack.callback(attributes.update, forward=attributes["forward"])
                else:
                    stack.callback(attributes.pop, "forward")
                attributes["forward"] = inner.__call__
            yield self.module

    def _is_compiled(self) -> bool:
        return is_compiled(self.model)

    def _bypass_compiled_wrappers(self) -> None:
        """For `disable_compile`. These lie outside the module that has the flags."""
        for wrapper in self._wrappers if self.flags.stability.disable_compile else ():
            if "_orig_mod" in wrapper._modules:
                (inner,) = wrapper.children()
                vars(wrapper)["forward"] = partial(self._call, inner, wrapper.forward)

    def _call(self, eager: Forward, compiled: Forward, /, *args: Any, **kwargs: Any) -> Any:
        return (eager if self.flags.stability.disable_compile else compiled)(*args, **kwargs)

    def _discard_compiled_code(self) -> None:
        """It does not notice new hooks. `torch.compiler.reset` would discard the host's too."""
        for module in self.module.modules() if self._is_compiled() else ():
            for code in forward_code(module):
                torch._dynamo.reset_code(code)
