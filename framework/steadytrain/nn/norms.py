"""Norms whose statistics and epsilon are in fp32 under `fp32_norm`, else in the incoming dtype.

The output always has the incoming dtype.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from steadytrain.nn.fused import may_fuse
from steadytrain.stability.flags import Stability
from steadytrain.stability.precision import HALF_DTYPES, no_autocast, widen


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
