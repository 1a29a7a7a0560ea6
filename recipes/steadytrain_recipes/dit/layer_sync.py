"""Alignment without a teacher: LayerSync (Haghighi and others, 2025).

A model's deeper blocks have the better features, so an early block is pulled towards one of them.
"""

from collections.abc import Sequence

from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

from steadytrain import InputError, Section


class LayerSyncConfig(Section):
    weight: NonNegativeFloat = 0.0
    """The weight of the loss, such as 0.02. Its paper has 0.2, beside a larger loss."""
    block: PositiveInt | None = None
    """The block that is pulled, counted from 1. Null: the one at 30% of the depth."""
    target_block: PositiveInt | None = None
    """The block that it is pulled towards. Null: the one at 60% of the depth."""

    def blocks(self, depth: int) -> tuple[int, int]:
        early = self.block or max(round(0.3 * depth), 1)
        late = self.target_block or max(round(0.6 * depth), early + 1)
        if not early < late <= depth:
            raise InputError(
                f"layer_sync cannot pull block {early} towards block {late} of {depth}. Make "
                "layer_sync.block less than layer_sync.target_block, and that at most model.depth."
            )
        return early, late

    def distance(self, hidden: Sequence[Tensor]) -> Tensor:
        """For each image, from the tokens that each block put out."""
        early, late = (hidden[number - 1].float() for number in self.blocks(len(hidden)))
        return 1 - functional.cosine_similarity(early, late.detach(), dim=-1).mean(1)
