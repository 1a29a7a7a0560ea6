"""A diffusers `AutoencoderKL`, between pixels and the latents that the model sees."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import PositiveFloat
from torch import Tensor

from steadytrain import InputError, Section
from steadytrain.fields import FolderOrHubName, Option
from steadytrain.pretrained import import_quietly, loading

_KEY = "vae.pretrained"
_PIXELS_AT_ONCE = 4 * 256 * 256


class VaeConfig(Section):
    pretrained: Annotated[
        FolderOrHubName | None,
        Option("sample", name="vae", metavar="DIR", help="The VAE's new folder, if it has moved."),
    ] = None
    """The folder or hub name of a VAE, or of a pipeline that has one. Null: train on pixels."""
    scale: PositiveFloat | None = None
    """The model sees `(latent - shift) * scale`. Null: the VAE's own."""
    shift: float | None = None
    """See `scale`."""


@dataclass(frozen=True)
class LatentFormat:
    """It is stored with the weights. `scale` and `shift` have a value for each channel."""

    fingerprint: str
    reduction: int
    scale: list[float]
    shift: list[float]

    def per_channel(self) -> tuple[Tensor, Tensor]:
        scale, shift = torch.tensor([self.scale, self.shift], dtype=torch.float32)[..., None, None]
        return scale, shift


class Vae:
    """Always in fp32: many VAEs overflow in fp16."""

    def __init__(self, name: str) -> None:
        kind = import_quietly("diffusers", _KEY).AutoencoderKL
        with loading(_KEY, name):
            subfolder = _subfolder(kind, name)
            self._module, found = kind.from_pretrained(
                name, subfolder=subfolder, use_safetensors=True, output_loading_info=True
            )
        if missing := found["missing_keys"]:
            raise InputError(f"{name} lacks weights such as {min(missing)}. Fix {_KEY}.")
        self._module.eval().requires_grad_(False)
        self.name, self.channels = name, self._module.config.in_channels
        self.reduction = 2 ** (len(self._module.config.block_out_channels) - 1)
        self.fingerprint = _fingerprint(self._module)
        self._device: torch.device | None = None
        self._is_staying = False

    def latent_format(self, config: VaeConfig) -> LatentFormat:
        own, ones = self._module.config, [1.0] * self._module.config.latent_channels
        scale = [own.scaling_factor / deviation for deviation in own.latents_std or ones]
        shift = own.latents_mean or [own.shift_factor or 0.0 for _ in ones]
        return LatentFormat(
            self.fingerprint,
            self.reduction,
            scale if config.scale is None else [config.scale for _ in ones],
            list(shift) if config.shift is None else [config.shift for _ in ones],
        )

    def encode(self, pixels: Tensor, device: torch.device) -> Tensor:
        """(images, 2, channels, height, width): the mean and deviation of each, unscaled."""

        def moments(part: Tensor) -> Tensor:
            posterior = self._module.encode(part).latent_dist
            return torch.stack([posterior.mean, posterior.std], 1)

        return self._in_parts(moments, pixels, pixels.shape[-1], device)

    def decode(self, latents: Tensor) -> Tensor:
        side = latents.shape[-1] * self.reduction
        return self._in_parts(
            lambda z: self._module.decode(z).sample, latents, side, latents.device
        )

    @contextmanager
    def staying(self) -> Iterator[None]:
        """It stays on the device of its work until the end. Then training needs the memory."""
        was_staying, self._is_staying = self._is_staying, True
        try:
            yield
        finally:
            self._is_staying = was_staying
            if self._device and not was_staying:
                self._device = None
                self._module.cpu()

    def save(self, folder: Path) -> None:
        self._module.save_pretrained(folder)

    def _in_parts(self, work: Any, inputs: Tensor, side: int, device: torch.device) -> Tensor:
        parts = inputs.float().split(max(_PIXELS_AT_ONCE // side**2, 1))
        with self.staying(), torch.no_grad(), torch.autocast(device.type, enabled=False):
            if self._device != device:
                self._device = device
                self._module.to(device)
            return torch.cat([work(part.to(device)) for part in parts]).cpu()


def _subfolder(kind: Any, name: str) -> str | None:
    try:
        subfolder, config = None, kind.load_config(name)
    except OSError as error:
        try:
            subfolder, config = "vae", kind.load_config(name, subfolder="vae")
        except OSError:
            raise error from None
    if config.get("_class_name") != "AutoencoderKL":
        raise InputError(f"{name} is not an AutoencoderKL. Fix {_KEY}.")
    return subfolder


def _fingerprint(module: Any) -> str:
    """Of the weights, and of the settings that change a result without changing them."""
    settings = [module.config.act_fn, module.config.norm_num_groups]
    digest = hashlib.blake2b(json.dumps(settings).encode(), digest_size=16)
    for _, tensor in sorted(module.state_dict().items()):
        digest.update(tensor.contiguous().numpy())
    return digest.hexdigest()
