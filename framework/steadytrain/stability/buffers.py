"""Undo what a forward pass did to buffers, such as BatchNorm's statistics, and to attributes."""

import copy
from collections import deque
from collections.abc import Callable, Collection
from functools import cache, partial
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from steadytrain.stability.precision import widen

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_NUMBERS = frozenset([int, float, bool, type(None)])
# State is a few tensors for each layer. Anything larger or deeper is data, such as a vocabulary.
_MOST_ITEMS, _DEPTH = 1000, 4


class BufferSnapshot:
    def __init__(self, model: nn.Module) -> None:
        self._model, modules = model, _modules(model)
        self._owners = [_Owner(module) for module in modules if module._buffers]
        self._attributes = AttributeSnapshot(modules)

    def floating_now(self) -> list[Tensor]:
        """If their norm is finite, none is spoiled."""
        now = (buffer for owner in self._owners for buffer in owner.module._buffers.values())
        return [_dense(buffer) for buffer in now if _holds_floats(buffer)]

    def spoiled_names(self) -> list[str]:
        """Those with more non-finite values than they had. A mask may have had some before."""
        spoiled = {owner.module: names for owner in self._owners if (names := owner.spoiled())}
        return [
            f"{prefix}.{name}".lstrip(".")
            for prefix, module in (self._model.named_modules() if spoiled else ())
            for name in spoiled.get(module, ())
        ]

    @torch.no_grad()
    def restore(self) -> None:
        for owner in self._owners:
            owner.restore()
        self._attributes.restore()


class _Owner:
    """A module that has buffers, as it was."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self._buffers = module, dict(module._buffers.items())
        self._values = {
            name: buffer.detach().clone()
            for name, buffer in self._buffers.items()
            if buffer is not None and not is_lazy(buffer)
        }

    def spoiled(self) -> list[str]:
        return [
            name
            for name, buffer in self.module._buffers.items()
            if _count_non_finite(buffer) > _count_non_finite(self._values.get(name))
        ]

    def restore(self) -> None:
        now = self.module._buffers
        for name in [name for name, new in now.items() if self._buffers.get(name) is not new]:
            if name in self._buffers:
                now[name] = self._buffers[name]
            else:
                del now[name]
        for name, saved in self._values.items():
            buffer = self._buffers[name]
            assert buffer is not None
            restore_values(buffer, saved)


def _modules(model: nn.Module) -> list[nn.Module]:
    """On every step, so without the names that `modules` builds."""
    found, seen = [model], {model}
    for module in found:
        for child in module._modules.values():
            if child is not None and child not in seen:
                seen.add(child)
                found.append(child)
    return found


def _holds_floats(tensor: Tensor | None) -> TypeGuard[Tensor]:
    return tensor is not None and tensor.is_floating_point() and not is_lazy(tensor)


def _dense(tensor: Tensor) -> Tensor:
    return widen(tensor if tensor.layout == torch.strided else tensor.to_dense())


def _count_non_finite(tensor: Tensor | None) -> int:
    """Times zero, only these are not zero. That takes one pass where `isfinite` takes four."""
    return int((_dense(tensor.detach()) * 0).count_nonzero()) if _holds_floats(tensor) else 0


class AttributeSnapshot:
    """Of tensors, also inside lists, tuples, dicts and small objects, and of their numbers."""

    def __init__(self, modules: Collection[nn.Module]) -> None:
        self._undo: list[Callable[[], Any]] = []
        self._seen: set[int] = set()
        self._modules = [(module, dict(vars(module))) for module in modules]
        for _, attributes in self._modules:
            for name in attributes.keys() - _OF_EVERY_MODULE:
                if type(value := attributes[name]) not in _NUMBERS:
                    self._save(value, _DEPTH)

    def restore(self) -> None:
        for module, before in self._modules:
            now = vars(module)
            names = (now.keys() | before.keys()) - _OF_EVERY_MODULE
            tensors = {n for n in names if _holds_tensor([before.get(n), now.get(n)], _DEPTH + 1)}
            # A number beside a tensor may be its length, or a place in it. Others count the calls.
            has_state = bool(tensors or module._buffers)
            for name in names if has_state else ():
                kinds = {type(before.get(name)), type(now.get(name))}
                if name not in tensors and not kinds <= _NUMBERS:
                    continue
                if name in before:
                    now[name] = before[name]
                else:
                    del now[name]
        for undo in self._undo:
            undo()

    def _save(self, value: Any, depth: int) -> None:
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        if _is_plain_tensor(value):
            # One with a graph is a result that the next pass replaces, and its copy would be idle.
            if not value.requires_grad:
                self._undo.append(partial(restore_values, value, value.clone()))
        elif depth and (holder := _holder(value)) is not None:
            for item in _items(holder):
                self._save(item, depth - 1)
            if not isinstance(holder, tuple):
                self._undo.append(partial(_refill, holder, copy.copy(holder)))


def restore_values(tensor: Tensor, saved: Tensor) -> None:
    """Through `data`, so that a graph that has saved the tensor stays usable."""
    is_expanded = tensor.layout == torch.strided and 0 in tensor.stride()
    if tensor.shape == saved.shape and not is_expanded:
        tensor.data.copy_(saved)
    else:
        tensor.data = saved.clone()


def _refill(holder: Any, before: Any) -> None:
    if _holds_tensor(holder) or _holds_tensor(before):
        holder.clear()
        (holder.update if isinstance(holder, dict) else holder.extend)(before)


def _holds_tensor(value: Any, depth: int = _DEPTH) -> bool:
    if not depth or (holder := _holder(value)) is None:
        return _is_plain_tensor(value)
    return any(_holds_tensor(item, depth - 1) for item in _items(holder))


def _is_plain_tensor(value: Any) -> bool:
    """Not a parameter, which only the optimizer changes."""
    return type(value) is Tensor and not (value.is_inference() or value.is_nested)


def _holder(value: Any) -> Any:
    """The container of what `value` holds, if it is worth looking into."""
    if isinstance(value, list | tuple | dict | deque):
        return value if len(value) <= _MOST_ITEMS else None
    kind: type = type(value)
    return getattr(value, "__dict__", None) if _may_be_state(kind) else None


def _items(holder: Any) -> list[Any]:
    items = holder.values() if isinstance(holder, dict) else holder
    return [item for item in items if type(item) not in _NUMBERS and type(item) is not str]


@cache
def _may_be_state(kind: type) -> bool:
    """A class of the user's own or a cache, and not a trainer, an optimizer or a config."""
    if issubclass(kind, nn.Module | Tensor | torch.optim.Optimizer) or "__call__" in dir(kind):
        return False
    library = kind.__module__.partition(".")[0]
    is_machinery = library in ("steadytrain", "torch", "accelerate", "logging", "builtins")
    is_named_so = kind.__name__.endswith(("Trainer", "Config"))
    return not (is_machinery or is_named_so or "lightning" in library)
