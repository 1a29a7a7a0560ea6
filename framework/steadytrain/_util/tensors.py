"""Reach the tensors inside nested values, behind a result, or in FSDP's shards."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Apply `change` inside lists, tuples, mappings and dataclasses.

    A tensor that appears twice is changed once, so `query is key` still holds afterwards.
    A container in which nothing changed is returned itself.
    """
    if isinstance(value, Tensor):
        return change(value)
    changed: dict[int, Tensor] = {}
    seen: list[Tensor] = []

    def identity(tensor: Tensor) -> int:
        if not torch.compiler.is_compiling():  # which cannot trace `id`
            return id(tensor)
        seen.append(tensor)
        return [other is tensor for other in seen].index(True)

    def visit(item: Any) -> tuple[Any, bool]:
        if isinstance(item, Tensor):
            if (key := identity(item)) not in changed:
                changed[key] = change(item)
            return changed[key], changed[key] is not item
        if not (inside := children(item)):
            return item, False
        visited = {name: visit(child) for name, child in inside.items()}
        if not any(is_new for _, is_new in visited.values()):
            return item, False
        return rebuilt(item, {name: child for name, (child, _) in visited.items()}), True

    return visit(value)[0]


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    found = []
    for child in value if isinstance(value, tuple) else children(value).values():
        found += tensors_in(child)
    return found


def in_memory_order(tensor: Tensor) -> Tensor:
    """A view that reductions such as `aminmax` need not copy first."""
    if tensor.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))


def leaves_of(tensor: Tensor) -> set[Tensor]:
    """The leaf tensors that would get a gradient from this tensor's backward pass."""
    seen: set[Any] = set()
    waiting: list[Any] = [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


def children(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if _is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {}


def _is_dataclass(value: Any) -> bool:
    """torch 2.11 cannot compile `dataclasses.is_dataclass` of a built-in value."""
    return hasattr(value, "__dataclass_fields__") and not isinstance(value, type)


def rebuilt(original: Any, items: dict[Any, Any]) -> Any:
    if isinstance(original, list | tuple):
        return getattr(original, "_make", type(original))(items.values())
    is_mapping = isinstance(original, Mapping)
    if type(original) is dict or (is_mapping and not hasattr(original, "__setitem__")):
        return items
    if is_mapping and _is_dataclass(original) and torch.compiler.is_compiling():
        return type(original)(**items)  # Hugging Face's outputs, which the compiler cannot copy
    duplicate: Any = copy.copy(original)
    for key, child in items.items():
        if is_mapping:
            duplicate[key] = child
        else:
            object.__setattr__(duplicate, key, child)  # also for frozen dataclasses
    return duplicate


def local_shard(tensor: Any) -> Tensor:
    """This rank's shard under FSDP, sharing its memory. A plain tensor is its own only shard."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def unsharded(tensor: Any) -> Tensor:
    """Gathers the full tensor. Every rank has to call this, in the same order."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def sharded_like(tensor: Tensor, like: Any) -> Tensor:
    """Shards a full `tensor` in the same way as `like`, if their shapes are equal."""
    if not is_sharded(like) or tensor.shape != like.shape:
        return tensor
    from torch.distributed.tensor import distribute_tensor  # slow to import

    return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")
