"""A diffusion transformer's blocks with adaLN-Zero, and their conditioning on a timestep."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from steadytrain.nn.fused import ScaleAndShift, cast_together
from steadytrain.nn.layers import FeedForward, LayerNorm, Linear, ResidualAdd, SelfAttention
from steadytrain.stability.flags import Stability
from steadytrain.stability.fp32_flags import in_fp32
from steadytrain.stability.precision import FP8_DTYPES, is_narrow, may_fuse, no_autocast, widen


class DiTBlock(nn.Module):
    """Starts as the identity, because its gates start at zero."""

    def __init__(
        self,
        width: int,
        heads: int,
        hidden: int,
        stability: Stability,
        qk_norm: bool = False,
        swiglu: bool = False,
    ) -> None:
        super().__init__()
        self.modulation = Modulation(width, 6, stability)
        self.attention_norm = LayerNorm(width, stability, affine=False)
        self.attention = SelfAttention(width, heads, stability, qk_norm)
        self.attention_add = ResidualAdd(stability)
        self.mlp_norm = LayerNorm(width, stability, affine=False)
        self.mlp = FeedForward(width, hidden, swiglu)
        self.mlp_add = ResidualAdd(stability)

    def forward(
        self, x: Tensor, condition: Tensor, mask: Tensor | None = None, angles: Tensor | None = None
    ) -> Tensor:
        """`mask` and `angles` are as for `SelfAttention`."""
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(condition)
        with cast_together(x, self.attention, self.mlp) as dtype:
            normed = modulate_into(dtype, self.attention_norm(x), shift, scale)
            x = self.attention_add(x, self.attention(normed, mask, angles), gate)
            normed = modulate_into(dtype, self.mlp_norm(x), mlp_shift, mlp_scale)
            return self.mlp_add(x, self.mlp(normed), mlp_gate)


class DiTOutput(nn.Module):
    """The final layer. It starts by predicting zero."""

    def __init__(self, width: int, outputs: int, stability: Stability) -> None:
        super().__init__()
        self.modulation = Modulation(width, 2, stability)
        self.norm = LayerNorm(width, stability, affine=False)
        self.project = Linear(width, outputs)
        nn.init.zeros_(self.project.weight)
        nn.init.zeros_(self.project.bias)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        return self.project(modulate(self.norm(x), *self.modulation(condition)))


class TimestepEmbedding(nn.Module):
    """Embeds timesteps from 0 to 1,000. Timesteps and sinusoids stay in fp32 under any flags."""

    stability_flag = "fp32_modulation"

    def __init__(self, width: int, stability: Stability, frequencies: int = 64) -> None:
        super().__init__()
        self.stability, self.frequencies = stability, frequencies
        self.hidden = nn.Linear(2 * frequencies, width)
        self.out = nn.Linear(width, width)

    def forward(self, timesteps: Tensor) -> Tensor:
        exponents = torch.linspace(0, -1, self.frequencies, device=timesteps.device)
        angles = timesteps.float()[:, None] * (exponents * math.log(10_000)).exp()
        sinusoids = torch.cat([angles.cos(), angles.sin()], -1)
        if not self.stability.fp32_modulation:
            return self.out(functional.silu(self.hidden(_for_weights(sinusoids, self.hidden))))
        return _in_fp32(self.out, functional.silu(_in_fp32(self.hidden, sinusoids)))


class Modulation(nn.Module):
    """From a (batch, width) condition to `count` tensors of (batch, 1, size), zero at first.

    Their `size` is `width`, unless it is given.
    """

    stability_flag = "fp32_modulation"

    def __init__(
        self, width: int, count: int, stability: Stability, size: int | None = None
    ) -> None:
        super().__init__()
        self.stability, self.count = stability, count
        self.project = nn.Linear(width, count * (size or width))
        nn.init.zeros_(self.project.weight)
        nn.init.zeros_(self.project.bias)

    def forward(self, condition: Tensor) -> tuple[Tensor, ...]:
        if self.stability.fp32_modulation:
            projected = _in_fp32(self.project, functional.silu(widen(condition)))
        else:
            projected = self.project(functional.silu(condition))
        return projected[:, None].chunk(self.count, -1)


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """`x * (1 + scale) + shift`. `1 + scale` has the dtype that `Modulation` gave it."""
    return (x * (1 + scale)).add_(shift)


def modulate_into(dtype: torch.dtype | None, x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """`modulate`, for a layer that would begin by casting to `dtype`, if that is known.

    `cast_together` yields that dtype.
    """
    if not may_fuse():
        return modulate(x, shift, scale)
    is_usual = x.ndim == 3 and shift.shape == scale.shape == (x.shape[0], 1, x.shape[2])
    if is_usual and x.dtype == shift.dtype == scale.dtype == torch.float32:
        return ScaleAndShift.apply(x, shift, 1 + scale, dtype or x.dtype)
    return modulate(x, shift, scale)


def _in_fp32(layer: nn.Linear, x: Tensor) -> Tensor:
    if is_narrow(layer.weight):
        return in_fp32(layer, x)
    with no_autocast(x):
        return layer(x.to(layer.weight.dtype))


def _for_weights(x: Tensor, layer: nn.Linear) -> Tensor:
    return x if layer.weight.dtype in FP8_DTYPES else x.to(layer.weight.dtype)
