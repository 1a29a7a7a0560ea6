"""Add peft's LoRA adapters to a model in place, and merge them."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from pydantic import NonNegativeInt, PositiveFloat
from torch import nn

from steadytrain.config.section import Section
from steadytrain.errors import InputError, import_extra, suggest
from steadytrain.fields import Names


class LoraConfig(Section):
    """The LoRA keys of a model's section. A subclass may give them other defaults."""

    lora_rank: NonNegativeInt | None = None
    """Train only low-rank adapters of this rank. Null or 0 trains all of the weights."""
    lora_alpha: PositiveFloat | None = None
    """An adapter's output is scaled by alpha over the rank. Null: the rank."""
    lora_modules: Names = []  # noqa: RUF012 (pydantic copies defaults)
    """The linear layers that get adapters: the ends of their names, or globs."""

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank if self.lora_alpha and self.lora_rank else 1.0

    def add_adapters(self, model: nn.Module, layers: Sequence[str] | None = None) -> None:
        """To these layers, or else to those of `lora_modules`. Without a rank, to none."""
        if self.lora_rank:
            if layers is None:
                layers = linear_layers(model, self.lora_modules, "model.lora_modules")
            add_lora(model, layers, self.lora_rank, self.lora_alpha or self.lora_rank)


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
