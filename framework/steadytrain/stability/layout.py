"""Name a model's parts: by pattern, as a `ModelLayout` states them, or by their structure."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from steadytrain.errors import InputError, suggest
from steadytrain.stability.conditioning import find_conditioning, has_role_name
from steadytrain.stability.patching import is_patchable
from steadytrain.stability.structure import (
    CONTAINERS,
    adds,
    holds_norm,
    is_layer,
    is_norm,
    layer_count,
    members,
    own_flag,
)

BLOCKS_ADVICE = "Keep them in an nn.ModuleList, or name them in a steadytrain.ModelLayout."
_NEVER_CALLED = (nn.ModuleList, nn.ModuleDict)
_MATRIX_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass(frozen=True)
class ModelLayout:
    """Declares a model's parts, for when automatic detection gets them wrong.

    Set it as an attribute, of any name, on the model or on a module inside it. Each field takes
    names or globs from there, and replaces what is found below that module. None leaves it.
    """

    blocks: Sequence[str] | None = None
    """The repeated units, which add their children's outputs to a stream, their first input.
    Muon, activation checkpointing, compiling, FSDP and the flags all use them."""
    conditioning: Sequence[str] | None = None
    """Modules that see only conditioning: the timestep embedding, and AdaLN's projections."""
    norms: Sequence[str] | None = None
    matrices: Sequence[str] | None = None
    """Modules whose linear layers and convolutions Muon trains, in place of the linear layers
    of the blocks."""


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """By name: those that a `ModelLayout` states, or else the items of the outermost stacks."""
    stacks = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) or (type(module) is nn.Sequential and "." not in name)
    }
    items = (item for stack in _outermost(stacks) for item in stacks[stack].children())
    found = [block for item in items for block in _callable("", item).values()]
    blocks = set(_as_stated(model, "blocks", found))
    named = {name: module for name, module in model.named_modules() if name and module in blocks}
    return {name: named[name] for name in _outermost(named)}


def find_matrices(model: nn.Module) -> list[nn.Module]:
    """The layers whose weights Muon trains."""
    blocks = find_blocks(model).values()
    found = [layer for block in blocks for layer in block.modules() if isinstance(layer, nn.Linear)]
    inner = (layer for part in _as_stated(model, "matrices", [*found]) for layer in part.modules())
    return [layer for layer in inner if isinstance(layer, _MATRIX_LAYERS)]


class Parts:
    """One model's parts, except the layers of `steadytrain.nn`, which read the flags themselves."""

    def __init__(self, model: nn.Module) -> None:
        blocks = _as_stated(model, "blocks", _find_residual_blocks(model))
        self.blocks = [block for block in blocks if not _adds_with_own_layer(block)]
        certain, possible = find_conditioning(model, set(self.blocks))
        self.conditioning = _as_stated(model, "conditioning", certain)
        self.possible_conditioning = _as_stated(model, "conditioning", possible, adds_stated=False)
        """Layers that count as conditioning only when called with one vector per sample."""
        self.norms = _as_stated(model, "norms", list(_find_norms(model)))


def _as_stated(
    model: nn.Module, field: str, found: list[nn.Module], adds_stated: bool = True
) -> list[nn.Module]:
    """Below each module that has a `ModelLayout`, what that states replaces what was found."""
    for owner in model.modules():
        for layout in (v for v in vars(owner).values() if isinstance(v, ModelLayout)):
            if (patterns := getattr(layout, field)) is not None:
                patterns = [patterns] if isinstance(patterns, str) else patterns
                stated = select_modules(owner, patterns, f"ModelLayout.{field}").values()
                below = set(owner.modules())
                found = [module for module in found if module not in below]
                found += stated if adds_stated else []
    return list(filter(is_patchable, dict.fromkeys(found)))


