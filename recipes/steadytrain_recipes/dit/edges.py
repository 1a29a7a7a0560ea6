"""A loss on edges: the gradient difference loss (Mathieu and others, 2016), squared.

Most of an image's squared error is in its broad shapes, though the eye looks at edges and texture.
This loss weighs those more. Its best prediction is still the mean, so sampling is unchanged.
"""

from pydantic import NonNegativeFloat
from torch import Tensor

from steadytrain import Section


class EdgesConfig(Section):
    weight: NonNegativeFloat = 0.0
    """The weight of the differences between the errors of neighbouring pixels, in training."""

    def loss(self, errors: Tensor) -> Tensor:
        """For each image of (batch, channels, height, width)."""
        plain = errors.square().flatten(1).mean(1)
        if not self.weight or min(errors.shape[-2:]) < 2:
            return plain
        edges = sum(errors.diff(dim=axis).square().flatten(1).mean(1) for axis in (-2, -1))
        return (plain + self.weight * edges) / (1 + self.weight)
