"""Where each token is in the image: a sinusoid to add, or angles to rotate attention by."""

import torch
from torch import Tensor


def sinusoid_positions(grid: int, width: int) -> Tensor:
    """A start for the learned positions, in which neighbouring patches are alike."""
    angles = _angles(grid, width // 4)
    return torch.cat([angles.sin(), angles.cos()], 1)


def rotary_positions(grid: int, head_width: int) -> Tensor:
    """RoPE (Su and others, 2021) on two axes, as `SelfAttention` takes its `angles`.

    Half of a head's pairs of channels turn with the row, and half with the column. The product of
    a query and a key then depends on their offset alone.
    """
    angles = _angles(grid, head_width // 4)[:, None]
    return torch.cat([-angles, angles], -1)


def _angles(grid: int, rates: int) -> Tensor:
    """The fastest turns once in four tokens, and the slowest an eighth of a turn in the image."""
    frequencies = torch.pi / 2 * (2.0 * grid) ** -torch.linspace(0, 1, rates)
    places = torch.cartesian_prod(torch.arange(grid), torch.arange(grid))
    return (places[:, :, None] * frequencies).flatten(1)
