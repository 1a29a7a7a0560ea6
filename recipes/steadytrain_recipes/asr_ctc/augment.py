"""Speed perturbation and SpecAugment, drawn for each utterance from its own generator."""

from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt

from steadytrain import Section


class AugmentConfig(Section):
    speeds: list[Annotated[float, Field(ge=0.5, le=2)]] = Field([0.9, 1.0, 1.1], min_length=1)
    """Speed perturbation. `[1.0]` turns it off."""
    frequency_masks: NonNegativeInt = 2
    """SpecAugment's masks over mel bins, for each utterance."""
    frequency_mask_share: float = Field(0.15, ge=0, le=1)
    """The widest mask, as a share of the mel bins."""
    time_masks_per_second: NonNegativeFloat = 1.5
    """SpecAugment's masks over frames."""
    time_mask_frames: NonNegativeInt = 10
    """The longest mask, in frames of 10 ms. None covers over a fifth of its utterance."""

    def speed_percent(self, rng: np.random.Generator) -> int:
        return round(100 * self.speeds[int(rng.random() * len(self.speeds))])

    def kept_bins(self, mels: int, rng: np.random.Generator) -> np.ndarray:
        return _kept(mels, self.frequency_masks, int(self.frequency_mask_share * mels), rng)

    def kept_frames(self, frames: int, seconds: float, rng: np.random.Generator) -> np.ndarray:
        count = int(self.time_masks_per_second * seconds + rng.random())
        return _kept(frames, count, min(self.time_mask_frames, frames // 5), rng)


def _kept(size: int, masks: int, widest: int, rng: np.random.Generator) -> np.ndarray:
    kept = np.ones(size, bool)
    for of_widths, of_starts in rng.random((masks, 2)).tolist():  # one draw: each call is slow
        width = int(of_widths * (widest + 1))
        start = int(of_starts * (size - width + 1))
        kept[start : start + width] = False
    return kept
