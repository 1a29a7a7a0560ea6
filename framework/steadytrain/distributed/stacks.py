"""Divide the work on a stack of matrices among the ranks, so that each matrix is done once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional

from steadytrain.distributed.ranks import Ranks, in_contact
from steadytrain.stability import shards

Work = Callable[[Tensor], Tensor]
"""From (matrices, rows, columns) to the same, each matrix by itself."""


def map_stack(work: Work, stack: Tensor, like: Any, ranks: Ranks) -> Tensor:
    """`stack` holds this rank's part of matrices that are sharded as `like` is, or not at all."""
    if not shards.is_sharded(like):
        return _map_replicated(work, stack, ranks)
    mesh, placements = like.device_mesh, like.placements
    if len(placements) == 1 and placements[0].is_shard(0):
        return _map_sharded(work, stack, len(like), Ranks.of(mesh.get_group(), stack.device))
    # A layout of the user's own: every rank does all the work.
    layout = {"shape": like.shape, "stride": like.stride()}
    wholes = [
        type(like).from_local(part, mesh, placements, **layout).full_tensor() for part in stack
    ]
    return torch.stack(
        [shards.local(shards.split_like(m, like)) for m in work(torch.stack(wholes))]
    )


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
