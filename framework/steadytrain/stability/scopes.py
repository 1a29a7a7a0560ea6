"""Where a model's code runs under the rules of `mixed_dtypes`.

Any module may be the first that is called: by a method such as `generate`, or by activation
checkpointing. So each one that holds weights opens the scope, unless it is open already.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from steadytrain._util.tensors import is_sharded, map_tensors
from steadytrain.stability.fp32_flags import in_fp32
from steadytrain.stability.mixed_dtypes import call_mixed, is_marked, is_mixing, rounded
from steadytrain.stability.patching import Forward, Patch, is_patchable, patch
from steadytrain.stability.precision import HALF_DTYPES, autocast_dtype, is_narrow
from steadytrain.stability.structure import is_norm


def open_scopes(
    model: nn.Module, blocks: Collection[nn.Module], fp32_without_autocast: bool
) -> list[Patch]:
    """`blocks` are those with an fp32 stream. Patch these last, as they have to be outermost.

    Without autocast, half-precision weights set the dtype, as in a stock pipeline. In the trainer,
    where no autocast means fp32, they are upcast instead.
    """
    wide, patches = set(blocks), []
    inside = {part for block in wide for part in block.modules()} - {model}
    for module in filter(is_patchable, model.modules()):
        if weight := _telling_weight(module):
            has_stream = not wide.isdisjoint(module.modules())
            last_norm = _last_norm(module) if has_stream and module not in inside else None
            scope = _Scope(weight, has_stream, last_norm, fp32_without_autocast)
            patches.append(patch(module, scope.call))
    return patches


def suit_recurrent_layers(model: nn.Module) -> list[Patch]:
    """RNNs check their input's dtype in Python, where no mode sees it. Patch these first."""
    recurrent = (module for module in model.modules() if isinstance(module, nn.RNNBase))
    return [patch(m, weight.call_in_its_dtype) for m in recurrent if (weight := _telling_weight(m))]


class _Weight(NamedTuple):
    """Looked up at each call, since FSDP and `to` replace parameters."""

    owner: nn.Module
    name: str

    def get(self) -> Tensor | None:
        return self.owner._parameters.get(self.name)

    def call_in_its_dtype(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        weight = self.get()
        if weight is not None and not autocast_dtype(weight):
            dtype = weight.dtype
            args, kwargs = map_tensors(lambda tensor: rounded(tensor, dtype), (args, kwargs))
        return forward(*args, **kwargs)


class _Scope:
    def __init__(
        self,
        weight: _Weight,
        has_stream: bool,
        last_norm: _Weight | None,
        fp32_without_autocast: bool,
    ) -> None:
        self._weight, self._has_stream, self._last_norm = weight, has_stream, last_norm
        self._fp32_without_autocast = fp32_without_autocast

    def call(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        was_open = is_mixing()
        if (was_open and not self._fp32_without_autocast) or (weight := self._weight.get()) is None:
            return forward(*args, **kwargs)
        # The user's FSDP2 policy may gather a weight in half precision, whatever its shards are.
        may_be_narrow = is_narrow(weight) or (
            is_sharded(weight) and not self._fp32_without_autocast
        )
        if not (may_be_narrow or (self._has_stream and autocast_dtype(weight))):
            return forward(*args, **kwargs)
        if autocast_dtype(weight):
            return call_mixed(False, forward, args, kwargs)
        if self._fp32_without_autocast:
            return in_fp32(forward, *args, **kwargs)
        return self._as_the_caller_expects(call_mixed(False, forward, args, kwargs))

    def _as_the_caller_expects(self, output: Any) -> Any:
        """An encoder's normalised output may go on to half-precision code that has no scope."""
        weight = self._last_norm.get() if self._last_norm else None
        if weight is None or weight.dtype not in HALF_DTYPES:
            return output
        dtype, width = weight.dtype, weight.numel()

        def narrowed(tensor: Tensor) -> Tensor:
            is_normalised = tensor.ndim > 1 and tensor.shape[-1] == width and not is_marked(tensor)
            return tensor.to(dtype) if is_normalised and tensor.dtype == torch.float32 else tensor

        return map_tensors(narrowed, output)


def _telling_weight(module: nn.Module) -> _Weight | None:
    """The weight that best shows the module's precision: low-precision first, then the largest."""
    weights = {
        _Weight(owner, name): (is_narrow(weight), weight.numel())
        for owner in module.modules()
        for name, weight in owner.named_parameters(recurse=False)
        if weight.is_floating_point()
    }
    return max(weights, key=weights.__getitem__, default=None)


def _last_norm(module: nn.Module) -> _Weight | None:
    weights = (_telling_weight(part) for part in reversed([*module.modules()]) if is_norm(part))
    return next(filter(None, weights), None)
