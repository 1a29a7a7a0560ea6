"""The text-to-image recipe."""

import logging
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from steadytrain import FrozenBase, InputError, Losses, Recipe
from steadytrain.data import (
    Batch,
    CaptionedImages,
    Dataset,
    Inspection,
    Problem,
    Problems,
    SplitName,
    corpus_paths,
    inspect_images,
    read_captioned,
    to_picture,
)
from steadytrain.diffusion import DiffusionConfig
from steadytrain_recipes.images import save_grid
from steadytrain_recipes.text_to_image import buckets, exporting, sampling
from steadytrain_recipes.text_to_image.config import TextToImageConfig
from steadytrain_recipes.text_to_image.dataset import EMBEDDING, CaptionedDataset
from steadytrain_recipes.text_to_image.encoding import Encoders
from steadytrain_recipes.text_to_image.families import FAMILIES
from steadytrain_recipes.text_to_image.family import Conditioning
from steadytrain_recipes.text_to_image.noise_levels import TIMESTEPS, NoiseLevels
from steadytrain_recipes.text_to_image.pipeline import KEY, PipelineFiles
from steadytrain_recipes.text_to_image.transformer import DTYPES, build_transformer

log = logging.getLogger(__name__)

_DRAWS_WITHOUT_HOLDING_OUT, _DEFAULT_PROMPTS = 32, 2
_FLOW = DiffusionConfig(objective="flow").build()


