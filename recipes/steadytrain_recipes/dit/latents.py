"""A corpus's latents: computed once, checked, and kept on disk."""

import logging
from concurrent.futures import Executor, ThreadPoolExecutor
from itertools import islice

import numpy as np
import torch

from steadytrain import InputError
from steadytrain.data import ArrayCache, ImageCorpus, to_pixels
from steadytrain.diffusion import Autoencoder
from steadytrain_recipes.dit.vae import LatentFormat

log = logging.getLogger(__name__)

_PREPROCESSING_VERSION = 1  # raise it when `to_pixels` gives other results
_USUAL_DEVIATION = (0.25, 4.0)
_IMAGES_MEASURED = 64
_IMAGES_AT_ONCE = 32


class Latents:
    def __init__(
        self, corpus: ImageCorpus, vae: Autoencoder, form: LatentFormat, size: int, flips: bool
    ) -> None:
        self._corpus, self._vae, self._size, self._flips = corpus, vae, size, flips
        self._scale, self._shift = (tensor.numpy() for tensor in form.per_channel())

    def prepare(self, device: torch.device, skips_bad: bool, limit_gb: float | None) -> None:
        corpus, vae = self._corpus, self._vae
        key = [_PREPROCESSING_VERSION, vae.fingerprint, self._size, vae.channels, self._flips]
        stamps = [corpus.stamp(index) for index in range(len(corpus.ids))]
        self._cache = ArrayCache("latents", str(key), stamps, limit_gb)
        with ThreadPoolExecutor() as pool, vae.staying():
            self._cache.fill(lambda indices: self._encoded(indices, pool, device, skips_bad))
        self._check_scale()

    def draw(self, index: int, flipped: bool, rng: np.random.Generator) -> np.ndarray:
        mean, deviation = moments = self._cache[index][int(flipped)]
        if not np.isfinite(moments).all():
            self._corpus.picture(index)  # if it is unreadable, this says how
            raise InputError(self._not_finite(index))
        latent = mean + deviation * rng.standard_normal(mean.shape, np.float32)
        return (latent - self._shift) * self._scale

    def _encoded(
        self, indices: range, pool: Executor, device: torch.device, skips_bad: bool
    ) -> np.ndarray:
        """(images, views, 2, ...). A mirrored latent is not the latent of the mirrored image."""
        decoded, parts, is_read = pool.map(self._pixels, indices), [], []
        blank = np.zeros((self._vae.channels, self._size, self._size), np.float32)
        while part := list(islice(decoded, _IMAGES_AT_ONCE)):  # the pool decodes on meanwhile
            is_read += [image is not None for image in part]
            pixels = torch.from_numpy(
                np.stack([blank if image is None else image for image in part])
            )
            views = [pixels, pixels.flip(-1)] if self._flips else [pixels]
            parts.append(torch.stack([self._vae.encode(view, device) for view in views], 1))
        moments = torch.cat(parts).numpy()
        for row, index in enumerate(indices):
            if not is_read[row]:
                moments[row] = np.nan
            elif not (np.isfinite(moments[row]).all() or skips_bad):
                advice = "Remove the file, set data.skip_bad_samples=true, or use another VAE."
                raise InputError(f"{self._not_finite(index)} {advice}")
        return moments

    def _pixels(self, index: int) -> np.ndarray | None:
        try:
            picture = self._corpus.picture(index)
        except InputError:  # training leaves it out and names it
            return None
        return to_pixels(picture, self._size, self._vae.channels)

    def _not_finite(self, index: int) -> str:
        return f"{self._vae.name} gives NaN or infinity for {self._corpus.file(index)}."

    def _check_scale(self) -> None:
        count = len(self._corpus.ids)
        rows = [self._cache[index][0] for index in range(0, count, count // _IMAGES_MEASURED + 1)]
        if rows := [row * self._scale for row in rows if np.isfinite(row).all()]:
            means, deviations = np.stack(rows, 1)
            spread = float(np.sqrt(means.var() + np.square(deviations).mean()))
            if spread and not _USUAL_DEVIATION[0] < spread < _USUAL_DEVIATION[1]:
                log.warning(
                    "The scaled latents have a deviation of %.2g, and diffusion expects about 1. "
                    "Try vae.scale=%.3g.",
                    *(spread, self._scale.mean() / spread),
                )
