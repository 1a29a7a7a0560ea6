"""Encode images once, and draw a new latent from the cached result at each use."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

from steadytrain import InputError
from steadytrain.data import ImageCorpus, to_pixels
from steadytrain.diffusion import Autoencoder

_PREPROCESSING_VERSION = 1  # raise it when `to_pixels` gives other results

Encode = Callable[[Sequence["Crop"], Sequence["Crop"]], np.ndarray]


class Crop(NamedTuple):
    """An image as the autoencoder gets it."""

    corpus: ImageCorpus
    number: int
    size: tuple[int, int]
    is_flipped: bool
    """A mirrored latent is not the latent of the mirrored image, so both views are encoded."""


class LatentEncoder:
    """An image's *moments* are the mean and the deviation of its latent. The caller caches them."""

    def __init__(
        self, vae: Autoencoder, scale: Sequence[float], shift: Sequence[float], skips_bad: bool
    ) -> None:
        self._vae, self._skips_bad = vae, skips_bad
        self.scale, self._shift = np.array([scale, shift], np.float32)[..., None, None]
        self.cache_key = _PREPROCESSING_VERSION, vae.fingerprint
        """What the moments depend on, apart from the crop."""

    @contextmanager
    def running(self, device: torch.device) -> Iterator[Encode]:
        """Yield `encode(crops, upcoming)`, which reads the upcoming crops while it encodes.

        It returns (crops, 2, channels, height, width), with NaN for an image that is unreadable.
        """
        reading: dict[Crop, Future[np.ndarray | None]] = {}

        def encode(crops: Sequence[Crop], upcoming: Sequence[Crop]) -> np.ndarray:
            nonlocal reading
            wanted = dict.fromkeys(crop._replace(is_flipped=False) for crop in (*crops, *upcoming))
            reading = {crop: reading.get(crop) or pool.submit(self._read, crop) for crop in wanted}
            read = [reading[crop._replace(is_flipped=False)].result() for crop in crops]
            return self._moments(crops, read, device)

        with ThreadPoolExecutor() as pool, self._vae.staying():
            yield encode

    def draw(self, crop: Crop, moments: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
        """Draw a scaled latent. For a bad image, it raises the InputError that leaves it out."""
        if moments is None or not np.isfinite(moments).all():
            crop.corpus.picture(crop.number)  # if it is unreadable, this says how
            raise InputError(self._not_finite(crop))
        mean, deviation = moments
        latent = mean + deviation * rng.standard_normal(mean.shape, np.float32)
        return (latent - self._shift) * self.scale

    def _read(self, crop: Crop) -> np.ndarray | None:
        try:
            return to_pixels(crop.corpus.picture(crop.number), crop.size, self._vae.channels)
        except InputError:
            return None

    def _moments(
        self, crops: Sequence[Crop], read: Sequence[np.ndarray | None], device: torch.device
    ) -> np.ndarray:
        pixels = np.zeros((len(crops), self._vae.channels, *crops[0].size[::-1]), np.float32)
        for row, (crop, image) in enumerate(zip(crops, read, strict=True)):
            if image is not None:
                pixels[row] = image[..., ::-1] if crop.is_flipped else image
        moments = self._vae.encode(torch.from_numpy(pixels), device).numpy()
        for row, (crop, image) in enumerate(zip(crops, read, strict=True)):
            if image is None:
                moments[row] = np.nan
            elif not (np.isfinite(moments[row]).all() or self._skips_bad):
                advice = "Remove the file, set data.skip_bad_samples=true, or use another VAE."
                raise InputError(f"{self._not_finite(crop)} {advice}")
        return moments

    def _not_finite(self, crop: Crop) -> str:
        return f"{self._vae.name} gives NaN or infinity for {crop.corpus.file(crop.number)}."