class TextToImage(Recipe[TextToImageConfig]):
    config_type = TextToImageConfig
    export_formats = ("diffusers", "comfyui")

    @cached_property
    def files(self) -> PipelineFiles:
        if (name := self.config.model.pretrained) is None:
            raise InputError(f"Set {KEY} to the hub name or folder of a diffusers pipeline.")
        if "pipeline" in self.assets and Path(name).is_absolute() and not Path(name).exists():
            raise InputError(f"There is no folder {name}. If it has moved, set {KEY}=DIR.")
        return PipelineFiles(name, self.config.model.family)

    @cached_property
    def encoders(self) -> Encoders:
        return Encoders(self.files, self.config)

    def frozen_base(self) -> FrozenBase | None:
        return self._base if self.config.model.lora_rank else None

    def dataset(self, split: SplitName) -> Dataset | None:
        data, images = self.config.data, self._read(split)
        is_stand_in = images is None
        if images is not None:
            rows = list(range(len(images.ids)))
            rows = np.repeat(rows, images.repeats).tolist() if split == "train" else rows
            self._long_captions(images, problems := Problems())
            problems.refuse_or_warn()
        elif split == "valid" and not data.valid_share and (images := self._read("train")):
            log.info("Nothing is held out, so valid/loss is of training images, on fixed noise.")
            by_name = sorted(range(len(images.ids)), key=images.ids.__getitem__)
            draws = range(_DRAWS_WITHOUT_HOLDING_OUT)
            rows = [by_name[draw * len(by_name) // len(draws)] for draw in draws]
        else:
            return None
        sizes = self._buckets(images)
        if split == "train":
            counts = buckets.count_buckets(sizes).items()
            log.info("Buckets: %s", ", ".join(f"{size} ({count:,})" for size, count in counts))
        self._note_new_run(images)
        side = self.encoders.token_side
        shift = self.assets.get("shift") or self.files.load("scheduler").config
        sampling.image_size(self.config, side)  # so that it fails before training, if ever
        levels = NoiseLevels(self.config.diffusion, shift, side)
        if split == "train":
            drawn = levels.describe(statistics.mode(sizes))
            log.info("Noise levels: %s with %s.", self.config.diffusion.timesteps, drawn)
        prompts = self._sources(self._prompts if self.config.sampling.previews else [])
        dataset = CaptionedDataset(
            images, rows, sizes, self.encoders, levels, data, prompts, split == "train"
        )
        dataset.is_trained_on = is_stand_in
        return dataset

    def inspect(self, split: SplitName) -> Inspection | None:
        problems = Problems(self.config.data.skip_bad_samples)
        if (images := self._read(split, problems)) is None:
            return None
        sizes = self._buckets(images)
        self._long_captions(images, problems)
        buckets.note_changes(images, sizes, problems)
        if split == "train" and (samples := sum(images.repeats)) != len(images.ids):
            problems.notes.append(f"With repeats, an epoch has {samples:,} samples.")
        inspection = inspect_images(images, problems, split)
        inspection.classes, inspection.buckets = None, buckets.count_buckets(sizes)
        return inspection

    def build_model(self) -> nn.Module:
        files = self.files
        encoders = {"VAE": files.fingerprint("vae"), "text encoder": files.text_fingerprint}
        for part, found in encoders.items():
            if self.assets.setdefault("encoders", encoders)[part] != found:
                raise InputError(
                    f"The {part} of {files.name} is not the one that this run was trained with. "
                    f"Restore it, fix {KEY}, or start a new run."
                )
        is_fp16 = self.config.trainer.precision == "fp16"
        half = self.assets.setdefault("base_dtype", "fp16" if is_fp16 else "bf16")
        model = build_transformer(files, self.config.model, half)
        self.encoders.share_device_with(model)
        return model

    def losses(self, model: nn.Module, batch: Batch) -> Losses:
        sigmas = batch["sigmas"]
        noised, target = _FLOW.noised_and_target(
            batch["latents"], batch["noise"], sigmas * TIMESTEPS
        )
        embeddings = {
            name.removeprefix(EMBEDDING): tensor.float()
            for name, tensor in batch.tensors.items()
            if name.startswith(EMBEDDING)
        }
        guidance = torch.full_like(sigmas, self.config.diffusion.embedded_guidance)
        given = Conditioning(sigmas, embeddings, batch["lengths"].tolist(), guidance)
        velocity = self.files.family.velocity(model, noised, given)
        return Losses((velocity.float() - target).square().flatten(1).mean(1))

    def preview(self, model: nn.Module, stem: Path) -> Path | None:
        if not self.config.sampling.previews:
            return None
        drawn = list(sampling.draw(self.files, self.encoders, model, self._prompts, self.config))
        if not all(pixels.isfinite().all() for _, pixels in drawn):
            log.warning("The samples of %s have NaN pixels, which are shown as grey.", stem.name)
        images, rows = [pixels.nan_to_num() for _, pixels in drawn], self.config.sampling.per_prompt
        titles = [" ".join(prompt.split()) or "(no prompt)" for prompt, _ in drawn[::rows]]
        return save_grid(images, rows, stem, cell=128, titles=titles)

    def try_preview(self, model: nn.Module, stem: Path) -> None:
        if (config := self.config).sampling.previews:
            brief = config.sampling.model_copy(update={"steps": 2, "per_prompt": 1})
            config = config.model_copy(update={"sampling": brief})
            list(sampling.draw(self.files, self.encoders, model, self._prompts[:1], config))

    def generate(
        self, model: nn.Module, prompts: Sequence[str]
    ) -> Iterator[tuple[str, Image.Image]]:
        if not (prompts := prompts or self._prompts):
            raise InputError("An export holds no training caption to draw. Give --prompt.")
        for prompt in prompts:
            if fault := self.encoders.too_long(prompt):
                log.warning("The prompt '%s...' has %s", prompt[:40], fault)
        self.encoders.prepare_text(self._sources(prompts), next(model.parameters()).device)
        for prompt, pixels in sampling.draw(self.files, self.encoders, model, prompts, self.config):
            if not pixels.isfinite().all():
                raise InputError(
                    "The model's output is not finite. Add stability=default or "
                    "trainer.precision=bf16, or use an earlier checkpoint."
                )
            yield prompt, to_picture(pixels)

    def prepare_export(self, config: dict[str, Any], assets: dict[str, Any]) -> None:
        assets["prompts"], config["data"]["default_caption"] = [], None

    def export_as(self, file_format: str, tensors: Mapping[str, Tensor], out: Path) -> None:
        config, dtype = self.config.model, DTYPES[self.config.trainer.precision]
        if config.lora_rank:  # it needs none of the pipeline's files
            family = config.family or FAMILIES[self.assets["pipeline"]]()
            file = exporting.write_lora(tensors, file_format, config, family, dtype, out)
            return exporting.compare_lora(file, self.assets["pipeline"], tensors, config, dtype)
        if file_format == "comfyui":
            raise InputError("--format comfyui is for LoRA runs. Use --format diffusers.")
        transformer = self.files.load_model("transformer", dtype)
        transformer.load_state_dict(tensors)
        exporting.refuse_overflow(transformer.state_dict())
        transformer.save_pretrained(out / "transformer")
        kind = type(transformer.to_empty(device="meta"))  # the two are not in memory together
        return exporting.compare_transformer(kind, out / "transformer", tensors, dtype)

    def next_command(self, run: str) -> list[str]:
        return ["sample", run, "--prompt", next(iter(self._prompts), "TEXT"), "--out", "samples"]

    @cached_property
    def _base(self) -> FrozenBase:
        return FrozenBase(self.files.name, self.files.fingerprint("transformer"))

    @property
    def _prompts(self) -> list[str]:
        return self.config.sampling.prompts or self.assets.get("prompts", [])

    def _read(self, split: SplitName, problems: Problems | None = None) -> CaptionedImages | None:
        data = self.config.data
        if not (data.train or data.root):
            raise InputError(
                f"Set data.train to a folder of images with captions, and {KEY} to a pipeline."
            )
        if split == "train" and not problems:
            return self._training_images
        paths, required = corpus_paths(data, split, Path())
        return read_captioned(paths, split, required, data, problems)

    @cached_property
    def _training_images(self) -> CaptionedImages | None:
        paths, required = corpus_paths(self.config.data, "train", Path())
        return read_captioned(paths, "train", required, self.config.data)

    def _buckets(self, images: CaptionedImages) -> list[buckets.Size]:
        return buckets.choose_buckets(images.sizes, self.config.data, self.encoders.token_side)

    def _note_new_run(self, images: CaptionedImages) -> None:
        captions = sorted(set(images.captions) - {""}) or [""]
        spread = captions[:: math.ceil(len(captions) / _DEFAULT_PROMPTS)]
        self.assets.setdefault("prompts", spread)
        if "pipeline" not in self.assets:
            self.assets |= {"pipeline": self.files.kind, "shift": self.files.family.shift}

    def _long_captions(self, images: CaptionedImages, problems: Problems) -> None:
        too_long = cache(self.encoders.too_long)
        for index, captions in enumerate(images.alternatives):
            if fault := next(filter(None, map(too_long, captions)), None):
                problems.add(
                    Problem(images.file(index), "long_caption", f"its caption has {fault}")
                )

    def _sources(self, prompts: Sequence[str]) -> dict[str, str]:
        return {prompt: f"the prompt '{prompt}'" for prompt in ("", *prompts)}
