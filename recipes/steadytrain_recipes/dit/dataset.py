"""Images as batches that carry their noise, timesteps and dropped labels."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from steadytrain import InputError
from steadytrain.data import (
    Batch,
    Contents,
    Dataset,
    ImageCorpus,
    MemoryCache,
    collate,
    image_contents,
    to_pixels,
)
from steadytrain.diffusion import Autoencoder, Objective
from steadytrain.errors import abridge
from steadytrain_recipes.dit.config import DitDataConfig
from steadytrain_recipes.dit.latents import Latents
from steadytrain_recipes.dit.repa import TeacherFeatures
from steadytrain_recipes.dit.survey import Survey


@dataclass(frozen=True)
class ImageFormat:
    """What the model generates. It is stored with the weights."""

    size: int
    channels: int
    classes: list[str]

    @classmethod
    def of(
        cls,
        corpus: ImageCorpus,
        seen: Survey,
        largest: int,
        config: DitDataConfig,
        vae: Autoencoder | None,
    ) -> "ImageFormat":
        """`largest` limits the side of what the model sees, unless the user has set one."""
        reduction = vae.reduction if vae else 1
        side = min(seen.side // reduction, largest)
        unit = 4 if side <= 32 else 16  # so that patches of a usual size fit
        size = config.image_size or (side - side % unit or side or 1) * reduction
        if vae and vae.only_side and (size := config.image_size or vae.only_side) != vae.only_side:
            raise InputError(f"The VAE takes only data.image_size={vae.only_side}.")
        channels = vae.channels if vae else 1 if seen.is_grey else 3
        if size % reduction:
            raise InputError(
                f"data.image_size={size} should be a multiple of the VAE's {reduction}."
            )
        if vae and (config.channels or channels, channels) not in ((1, 1), (3, 3)):
            raise InputError(f"The VAE takes {channels} channels. Fix data.channels or the VAE.")
        return cls(
            size=size,
            channels=config.channels or channels,
            classes=sorted(set(corpus.labels), key=lambda n: (n.isdecimal() and len(n), n)),
        )

    @property
    def no_label(self) -> int:
        return len(self.classes)


class ImageDataset(Dataset):
    has_one_shape = True

    def __init__(
        self,
        corpus: ImageCorpus,
        images: ImageFormat,
        objective: Objective,
        config: DitDataConfig,
        latents: Latents | None,
        is_train: bool,
        features: TeacherFeatures | None = None,
        draw_kept: Callable[[np.random.Generator], np.ndarray] | None = None,
    ) -> None:
        """Training batches also get REPA's `features`, and the tokens that routing keeps."""
        self._features, self._draw_kept = features, draw_kept
        self._corpus, self._images, self._latents = corpus, images, latents
        self._objective, self._config = objective, config
        self._paths = corpus.paths or corpus.ids
        self._class_numbers = {name: number for number, name in enumerate(images.classes)}
        self._pixels = MemoryCache(config.cache_mb * is_train)
        self.batch_size = config.batch_size
        self.corpus_numbers = corpus.corpus_numbers
        self.blocks = None if latents else corpus.blocks
        if unknown := set(corpus.labels) - set(images.classes):
            raise InputError(
                f"The data has classes that the training data lacks: {abridge(sorted(unknown))}. "
                f"Rename or remove them; the model has {abridge(images.classes, 10)}."
            )

    def __len__(self) -> int:
        return len(self._corpus.ids)

    def sample_keys(self) -> Iterator[tuple[str, str]]:
        names = (name.replace(".gz#", "#") for name in self._paths)  # IDX may be unpacked
        return zip(names, self._corpus.labels, strict=True)

    def sample_file(self, index: int) -> str:
        return re.sub(r"#\d+$", "", self._paths[index])  # an IDX file, without the row

    def contents(self) -> Contents | None:
        return image_contents(self._corpus)

    def prepare(self, device: torch.device) -> None:
        for cached in (self._latents, self._features):
            if cached:
                cached.prepare(device, self._config.disk_cache_gb)

    def batch(
        self, indices: Sequence[int], rngs: Sequence[np.random.Generator], training: bool
    ) -> Batch:
        rows = [self._row(index, rng, training) for index, rng in zip(indices, rngs, strict=True)]
        ids = [self._corpus.ids[index] for index in indices]
        return Batch(ids, collate(rows), files=[self._corpus.file(index) for index in indices])

    def labelled(self, index: int) -> tuple[np.ndarray, int]:
        """An image's pixels, and the number of its class."""
        return self._read(index), self._class_numbers[self._corpus.labels[index]]

    def _read(self, index: int) -> np.ndarray:
        return to_pixels(self._corpus.picture(index), self._images.size, self._images.channels)

    def _row(self, index: int, rng: np.random.Generator, training: bool) -> dict[str, object]:
        label = self._class_numbers[self._corpus.labels[index]]
        if training and rng.random() < self._config.label_dropout:
            label = self._images.no_label
        flipped = training and self._config.flip and rng.random() < 0.5
        if self._latents:
            pixels = self._latents.draw(index, flipped, rng)
        else:
            pixels = self._pixels.get(index, lambda: self._read(index))[
                ..., :: -1 if flipped else 1
            ]
        row = {
            "images": pixels,
            "labels": label,
            "timesteps": self._objective.draw_timestep(rng),
            "noise": rng.standard_normal(pixels.shape, np.float32),
        }
        if training and self._features:
            row["features"] = self._features.read(index, flipped)
        if training and self._draw_kept:
            row["kept_tokens"] = self._draw_kept(rng)
        return row
