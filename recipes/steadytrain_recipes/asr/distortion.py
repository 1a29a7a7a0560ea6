"""Smooth, random changes to an utterance's features, which make a small corpus sound larger.

The tempo drifts, each part of the spectrum gets more or less contrast, and its level wanders.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_TEMPO, _CONTRAST, _LEVEL = 0.3, 0.15, 0.1  # at a strength of 1; the first two are logarithms
_FRAMES_PER_TEMPO, _FRAMES_PER_LEVEL, _BANDS = 25, 100, 5


def draw_distortion(frames: int, strength: float, rng: np.random.Generator) -> np.ndarray:
    """For each frame: how far away it reads from, each band's contrast, and each band's level.

    Zeros change nothing, so a batch's padding stays as it is.
    """
    tempo = _through(rng.uniform(-1, 1, frames // _FRAMES_PER_TEMPO + 2), frames)
    elapsed = np.exp(strength * _TEMPO * tempo).cumsum()
    moves = np.interp(elapsed, elapsed[[0, -1]], [0, frames - 1]) - np.arange(frames)
    contrast = np.tile(rng.normal(0, strength * _CONTRAST, _BANDS), (frames, 1))
    levels = rng.normal(0, strength * _LEVEL, (_BANDS, frames // _FRAMES_PER_LEVEL + 2))
    columns = [moves, contrast, *(_through(band, frames) for band in levels)]
    return np.column_stack(columns).astype(np.float32)


def distort(features: Tensor, distortion: Tensor) -> Tensor:
    """Applies each row's `draw_distortion` to (batch, frames, bins)."""
    rows, frames, bins = features.shape
    moves, *by_band = distortion.split([1, _BANDS, _BANDS], dim=2)
    places = (torch.arange(frames, device=features.device) + moves[..., 0]).clamp(0, frames - 1)
    row = torch.arange(rows, device=features.device)[:, None]
    before, after = (features[row, index.long()] for index in (places.floor(), places.ceil()))
    contrast, level = (
        functional.interpolate(bands, bins, mode="linear", align_corners=True) for bands in by_band
    )
    return before.lerp(after, places.frac()[..., None]) * contrast.exp() + level


def _through(points: np.ndarray, frames: int) -> np.ndarray:
    return np.interp(np.arange(frames), np.linspace(0, frames, len(points)), points)
