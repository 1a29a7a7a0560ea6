"""Wrap a module's `forward` in place, and undo that.

Unlike a pair of hooks, a wrapper can hold a context open, and activation checkpointing runs it
again with the module.
"""

import inspect
from collections.abc import Callable
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple, cast

import torch
from torch import nn

Forward = Callable[..., Any]
Wrapper = Callable[..., Any]
"""Called as `wrapper(forward, *args, **kwargs)`. Not a closure, which deepcopy would share."""

_ATTRIBUTE = "_steadytrain_forward"


class PatchedForward:
    """At most one per module. If other code wraps it, undoing leaves it as a pass-through."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._was_patched = module, "forward" in vars(module)
        self._wrappers: list[Wrapper] = []
        self._original = self._chain = module.forward
        self._steadytrain_forward = self
        kind: type = type(module)
        # torch.compile guards other callables by identity, and would recompile for every block.
        method = MethodType(_forward_for(kind), self)
        vars(module).update({"forward": method, _ATTRIBUTE: self})

    @classmethod
    def of(cls, module: nn.Module) -> "PatchedForward":
        return vars(module).get(_ATTRIBUTE) or cls(module)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """`self` may be the module too, as Accelerate binds a forward's function to that."""
        return self._steadytrain_forward._chain(*args, **kwargs)

    def add(self, wrapper: Wrapper) -> None:
        """Adds a wrapper outside those added before."""
        self._wrappers.append(wrapper)
        self._chain = partial(wrapper, self._chain)

    def discard(self, wrapper: Wrapper) -> None:
        kept = [other for other in self._wrappers if other is not wrapper]
        self._wrappers, self._chain = [], self._original
        for other in kept:
            self.add(other)
        attributes = vars(self._module)
        if not kept and getattr(attributes.get("forward"), "__self__", None) is self:
            del attributes["forward"], attributes[_ATTRIBUTE]
            if self._was_patched:
                attributes["forward"] = self._original


@lru_cache(maxsize=1000)
def _forward_for(kind: type[nn.Module]) -> Forward:
    """Has that class's signature, and its own code object, as recompiles are limited for each."""
    code = PatchedForward.forward.__code__.replace()
    function, innermost = FunctionType(code, globals()), FunctionType(code, globals())
    # Accelerate's `unwrap_model` follows `__wrapped__` to its end, and makes that the forward.
    vars(function)["__wrapped__"] = innermost
    vars(innermost)["__signature__"] = inspect.signature(kind.forward)
    return function


def forward_code(module: nn.Module) -> list[CodeType]:
    """Where the compiler keeps what it has made of this module, patched or not."""
    forwards = type(module).forward, _forward_for(cast(Any, type(module)))
    return [forward.__code__ for forward in forwards if hasattr(forward, "__code__")]


class Patch(NamedTuple):
    forward: PatchedForward
    wrapper: Wrapper

    def remove(self) -> None:
        self.forward.discard(self.wrapper)


def patch(module: nn.Module, wrapper: Wrapper) -> Patch:
    forward = PatchedForward.of(module)
    forward.add(wrapper)
    return Patch(forward, wrapper)


def is_patched(module: nn.Module) -> bool:
    return _ATTRIBUTE in vars(module)


def is_patchable(module: nn.Module) -> bool:
    """False for lists, which are never called, TorchScript, and wrappers that only call a model."""
    is_compiled_wrapper = "_orig_mod" in module._modules
    is_opaque = isinstance(module, torch.jit.ScriptModule | nn.parallel.DistributedDataParallel)
    return type(module).forward is not nn.Module.forward and not (is_compiled_wrapper or is_opaque)
