"""Undo what a forward pass did to buffers, such as BatchNorm's running statistics."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from steadytrain.stability.precision import widen


class BufferSnapshot:
    def __init__(self, named_modules: Iterable[tuple[str, nn.Module]]) -> None:
        self._saved = {
            f"{prefix}.{name}".lstrip("."): (module, name, buffer, buffer.detach().clone())
            for prefix, module in named_modules
            if module._buffers
            for name, buffer in module._buffers.items()
            if buffer is not None and not is_lazy(buffer)
        }

    def floating_now(self) -> list[Tensor]:
        """If their norm is finite, none is spoiled."""
        now = (module._buffers.get(name) for module, name, _, _ in self._saved.values())
        floating = (t for t in now if t is not None and t.is_floating_point())
        return [widen(t if t.layout == torch.strided else t.to_dense()) for t in floating]

    def count_spoiled(self) -> Tensor:
        """How many more non-finite values the buffers hold now. A mask may have had some before."""
        return self._count_spoiled(list(self._saved))

    def spoiled_names(self) -> list[str]:
        return [name for name in self._saved if self._count_spoiled([name])]

    @torch.no_grad()
    def restore(self) -> None:
        for module, name, buffer, saved in self._saved.values():
            # Through `data`, so that a graph that has saved the buffer stays usable.
            buffer.data.copy_(saved)
            setattr(module, name, buffer)  # forward may have rebound the name

    def _count_spoiled(self, names: list[str]) -> Tensor:
        if not names:
            return torch.zeros(())
        entries = [self._saved[name] for name in names]
        now = _count_non_finite([getattr(module, name) for module, name, _, _ in entries])
        return (now - _count_non_finite([saved for *_, saved in entries])).clamp(min=0)


def _count_non_finite(tensors: list[Tensor | None] | list[Tensor]) -> Tensor:
    """Times zero, only these are not zero. That takes one pass where `isfinite` takes four."""
    flat = [
        widen(t.detach().to_dense()).flatten()
        for t in tensors
        if t is not None and t.is_floating_point()
    ]
    return (torch.cat(flat) * 0).count_nonzero() if flat else torch.zeros(())
