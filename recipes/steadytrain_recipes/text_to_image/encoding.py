"""Latents and text embeddings: computed once, checked, and kept on disk."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from steadytrain import InputError
from steadytrain.data import CaptionedImages, MemoryCache, TensorCache, to_pixels
from steadytrain.diffusion import Autoencoder
from steadytrain.pretrained import quiet
from steadytrain_recipes.text_to_image.buckets import Size
from steadytrain_recipes.text_to_image.config import TextToImageConfig
from steadytrain_recipes.text_to_image.family import Embeddings
from steadytrain_recipes.text_to_image.pipeline import KEY, PipelineFiles
from steadytrain_recipes.text_to_image.transformer import DTYPES

_PREPROCESSING_VERSION = 1  # raise it when `to_pixels` or a family gives other results
_IMAGES_READ_AHEAD = 8
_CPU = torch.device("cpu")


class View(NamedTuple):
    """An image as the autoencoder gets it."""

    images: CaptionedImages
    number: int
    size: Size
    is_flipped: bool


class Encoders:
    """Each input is encoded alone, so that its result never depends on what else was missing."""

    def __init__(self, files: PipelineFiles, config: TextToImageConfig) -> None:
        self._files, self._config = files, config
        self._disk = TensorCache("text_to_image", config.data.disk_cache_gb)
        self._memory = MemoryCache(config.data.cache_mb)
        self._faults: dict[str, str] = {}
        self._transformer: Callable[[], nn.Module | None] = lambda: None

    @cached_property
    def vae(self) -> Autoencoder:
        return Autoencoder(str(self._files.folder("vae")), KEY)

    @property
    def token_side(self) -> int:
        """In pixels. An image's sides must be multiples of it."""
        return self.vae.reduction * self._files.family.patch_size

    def too_long(self, prompt: str) -> str | None:
        """If it would be cut, the end of a sentence that says so."""
        with quiet():
            tokens = self._files.family.count_tokens(self._tokenizers, prompt)
        if tokens <= (limit := self._config.text_encoder.max_tokens):
            return None
        return f"{tokens:,} tokens, and only the first {limit} are read. Shorten it."

    def share_device_with(self, transformer: nn.Module) -> None:
        """It will leave the device while the text encoders are there."""
        self._transformer = weakref.ref(transformer)

    def prepare_latents(self, views: Sequence[View], device: torch.device) -> list[str]:
        """Returns each one's key for `latent`."""
        vae = self.vae
        start = f"{_PREPROCESSING_VERSION} {vae.fingerprint}"
        keys = [f"{start} {v.size} {v.is_flipped} {v.images.stamp(v.number)}" for v in views]
        by_key, missing = dict(zip(keys, views, strict=True)), self._disk.lacks(keys)
        places = {key: n for n, key in enumerate(missing)}

        def read(key: str) -> np.ndarray:
            images, number, size, is_flipped = by_key[key]
            pixels = to_pixels(images.picture(number), size, vae.channels)
            return pixels[..., :: -1 if is_flipped else 1].copy()

        def compute(key: str) -> dict[str, Tensor] | None:
            ahead = missing[places[key] : places[key] + _IMAGES_READ_AHEAD]
            for other in reading.keys() - set(ahead):  # done, here or by another rank
                del reading[other]
            reading.update(
                {other: pool.submit(read, other) for other in ahead if other not in reading}
            )
            try:
                pixels = torch.from_numpy(reading[key].result())
            except InputError as error:  # training leaves it out, and names it
                self._faults[key] = str(error)
                return None
            file, fix = by_key[key].images.file(by_key[key].number), "Remove the file"
            moments = {"moments": vae.encode(pixels[None], device)[0]}
            return self._if_finite(key, moments, f"The VAE gives NaN or infinity for {file}.", fix)

        reading: dict[str, Any] = {}
        with ThreadPoolExecutor(_IMAGES_READ_AHEAD) as pool, vae.staying():
            self._disk.fill(missing, compute, "latents")
        return keys

    def prepare_text(self, sources: Mapping[str, str], device: torch.device) -> None:
        """`sources` says for each prompt where it comes from, such as "the caption of a.png"."""
        prompts = {self._text_key(prompt): prompt for prompt in sources}
        if not (missing := self._disk.lacks(list(prompts))):
            return
        family, config = self._files.family, self._config.text_encoder

        def compute(key: str) -> dict[str, Tensor] | None:
            with quiet():  # it would warn of each long caption
                found = family.encode_prompt(pipeline, prompts[key], config.max_tokens)
            fault = f"The text encoder gives NaN or infinity for {sources[prompts[key]]}."
            return self._if_finite(key, found, fault, "Try text_encoder.dtype=fp32")

        with self._text_pipeline(_CPU if config.on_cpu else device) as pipeline:
            self._disk.fill(missing, compute, "text embeddings")

    def latent(self, key: str, rng: np.random.Generator) -> np.ndarray:
        """A draw from the posterior, normalised as the pipeline does it."""
        mean, deviation = self._entry(key)["moments"].numpy()
        scale, shift = np.array([self.vae.scale, self.vae.shift], np.float32)[..., None, None]
        return (mean + deviation * rng.standard_normal(mean.shape, np.float32) - shift) * scale

    def text(self, prompt: str) -> Embeddings:
        return self._entry(self._text_key(prompt))

    @cached_property
    def _tokenizers(self) -> Any:
        files = self._files
        return files.assemble({name: files.load(name) for name in files.tokenizers})

    def _entry(self, key: str) -> dict[str, Tensor]:
        if key in self._faults:
            raise InputError(self._faults[key])
        return self._memory.get(key, lambda: self._disk[key])

    def _text_key(self, prompt: str) -> str:
        config, files = self._config.text_encoder, self._files
        family = [type(files.family).__module__, type(files.family).__name__, files.family]
        settings = [_PREPROCESSING_VERSION, *family, config.max_tokens, config.dtype]
        return f"{settings} {files.text_fingerprint} {prompt}"

    def _if_finite(self, key: str, entry: Embeddings, fault: str, fix: str) -> Embeddings | None:
        if all(tensor.isfinite().all() for tensor in entry.values()):
            return entry
        if not self._config.data.skip_bad_samples:
            raise InputError(f"{fault} {fix}, or set data.skip_bad_samples=true.")
        self._faults[key] = fault
        return None

    @contextmanager
    def _text_pipeline(self, device: torch.device) -> Iterator[Any]:
        """The encoders are loaded for this block alone."""
        files, dtype = self._files, DTYPES.get(self._config.text_encoder.dtype, "auto")
        transformer = self._transformer() if device != _CPU else None
        if transformer:
            transformer.cpu()
        models = {name: files.load_model(name, dtype).to(device) for name in files.text_models}
        try:
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
                yield files.assemble(models | {name: files.load(name) for name in files.tokenizers})
        finally:
            for model in models.values():
                model.to_empty(device="meta")  # now, and not when the pipeline is collected
            if transformer:
                transformer.to(device)
