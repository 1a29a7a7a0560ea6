"""Find the linear layers that turn conditioning, such as a timestep, into scales and gates."""

import inspect
import re
from collections.abc import Collection, Iterator

from torch import nn

from steadytrain.stability.structure import (
    inline_attention,
    is_layer,
    is_linear,
    layer_count,
    members,
    own_flag,
)

# The field's words for these parts, in the name of an attribute or a class.
_ROLE = re.compile(
    r"\b(ada|adaln|adanorm|adaptive \w* ?norm|norm zero|mod|modulation|film|guidance|temb"
    r"|timesteps?|(time|t) (emb\w*|proj|text|in))\b"
)


def find_conditioning(
    model: nn.Module, blocks: Collection[nn.Module]
) -> tuple[list[nn.Module], list[nn.Module]]:
    """The layers that certainly see only conditioning, and those that depend on their input."""
    certain: list[nn.Module] = []
    possible: list[nn.Module] = []

    def visit(name: str, module: nn.Module, is_in_named: bool) -> None:
        if own_flag(module):
            return
        is_named = has_role_name(name, module) and not any(m in blocks for m in module.modules())
        if (is_named and _is_all_conditioning(module)) or _is_silu_then_linear(module):
            certain.extend(_linear_layers(module))
        elif is_layer(module):
            possible.extend([module] if is_in_named and is_linear(module) else [])
        else:
            for key, child in module.named_children():
                visit(key, child, is_named or is_in_named)

    for key, child in model.named_children():
        visit(key, child, False)
    known = {*certain, *possible}
    inside = {module for block in blocks for module in block.modules()}
    for block in blocks:
        if known.isdisjoint(block.modules()) and _takes_more_than_a_stream(block):
            possible += _layers_in_no_branch(block)
    if (certain or possible) and known <= inside:  # so an unnamed timestep embedding feeds them
        possible += [layer for layer in _linear_layers(model) if layer not in inside]
    return certain, possible


def has_role_name(name: str, module: nn.Module) -> bool:
    def words(text: str) -> str:
        return " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", text)).lower()

    return any(_ROLE.search(words(text)) for text in (name, type(module).__name__))


def _is_all_conditioning(named: nn.Module) -> bool:
    """False if only some of its parts have such names, as in a final layer with its modulation."""
    parts = named.named_children()
    return layer_count(named) <= 2 and not any(
        has_role_name(key, part) and layer_count(part) for key, part in parts
    )


def _is_silu_then_linear(module: nn.Module) -> bool:
    """An activation comes first only on an embedding that all blocks share."""
    if not (isinstance(module, nn.Sequential) and len(module) == 2):
        return False
    return isinstance(module[0], nn.SiLU) and is_linear(module[1])


def _takes_more_than_a_stream(block: nn.Module) -> bool:
    arguments = list(inspect.signature(type(block).forward).parameters.values())[2:]
    return any(a.kind is a.POSITIONAL_OR_KEYWORD and "mask" not in a.name for a in arguments)


def _layers_in_no_branch(block: nn.Module) -> list[nn.Module]:
    """Attention and MLPs are modules of several layers, or pairs that widen and narrow again."""
    small = (part for part in members(block) if layer_count(part) == 1 and not own_flag(part))
    sizes = {
        layer: (layer.in_features, layer.out_features)
        for part in small
        for layer in _linear_layers(part)
    }
    pairs = {size for size in sizes.values() if size[0] != size[1] and size[::-1] in sizes.values()}
    attention = [layer for layers in inline_attention(block) for layer in layers]
    return [layer for layer, size in sizes.items() if size not in pairs and layer not in attention]


def _linear_layers(module: nn.Module) -> Iterator[nn.Module]:
    if is_linear(module):
        yield module
    elif not (is_layer(module) or own_flag(module)):
        for child in module.children():
            yield from _linear_layers(child)