def _find_residual_blocks(model: nn.Module) -> list[nn.Module]:
    declared = {
        name
        for module in model.modules()
        for hint in ("_no_split_modules", "_repeated_blocks")
        for name in getattr(module, hint, None) or ()
    }

    def blocks_below(module: nn.Module, caller: nn.Module, is_inside: bool) -> Iterator[nn.Module]:
        """`caller` is the module whose code calls the children: this one, unless it is a list."""
        kinds = Counter(map(type, module.children()))
        for name, child in module.named_children():
            is_repeated = kinds[type(child)] > 1 and not has_role_name(name, child)
            # Embeddings and heads are declared too.
            if any(kind.__name__ in declared for kind in type(child).__mro__):
                is_block = layer_count(child) > 1 and any(map(is_norm, child.modules()))
            elif is_inside:
                is_block = _is_residual_unit(child) or _is_stacked_unit(child, module)
            else:
                is_block = _is_residual_unit(child) or _is_item(child, module, caller, is_repeated)
            is_block = is_block and is_patchable(child) and layer_count(child) > 0
            yield from [child] if is_block else []
            if not is_layer(child):
                next_caller = caller if isinstance(child, CONTAINERS) else child
                yield from blocks_below(child, next_caller, is_inside or is_block)

    found = list(blocks_below(model, model, False))
    if found or any(map(_adds_with_own_layer, model.modules())):
        return found
    return [m for m in model.modules() if adds(m) and layer_count(m) and not is_layer(m)]


def _is_item(module: nn.Module, parent: nn.Module, caller: nn.Module, is_repeated: bool) -> bool:
    """Whether it is one of a stack of blocks, judged from outside any."""
    is_listed = isinstance(parent, nn.ModuleList)
    if is_layer(module) or isinstance(module, CONTAINERS):
        return is_repeated and is_listed and adds(caller)  # as in `x = x + layer(x)`
    if _holds_a_stack(module):  # a whole encoder, or a stage of one
        return is_repeated and is_listed and adds(module)
    if isinstance(parent, nn.ModuleDict):  # often a choice of heads, each after a norm
        return is_repeated and adds(module) and not holds_norm(module)
    if is_listed or is_repeated:
        return adds(module) or layer_count(module) > 1
    return isinstance(parent, nn.Sequential) and adds(module)


def _is_residual_unit(module: nn.Module) -> bool:
    """A norm, a branch of several layers, and a sum."""
    children = module.named_children()
    has_branch = any(layer_count(c) > 1 and not has_role_name(name, c) for name, c in children)
    return has_branch and holds_norm(module) and adds(module) and not _holds_a_stack(module)


def _is_stacked_unit(module: nn.Module, parent: nn.Module) -> bool:
    is_listed = isinstance(parent, nn.ModuleList | nn.Sequential)
    return is_listed and adds(module) and holds_norm(module)


def _holds_a_stack(module: nn.Module) -> bool:
    return any(
        _is_stacked_unit(item, inner)
        or (isinstance(inner, nn.ModuleList) and layer_count(item) > 3)
        for inner in module.modules()
        for item in inner.children()
    )


def _adds_with_own_layer(module: nn.Module) -> bool:
    return any(own_flag(part) == "fp32_residual" for part in members(module))


def _find_norms(module: nn.Module) -> Iterator[nn.Module]:
    """Excludes batch norms, whose kernels keep their statistics in fp32, and weight norms."""
    if is_norm(module) and not (own_flag(module) or isinstance(module, _NormBase)):
        yield module
    for name, child in module.named_children():
        if name != "parametrizations":
            yield from _find_norms(child)


def select_modules(model: nn.Module, patterns: Iterable[str], key: str) -> dict[str, nn.Module]:
    """The outermost modules that match each pattern. A list of modules stands for its items."""
    modules = dict(model.named_modules(remove_duplicate=False))
    selected: dict[nn.Module, str] = {}
    for pattern in patterns:
        matches = _outermost(name for name in modules if fnmatchcase(name, pattern))
        if not matches:
            advice = suggest(pattern, filter(None, modules))
            raise InputError(f"{key}: no module matches '{pattern}'. {advice}")
        for match in matches:
            for name, module in _callable(match, modules[match]).items():
                selected.setdefault(module, name)
    return {name: module for module, name in selected.items()}


def describe(name: str) -> str:
    return f"'{name}'" if name else "the model"


def _outermost(names: Iterable[str]) -> list[str]:
    """`names` come parents first, as from `named_modules`."""
    kept: list[str] = []
    for name in names:
        if not (kept and (kept[-1] == "" or name.startswith(f"{kept[-1]}."))):
            kept.append(name)
    return kept


def _callable(name: str, module: nn.Module) -> dict[str, nn.Module]:
    if not isinstance(module, _NEVER_CALLED):
        return {name: module}
    items = (_callable(f"{name}.{key}", item) for key, item in module.named_children())
    return {key: item for found in items for key, item in found.items()}
