"""The trainer's model: under DDP or FSDP2, compiled, or with activation checkpointing."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from steadytrain._util.tensors import unsharded
from steadytrain.distributed.cpu import on_a_trimmed_heap
from steadytrain.distributed.device import ParallelConfig
from steadytrain.distributed.ranks import ALONE, Ranks
from steadytrain.distributed.wrapped_model import WrappedModel
from steadytrain.errors import InputError
from steadytrain.stability.applying import RunGuards
from steadytrain.stability.cures import stabilize
from steadytrain.stability.flags import Stability
from steadytrain.stability.layout import BLOCKS_ADVICE, find_blocks
from steadytrain.stability.patching import PatchedForward
from steadytrain.stability.precision import FP8_DTYPES

_BLOCKS_BETWEEN_TRIMS = 6  # each trim costs the next block its page faults


class ParallelModel(WrappedModel):
    """Changes `model` in place. Its parameters keep their names, and recipes see no wrapper."""

    def __init__(
        self,
        model: nn.Module,
        config: ParallelConfig,
        stability: Stability,
        device: torch.device,
        ranks: Ranks = ALONE,
    ) -> None:
        super().__init__(model)
        self.device, self.ranks, self._config = device, ranks, config
        self._parameters = []  # or they would outlive their sharding
        self.is_sharded = ranks.size > 1 and config.strategy == "fsdp"
        if ranks.size > 1:
            self.diagnosis_seconds = 60 * config.timeout_minutes / 2
        self.plain = _hollow_copy(model) if ranks.size > 1 or config.compile else model
        """Eager, unwrapped and unsharded. It has weights only inside `gathered`."""
        wrap_blocks(model, stability, config.compile, config.activation_checkpointing)
        self._root = _Root(model)
        if self.is_sharded:
            _shard(self._root, device, ranks)
        elif ranks.size > 1:
            with _fp8_as_bytes(model):
                unused = config.find_unused_parameters
                self._ddps = [DistributedDataParallel(self._root, find_unused_parameters=unused)]
        if ranks.size > 1:
            self.call = self._ddps[0] if self._ddps else self._root
        self.inference_weights: Mapping[str, Tensor] = {}
        """The weights that inference uses in place of the model's own, such as an EMA."""
        self._flags = self._plain_flags = RunGuards(model, stability)
        if self.plain is not model:
            wrap_blocks(self.plain, stability, False, config.activation_checkpointing)
            self._plain_flags = RunGuards(self.plain, stability)

    def __str__(self) -> str:
        if self.ranks.size == 1:
            return str(self.device)
        return f"{self.ranks.size} {self.device.type} processes under {self._config.strategy}"

    def apply_cure(self, cure: list[str]) -> None:
        super().apply_cure(cure)
        stabilize(self.plain, cure, self._flags.stability)

    def run_eagerly(self, forward: Callable[[], Any]) -> None:
        """Of the live model, with no backward pass. Under FSDP it gathers one block at a time."""
        caches = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # it would keep a copy of every block's weights
        try:
            with torch.compiler.set_stance("force_eager"):
                self._root(forward)
        finally:
            torch.set_autocast_cache_enabled(caches)
            if self.is_sharded:
                self._root.reshard()  # type: ignore[operator]

    @contextmanager
    def gathered(
        self, replaced: Mapping[str, Tensor] | None = None, shares_buffers: bool = True
    ) -> Iterator[nn.Module]:
        """`plain`, with the model's weights or `replaced` ones.

        All ranks enter it together, unless nothing is sharded and no buffer is shared.
        """
        live = dict(self.model.named_parameters())
        if self.plain is not self.model:
            self._follow_model(live, shares_buffers and self.ranks.size > 1)
        resting = {name: (p, p.data) for name, p in self.plain.named_parameters()}
        try:
            for name, (parameter, _) in resting.items():
                weight = (replaced or {}).get(name, live[name])
                parameter.data = unsharded(weight.detach()).to(parameter.dtype)
            yield self.plain
        finally:
            for parameter, data in resting.values():
                parameter.data = data

    def _is_compiled(self) -> bool:
        return self._config.compile

    def _follow_model(self, live: Mapping[str, Tensor], shares_buffers: bool) -> None:
        self._plain_flags.begin_step()
        for name, parameter in self.plain.named_parameters():
            parameter.requires_grad_(live[name].requires_grad)
        for name, module in self.plain.named_modules():
            original = self.model.get_submodule(name)
            module.training = original.training
            for key, buffer in original.named_buffers(recurse=False):
                module._buffers[key] = shared = buffer.clone(memory_format=torch.contiguous_format)
                if shares_buffers:  # the main rank's statistics are the ones stored
                    distributed.broadcast(shared, 0)


