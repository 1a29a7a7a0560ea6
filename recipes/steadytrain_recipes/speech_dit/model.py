"""A DiT over a sequence of any length, conditioned at each token on the nearby characters."""

from typing import Self

from pydantic import PositiveInt, model_validator
from torch import Tensor, nn

from steadytrain import Component, Stability
from steadytrain.nn import (
    DiTBlock,
    DiTOutput,
    Linear,
    TimestepEmbedding,
    length_mask,
    rotary_angles,
)


class SpeechDiTModelConfig(Component):
    width: PositiveInt = 128
    """The width of the residual stream."""
    depth: PositiveInt = 4
    """The number of blocks."""
    heads: PositiveInt = 4
    """The number of attention heads."""
    mlp_ratio: PositiveInt = 2
    """The MLP's hidden units, over `width`."""

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError(f"width ({self.width}) must be a multiple of 2 x {self.heads} heads")
        return self

    def build(self, values: int, symbols: int, stability: Stability) -> nn.Module:
        return SpeechDiT(self, values, symbols, stability)


class SpeechDiT(nn.Module):
    def __init__(
        self, config: SpeechDiTModelConfig, values: int, symbols: int, stability: Stability
    ) -> None:
        super().__init__()
        width, self.head_width = config.width, config.width // config.heads
        self.embed = Linear(values, width)
        self.characters = nn.Embedding(symbols, width)
        nn.init.normal_(self.characters.weight, std=0.3)  # their sum starts as loud as the audio
        self.timestep = TimestepEmbedding(width, stability)
        self.blocks = nn.ModuleList(
            DiTBlock(width, config.heads, width * config.mlp_ratio, stability, swiglu=True)
            for _ in range(config.depth)
        )
        self.output = DiTOutput(width, values, stability)

    def forward(self, noised: Tensor, timesteps: Tensor, text: Tensor, lengths: Tensor) -> Tensor:
        """`noised` is (batch, tokens, values), and `text` is (batch, tokens, characters)."""
        x, size = self.embed(noised), noised.shape[1]
        x = x + self.characters(text).sum(2).to(x.dtype)  # an fp32 term would widen the stream
        mask, angles = length_mask(lengths, size), rotary_angles(size, self.head_width, x.device)
        condition = self.timestep(timesteps)
        for block in self.blocks:
            x = block(x, condition, mask, angles)
        return self.output(x, condition)
