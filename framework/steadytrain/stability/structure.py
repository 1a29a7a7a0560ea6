"""What kind of module this is, judged by what it holds and what its code does, not by its name."""

import dis
import functools
import inspect
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_STATISTICS = {"rsqrt", "var", "std", "var_mean", "layer_norm", "group_norm", "rms_norm"}
# After one of these, `+` adds a constant or joins sequences.
_NOT_A_TENSOR = {"LOAD_CONST", "LOAD_SMALL_INT", "BUILD_TUPLE", "BUILD_LIST"}


def own_flag(module: nn.Module) -> str | None:
    """The flag that a layer of `steadytrain.nn` obeys by itself."""
    return getattr(type(module), "stability_flag", None)


def is_layer(module: nn.Module) -> bool:
    """Whether it is one matmul or convolution with its weights, and perhaps peft's adapters."""
    if "base_layer" in module._modules:
        return is_layer(module.get_submodule("base_layer"))
    if isinstance(module, nn.Embedding | nn.ParameterList | nn.ParameterDict) or _parts(module):
        return False
    return not is_norm(module) and any(weight.ndim > 1 for weight in module.parameters())


def is_linear(module: nn.Module) -> bool:
    return is_layer(module) and hasattr(module, "in_features")


def layer_count(module: nn.Module) -> int:
    if is_layer(module):
        return 1
    has_fused_projection = isinstance(module, nn.MultiheadAttention)
    return has_fused_projection + sum(map(layer_count, _parts(module)))


def is_norm(module: nn.Module) -> bool:
    if isinstance(module, nn.LayerNorm | nn.GroupNorm | nn.RMSNorm | _BatchNorm):
        return not _parts(module)
    has_matrix = any(sum(size > 1 for size in p.shape) > 1 for p in module.parameters(False))
    if has_matrix or _parts(module):
        return False
    names = _names_used(type(module))
    takes_root_of_mean = "mean" in names and not names.isdisjoint({"sqrt", "pow"})
    return "Norm" in type(module).__name__ or takes_root_of_mean or bool(names & _STATISTICS)


def holds_norm(module: nn.Module) -> bool:
    """Whether a norm is a child, or is inside a small child such as an adaptive norm."""
    return any(
        is_norm(part) or (layer_count(part) < 2 and holds_norm(part)) for part in members(module)
    )


def adds(module: nn.Module) -> bool:
    """Whether its own code adds two values. Reads bytecode, as there may be no source file."""
    kind: type = type(module)
    return _adds(kind)


def members(module: nn.Module) -> Iterator[nn.Module]:
    """The modules that its own code calls: its children, and the items of its lists."""
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from members(child)
        else:
            yield child


def inline_attention(module: nn.Module) -> Iterator[list[nn.Module]]:
    """Children that have the shapes of attention's query, key, value and output layers."""
    layers = [part for part in members(module) if is_layer(part)]
    shapes = [next(p.shape for p in layer.parameters() if p.ndim > 1) for layer in layers]
    first = 0
    while first + 4 <= len(layers):
        query, key, value, output = shapes[first : first + 4]
        is_attention = key == value and output[1] == query[0] and output[0] == query[1]
        yield from [layers[first : first + 4]] if is_attention else []
        first += 4 if is_attention else 1


def _parts(module: nn.Module) -> list[nn.Module]:
    return [child for name, child in module.named_children() if name != "parametrizations"]


@functools.lru_cache(maxsize=1000)
def _adds(kind: type) -> bool:
    if not _names_used(kind).isdisjoint({"add", "add_", "addcmul", "addcmul_"}):
        return True
    return any(
        operation.argrepr in ("+", "+=") and operand.opname not in _NOT_A_TENSOR
        for code in _forward_code(kind)
        for operand, operation in pairwise(dis.get_instructions(code))
    )


def _names_used(kind: type) -> set[str]:
    return {name for code in _forward_code(kind) for name in code.co_names}


@functools.lru_cache(maxsize=1000)
def _forward_code(kind: type) -> list[CodeType]:
    """The code of `forward`, and of the methods and module-level functions that it names."""
    found: list[CodeType] = []
    waiting: list[object] = [getattr(kind, "forward", None)]
    while waiting:
        function = waiting.pop()
        function = inspect.unwrap(function) if inspect.isfunction(function) else None
        if inspect.isfunction(function) and function.__code__ not in found:
            found.append(code := function.__code__)
            for name in code.co_names:
                helper = function.__globals__.get(name)
                if getattr(helper, "__module__", None) == function.__module__:
                    waiting.append(helper)
                if not hasattr(nn.Module, name):
                    waiting.append(inspect.getattr_static(kind, name, None))
    return found
