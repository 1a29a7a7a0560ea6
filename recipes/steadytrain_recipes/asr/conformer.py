"""A Conformer encoder (Gulati et al., 2020). Padding never reaches a real frame.

With `outer_depth`, it is shaped like a U-Net, as Squeezeformer and Zipformer are: the Conformer
blocks see half the frames, and cheap convolution blocks around them keep the detail.
"""

from typing import Literal, Self, TypeVar

import torch
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional

from steadytrain import Section, Stability
from steadytrain.nn import (
    Dropout,
    FeedForward,
    GroupNorm,
    LayerNorm,
    Linear,
    ResidualAdd,
    SelfAttention,
    cast_together,
    length_mask,
    rotary_angles,
)
from steadytrain_recipes.asr.augment import spec_augment, warp_frequencies
from steadytrain_recipes.asr.distortion import distort
from steadytrain_recipes.asr.features import FeatureConfig, LogMel

Length = TypeVar("Length", int, Tensor)


class ConformerSettings(Section):
    width: PositiveInt = 96
    """The width of the residual stream."""
    depth: PositiveInt = 3
    """The number of Conformer blocks."""
    outer_depth: NonNegativeInt = 0
    """The number of convolution blocks around those, with the odd one in front. With any, the
    Conformer blocks see half the frames."""
    heads: PositiveInt = 4
    """The number of attention heads."""
    mlp_ratio: PositiveInt = 2
    """The MLP's hidden units, over `width`."""
    kernel: PositiveInt = 15
    """The size of the depthwise convolution, in frames after subsampling."""
    norm_groups: NonNegativeInt = 4
    """The groups of the GroupNorm in the convolution module. 0: a LayerNorm, which is faster."""
    subsampling: Literal[1, 2, 4, 8] = 4
    """An output frame covers this many frames of 10 ms."""
    subsampling_channels: PositiveInt = 32
    """The channels of the convolutions that subsample."""
    extra_convolutions: NonNegativeInt = 0
    """Further convolutions over time and frequency, after those that subsample."""
    dropout: float = Field(0.1, ge=0, lt=1)
    """The dropout rate on each branch of a block."""

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError(
                f"width ({self.width}) must be a multiple of twice heads ({self.heads})"
            )
        if self.norm_groups and self.width % self.norm_groups:
            raise ValueError(
                f"width ({self.width}) must be a multiple of norm_groups ({self.norm_groups})"
            )
        if self.kernel % 2 == 0:
            raise ValueError(f"kernel ({self.kernel}) must be odd")
        return self

    def frames(self, feature_frames: Length) -> Length:
        """The number of output frames for this many frames of `LogMel`."""
        return _strided(feature_frames, self.subsampling)


