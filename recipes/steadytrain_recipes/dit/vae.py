"""The latents that the model sees."""

from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import PositiveFloat
from torch import Tensor

from steadytrain import Section
from steadytrain.diffusion import Autoencoder
from steadytrain.fields import FolderOrHubName, Option


class VaeConfig(Section):
    pretrained: Annotated[
        FolderOrHubName | None,
        Option("sample", name="vae", metavar="DIR", help="The VAE's new folder, if it has moved."),
    ] = None
    """The folder or hub name of an image autoencoder of diffusers, or of a pipeline that has one.
    Null: train on pixels."""
    scale: PositiveFloat | None = None
    """The model sees `(latent - shift) * scale`. Null: the VAE's own."""
    shift: float | None = None
    """The `shift` in that formula. Null: the VAE's own."""


@dataclass(frozen=True)
class LatentFormat:
    """It is stored with the weights. `scale` and `shift` have a value for each channel."""

    fingerprint: str
    reduction: int
    scale: list[float]
    shift: list[float]

    @classmethod
    def of(cls, vae: Autoencoder, config: VaeConfig) -> "LatentFormat":
        scale = vae.scale if config.scale is None else [config.scale] * len(vae.scale)
        shift = vae.shift if config.shift is None else [config.shift] * len(vae.shift)
        return cls(vae.fingerprint, vae.reduction, scale, shift)

    def per_channel(self) -> tuple[Tensor, Tensor]:
        scale, shift = torch.tensor([self.scale, self.shift], dtype=torch.float32)[..., None, None]
        return scale, shift
