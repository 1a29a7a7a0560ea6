"""Write trained weights for diffusers and for ComfyUI, and read them back to compare."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor, nn

from steadytrain import InputError
from steadytrain.errors import abridge
from steadytrain.pretrained import compare_values, import_quietly, reloading
from steadytrain_recipes.text_to_image.config import PipelineConfig
from steadytrain_recipes.text_to_image.family import Family

_ADAPTER = re.compile(r"(?P<layer>.+)\.(?P<matrix>lora_[AB])\.default\.weight")
_FILES = {"diffusers": "pytorch_lora_weights.safetensors", "comfyui": "comfyui_lora.safetensors"}


def write_lora(
    tensors: Mapping[str, Tensor],
    file_format: str,
    config: PipelineConfig,
    family: Family,
    dtype: torch.dtype,
    out: Path,
) -> Path:
    """The two programs store alpha differently, so it is folded into the weights."""
    matches = [match for name in tensors if (match := _ADAPTER.fullmatch(name))]
    if others := tensors.keys() - {match[0] for match in matches}:
        raise InputError(
            f"This run also changed {abridge(sorted(others))}, which a LoRA file cannot hold. "
            "Use --format safetensors."
        )
    names = {
        layer: family.comfyui_name(layer) if file_format == "comfyui" else f"transformer.{layer}"
        for layer in (match["layer"] for match in matches)
    }
    if unknown := [layer for layer, name in names.items() if name is None]:
        raise InputError(
            f"ComfyUI's names for {abridge(unknown)} are not known. Use --format diffusers."
        )
    scales = {"lora_A": 1, "lora_B": config.lora_scale}
    adapters = {
        f"{names[m['layer']]}.{m['matrix']}.weight": (tensors[m[0]] * scales[m["matrix"]]).to(dtype)
        for m in matches
    }
    refuse_overflow(adapters)
    (file := out / _FILES[file_format]).write_bytes(save(adapters, {"format": "pt"}))
    return file


def compare_lora(
    file: Path,
    pipeline: str,
    tensors: Mapping[str, Tensor],
    config: PipelineConfig,
    dtype: torch.dtype,
) -> None:
    """As diffusers loads it onto empty layers, which need no file of the base.

    It reads ComfyUI's names too.
    """
    diffusers, scale = import_quietly("diffusers", "--format"), config.lora_scale
    layers = {match["layer"] for name in tensors if (match := _ADAPTER.fullmatch(name))}
    ours = {n: [tensors[f"{n}.lora_{m}.default.weight"].float() for m in "AB"] for n in layers}
    with reloading("diffusers"):
        bases = (diffusers.ModelMixin, diffusers.loaders.PeftAdapterMixin)
        model = type("EmptyLayers", bases, {})()
        for name, (down, up) in ours.items():
            *above, last = name.split(".")
            parent = model
            for part in above:
                if not hasattr(parent, part):
                    parent.add_module(part, nn.Module())
                parent = getattr(parent, part)
            empty = nn.Linear(down.shape[1], len(up), bias=False, device="meta")
            empty.weight = nn.Parameter(torch.zeros(()).expand_as(empty.weight))  # of one value
            parent.add_module(last, empty)
        adapters = getattr(diffusers, pipeline).lora_state_dict(str(file))
        model.load_lora_adapter(adapters, adapter_name="default", low_cpu_mem_usage=True)
        for name, (down, up) in ours.items():
            layer, x = model.get_submodule(name), down.T  # inputs that every rank responds to
            found = layer.lora_B.default.weight.float() @ (layer.lora_A.default.weight.float() @ x)
            found *= layer.scaling["default"]
            compare_values(f"the outputs of {name}", found, scale * up @ (down @ x), dtype)


def compare_transformer(
    kind: Any, folder: Path, tensors: Mapping[str, Tensor], dtype: torch.dtype
) -> None:
    with reloading("diffusers"):
        found = kind.from_pretrained(folder, torch_dtype=dtype, use_safetensors=True).state_dict()
        for name, tensor in tensors.items():
            compare_values(f"the weights of {name}", found[name], tensor.to(found[name]), dtype)


def refuse_overflow(tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise InputError(f"{name} overflows fp16. Export with --precision fp32.")
