"""Attention and the MLP of a transformer block. The preceding norm's shift serves as a bias."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from steadytrain.nn.fused import may_fuse
from steadytrain.nn.linear import Linear
from steadytrain.nn.norms import RMSNorm
from steadytrain.stability.flags import Stability
from steadytrain.stability.precision import no_autocast

_LONG_SEQUENCE = 256  # from about here, bf16 units make up for the bf16 kernel's overhead


class SelfAttention(nn.Module):
    calls_layers_under_autocast = True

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
        projected = self.qkv(x).unflatten(-1, (3, self.heads, -1))
        if not _is_faster_in_fp32(projected):
            return self.out(self._attend(projected, mask, angles))
        with no_autocast(x):
            mixed = self._attend(projected.float(), mask, angles)
        return self.out(mixed.to(projected.dtype))

    def _attend(self, projected: Tensor, mask: Tensor | None, angles: Tensor | None) -> Tensor:
        if angles is not None and self.query_norm is None:  # one rotation serves both
            pair, value = projected.split([2, 1], 2)
            (query, key), value = _rotate(pair, angles.unsqueeze(-3)).unbind(2), value.squeeze(2)
        else:
            query, key, value = projected.unbind(2)
        if self.query_norm is not None and self.key_norm is not None:
            query, key = self.query_norm(query), self.key_norm(key)
            if angles is not None:
                query, key = _rotate(query, angles), _rotate(key, angles)
        mixed = functional.scaled_dot_product_attention(
            query.transpose(1, 2),
            key.transpose(1, 2),
            value.transpose(1, 2),
            attn_mask=None if mask is None else mask[:, None, None],
        )
        return mixed.transpose(1, 2).flatten(2)


class FeedForward(nn.Module):
    """With `swiglu`, `hidden` shrinks to two thirds, which keeps the parameter count similar."""

    calls_layers_under_autocast = True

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


def _is_faster_in_fp32(x: Tensor) -> bool:
    """Without Intel's AMX, a CPU's fused kernel has a high cost for each head in bf16."""
    is_candidate = x.is_cpu and x.dtype == torch.bfloat16 and may_fuse()
    if not is_candidate or torch.cpu._is_amx_tile_supported():
        return False
    return x.shape[1] < _LONG_SEQUENCE or not torch.cpu._is_avx512_bf16_supported()


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return x * cos + x.roll(x.shape[-1] // 2, -1) * sin
