"""A DiT (Peebles and Xie, 2023) on patches of pixels or latents."""

import math
from typing import Any, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator
from torch import Tensor, nn

from steadytrain import Component, InputError, ModelLayout, Stability
from steadytrain.nn import DiTBlock, DiTOutput, TimestepEmbedding
from steadytrain_recipes.dit.positions import rotary_positions, sinusoid_positions
from steadytrain_recipes.dit.routing import Route
from steadytrain_recipes.dit.stem import Stem

_MOST_PATCHES_A_SIDE = 8


class DiTModelConfig(Component):
    width: PositiveInt = 96
    """The width of the residual stream."""
    depth: PositiveInt = 3
    """The number of blocks."""
    heads: PositiveInt = 4
    """The number of attention heads."""
    mlp_ratio: PositiveInt = 2
    """The MLP's hidden units, over `width`."""
    patch_size: PositiveInt | None = None
    """The side of a patch. Null: the smallest side, from 2 up, that gives at most 8 by 8 patches,
    but reduced until a patch has no more values than `width`."""
    qk_norm: bool = False
    """Normalise queries and keys, which bounds the attention logits."""
    swiglu: bool = False
    """Gate the MLP, at the same number of parameters."""
    rope: bool = False
    """Rotary positions in attention, beside the learned ones."""
    stem_channels: NonNegativeInt = 0
    """The channels of the convolutions before and after the transformer. 0: there are none."""
    stem_depth: PositiveInt = 3
    """The stem's blocks. Half of them, rounded down, come before the transformer."""
    stem_patch: PositiveInt | None = None
    """The side of the stem's own patches, which divides `patch_size`. Null: 2, but from a quarter
    to a half of `patch_size`."""

    @model_validator(mode="after")
    def _given_sizes_fit(self) -> Self:
        """If one of the two is `auto`, it will be chosen to fit the other."""
        if {"width", "heads"} <= self.model_fields_set and (fault := self._misfit()):
            raise ValueError(fault)
        return self

    def _misfit(self) -> str | None:
        width, heads = self.width, self.heads
        if width % heads or width % 4:
            return f"width ({width}) must be a multiple of 4 and of heads ({heads})"
        if self.rope and width % (4 * heads):
            return f"with rope, width ({width}) must be a multiple of 4 x heads ({heads})"
        return None

    def patch_of_stem(self, patch: int) -> int:
        least = math.ceil(max(patch / 4, min(patch / 2, 2)))
        return self.stem_patch or next(
            side for side in range(least, patch + 1) if patch % side == 0
        )

    @property
    def is_ours(self) -> bool:
        """False for a subclass that builds another model."""
        return type(self).build is DiTModelConfig.build

    def fitting_patch(self, size: int, channels: int) -> int:
        """A token cannot carry the noise of more values than the model is wide."""
        patches = (p for p in range(coarse_patch(size), 0, -1) if size % p == 0)
        return next((patch for patch in patches if channels * patch**2 <= self.width), 1)

    def build(self, size: int, channels: int, classes: int, stability: Stability) -> nn.Module:
        fitting = [patch for patch in range(1, size + 1) if size % patch == 0]
        patch = self.patch_size or coarse_patch(size)
        if patch not in fitting:
            raise InputError(
                f"model.patch_size={patch} does not divide images of {size} pixels. Choose from "
                f"{', '.join(map(str, fitting))}, or set data.image_size."
            )
        if patch % self.patch_of_stem(patch):
            raise InputError(f"model.stem_patch must divide model.patch_size, which is {patch}.")
        if fault := self._misfit():
            raise InputError(f"model: {fault}.")
        return DiT(self, size // patch, patch, channels, classes, stability)


class DiT(nn.Module):
    angles: Tensor | None

    def __init__(
        self,
        config: DiTModelConfig,
        grid: int,
        patch: int,
        channels: int,
        classes: int,
        stability: Stability,
    ) -> None:
        super().__init__()
        width, hidden = config.width, config.width * config.mlp_ratio
        self.grid, self.patch = grid, patch
        self.stem, token_values = None, channels * patch**2
        if features := config.stem_channels:
            self.patch = config.patch_of_stem(patch)
            self.merged = patch // self.patch  # the stem's positions along a token's side
            values, side = channels * self.patch**2, grid * self.merged
            self.stem = Stem(values, features, config.stem_depth, side, width, stability)
            token_values = features * self.merged**2
        self.embed = nn.Linear(token_values, width)
        self.positions = nn.Parameter(sinusoid_positions(grid, width))
        angles = rotary_positions(grid, width // config.heads) if config.rope else None
        self.register_buffer("angles", angles, persistent=False)
        self.timestep = TimestepEmbedding(width, stability)
        self.label = nn.Embedding(classes + 1, width)  # the last stands for "no label"
        self.blocks = nn.ModuleList(
            DiTBlock(width, config.heads, hidden, stability, config.qk_norm, config.swiglu)
            for _ in range(config.depth)
        )
        self.output = DiTOutput(width, token_values, stability)
        if self.stem:  # its last layer is the one that starts at zero, and that AdamW keeps
            nn.init.normal_(self.output.project.weight, std=0.3 * width**-0.5)
            inner = "stem.first", "stem.before", "embed", "timestep", "blocks", "output"
            self.layout = ModelLayout(matrices=[*inner, "stem.after"])

    def forward(
        self,
        noised: Tensor,
        timesteps: Tensor,
        labels: Tensor,
        route: Route | None = None,
        return_hidden: bool = False,
    ) -> Any:
        """The prediction and, with `return_hidden`, the tokens that each block puts out."""
        hidden: list[Tensor] | None = [] if return_hidden else None
        time = self.timestep(timesteps)
        condition = time + self.label(labels).to(time.dtype)
        patches = _to_patches(noised, self.patch)
        if self.stem:
            features = self.stem.encode(patches, condition)
            tokens = _merge(features, self.grid, self.merged)
            update = self._transform(tokens, condition, route, hidden)
            patches = self.stem.decode(features + _split(update, self.grid, self.merged), condition)
        else:
            patches = self._transform(patches, condition, route, hidden)
        prediction = _from_patches(patches, self.patch, noised.shape[-1])
        return (prediction, hidden) if return_hidden else prediction

    def _transform(
        self, tokens: Tensor, condition: Tensor, route: Route | None, hidden: list[Tensor] | None
    ) -> Tensor:
        x = self.embed(tokens)
        x = x + self.positions.to(x.dtype)  # an fp32 term would make the whole stream fp32
        for number, block in enumerate(self.blocks):
            if route and number in route.blocks:
                angles = None if self.angles is None else self.angles[route.kept]
                x = route.rejoin(x, block(route.select(x), condition, None, angles))
            else:
                x = block(x, condition, None, self.angles)
            if hidden is not None:
                hidden.append(x)
        return self.output(x, condition)


def coarse_patch(size: int) -> int:
    smallest = max(size / _MOST_PATCHES_A_SIDE, min(size, 2))
    return next(patch for patch in range(1, size + 1) if size % patch == 0 and patch >= smallest)


def _to_patches(images: Tensor, patch: int) -> Tensor:
    return nn.functional.pixel_unshuffle(images, patch).flatten(2).mT


def _from_patches(patches: Tensor, patch: int, size: int) -> Tensor:
    return nn.functional.pixel_shuffle(patches.mT.unflatten(2, (size // patch, -1)), patch)


def _merge(features: Tensor, grid: int, side: int) -> Tensor:
    """Join each square of `side` x `side` positions into a token."""
    squares = features.unflatten(1, (grid, side, grid, side)).transpose(2, 3)
    return squares.flatten(3).flatten(1, 2)


def _split(tokens: Tensor, grid: int, side: int) -> Tensor:
    squares = tokens.unflatten(2, (side, side, -1)).unflatten(1, (grid, grid))
    return squares.transpose(2, 3).flatten(1, 4)
