"""A convolutional stem around the transformer, as in U-ViT (Hoogeboom and others, 2023).

It works on finer patches than the tokens. Edges and texture are cheaper to learn by convolution,
which leaves the layout to the transformer and hides the seams between its patches.
"""

from torch import Tensor, nn
from torch.nn import functional

from steadytrain import Stability
from steadytrain.nn import Modulation, ResidualAdd, cast_together, modulate_into


class Stem(nn.Module):
    """Its features are (batch, positions, channels), as tokens are."""

    def __init__(
        self, values: int, channels: int, depth: int, side: int, width: int, stability: Stability
    ) -> None:
        """Each of `side` x `side` positions has `values` inputs. `width` is the condition's."""
        super().__init__()
        self.side = side
        self.first, self.last = _convolution(values, channels), _convolution(channels, values)
        self.before, self.after = (
            nn.ModuleList(ConvBlock(channels, side, width, stability) for _ in range(count))
            for count in (depth // 2, depth - depth // 2)
        )
        _start_at_zero(self.last)

    def encode(self, patches: Tensor, condition: Tensor) -> Tensor:
        features = _as_rows(self.first(_as_picture(patches, self.side)))
        for block in self.before:
            features = block(features, condition)
        return features

    def decode(self, features: Tensor, condition: Tensor) -> Tensor:
        for block in self.after:
            features = block(features, condition)
        return _as_rows(self.last(_as_picture(features, self.side)))


class ConvBlock(nn.Module):
    """Starts as the identity. It has no norm, which would hide the contrast from it."""

    def __init__(self, channels: int, side: int, width: int, stability: Stability) -> None:
        super().__init__()
        self.modulation = Modulation(width, 2, stability, channels)
        self.branch = _Branch(channels, side)
        self.add = ResidualAdd(stability)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        shift, scale = self.modulation(condition)
        with cast_together(x, self.branch) as dtype:
            return self.add(x, self.branch(modulate_into(dtype, x, shift, scale)))


class _Branch(nn.Module):
    calls_layers_under_autocast = True

    def __init__(self, channels: int, side: int) -> None:
        super().__init__()
        self.side = side
        self.hidden, self.out = _convolution(channels, channels), _convolution(channels, channels)
        _start_at_zero(self.out)

    def forward(self, x: Tensor) -> Tensor:
        return _as_rows(self.out(functional.silu(self.hidden(_as_picture(x, self.side)))))


def _convolution(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def _start_at_zero(layer: nn.Module) -> None:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)


def _as_picture(rows: Tensor, side: int) -> Tensor:
    """The channels stay last in memory, where convolutions are fastest."""
    return rows.contiguous().unflatten(1, (side, side)).permute(0, 3, 1, 2)


def _as_rows(picture: Tensor) -> Tensor:
    return picture.permute(0, 2, 3, 1).flatten(1, 2)
