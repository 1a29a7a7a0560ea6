"""Cached latents and embeddings as batches that carry their noise and noise levels."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from steadytrain.data import Batch, CaptionedImages, Contents, Dataset, collate, image_contents
from steadytrain_recipes.images import Crop
from steadytrain_recipes.text_to_image.buckets import Size
from steadytrain_recipes.text_to_image.config import CaptionedDataConfig
from steadytrain_recipes.text_to_image.encoding import Encoders
from steadytrain_recipes.text_to_image.noise_levels import NoiseLevels

EMBEDDING = "embeddings/"
"""The start of the names of a batch's text embeddings."""


class CaptionedDataset(Dataset):
    def __init__(
        self,
        images: CaptionedImages,
        rows: Sequence[int],
        buckets: Sequence[Size],
        encoders: Encoders,
        levels: NoiseLevels,
        config: CaptionedDataConfig,
        other_prompts: Mapping[str, str],
        is_train: bool,
    ) -> None:
        """`rows` has an image's number for each sample. A repeat gets other random draws.

        `other_prompts` are encoded along with the captions, while the encoders are loaded.
        """
        self._images, self._rows, self._encoders, self._config = images, rows, encoders, config
        self._levels, self._other_prompts = levels, other_prompts
        self._flips = (False, True) if is_train and config.flip else (False,)
        self._bucket_of, self._suffixes = buckets, list(_repeat_suffixes(rows))
        self.batch_size = config.batch_size
        self.bucket_keys = [buckets[row] for row in rows]
        self.corpus_numbers = [images.corpus_numbers[row] for row in rows]
        if len(set(rows)) < len(rows):  # so that an image is held out with all its repeats
            self.groups = [images.ids[row] for row in rows]

    def __len__(self) -> int:
        return len(self._rows)

    def sample_keys(self) -> Iterator[tuple[str, str]]:
        for row, suffix in zip(self._rows, self._suffixes, strict=True):
            yield self._images.paths[row] + suffix, self._images.captions[row]

    def sample_file(self, index: int) -> str:
        return self._images.paths[self._rows[index]]

    def contents(self) -> Contents | None:
        return None if self.is_trained_on else image_contents(self._images, self._rows)

    def prepare(self, device: torch.device) -> None:
        images, rows = self._images, list(dict.fromkeys(self._rows))
        crops = [Crop(images, row, self._bucket_of[row], f) for row in rows for f in self._flips]
        keys = self._encoders.prepare_latents(crops, device)
        self._keys = dict(zip(crops, keys, strict=True))
        captions = {
            caption: f"the caption of {images.file(row)}"
            for row in rows
            for caption in images.alternatives[row]
        }
        self._encoders.prepare_text({**self._other_prompts, **captions}, device)

    def batch(
        self, indices: Sequence[int], rngs: Sequence[np.random.Generator], training: bool
    ) -> Batch:
        rows, images = [self._rows[index] for index in indices], self._images
        drawn, texts = [], []
        for row, rng in zip(rows, rngs, strict=True):
            is_dropped = training and rng.random() < self._config.caption_dropout
            is_flipped = training and True in self._flips and rng.random() < 0.5
            caption, *others = choices = images.alternatives[row]
            caption = choices[rng.integers(len(choices))] if others else caption
            texts.append(self._encoders.text("" if is_dropped else caption))
            crop = Crop(images, row, self._bucket_of[row], is_flipped)
            latent = self._encoders.latent(crop, self._keys[crop], rng)
            drawn.append(
                {
                    "latents": latent,
                    "noise": rng.standard_normal(latent.shape, np.float32),
                    "sigmas": self._levels.draw(rng, self._bucket_of[row]),
                    "lengths": len(texts[-1]["text"]),
                }
            )
        embeddings = {
            EMBEDDING + name: pad_sequence([text[name] for text in texts], batch_first=True)
            for name in texts[0]
        }
        return Batch(
            [images.ids[self._rows[index]] + self._suffixes[index] for index in indices],
            collate(drawn) | embeddings,
            files=[images.file(row) for row in rows],
            on_host=["lengths"],
        )


def _repeat_suffixes(rows: Sequence[int]) -> Iterator[str]:
    seen = Counter[int]()
    for row in rows:
        seen[row] += 1
        yield f"#{seen[row]}" if seen[row] > 1 else ""