class _Root(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


def _hollow_copy(model: nn.Module) -> nn.Module:
    """It shares the model's flags and hooks, and its parameters have shapes but no memory."""
    shared: dict[int, Any] = {
        id(p): nn.Parameter(p.new_zeros(()).expand(p.shape), p.requires_grad)
        for p in model.parameters()
    }
    for module in model.modules():
        flags = [value for value in vars(module).values() if isinstance(value, Stability)]
        for item in (*flags, *module._forward_hooks.values(), *module._forward_pre_hooks.values()):
            shared[id(item)] = item
    return copy.deepcopy(model, shared)


def wrap_blocks(model: nn.Module, stability: Stability, compiled: bool, recomputed: bool) -> None:
    """Only `forward`, so that hooks stay outside. The flags' wrappers go inside, also later."""
    if not (compiled or recomputed):
        return
    blocks = find_blocks(model).values()
    if recomputed and not blocks:
        raise InputError(f"trainer.activation_checkpointing found no blocks. {BLOCKS_ADVICE}")
    for number, block in enumerate(blocks or [model], 1):
        PatchedForward.of(block)
        forward = _compiled(block.forward, stability) if compiled else block.forward
        if recomputed and number % _BLOCKS_BETWEEN_TRIMS == 0:
            forward = partial(on_a_trimmed_heap, forward)
        if recomputed:
            forward = partial(checkpoint, forward, use_reentrant=False)
        vars(block)["forward"] = forward


def _compiled(forward: Callable[..., Any], stability: Stability) -> Callable[..., Any]:
    compiled = torch.compile(forward)

    def call(*args: Any, **kwargs: Any) -> Any:
        if stability.disable_compile:
            return forward(*args, **kwargs)
        # The first block's stream is often a view, as a linear layer's output is. In older torch
        # its graph then depends on the view's base, and the other blocks need one of their own.
        if args and isinstance(args[0], Tensor) and args[0]._base is not None:
            args = (args[0].clone(), *args[1:])
        return compiled(*args, **kwargs)

    return call


@contextmanager
def _fp8_as_bytes(model: nn.Module) -> Iterator[None]:
    """DDP begins by broadcasting the weights, and gloo does not know fp8."""
    stored = {p: p.dtype for p in model.parameters() if p.dtype in FP8_DTYPES}
    try:
        for parameter in stored:
            parameter.data = parameter.data.view(torch.uint8)
        yield
    finally:
        for parameter, dtype in stored.items():
            parameter.data = parameter.data.view(dtype)


def _shard(root: _Root, device: torch.device, ranks: Ranks) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(device.type, (ranks.size,))
    # Casting parameters or inputs would undo the flags, so autocast alone sets the precision.
    policy = MixedPrecisionPolicy(cast_forward_inputs=False)
    in_fp8 = {p for p in root.parameters() if p.dtype in FP8_DTYPES}  # gloo cannot gather them
    for module in (*find_blocks(root.model).values(), root):
        fully_shard(module, mesh=mesh, mp_policy=policy, ignored_params=in_fp8)
