"""Add peft's LoRA adapters to a model in place, and merge them."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from steadytrain.errors import InputError, import_extra, suggest


def linear_layers(model: nn.Module, patterns: Sequence[str], key: str) -> list[str]:
    """The names that end in one of these names or globs, which config `key` holds."""
    names = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    wanted = set()
    for pattern in patterns:
        if not (found := [name for name in names if fnmatchcase(f".{name}", f"*.{pattern}")]):
            ends = {".".join(name.split(".")[-1 - name[-1].isdigit() :]) for name in names}
            advice = suggest(pattern, ends)
            raise InputError(f"{key}: no linear layer is named '{pattern}'. {advice}")
        wanted.update(found)
    return [name for name in names if name in wanted]


def add_lora(model: Any, layers: Sequence[str], rank: int, alpha: float) -> None:
    """Freezes all else. The adapters are in fp32, and scaled by `alpha` over `rank`."""
    peft = import_extra("peft", "transformers", "LoRA")
    if not layers:
        raise InputError("LoRA has no layer to adapt. Name at least one.")
    # As one pattern of whole names: from a list, peft would also take names that end alike.
    pattern = "|".join(map(re.escape, layers))
    lora = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=pattern)
    peft.inject_adapter_in_model(lora, model)
    for name in layers:
        layer = model.get_submodule(name)
        layer.lora_A.float(), layer.lora_B.float()
        layer.cast_input_dtype_enabled = False  # autocast would only cast the input back


def merge_lora(model: nn.Module) -> None:
    """Adds each adapter to its layer's weight, and leaves the plain layer in its place."""
    adapted: dict[str, Any] = {n: m for n, m in model.named_modules() if hasattr(m, "lora_A")}
    for name, layer in adapted.items():
        layer.merge()
        model.set_submodule(name, layer.base_layer)
