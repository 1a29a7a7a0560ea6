"""Adaptive layer norm: from a timestep to shifts, scales and gates."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from steadytrain.stability.flags import Stability
from steadytrain.stability.precision import no_autocast, widen


class TimestepEmbedding(nn.Module):
    """Embeds timesteps from 0 to 1,000. They and their sinusoids are fp32 under any flags."""

    def __init__(self, width: int, stability: Stability, frequencies: int = 64) -> None:
        super().__init__()
        self.stability, self.frequencies = stability, frequencies
        self.hidden = nn.Linear(2 * frequencies, width)
        self.out = nn.Linear(width, width)

    def forward(self, timesteps: Tensor) -> Tensor:
        exponents = torch.linspace(0, -1, self.frequencies, device=timesteps.device)
        angles = timesteps.float()[:, None] * (exponents * math.log(10_000)).exp()
        sinusoids = torch.cat([angles.cos(), angles.sin()], -1).to(self.hidden.weight.dtype)
        with no_autocast(timesteps, when=self.stability.fp32_modulation):
            return self.out(functional.silu(self.hidden(sinusoids)))


class Modulation(nn.Module):
    """From a (batch, width) condition to `count` tensors of (batch, 1, width), zero at first."""

    def __init__(self, width: int, count: int, stability: Stability) -> None:
        super().__init__()
        self.stability, self.count = stability, count
        self.project = nn.Linear(width, count * width)
        nn.init.zeros_(self.project.weight)
        nn.init.zeros_(self.project.bias)

    def forward(self, condition: Tensor) -> tuple[Tensor, ...]:
        in_fp32 = self.stability.fp32_modulation
        with no_autocast(condition, when=in_fp32):
            projected = self.project(functional.silu(widen(condition) if in_fp32 else condition))
        return projected[:, None].chunk(self.count, -1)


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """`x * (1 + scale) + shift`. `1 + scale` has the dtype that `Modulation` gave it."""
    return (x * (1 + scale)).add_(shift)
