"""Muon: momentum, orthogonalised by Newton-Schulz iteration (Jordan and others, 2024).

torch's own Muon iterates in bf16, one matrix at a time, which on a CPU without bf16 units takes
several times as long as the rest of the step. This one stacks equal shapes, and uses fp32 there.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional

from steadytrain._util.tensors import is_sharded, local_shard, sharded_like
from steadytrain.distributed.device import has_bf16_units
from steadytrain.distributed.ranks import ALONE, Ranks, in_contact

_POLYNOMIAL = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_ADAMW_UPDATE_RMS = 0.2  # matching it lets one learning rate serve both optimizers
_STACK_VALUES = 2**25  # bounds the working memory
Work = Callable[[Tensor], Tensor]
"""From (matrices, rows, columns) to the same, each matrix by itself."""


class Muon(torch.optim.Optimizer):
    ranks = ALONE
    """Those that hold the same gradients, or shards of them. They divide the matrices."""
    is_bf16_run = False
    """Such a run iterates in bf16 on a CPU too, if that has the units. A GPU does so anyway."""

    def __init__(
        self, matrices: Iterable[Tensor], lr: float, momentum: float, weight_decay: float
    ) -> None:
        super().__init__(matrices, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for matrix in group["params"]:
                if matrix.grad is not None:
                    by_shape[matrix.shape].append(matrix)
            for shape, matrices in by_shape.items():
                count = max(_STACK_VALUES // shape.numel(), 1)
                count *= self.ranks.size if is_sharded(matrices[0]) else 1
                for start in range(0, len(matrices), count):
                    self._update(matrices[start : start + count], group)

    def _update(self, matrices: list[Any], group: dict[str, Any]) -> None:
        for matrix in matrices:
            if "momentum" not in self.state[matrix]:
                self.state[matrix]["momentum"] = torch.zeros_like(matrix)
        weights = [local_shard(matrix) for matrix in matrices]
        gradients = [local_shard(matrix.grad) for matrix in matrices]
        averages = [local_shard(self.state[matrix]["momentum"]) for matrix in matrices]
        torch._foreach_lerp_(averages, gradients, 1 - group["momentum"])
        nesterov = torch.stack(torch._foreach_lerp(gradients, averages, group["momentum"]))
        in_bf16 = (self.is_bf16_run or nesterov.is_cuda) and has_bf16_units(nesterov.device)
        work = partial(_orthogonalised, torch.bfloat16 if in_bf16 else nesterov.dtype)
        # A convolution's kernel counts as a matrix with a row for each output channel.
        updates = map_stack(work, nesterov.flatten(2), matrices[0], self.ranks)
        rows, columns = len(matrices[0]), math.prod(matrices[0].shape[1:])
        rate = group["lr"] * _ADAMW_UPDATE_RMS * math.sqrt(max(rows, columns))
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_sub_(weights, list(updates.contiguous().view_as(nesterov)), alpha=rate)


def _orthogonalised(dtype: torch.dtype, stack: Tensor) -> Tensor:
    is_tall = stack.shape[1] > stack.shape[2]
    x = stack.mT if is_tall else stack
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(dtype)
    linear, cubic, quintic = _POLYNOMIAL
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(
            x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear
        )
    return (x.mT if is_tall else x).to(stack.dtype)


def map_stack(work: Work, stack: Tensor, like: Any, ranks: Ranks) -> Tensor:
    """`stack` holds this rank's part of matrices that are sharded as `like` is, or not at all."""
    if not is_sharded(like):
        return _map_replicated(work, stack, ranks)
    mesh, placements = like.device_mesh, like.placements
    if len(placements) == 1 and placements[0].is_shard(0):
        return _map_sharded(work, stack, len(like), Ranks.of(mesh.get_group(), stack.device))
    # A layout of the user's own: every rank does all the work.
    layout = {"shape": like.shape, "stride": like.stride()}
    parts = (part.view_as(local_shard(like)) for part in stack)
    wholes = [type(like).from_local(p, mesh, placements, **layout).full_tensor() for p in parts]
    results = (m.reshape(like.shape) for m in work(torch.stack(wholes).flatten(2)))
    return torch.stack([local_shard(sharded_like(m, like)) for m in results]).flatten(2)


def _map_replicated(work: Work, stack: Tensor, ranks: Ranks) -> Tensor:
    """Every rank has the whole stack, and gets the whole result. It takes one collective."""
    if ranks.size == 1:
        return work(stack)
    results = torch.zeros_like(stack)  # summed, since a gather would need equal shares
    if len(mine := stack[ranks.rank :: ranks.size]):
        results[ranks.rank :: ranks.size] = work(mine)
    with in_contact():
        distributed.all_reduce(results, group=ranks.group)
    return results


def _map_sharded(work: Work, stack: Tensor, rows: int, ranks: Ranks) -> Tensor:
    """A rank has its share of the `rows` of each matrix, as FSDP2 divides them, and gets that share
    of the result. It takes two collectives."""
    each, share = -(-len(stack) // ranks.size), -(-rows // ranks.size)
    parts = _swapped(_padded(stack, ranks.size * each, share), ranks)
    wholes = parts.unflatten(0, (ranks.size, each)).transpose(0, 1).flatten(1, 2)
    real = wholes[: max(len(stack) - ranks.rank * each, 0), :rows]
    results = _padded(work(real) if len(real) else real, each, ranks.size * share)
    parts = results.unflatten(1, (ranks.size, share)).transpose(0, 1).flatten(0, 1)
    return _swapped(parts.contiguous(), ranks)[: len(stack), : stack.shape[1]]


def _padded(stack: Tensor, count: int, rows: int) -> Tensor:
    padding = 0, 0, 0, rows - stack.shape[1], 0, count - len(stack)
    return functional.pad(stack, padding).contiguous()


def _swapped(parts: Tensor, ranks: Ranks) -> Tensor:
    """The nth share of `parts` goes to rank n."""
    received = torch.empty_like(parts)
    with in_contact():
        distributed.all_to_all_single(received, parts, group=ranks.group)
    return received
