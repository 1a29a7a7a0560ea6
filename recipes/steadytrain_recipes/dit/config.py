"""The recipe's config."""

from typing import Literal, Self

from pydantic import Field, PositiveInt, SerializeAsAny, model_validator

from steadytrain import Config
from steadytrain.data import ImageDataConfig
from steadytrain.diffusion import DiffusionConfig, SamplingConfig
from steadytrain_recipes.dit.edges import EdgesConfig
from steadytrain_recipes.dit.frechet import FrechetConfig
from steadytrain_recipes.dit.layer_sync import LayerSyncConfig
from steadytrain_recipes.dit.model import DiTModelConfig
from steadytrain_recipes.dit.repa import RepaConfig
from steadytrain_recipes.dit.routing import RoutingConfig
from steadytrain_recipes.dit.vae import VaeConfig


class DitDataConfig(ImageDataConfig):
    batch_size: PositiveInt = 64
    """The most images in a batch. An epoch is cut into even batches, so none is dropped."""
    image_size: PositiveInt | None = None
    """The side of the square that is cut from each image, in pixels. Null: the images' own size, up
    to what the model and the run's length allow."""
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
    chosen_by_recipe = (
        *(f"model.{name}" for name in ("width", "depth", "heads", "mlp_ratio", "patch_size")),
        *("model.stem_channels", "model.stem_depth", "data.batch_size", "data.flip"),
        *("optim.lr", "optim.weight_decay", "ema.decay", "trainer.validate_every"),
        *("diffusion.objective", "diffusion.shift", "diffusion.sigma_floor"),
        *("sampling.shift", "sampling.guidance", "edges.weight"),
    )
    not_exported = (*Config.not_exported, "repa")

    data: DitDataConfig = DitDataConfig()
    model: SerializeAsAny[DiTModelConfig] = DiTModelConfig()
    vae: VaeConfig = VaeConfig()
    diffusion: DiffusionConfig = DiffusionConfig()
    sampling: SamplingConfig = SamplingConfig()
    frechet: FrechetConfig = FrechetConfig()
    edges: EdgesConfig = EdgesConfig()
    repa: RepaConfig = RepaConfig()
    layer_sync: LayerSyncConfig = LayerSyncConfig()
    routing: RoutingConfig = RoutingConfig()

    def fixed_on_resume(self) -> tuple[str, ...]:
        return (*super().fixed_on_resume(), "repa.teacher")  # its projector is in the checkpoint

    def check_blocks(self) -> None:
        """Raises unless the model, whose depth may have been chosen late, has those named."""
        if self.routing.share:
            self.routing.skipped_blocks(self.model.depth)
        if self.layer_sync.weight:
            self.layer_sync.blocks(self.model.depth)
        if self.repa.teacher:
            self.repa.aligned_block(self.model.depth)

    @model_validator(mode="after")
    def _methods_need_our_model(self) -> Self:
        is_any_on = self.repa.teacher or self.layer_sync.weight or self.routing.share
        if is_any_on and not self.model.is_ours:
            raise ValueError(
                "repa, layer_sync and routing work inside the recipe's own DiT. With another "
                "model._target_, leave them off"
            )
        return self
