"""The model as steps run it: under DDP or FSDP2, compiled, or recomputing its activations."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from steadytrain.distributed.ranks import ALONE, Ranks
from steadytrain.errors import InputError
from steadytrain.schema import Config
from steadytrain.stability import shards
from steadytrain.stability.flags import Stability
from steadytrain.stability.patching import PatchedForward
from steadytrain.stability.precision import FP8_DTYPES
from steadytrain.stability.selection import blocks_and_output
from steadytrain.training.recipe_guards import RecipeGuards


class ParallelModel:
    """Changes `model` in place. Its parameters keep their names, and recipes see no wrapper."""

    def __init__(
        self, model: nn.Module, config: Config, device: torch.device, ranks: Ranks = ALONE
    ) -> None:
        trainer = config.trainer
        self.model, self.device, self.ranks = model, device, ranks
        self.plain = _hollow_copy(model) if ranks.size > 1 or trainer.compile else model
        """Eager, unwrapped and unsharded. It has weights only inside `gathered`."""
        self._is_compiled = trainer.compile
        _wrap_blocks(model, trainer.compile, trainer.activation_checkpointing)
        self._root: Any = _Root(model)
        if ranks.size > 1 and trainer.strategy == "fsdp":
            _shard(self._root, device, ranks)
        elif ranks.size > 1:
            with _fp8_as_bytes(model):
                self._root = DistributedDataParallel(
                    self._root, find_unused_parameters=trainer.find_unused_parameters
                )
        self.guards = self._plain_guards = RecipeGuards(model, config.stability)
        if self.plain is not model:
            _wrap_blocks(self.plain, False, trainer.activation_checkpointing)
            self._plain_guards = RecipeGuards(self.plain, config.stability)

    def forward(self, loss: Callable[[], Tensor]) -> Tensor:
        """Call `loss`, which may use the model in any way, as DDP or FSDP needs it called."""
        return self._root(loss)

    def accumulating(self, is_last: bool) -> AbstractContextManager[Any]:
        """DDP exchanges gradients once a step. FSDP does so each time, to keep them sharded."""
        waits = isinstance(self._root, DistributedDataParallel) and not is_last
        return self._root.no_sync() if waits else nullcontext()

    def flags_changed(self) -> None:
        if self._is_compiled:
            torch.compiler.reset()  # compiled code does not notice new hooks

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
                parameter.data = shards.whole(weight.detach()).to(parameter.dtype)
            yield self.plain
        finally:
            for parameter, data in resting.values():
                parameter.data = data

    def _follow_model(self, live: Mapping[str, Tensor], shares_buffers: bool) -> None:
        self._plain_guards.begin_step()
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

    def forward(self, loss: Callable[[], Tensor]) -> Tensor:
        return loss()


def _blocks(model: nn.Module) -> list[nn.Module]:
    return list(dict.fromkeys(block for name, block in blocks_and_output(model).items() if name))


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


def _wrap_blocks(model: nn.Module, compiled: bool, recomputed: bool) -> None:
    """Only `forward`, so that hooks stay outside. The flags' wrappers go inside, also later."""
    if not (compiled or recomputed):
        return
    if recomputed and not _blocks(model):
        raise InputError(
            "trainer.activation_checkpointing found no blocks. Keep them in an nn.ModuleList."
        )
    for block in _blocks(model) or [model]:
        PatchedForward.of(block)
        forward = _compiled(block.forward) if compiled else block.forward
        if recomputed:
            forward = partial(checkpoint, forward, use_reentrant=False)
        vars(block)["forward"] = forward


def _compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    compiled = torch.compile(forward)

    def call(*args: Any, **kwargs: Any) -> Any:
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
    for module in (*_blocks(root.model), root):
        fully_shard(module, mesh=mesh, mp_policy=policy, ignored_params=in_fp8)
