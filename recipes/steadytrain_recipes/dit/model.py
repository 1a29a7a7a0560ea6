"""A DiT (Peebles and Xie, 2023) on patches of pixels."""

from typing import Self

import torch
from pydantic import PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional

from steadytrain import Component, InputError, Stability
from steadytrain.nn import DiTBlock, DiTOutput, TimestepEmbedding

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

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        if self.width % self.heads or self.width % 4:
            raise ValueError(
                f"width ({self.width}) must be a multiple of 4 and of heads ({self.heads})"
            )
        return self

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
        return DiT(self, size // patch, patch, channels, classes, stability)


class DiT(nn.Module):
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
        width, patch_values = config.width, channels * patch**2
        self.patch, hidden = patch, width * config.mlp_ratio
        self.embed = nn.Linear(patch_values, width)
        self.positions = nn.Parameter(_sinusoid_positions(grid, width))
        self.timestep = TimestepEmbedding(width, stability)
        self.label = nn.Embedding(classes + 1, width)  # the last stands for "no label"
        self.blocks = nn.ModuleList(
            DiTBlock(width, config.heads, hidden, stability, config.qk_norm, config.swiglu)
            for _ in range(config.depth)
        )
        self.output = DiTOutput(width, patch_values, stability)

    def forward(self, noised: Tensor, timesteps: Tensor, labels: Tensor) -> Tensor:
        patches = functional.pixel_unshuffle(noised, self.patch)
        x = self.embed(patches.flatten(2).mT)
        x = x + self.positions.to(x.dtype)  # an fp32 term would make the whole stream fp32
        time = self.timestep(timesteps)
        condition = time + self.label(labels).to(time.dtype)
        for block in self.blocks:
            x = block(x, condition)
        predicted = self.output(x, condition).mT.reshape(patches.shape)
        return functional.pixel_shuffle(predicted, self.patch)


def coarse_patch(size: int) -> int:
    smallest = max(size / _MOST_PATCHES_A_SIDE, min(size, 2))
    return next(patch for patch in range(1, size + 1) if size % patch == 0 and patch >= smallest)


def _sinusoid_positions(grid: int, width: int) -> Tensor:
    """A start for the learned positions, in which neighbouring patches are alike."""
    frequencies = torch.pi / 2 * (2.0 * grid) ** -torch.linspace(0, 1, width // 4)
    places = torch.cartesian_prod(torch.arange(grid), torch.arange(grid))
    angles = (places[:, :, None] * frequencies).flatten(1)
    return torch.cat([angles.sin(), angles.cos()], 1)