class Conformer(nn.Module):
    """From audio to a vector of `width` values for each output frame. It has no head."""

    def __init__(
        self, config: ConformerSettings, features: FeatureConfig, stability: Stability
    ) -> None:
        super().__init__()
        self.head_width = config.width // config.heads
        self.features = LogMel(features)
        self.subsampling = Subsampling(config, features.mels)
        outer = [ConvolutionBlock(config, stability) for _ in range(config.outer_depth)]
        self.first_blocks = nn.ModuleList(outer[len(outer) // 2 :])
        self.blocks = nn.ModuleList(ConformerBlock(config, stability) for _ in range(config.depth))
        self.last_blocks = nn.ModuleList(outer[: len(outer) // 2])
        self.bypass_add = ResidualAdd(stability) if outer else None
        self.norm = LayerNorm(config.width, stability) if outer else None
        self._start_from_the_audio()

    @torch.no_grad()
    def _start_from_the_audio(self) -> None:
        """With torch's own initialisation, the features shrink to a twentieth in subsampling, and
        the blocks' biases drown them. CTC then settles on a transcript that ignores the audio.
        """
        for layer in (*self.subsampling.convolutions.values(), self.subsampling.project):
            assert isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None
            nn.init.kaiming_normal_(layer.weight)
            # Without one bias, masked frames would be zero, where a norm's gradient is huge.
            if layer is not self.subsampling.project:
                layer.bias.zero_()
        for module in self.modules():
            if isinstance(module, FeedForward | SelfAttention | ConvolutionModule):
                module.out.weight.zero_()
                module.out.bias.zero_()

    def forward(
        self,
        audio: Tensor,
        samples: Tensor,
        kept_frames: Tensor | None = None,
        kept_bins: Tensor | None = None,
        warped_bins: Tensor | None = None,
        distortion: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return (batch, frames, width), and each utterance's number of frames."""
        x, frames = self.features(audio, samples)
        if warped_bins is not None:
            x = warp_frequencies(x, warped_bins)
        if distortion is not None:
            x = distort(x, distortion)
        if kept_frames is not None and kept_bins is not None:
            x = spec_augment(x, kept_frames, kept_bins)
        x, frames = self.subsampling(x, frames)
        mask = length_mask(frames, x.shape[1])
        if self.bypass_add is None or self.norm is None:
            return self._conformer_blocks(x, mask), frames
        for block in self.first_blocks:
            x = block(x, mask)
        pairs = _mean_of_pairs(x * mask[..., None])
        context = self._conformer_blocks(pairs, length_mask(_strided(frames, 2), pairs.shape[1]))
        x = self.bypass_add(x, context[:, torch.arange(x.shape[1], device=x.device) // 2])
        for block in self.last_blocks:
            x = block(x, mask)
        return self.norm(x), frames

    def _conformer_blocks(self, x: Tensor, mask: Tensor) -> Tensor:
        angles = rotary_angles(x.shape[1], self.head_width, x.device)
        for block in self.blocks:
            x = block(x, mask, angles)
        return x


class Subsampling(nn.Module):
    def __init__(self, config: ConformerSettings, mels: int) -> None:
        super().__init__()
        channels = config.subsampling_channels
        in_time = {1: [1, 1], 2: [2, 1], 4: [2, 2], 8: [2, 2, 2]}[config.subsampling]
        strides = [(stride, 2) for stride in in_time] + [(1, 1)] * config.extra_convolutions
        # Not a ModuleList: those are taken for lists of blocks.
        self.convolutions = nn.ModuleDict(
            {
                str(layer): nn.Conv2d(channels if layer else 1, channels, 3, stride, 1)
                for layer, stride in enumerate(strides)
            }
        )
        self.project = Linear(channels * _strided(mels, 2 ** len(in_time)), config.width)
        self.strides = [stride for stride, _ in strides]

    def forward(self, features: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
        x = features[..., None].permute(0, 3, 1, 2)  # channels last in memory
        for convolution, stride in zip(self.convolutions.values(), self.strides, strict=True):
            x, frames = convolution(x), _strided(frames, stride)
            x = (x * length_mask(frames, x.shape[2])[:, None, :, None]).relu_()
        return self.project(x.permute(0, 2, 3, 1).flatten(2)), frames


class ConformerBlock(nn.Module):
    def __init__(self, config: ConformerSettings, stability: Stability) -> None:
        super().__init__()
        width, hidden = config.width, config.width * config.mlp_ratio
        self.first_mlp_norm = LayerNorm(width, stability)
        self.first_mlp = FeedForward(width, hidden)
        self.first_mlp_add = ResidualAdd(stability)
        self.attention_norm = LayerNorm(width, stability)
        self.attention = SelfAttention(width, config.heads, stability)
        self.attention_add = ResidualAdd(stability)
        self.convolution_norm = LayerNorm(width, stability)
        self.convolution = ConvolutionModule(config, stability)
        self.convolution_add = ResidualAdd(stability)
        self.last_mlp_norm = LayerNorm(width, stability)
        self.last_mlp = FeedForward(width, hidden)
        self.last_mlp_add = ResidualAdd(stability)
        self.norm = LayerNorm(width, stability)
        self.dropout = Dropout(config.dropout)

    def forward(self, x: Tensor, mask: Tensor, angles: Tensor) -> Tensor:
        drop = self.dropout
        with cast_together(x, self.first_mlp, self.attention, self.convolution, self.last_mlp):
            x = self.first_mlp_add(x, drop(self.first_mlp(self.first_mlp_norm(x))), 0.5)
            x = self.attention_add(x, drop(self.attention(self.attention_norm(x), mask, angles)))
            x = self.convolution_add(x, drop(self.convolution(self.convolution_norm(x), mask)))
            x = self.last_mlp_add(x, drop(self.last_mlp(self.last_mlp_norm(x))), 0.5)
        return self.norm(x)


class ConvolutionBlock(nn.Module):
    def __init__(self, config: ConformerSettings, stability: Stability) -> None:
        super().__init__()
        self.convolution_norm = LayerNorm(config.width, stability)
        self.convolution = ConvolutionModule(config, stability)
        self.convolution_add = ResidualAdd(stability)
        self.mlp_norm = LayerNorm(config.width, stability)
        self.mlp = FeedForward(config.width, config.width * config.mlp_ratio)
        self.mlp_add = ResidualAdd(stability)
        self.dropout = Dropout(config.dropout)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        drop = self.dropout
        with cast_together(x, self.convolution, self.mlp):
            x = self.convolution_add(x, drop(self.convolution(self.convolution_norm(x), mask)))
            return self.mlp_add(x, drop(self.mlp(self.mlp_norm(x))))


class ConvolutionModule(nn.Module):
    """Without the paper's BatchNorm, which would tie samples together."""

    calls_layers_under_autocast = True

    def __init__(self, config: ConformerSettings, stability: Stability) -> None:
        super().__init__()
        width, kernel = config.width, config.kernel
        self.expand = Linear(width, 2 * width)
        # Two-dimensional, because only that kernel takes channels last without a copy.
        self.depthwise = nn.Conv2d(
            width, width, (kernel, 1), padding=(kernel // 2, 0), groups=width
        )
        groups = config.norm_groups
        self.norm = GroupNorm(groups, width, stability) if groups else LayerNorm(width, stability)
        self.out = Linear(width, width)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = functional.glu(self.expand(x)) * mask[..., None]
        x = self.depthwise(x[:, :, None].permute(0, 3, 1, 2)).squeeze(3)
        x = self.norm(x, mask).mT if isinstance(self.norm, GroupNorm) else self.norm(x.mT)
        return self.out(functional.silu(x))


def _mean_of_pairs(x: Tensor) -> Tensor:
    """Halves the frames. An odd one at the end is paired with zeros, as it is in a batch."""
    picture = functional.pad(x, (0, 0, 0, 1))[:, None]
    return functional.avg_pool2d(picture, (2, 1)).squeeze(1)


def _strided(length: Length, stride: int) -> Length:
    return (length + stride - 1) // stride
