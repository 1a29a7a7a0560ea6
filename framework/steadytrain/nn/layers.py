"""The parts of a transformer block: norms, the residual add, attention, the MLP and dropout.

Each reads the stability flags at every call. Under `fp32_norm` a norm's statistics and epsilon are
in fp32, and its output has the incoming dtype either way.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from steadytrain.nn.fused import GatedAdd
from steadytrain.stability.flags import Stability
from steadytrain.stability.precision import (
    HALF_DTYPES,
    compute_dtype,
    is_narrow,
    may_fuse,
    no_autocast,
    widen,
)

_LEVELS = 2**16
_DRAWS_IN_A_LONG = 4


class Linear(nn.Linear):
    """An `nn.Linear` that the trainer may tune for the CPU. Results differ only by rounding."""

    cpu_tuning = "linear"


class _Norm(nn.Module):
    stability_flag = "fp32_norm"

    def __init__(
        self, width: int, stability: Stability, eps: float, scale: bool, shift: bool
    ) -> None:
        super().__init__()
        self.stability, self.width, self.eps = stability, width, eps
        self.weight = nn.Parameter(torch.ones(width)) if scale else None
        self.bias = nn.Parameter(torch.zeros(width)) if shift else None

    def _working_copy(self, x: Tensor) -> Tensor:
        return widen(x) if self.stability.fp32_norm else x

    def _over_rms(self, x: Tensor) -> Tensor:
        return x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt()

    def _affine(self, x: Tensor, shape: tuple[int, ...] = (-1,)) -> Tensor:
        if self.weight is not None:
            x = x * self.weight.to(x.dtype).view(shape)
        return x if self.bias is None else x + self.bias.to(x.dtype).view(shape)


class LayerNorm(_Norm):
    """Normalises the last dimension."""

    def __init__(
        self, width: int, stability: Stability, eps: float = 1e-5, affine: bool = True
    ) -> None:
        super().__init__(width, stability, eps, scale=affine, shift=affine)

    def forward(self, x: Tensor) -> Tensor:
        with no_autocast(x):
            h = self._working_copy(x)
            if h.dtype in HALF_DTYPES:  # torch's kernel would upcast the statistics to fp32
                return self._affine(self._over_rms(h - h.mean(-1, keepdim=True)))
            weight, bias = (p if p is None else p.to(h.dtype) for p in (self.weight, self.bias))
            return functional.layer_norm(h, (self.width,), weight, bias, self.eps).to(x.dtype)


class RMSNorm(_Norm):
    """Divides the last dimension by its root mean square."""

    def __init__(
        self, width: int, stability: Stability, eps: float = 1e-6, affine: bool = True
    ) -> None:
        super().__init__(width, stability, eps, scale=affine, shift=False)

    def forward(self, x: Tensor) -> Tensor:
        with no_autocast(x):
            h = self._working_copy(x)
            if h.dtype in HALF_DTYPES or not may_fuse():
                return self._affine(self._over_rms(h)).to(x.dtype)
            weight = None if self.weight is None else self.weight.to(h.dtype)
            return functional.rms_norm(h, (self.width,), weight, self.eps).to(x.dtype)


class GroupNorm(_Norm):
    """Normalises groups of channels in (batch, channels, ...), over the positions in `mask`."""

    def __init__(self, groups: int, channels: int, stability: Stability, eps: float = 1e-5) -> None:
        if channels % groups:
            raise ValueError(f"{channels} channels do not divide into {groups} groups")
        super().__init__(channels, stability, eps, scale=True, shift=True)
        self.groups = groups

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """`mask` is (batch, ...) and true at real positions. The others come out as the bias."""
        with no_autocast(x):
            h = self._working_copy(x).reshape(x.shape[0], self.width, -1)
            if h.dtype not in HALF_DTYPES and may_fuse():
                return self._fused(h, mask).reshape(x.shape).to(x.dtype)
            if mask is None:
                h = h - self._group_mean(h)
                h = h * (self._group_mean(h.square()) + self.eps).rsqrt()
            else:
                real = mask.reshape(x.shape[0], 1, -1)
                real_share = (real.sum(-1, keepdim=True).clamp(min=1) / h.shape[-1]).to(h.dtype)
                h = h.where(real, 0)
                h = (h - self._group_mean(h) / real_share) * real
                h = h * (self._group_mean(h.square()) / real_share + self.eps).rsqrt()
            return self._affine(h, (-1, 1)).reshape(x.shape).to(x.dtype)

    def _fused(self, h: Tensor, mask: Tensor | None) -> Tensor:
        """torch's kernel takes no mask. Centred, padded with zeros and divided by the root of the
        real share, the positions together have the variance that the real ones had."""
        assert self.weight is not None and self.bias is not None
        weight, bias = self.weight.to(h.dtype), self.bias.to(h.dtype)
        if mask is None:
            return torch.group_norm(h, self.groups, weight, bias, self.eps)
        real = mask.reshape(len(h), 1, -1)
        ones = real.to(h.dtype)
        share = ones.mean(-1, keepdim=True).clamp_(min=1 / h.shape[-1])
        root = share.sqrt()
        h = h.where(real, 0)
        sums = h.sum(-1).unflatten(1, (self.groups, -1, 1)).sum(2, keepdim=True)
        mean = sums / (share[..., None] * (h.shape[-1] * self.width // self.groups))
        h = (h.unflatten(1, (self.groups, -1)) - mean).flatten(1, 2) * (ones / root)
        picture = h.mT[:, :, None].permute(0, 3, 1, 2)  # stays channels last, if it was
        normed = torch.group_norm(picture, self.groups, weight, None, self.eps).squeeze(-1)
        return torch.addcmul(bias[:, None], normed, ones * root)

    def _group_mean(self, h: Tensor) -> Tensor:
        """(batch, channels, 1). Positions first, so that `h` needs no copy in any memory layout."""
        by_group = h.mean(-1).unflatten(1, (self.groups, -1))
        return by_group.mean(-1, keepdim=True).expand_as(by_group).reshape(h.shape[0], -1, 1)


class ResidualAdd(nn.Module):
    """`stream + gate * branch`: in fp32 under `fp32_residual`, else in autocast's dtype."""

    stability_flag = "fp32_residual"

    def __init__(self, stability: Stability) -> None:
        super().__init__()
        self.stability = stability

    def forward(self, stream: Tensor, branch: Tensor, gate: Tensor | float = 1.0) -> Tensor:
        if self.stability.fp32_residual:
            dtype = torch.float32 if is_narrow(stream) else stream.dtype
        else:
            dtype = compute_dtype(stream)
        stream = stream.to(dtype)
        # Only a narrower operand may stay as it is. A wider one would promote the sum.
        if branch.dtype.itemsize >= dtype.itemsize:
            branch = branch.to(dtype)
        if not isinstance(gate, Tensor):
            return stream.add(branch, alpha=gate)
        if may_fuse() and stream.shape == branch.shape and gate.dtype == dtype == torch.float32:
            return GatedAdd.apply(stream, branch, gate)
        return stream + gate.to(dtype) * branch.to(dtype)


class SelfAttention(nn.Module):
    """Queries, keys and values have no bias, as the preceding norm's shift serves as one."""

    cpu_tuning = "attention"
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
        return self.out(self.attend(projected, mask, angles))

    def attend(self, projected: Tensor, mask: Tensor | None, angles: Tensor | None) -> Tensor:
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


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return x * cos + x.roll(x.shape[-1] // 2, -1) * sin


class Dropout(nn.Dropout):
    """Draws 16 bits for each value on a CPU, where torch draws a double, on one thread."""

    def forward(self, x: Tensor) -> Tensor:
        is_plain = x.is_cpu and not torch.compiler.is_compiling()
        if not (self.training and is_plain and 0 < (dropped := round(self.p * _LEVELS)) < _LEVELS):
            return super().forward(x)
        *rows, width = x.shape
        longs = torch.empty(*rows, -(-width // _DRAWS_IN_A_LONG), dtype=torch.long)
        draws = longs.random_(-(2**63), None).view(torch.int16)[..., :width]
        kept = draws.ge_(dropped - _LEVELS // 2).to(x.dtype)  # booleans are slower to convert
        return x * kept.mul_(_LEVELS / (_LEVELS - dropped))
