"""Undo what a forward pass did to buffers, such as BatchNorm's running statistics."""

from collections.abc import Iterator
from typing import TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from steadytrain.stability.precision import widen


class BufferSnapshot:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._owners = [_Owner(module) for module in _modules_with_buffers(model)]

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


class _Owner:
    """A module that has buffers, as it was."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self._buffers = module, dict(module._buffers.items())
        self._attributes = dict(vars(module))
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
        if replaced := [name for name, new in now.items() if self._buffers.get(name) is not new]:
            for name in replaced:
                if name in self._buffers:
                    now[name] = self._buffers[name]
                else:
                    del now[name]
            # A module that replaces a buffer, as a cache does, often notes its new length too.
            notes = {k: v for k, v in self._attributes.items() if isinstance(v, int | float | None)}
            vars(self.module).update(notes)
        for name, saved in self._values.items():
            buffer = self._buffers[name]
            assert buffer is not None
            # Through `data`, so that a graph that has saved the buffer stays usable.
            if buffer.shape == saved.shape and not _is_expanded(buffer):
                buffer.data.copy_(saved)
            else:
                buffer.data = saved.clone()


def _modules_with_buffers(model: nn.Module) -> Iterator[nn.Module]:
    """On every step, so without the names that `modules` builds."""
    waiting, seen = [model], {model}
    while waiting:
        if (module := waiting.pop())._buffers:
            yield module
        for child in module._modules.values():
            if child is not None and child not in seen:
                seen.add(child)
                waiting.append(child)


def _is_expanded(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and 0 in tensor.stride()


def _holds_floats(tensor: Tensor | None) -> TypeGuard[Tensor]:
    return tensor is not None and tensor.is_floating_point() and not is_lazy(tensor)


def _dense(tensor: Tensor) -> Tensor:
    return widen(tensor if tensor.layout == torch.strided else tensor.to_dense())


def _count_non_finite(tensor: Tensor | None) -> int:
    """Times zero, only these are not zero. That takes one pass where `isfinite` takes four."""
    return int((_dense(tensor.detach()) * 0).count_nonzero()) if _holds_floats(tensor) else 0
