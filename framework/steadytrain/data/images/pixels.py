"""Convert between images and the tensors that models see."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor


class ImageCorpus(Protocol):
    """What every image reader returns."""

    ids: Sequence[str]
    labels: Sequence[str]

    def file(self, index: int) -> str: ...

    def stamp(self, index: int) -> str:
        """Text that changes when the image does."""

    def picture(self, index: int) -> Image.Image:
        """Upright, opaque, and in mode L or RGB."""


def to_pixels(picture: Image.Image, size: int | tuple[int, int], channels: int) -> np.ndarray:
    """The centre crop, as fp32 of shape (channels, height, width), from -1 to 1.

    `size` is the side of a square, or the width and the height.
    """
    width, height = size if isinstance(size, tuple) else (size, size)
    picture = picture.convert("L" if channels == 1 else "RGB")
    if picture.size != (width, height):
        picture = ImageOps.fit(picture, (width, height), Image.Resampling.BICUBIC)
    pixels = np.asarray(picture, np.float32).reshape(height, width, channels)
    return pixels.transpose(2, 0, 1) / 127.5 - 1


def to_picture(pixels: Tensor) -> Image.Image:
    levels = ((pixels.float().clamp(-1, 1) + 1) * 127.5).round().byte()
    return Image.fromarray(levels.permute(1, 2, 0).squeeze(2).cpu().numpy())
