"""DINOv2, which is both REPA's teacher and the judge of the Frechet distance."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from steadytrain import InputError
from steadytrain.errors import import_extra
from steadytrain.nn import fast_inference, has_bf16_units
from steadytrain.pretrained import check_unused, loading

_MEAN_AND_DEVIATION = [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]  # of ImageNet


class Dino(nn.Module):
    """It takes images from -1 to 1. `key` is the config key that gave `name`."""

    def __init__(self, name: str, key: str, extra: str) -> None:
        super().__init__()
        transformers = import_extra("transformers", extra, key)
        with loading(key, name), torch.random.fork_rng(devices=[]):
            self.model, found = transformers.AutoModel.from_pretrained(
                name, use_safetensors=True, dtype=torch.float32, output_loading_info=True
            )
        check_unused(found["unexpected_keys"], self.model, name, key)
        if "dino" not in self.model.config.model_type:
            raise InputError(f"{name} is not a DINOv2 model. Fix {key}.")
        self.width: int = self.model.config.hidden_size

    def forward(self, pixels: Tensor, side: int = 224) -> Tensor:
        """The class token."""
        return self._outputs(pixels, side).pooler_output

    @torch.no_grad()
    def patches(self, pixels: Tensor, grid: int) -> Tensor:
        """(images, grid, grid, width)."""
        device, side = pixels.device, grid * self.model.config.patch_size
        with torch.autocast(device.type, torch.bfloat16, has_bf16_units(device)), fast_inference():
            tokens = self._outputs(pixels, side).last_hidden_state
        return tokens[:, -(grid**2) :].unflatten(1, (grid, grid)).float()

    def _outputs(self, pixels: Tensor, side: int) -> Any:
        resized = interpolate((pixels + 1) / 2, (side, side), mode="bicubic", antialias=True)
        mean, deviation = pixels.new_tensor(_MEAN_AND_DEVIATION)[..., None, None]
        return self.model((resized.clamp(0, 1) - mean) / deviation)
