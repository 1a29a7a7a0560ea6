"""The parts of a model on which `fp32_residual`, `fp32_modulation` and `fp32_norm` act."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from steadytrain.stability.conditioning import find_conditioning, has_role_name
from steadytrain.stability.patching import is_patchable
from steadytrain.stability.selection import select_modules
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


@dataclass(frozen=True)
class ModelLayout:
    """Declares a model's parts, for when automatic detection gets them wrong.

    Set it as an attribute, of any name, on the model or on a module inside it. Each field takes
    names or globs from there, and replaces what is found below that module. None leaves it.
    """

    blocks: Sequence[str] | None = None
    """Modules that add their children's outputs to a residual stream, their first input."""
    conditioning: Sequence[str] | None = None
    """Modules that see only conditioning: the timestep embedding, and AdaLN's projections."""
    norms: Sequence[str] | None = None


class Parts:
    """One model's parts, except the layers of `steadytrain.nn`, which read the flags themselves."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        blocks = self._as_stated("blocks", _find_blocks(model))
        self.blocks = [block for block in blocks if not _adds_with_own_layer(block)]
        certain, possible = find_conditioning(model, set(self.blocks))
        self.conditioning = self._as_stated("conditioning", certain)
        self.possible_conditioning = self._as_stated("conditioning", possible, adds_stated=False)
        """Layers that count as conditioning only when called with one vector per sample."""
        self.norms = self._as_stated("norms", list(_find_norms(model)))

    def _as_stated(
        self, field: str, found: list[nn.Module], adds_stated: bool = True
    ) -> list[nn.Module]:
        for owner in self._model.modules():
            for layout in (v for v in vars(owner).values() if isinstance(v, ModelLayout)):
                if (patterns := getattr(layout, field)) is not None:
                    patterns = [patterns] if isinstance(patterns, str) else patterns
                    stated = select_modules(owner, patterns, f"ModelLayout.{field}").values()
                    below = set(owner.modules())
                    found = [module for module in found if module not in below]
                    found += stated if adds_stated else []
        return list(filter(is_patchable, dict.fromkeys(found)))


def _find_blocks(model: nn.Module) -> list[nn.Module]:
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
