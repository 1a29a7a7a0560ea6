"""Find the modules that a flag or a layout names."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from steadytrain.errors import InputError, suggest

_NEVER_CALLED = (nn.ModuleList, nn.ModuleDict)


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


def blocks_and_output(model: nn.Module) -> dict[str, nn.Module]:
    """The items of the model's outermost stacks, and the model itself for its output."""
    stacks = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) or (type(module) is nn.Sequential and "." not in name)
    }
    found = {"": model}
    for stack in _outermost(stacks):
        for name, item in stacks[stack].named_children():
            found |= _callable(f"{stack}.{name}".lstrip("."), item)
    return found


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
