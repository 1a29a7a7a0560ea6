"""Token routing: TREAD (Krause and others, 2025).

In training, a random share of the tokens goes past the middle blocks, and joins the others again
for the last ones. A step is cheaper, and the model is unchanged: sampling routes nothing.
"""

from typing import NamedTuple

import numpy as np
from pydantic import PositiveInt
from torch import Tensor

from steadytrain import InputError, Section
from steadytrain.fields import Share


class RoutingConfig(Section):
    share: Share = 0.0
    """The share of tokens that skip the middle blocks in training, such as 0.5."""
    blocks_before: PositiveInt | None = None
    """How many of the first blocks see every token. Null: a quarter of them, from 1 to 2."""
    blocks_after: PositiveInt | None = None
    """How many of the last blocks see every token. Null: a third of them, from 1 to 4."""

    def skipped_blocks(self, depth: int) -> range:
        before = self.blocks_before or min(max(depth // 4, 1), 2)
        after = self.blocks_after or min(max(depth // 3, 1), 4)
        if before + after >= depth:
            raise InputError(
                f"routing.share leaves out no block, as model.depth is {depth}. Set model.depth to "
                f"at least {before + after + 1}."
            )
        return range(before, depth - after)

    def draw_kept(self, tokens: int, rng: np.random.Generator) -> np.ndarray:
        """The tokens of one image that go through every block."""
        return rng.permutation(tokens)[: max(round(tokens * (1 - self.share)), 1)]


class Route(NamedTuple):
    blocks: range
    kept: Tensor
    """(batch, count): the tokens that go through those blocks."""

    def select(self, tokens: Tensor) -> Tensor:
        return tokens.gather(1, self._index(tokens))

    def rejoin(self, tokens: Tensor, processed: Tensor) -> Tensor:
        return tokens.scatter(1, self._index(tokens), processed.to(tokens.dtype))

    def _index(self, tokens: Tensor) -> Tensor:
        return self.kept[..., None].expand(-1, -1, tokens.shape[-1])
