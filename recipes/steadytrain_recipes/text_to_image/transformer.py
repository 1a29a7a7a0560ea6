"""The transformer that trains: all of it, or LoRA adapters on a frozen base."""

import logging
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from steadytrain import InputError, ModelLayout
from steadytrain.errors import abridge, suggest
from steadytrain_recipes.text_to_image.config import PipelineConfig
from steadytrain_recipes.text_to_image.family import Family
from steadytrain_recipes.text_to_image.pipeline import PipelineFiles

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_FP8 = torch.float8_e4m3fn


def build_transformer(files: PipelineFiles, config: PipelineConfig, half: str) -> nn.Module:
    """`half` is the dtype of a frozen base that is not told another."""
    if config.lora_rank:
        model = files.load_model("transformer", DTYPES.get(config.base_dtype, DTYPES[half]))
        layers = layers_to_adapt(model, config.lora_modules, files.family)
        in_blocks = linear_layers_of_blocks(model)
        add_adapters(model, layers, config.lora_rank, config.lora_alpha or config.lora_rank)
        if config.base_dtype == "fp8":  # last, as peft gives adapters the dtype of their layer
            _store_in_fp8(in_blocks)
    else:
        model = files.load_model("transformer", torch.float32)
        for name in files.family.unused_modules(model):
            model.get_submodule(name).requires_grad_(False)
    if layer := files.family.timestep_dtype_from:
        model.get_submodule(layer).layout = ModelLayout(conditioning=[""])
    return model.train()


def layers_to_adapt(model: nn.Module, chosen: Sequence[str], family: Family) -> list[str]:
    unused = tuple(f"{name}." for name in family.unused_modules(model))
    linear = (name for name, module in model.named_modules() if isinstance(module, nn.Linear))
    names = [name for name in linear if not f"{name}.".startswith(unused)]

    def matches(pattern: str) -> list[str]:
        return [name for name in names if fnmatchcase(f".{name}", f"*.{pattern}")]

    for pattern in chosen:
        if not matches(pattern):
            ends = {".".join(name.split(".")[-1 - name[-1].isdigit() :]) for name in names}
            advice = suggest(pattern, ends)
            raise InputError(f"model.lora_modules: no linear layer is named '{pattern}'. {advice}")
    wanted = {name for pattern in chosen or family.lora_modules for name in matches(pattern)}
    return [name for name in names if name in wanted]


def add_adapters(model: Any, layers: list[str], rank: int, alpha: float) -> None:
    import peft

    # As one pattern of whole names: from a list, peft would also take names that end alike.
    pattern = "|".join(name.replace(".", r"\.") for name in layers)
    lora = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=pattern)  # type: ignore[arg-type]
    peft.inject_adapter_in_model(lora, model)
    for name in layers:
        layer = model.get_submodule(name)
        layer.lora_A.float(), layer.lora_B.float()
        layer.cast_input_dtype_enabled = False  # autocast would only cast the input back


def linear_layers_of_blocks(model: nn.Module) -> dict[str, nn.Linear]:
    """Nearly all the weights. The embeddings and the head are small, and more sensitive."""
    stacks = ((name, m) for name, m in model.named_children() if isinstance(m, nn.ModuleList))
    modules = (found for name, stack in stacks for found in stack.named_modules(prefix=name))
    return {name: module for name, module in modules if isinstance(module, nn.Linear)}


def _store_in_fp8(layers: dict[str, nn.Linear]) -> None:
    too_large = []
    for name, layer in layers.items():
        if max(map(abs, layer.weight.aminmax())) > torch.finfo(_FP8).max:
            too_large.append(name)
        else:
            layer.weight.data = layer.weight.data.to(_FP8)
    if too_large:
        log.warning("These have weights too large for fp8, and keep theirs: %s", abridge(too_large))
