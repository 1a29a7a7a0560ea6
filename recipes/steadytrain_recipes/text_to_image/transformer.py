"""The transformer that trains: all of it, or LoRA adapters on a frozen base."""

import logging
from collections.abc import Sequence
from fnmatch import fnmatchcase

import torch
from torch import nn

from steadytrain import ModelLayout
from steadytrain.errors import abridge
from steadytrain.nn import find_blocks
from steadytrain.pretrained import linear_layers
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
        config.add_adapters(model, layers)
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
    names = linear_layers(model, chosen or ["*"], "model.lora_modules")
    if not chosen:  # a model need not have every layer of its family
        usual = family.lora_modules
        names = [name for name in names if any(fnmatchcase(f".{name}", f"*.{p}") for p in usual)]
    return [name for name in names if not f"{name}.".startswith(unused)]


def linear_layers_of_blocks(model: nn.Module) -> dict[str, nn.Linear]:
    """Nearly all the weights. The embeddings and the head are small, and more sensitive."""
    blocks = find_blocks(model).items()
    modules = (found for name, block in blocks for found in block.named_modules(prefix=name))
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
