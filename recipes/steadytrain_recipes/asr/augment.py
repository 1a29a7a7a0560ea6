"""The keys of augmentation, and SpecAugment. Each utterance's draws are from its own generator."""

from typing import Annotated, Self

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, model_validator
from torch import Tensor

from steadytrain import Section
from steadytrain.fields import AbsolutePath
from steadytrain_recipes.asr.distortion import draw_distortion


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
    noise: AbsolutePath | list[AbsolutePath] | None = None
    """Folders of noise recordings, such as MUSAN's. A random stretch of one is added, and repeated
    if it is too short."""
    noise_probability: float = Field(0.5, ge=0, le=1)
    """The probability that an utterance gets noise."""
    noise_snr_db: list[float] = Field([5.0, 20.0], min_length=2, max_length=2)
    """The lowest and highest signal-to-noise ratio."""
    reverb: AbsolutePath | list[AbsolutePath] | None = None
    """Folders of room impulse responses. The first channel is used, and the speech keeps its timing
    and level."""
    reverb_probability: float = Field(0.3, ge=0, le=1)
    """The probability that an utterance gets reverberation, which is applied before the noise."""

    @model_validator(mode="after")
    def _ratios_are_in_order(self) -> Self:
        if not -100 <= self.noise_snr_db[0] <= self.noise_snr_db[1] <= 100:
            raise ValueError("write augment.noise_snr_db as [LOW,HIGH], within 100 dB of zero")
        return self

    def speed_percent(self, rng: np.random.Generator) -> int:
        return round(100 * self.speeds[int(rng.random() * len(self.speeds))])

    def steps_without_masks(self, steps_in_epoch: float) -> float:
        return 0

    def kept_bins(self, mels: int, rng: np.random.Generator) -> np.ndarray:
        return _kept(mels, self.frequency_masks, int(self.frequency_mask_share * mels), rng)

    def kept_frames(self, frames: int, seconds: float, rng: np.random.Generator) -> np.ndarray:
        count = int(self.time_masks_per_second * seconds + rng.random())
        return _kept(frames, count, min(self.time_mask_frames, frames // 5), rng)


class LateMasksConfig(AugmentConfig):
    """For a model from scratch. `AsrDataset` then holds back "kept_frames" and "kept_bins"."""

    masks_after_steps: NonNegativeInt = 0
    """SpecAugment starts after this many steps. Masks keep a new model from finding a first
    alignment."""
    masks_after_epochs: NonNegativeFloat = 0
    """SpecAugment also waits for about this many epochs. Until the data repeats, masks only slow
    learning."""
    frequency_warp: float = Field(0, ge=0, le=0.25)
    """Moves mel bins by up to this share of the spectrum, as another voice would."""
    distortion: float = Field(0, ge=0, le=3)
    """The strength, such as 1, of smooth changes to the tempo and to each band's contrast and
    level. It pays only over many epochs."""

    def warped_bins(self, mels: int, rng: np.random.Generator) -> np.ndarray:
        """Where each bin reads from. All move together, and each part of the spectrum a little."""
        shift, *wobble = rng.uniform(-1, 1, 6) * self.frequency_warp * mels
        moves = shift * np.array([0.3, 0.8, 1, 1, 1]) + np.array(wobble) / 2
        bins = np.arange(mels)
        moved = bins + np.interp(bins, np.linspace(0, mels - 1, len(moves)), moves)
        return moved.clip(0, mels - 1).astype(np.float32)

    def distorted_frames(self, frames: int, rng: np.random.Generator) -> np.ndarray:
        return draw_distortion(frames, self.distortion, rng)

    def steps_without_masks(self, steps_in_epoch: float) -> float:
        return max(self.masks_after_steps, self.masks_after_epochs * steps_in_epoch)


def spec_augment(features: Tensor, kept_frames: Tensor, kept_bins: Tensor) -> Tensor:
    """Zeroes (batch, frames, bins) outside the masks that `AugmentConfig` drew for each row."""
    return features * (kept_frames[:, :, None] & kept_bins[:, None])


def warp_frequencies(features: Tensor, warped_bins: Tensor) -> Tensor:
    """Reads each row of (batch, frames, bins) at its `warped_bins`, by linear interpolation."""
    bins = torch.arange(features.shape[2], device=features.device)
    weights = (1 - (bins[:, None] - warped_bins[:, None]).abs()).relu()
    with torch.autocast(features.device.type, enabled=False):
        return features @ weights


def _kept(size: int, masks: int, widest: int, rng: np.random.Generator) -> np.ndarray:
    kept = np.ones(size, bool)
    for of_widths, of_starts in rng.random((masks, 2)).tolist():  # one draw: each call is slow
        width = int(of_widths * (widest + 1))
        start = int(of_starts * (size - width + 1))
        kept[start : start + width] = False
    return kept
