"""Tensors that FSDP may have sharded across ranks. A plain tensor is its own only shard."""

from typing import Any

from torch import Tensor


def local(tensor: Any) -> Tensor:
    """This rank's shard, sharing its memory."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """Gathers the full tensor. Every rank has to call this, in the same order."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def split_like(tensor: Tensor, like: Any) -> Tensor:
    """Shards a full `tensor` in the same way as `like`, if their shapes are equal."""
    if not is_sharded(like) or tensor.shape != like.shape:
        return tensor
    from torch.distributed.tensor import distribute_tensor  # slow to import

    return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")
