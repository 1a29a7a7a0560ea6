"""Attention and the MLP of a transformer block. The preceding norm's shift serves as a bias."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from steadytrain.nn.linear import Linear
from steadytrain.nn.norms import RMSNorm
from steadytrain.stability.flags import Stability


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int, stability: Stability, qk_norm: bool = False) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = Linear(width, 3 * width, bias=False)
        self.query_norm = RMSNorm(width // heads, stability) if qk_norm else None
        self.key_norm = RMSNorm(width // heads, stability) if qk_norm else None
        self.out = Linear(width, width)

    def forward(
        self, x: Tensor, mask: Tensor | None = None, angles: Tensor | None = None
    ) -> Tensor:
        """`x` is (batch, time, width), `mask` is true at real positions, `angles` are rotary."""
        query, key, value = self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        if self.query_norm is not None and self.key_norm is not None:
            query, key = self.query_norm(query), self.key_norm(key)
        if angles is not None:
            cos, sin = angles.cos().to(query.dtype), angles.sin().to(query.dtype)
            query, key = _rotate(query, cos, sin), _rotate(key, cos, sin)
        mixed = functional.scaled_dot_product_attention(
            query.transpose(1, 2),
            key.transpose(1, 2),
            value.transpose(1, 2),
            attn_mask=None if mask is None else mask[:, None, None],
        )
        return self.out(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    """With `swiglu`, `hidden` shrinks to two thirds, which keeps the parameter count similar."""

    def __init__(self, width: int, hidden: int, swiglu: bool = False) -> None:
        super().__init__()
        if swiglu:
            hidden = max(round(hidden / 12), 1) * 8  # tensor cores want multiples of 8
        self.hidden = Linear(width, hidden, bias=False)
        self.gate = Linear(width, hidden, bias=False) if swiglu else None
        self.out = Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        hidden = functional.silu(self.hidden(x))
        return self.out(hidden if self.gate is None else hidden * self.gate(x))


def length_mask(lengths: Tensor, size: int) -> Tensor:
    """(batch, size), true at the positions before each length."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]


def rotary_angles(length: int, head_width: int, device: torch.device) -> Tensor:
    """The `angles` that give `SelfAttention` relative positions. `head_width` must be even."""
    rates = 10_000 ** -(torch.arange(0, head_width, 2, device=device) / head_width)
    angles = torch.arange(length, device=device)[:, None, None] * rates
    return torch.cat([-angles, angles], -1)  # the sign lets `_rotate` treat both halves alike


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return x * cos + x.roll(x.shape[-1] // 2, -1) * sin
