"""Alignment with a pretrained encoder: REPA (Yu and others, 2025).

An early block's tokens, from the noised image, are projected and pulled towards the features that
a teacher gives the clean one. The teacher sees each image once, and its features are cached.
"""

import logging
import zlib
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from steadytrain import InputError, Section
from steadytrain.data import ArrayCache, ImageCorpus, to_pixels
from steadytrain.fields import FolderOrHubName
from steadytrain.nn import Linear
from steadytrain_recipes.dit.dino import Dino

log = logging.getLogger(__name__)

_IMAGES_AT_ONCE = 32


class RepaConfig(Section):
    teacher: FolderOrHubName | None = None
    """A DINOv2 model, such as `facebook/dinov2-small`. Null: no alignment."""
    weight: NonNegativeFloat = 0.5
    """The weight of the loss."""
    block: PositiveInt | None = None
    """The block that is aligned, counted from 1. Null: the one at 30% of the depth."""

    def aligned_block(self, depth: int) -> int:
        if (block := self.block or max(round(0.3 * depth), 1)) > depth:
            raise InputError(f"repa.block={block} is past the last block. Use 1 to {depth}.")
        return block

    def distance(self, projector: nn.Module, hidden: Sequence[Tensor], features: Tensor) -> Tensor:
        """For each image, from the tokens that each block put out."""
        projected = projector(hidden[self.aligned_block(len(hidden)) - 1]).float()
        return 1 - functional.cosine_similarity(projected, features.float(), dim=-1).mean(1)


def build_projector(width: int, teacher_width: int) -> nn.Module:
    hidden = 2 * width
    layers = Linear(width, hidden), nn.SiLU(), Linear(hidden, hidden), nn.SiLU()
    return nn.Sequential(*layers, Linear(hidden, teacher_width))


class TeacherFeatures:
    """A vector for each token of each image. Only its direction counts, so a value takes a byte."""

    def __init__(self, corpus: ImageCorpus, teacher: Dino, size: int, grid: int) -> None:
        self._corpus, self._teacher, self._size, self._grid = corpus, teacher, size, grid

    def prepare(self, device: torch.device, limit_gb: float | None) -> None:
        weights = self._teacher.state_dict().values()
        key = [[zlib.crc32(weight.contiguous().numpy().data) for weight in weights], self._size]
        stamps = [self._corpus.stamp(index) for index in range(len(self._corpus.ids))]
        gigabytes = len(stamps) * self._grid**2 * self._teacher.width / 1e9
        log.info("The teacher's features take %.2g GB of disk.", gigabytes)
        self._cache = ArrayCache("features", str([*key, self._grid]), stamps, limit_gb)
        self._teacher.to(device)
        self._cache.fill(lambda indices: self._encode(indices, device))
        self._teacher.cpu()

    def read(self, index: int, flipped: bool) -> np.ndarray:
        """A mirrored image gets the mirrored grid of features, which halves the teacher's work."""
        return self._cache[index][:, :: -1 if flipped else 1].reshape(self._grid**2, -1)

    def _encode(self, indices: range, device: torch.device) -> np.ndarray:
        pixels = np.zeros((len(indices), 3, self._size, self._size), np.float32)
        for row, index in enumerate(indices):
            with suppress(InputError):  # training leaves it out, and names it
                pixels[row] = to_pixels(self._corpus.picture(index), self._size, 3)
        parts = torch.from_numpy(pixels).split(_IMAGES_AT_ONCE)
        features = torch.cat([self._teacher.patches(p.to(device), self._grid) for p in parts])
        return (127 * functional.normalize(features, torch.inf, -1)).round().char().cpu().numpy()
