"""The latents of a corpus whose images have one size, a few hundred to a file on disk."""

import logging

import numpy as np
import torch

from steadytrain.data import ArrayCache, ImageCorpus
from steadytrain_recipes.images import Crop, LatentEncoder

log = logging.getLogger(__name__)

_USUAL_DEVIATION = (0.25, 4.0)
_IMAGES_MEASURED = 64
_AT_ONCE = 32


class Latents:
    def __init__(
        self, corpus: ImageCorpus, encoder: LatentEncoder, shape: tuple[int, int], flips: bool
    ) -> None:
        """`shape` is the images' side and their channels."""
        self._corpus, self._encoder, self._shape, self._flips = corpus, encoder, shape, flips

    def prepare(self, device: torch.device, limit_gb: float | None) -> None:
        key = [*self._encoder.cache_key, *self._shape, self._flips]
        stamps = [self._corpus.stamp(index) for index in range(len(self._corpus.ids))]
        self._cache = ArrayCache("latents", str(key), stamps, limit_gb)
        views = (False, True) if self._flips else (False,)

        def encoded(indices: range) -> np.ndarray:
            crops = [self._crop(index, is_flipped) for index in indices for is_flipped in views]
            ends = range(_AT_ONCE, len(crops) + _AT_ONCE, _AT_ONCE)
            moments = np.concatenate([encode(crops[e - _AT_ONCE : e], crops[e:]) for e in ends])
            return moments.reshape(len(indices), len(views), *moments.shape[1:])

        with self._encoder.running(device) as encode:
            self._cache.fill(encoded)
        self._check_scale()

    def draw(self, index: int, flipped: bool, rng: np.random.Generator) -> np.ndarray:
        return self._encoder.draw(self._crop(index, flipped), self._cache[index][int(flipped)], rng)

    def _crop(self, index: int, is_flipped: bool) -> Crop:
        return Crop(self._corpus, index, (self._shape[0],) * 2, is_flipped)

    def _check_scale(self) -> None:
        count = len(self._corpus.ids)
        rows = [self._cache[index][0] for index in range(0, count, count // _IMAGES_MEASURED + 1)]
        if rows := [row * self._encoder.scale for row in rows if np.isfinite(row).all()]:
            means, deviations = np.stack(rows, 1)
            spread = float(np.sqrt(means.var() + np.square(deviations).mean()))
            if spread and not _USUAL_DEVIATION[0] < spread < _USUAL_DEVIATION[1]:
                log.warning(
                    "The scaled latents have a deviation of %.2g, and diffusion expects about 1. "
                    "Try vae.scale=%.3g.",
                    *(spread, self._encoder.scale.mean() / spread),
                )
