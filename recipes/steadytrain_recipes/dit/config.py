"""The recipe's config."""

from typing import Literal

from pydantic import Field, PositiveInt, SerializeAsAny

from steadytrain import Config
from steadytrain.data import ImageDataConfig
from steadytrain.diffusion import DiffusionConfig, SamplingConfig
from steadytrain_recipes.dit.frechet import FrechetConfig
from steadytrain_recipes.dit.model import DiTModelConfig
from steadytrain_recipes.dit.vae import VaeConfig


class DitDataConfig(ImageDataConfig):
    batch_size: PositiveInt = 64
    """The most images in a batch. An epoch is cut into even batches, so none is dropped."""
    image_size: PositiveInt | None = None
    """The side of the square that is cut from each image, in pixels. Null: the images' own size, up
    to 32 pixels or latents, rounded down to a multiple of 4."""
    channels: Literal[1, 3] | None = None
    """The colour channels. Null: 1 if up to 64 images from across the data are all grey, and 3
    otherwise."""
    flip: bool = False
    """Mirror half of the training images."""
    label_dropout: float = Field(0.1, ge=0, lt=1)
    """The share of training images shown without their label, which guidance needs."""


class DitConfig(Config):
    fixed_by_weights = (
        *Config.fixed_by_weights,
        "diffusion",
        "data.image_size",
        "data.channels",
        "vae.scale",
        "vae.shift",
    )

    data: DitDataConfig = DitDataConfig()
    model: SerializeAsAny[DiTModelConfig] = DiTModelConfig()
    vae: VaeConfig = VaeConfig()
    diffusion: DiffusionConfig = DiffusionConfig()
    sampling: SamplingConfig = SamplingConfig()
    frechet: FrechetConfig = FrechetConfig()
