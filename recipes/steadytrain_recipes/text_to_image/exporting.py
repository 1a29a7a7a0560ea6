"""Write trained weights for diffusers and for ComfyUI."""

import re
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor

from steadytrain import InputError
from steadytrain.errors import abridge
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
) -> None:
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
    assert config.lora_rank
    scales = {"lora_A": 1, "lora_B": (config.lora_alpha or config.lora_rank) / config.lora_rank}
    adapters = {
        f"{names[m['layer']]}.{m['matrix']}.weight": (tensors[m[0]] * scales[m["matrix"]]).to(dtype)
        for m in matches
    }
    refuse_overflow(adapters)
    (out / _FILES[file_format]).write_bytes(save(adapters, {"format": "pt"}))


def refuse_overflow(tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise InputError(f"{name} overflows fp16. Export with --precision fp32.")
