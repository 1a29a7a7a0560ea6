"""The flags that keep parts of a model in fp32, on modules that know nothing of them.

Each wrapper depends only on its own module's inputs, so it does the same when activation
checkpointing runs any part of the model again.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from steadytrain._util.tensors import map_tensors, tensors_in
from steadytrain.stability.layout import Parts
from steadytrain.stability.mixed_dtypes import (
    call_mixed,
    is_mixing,
    kept_wide,
    outside_mode,
    rounded,
    widened_branch,
)
from steadytrain.stability.patching import Forward, Patch, is_patchable, patch
from steadytrain.stability.precision import HALF_DTYPES, device_type, is_narrow, widen
from steadytrain.stability.structure import inline_attention, is_layer, layer_count, members


def widen_streams(blocks: Sequence[nn.Module]) -> list[Patch]:
    """With each branch in fp32, its gating and its residual add are too, wherever they happen."""
    branches = dict.fromkeys(branch for block in blocks for branch in _branches(block))
    patches = [patch(branch, _wide_branch) for branch in branches if branch not in blocks]
    return patches + [patch(block, _wide_block) for block in blocks]


def widen_conditioning(parts: Parts) -> list[Patch]:
    patches, possible = run_in_fp32(parts.conditioning), list(parts.possible_conditioning)
    for block in parts.blocks:
        if inside := [module for module in block.modules() if module in possible]:
            stream = _StreamShape()
            patches += [patch(layer, stream.in_fp32_if_per_sample) for layer in inside]
            patches.append(patch(block, stream.note))
            possible = [layer for layer in possible if layer not in inside]
    return patches + [patch(layer, _in_fp32_if_flat) for layer in possible]


def widen_norms(norms: Sequence[nn.Module]) -> list[Patch]:
    return [patch(norm, _wide_norm) for norm in norms]


def _branches(block: nn.Module) -> Iterator[nn.Module]:
    """Excludes layers that feed a later one: an MLP's first, and query, key and value."""
    inner = [layer for layers in inline_attention(block) for layer in layers[:3]]
    parts = [part for part in members(block) if layer_count(part) and is_patchable(part)]
    for part in [] if is_layer(block) else parts:
        fans_out = getattr(part, "out_features", 0) > getattr(part, "in_features", 0)
        if part not in inner and not (is_layer(part) and fans_out and part is not parts[-1]):
            yield part


def _wide_block(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if not is_mixing():  # nothing is in half precision
        return forward(*args, **kwargs)
    args, kwargs = outside_mode(_change_streams, kept_wide, (args, kwargs))
    return outside_mode(_change_streams, _kept_wide_if_half, forward(*args, **kwargs))


def _kept_wide_if_half(tensor: Tensor) -> Tensor:
    return kept_wide(tensor) if tensor.dtype in HALF_DTYPES else tensor


def _wide_branch(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    return outside_mode(_change_streams, widened_branch, forward(*args, **kwargs))


def _change_streams(change: Any, value: Any) -> Any:
    """Changes the first tensor and those of its rank: a second stream, but not a mask."""
    floats = [tensor for tensor in tensors_in(value) if tensor.dtype.is_floating_point]
    ranks = [tensor.ndim for tensor in floats[:1]]
    if ranks == [2] and len(floats) > 1:  # it may be conditioning, ahead of the stream
        ranks.append(floats[1].ndim)
    return map_tensors(lambda tensor: change(tensor) if tensor.ndim in ranks else tensor, value)


def _wide_norm(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """As with the norms of `steadytrain.nn`, the output has the incoming dtype."""
    if not (args and isinstance(args[0], Tensor) and (dtype := args[0].dtype) in HALF_DTYPES):
        return forward(*args, **kwargs)
    output = forward(outside_mode(kept_wide, args[0]), *args[1:], **kwargs)
    return outside_mode(rounded, output, dtype) if isinstance(output, Tensor) else output


class _StreamShape:
    """One vector per sample signals conditioning only if the stream has several tokens each."""

    def __init__(self) -> None:
        self._has_tokens = True

    def note(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        has_tokens = not all(_is_per_sample(t) for t in tensors_in((args, kwargs))[:2])
        if has_tokens != self._has_tokens:  # torch.compile treats any write as a side effect
            self._has_tokens = has_tokens
        return forward(*args, **kwargs)

    def in_fp32_if_per_sample(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if self._has_tokens and args and _is_per_sample(args[0]):
            return in_fp32(forward, *args, **kwargs)
        return forward(*args, **kwargs)


def _in_fp32_if_flat(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    is_flat = len(args) > 0 and args[0].ndim <= 2
    return in_fp32(forward, *args, **kwargs) if is_flat else forward(*args, **kwargs)


def _is_per_sample(tensor: Tensor) -> bool:
    return all(size == 1 for size in tensor.shape[1:-1])


class FsdpInputs:
    """Turns those casts off for `modules`, also if the model is sharded later."""

    def __init__(self, model: nn.Module, modules: Sequence[nn.Module]) -> None:
        self._modules = modules
        self._policies: dict[Any, Any] = {}
        self._patch = patch(model, self._call) if modules and is_patchable(model) else None
        self._turn_off()

    def remove(self) -> None:
        if self._patch:
            self._patch.remove()
        for state, policy in self._policies.items():
            state._mp_policy = policy

    def _call(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            self._turn_off()
        return forward(*args, **kwargs)

    def _turn_off(self) -> None:
        for module in self._modules:
            get_state = getattr(type(module), "_get_fsdp_state", None)
            if get_state and (state := get_state(module)) not in self._policies:
                self._policies[state] = policy = state._mp_policy
                state._mp_policy = replace(policy, cast_forward_inputs=False, output_dtype=None)


def run_in_fp32(modules: Iterable[nn.Module]) -> list[Patch]:
    """Patches their submodules too, as activation checkpointing or `encode` may call them."""
    parts = dict.fromkeys(part for module in modules for part in module.modules())
    return [patch(part, in_fp32) for part in parts if is_patchable(part)]


def in_fp32(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Weights are upcast as each operation needs them, so the stored ones never change."""
    args, kwargs, device = outside_mode(_widened_inputs, args, kwargs)
    with torch.autocast(device, enabled=False):
        return outside_mode(map_tensors, kept_wide, call_mixed(True, forward, args, kwargs))


def _widened_inputs(args: Any, kwargs: Any) -> tuple[Any, Any, str]:
    """The inputs in fp32, and the device type whose autocast would act on them."""
    tensors = tensors_in((args, kwargs))
    if any(map(is_narrow, tensors)):
        args, kwargs = map_tensors(widen, (args, kwargs))
    devices = [device_type(tensor) for tensor in tensors]
    others = [device for device in devices if device != "cpu"]
    # A module with no tensor among its inputs may still have its weights on the GPU.
    is_on_gpu = not devices and torch.is_autocast_enabled("cuda")
    return args, kwargs, others[0] if others else "cuda" if is_on_gpu else "cpu"
