"""Latents and text embeddings: computed once, checked, and kept on disk."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from steadytrain import InputError
from steadytrain.data import MemoryCache, TensorCache
from steadytrain.diffusion import Autoencoder
from steadytrain.pretrained import quiet
from steadytrain_recipes.images import Crop, LatentEncoder
from steadytrain_recipes.text_to_image.config import TextToImageConfig
from steadytrain_recipes.text_to_image.family import Embeddings
from steadytrain_recipes.text_to_image.pipeline import KEY, PipelineFiles
from steadytrain_recipes.text_to_image.transformer import DTYPES

_TEXT_VERSION = 1  # raise it when a family's `encode_prompt` gives other results
_IMAGES_READ_AHEAD = 8
_CPU = torch.device("cpu")


class Encoders:
    """Each input is encoded alone, so that its result never depends on what else was missing."""

    def __init__(self, files: PipelineFiles, config: TextToImageConfig) -> None:
        self._files, self._config = files, config
        self._disk = TensorCache("text_to_image", config.data.disk_cache_gb)
        self._memory = MemoryCache(config.data.cache_mb)
        self._faults: dict[str, str] = {}
        self._bad_crops: set[str] = set()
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

    def prepare_latents(self, crops: Sequence[Crop], device: torch.device) -> list[str]:
        """Returns each crop's key for `latent`."""
        start = " ".join(map(str, self._latents.cache_key))
        keys = [f"{start} {c.size} {c.is_flipped} {c.corpus.stamp(c.number)}" for c in crops]
        by_key, missing = dict(zip(keys, crops, strict=True)), self._disk.lacks(keys)
        places = {key: n for n, key in enumerate(missing)}

        def compute(key: str) -> dict[str, Tensor] | None:
            upcoming = missing[places[key] : places[key] + _IMAGES_READ_AHEAD]
            moments = encode([by_key[key]], [by_key[other] for other in upcoming])[0]
            if np.isfinite(moments).all():
                return {"moments": torch.from_numpy(moments)}
            self._bad_crops.add(key)
            return None

        with self._latents.running(device) as encode:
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
            if all(tensor.isfinite().all() for tensor in found.values()):
                return found
            if not self._config.data.skip_bad_samples:
                advice = "Try text_encoder.dtype=fp32, or set data.skip_bad_samples=true."
                raise InputError(f"{fault} {advice}")
            self._faults[key] = fault
            return None

        with self._text_pipeline(_CPU if config.on_cpu else device) as pipeline:
            self._disk.fill(missing, compute, "text embeddings")

    def latent(self, crop: Crop, key: str, rng: np.random.Generator) -> np.ndarray:
        """A draw from the posterior, normalised as the pipeline does it."""
        moments = None if key in self._bad_crops else self._entry(key)["moments"].numpy()
        return self._latents.draw(crop, moments, rng)

    def text(self, prompt: str) -> Embeddings:
        return self._entry(self._text_key(prompt))

    @cached_property
    def _latents(self) -> LatentEncoder:
        vae = self.vae
        return LatentEncoder(vae, vae.scale, vae.shift, self._config.data.skip_bad_samples)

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
        settings = [_TEXT_VERSION, *family, config.max_tokens, config.dtype]
        return f"{settings} {files.text_fingerprint} {prompt}"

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
