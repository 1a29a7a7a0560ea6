"""The model. The stability flags reach the layers of `steadytrain.nn`, and any others too."""

from pydantic import PositiveInt
from torch import Tensor, nn

from steadytrain import Section, Stability
from steadytrain.nn import FeedForward, LayerNorm, ResidualAdd


class MlpConfig(Section):
    width: PositiveInt = 64
    depth: PositiveInt = 2


class Block(nn.Module):
    def __init__(self, width: int, stability: Stability) -> None:
        super().__init__()
        self.norm = LayerNorm(width, stability)
        self.mlp = FeedForward(width, 2 * width)
        self.add = ResidualAdd(stability)

    def forward(self, x: Tensor) -> Tensor:
        return self.add(x, self.mlp(self.norm(x)))


class Mlp(nn.Module):
    def __init__(self, config: MlpConfig, inputs: int, classes: int, stability: Stability) -> None:
        super().__init__()
        self.embed = nn.Linear(inputs, config.width)
        # The items of a ModuleList are what gets sharded, compiled, clamped and watched.
        self.blocks = nn.ModuleList(Block(config.width, stability) for _ in range(config.depth))
        self.output = nn.Linear(config.width, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.embed(x)
        for block in self.blocks:
            x = block(x)
        return self.output(x)
