"""The DiT recipe."""

import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property, partial
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from steadytrain import InputError, Losses, Recipe, Signature
from steadytrain.data import (
    Batch,
    Dataset,
    ImageCorpus,
    Inspection,
    Problem,
    Problems,
    SplitName,
    corpus_paths,
    inspect_images,
    read_images,
    to_picture,
)
from steadytrain.diffusion import Autoencoder, Objective, sample
from steadytrain.errors import suggest
from steadytrain_recipes.dit import plan
from steadytrain_recipes.dit.config import DitConfig
from steadytrain_recipes.dit.dataset import ImageDataset, ImageFormat
from steadytrain_recipes.dit.dino import Dino
from steadytrain_recipes.dit.frechet import FEWEST_IMAGES, Judges
from steadytrain_recipes.dit.latents import Latents
from steadytrain_recipes.dit.model import coarse_patch
from steadytrain_recipes.dit.repa import TeacherFeatures, build_projector
from steadytrain_recipes.dit.routing import Route
from steadytrain_recipes.dit.survey import survey
from steadytrain_recipes.dit.vae import LatentFormat
from steadytrain_recipes.images import LatentEncoder, save_grid

log = logging.getLogger(__name__)

EMBEDDED = Path(__file__).parent / "handwritten_digits"
_GRID_CLASSES, _GRID_ROWS, _GRID_CELL = 10, 4, 64


class Dit(Recipe[DitConfig]):
    config_type = DitConfig
    _inherited_size = 0

    @cached_property
    def images(self) -> ImageFormat:
        return ImageFormat(**self.assets["images"])

    @cached_property
    def objective(self) -> Objective:
        return self.config.diffusion.build()

    @cached_property
    def latent(self) -> LatentFormat | None:
        return LatentFormat(**self.assets["latent"]) if "latent" in self.assets else None

    @cached_property
    def vae(self) -> Autoencoder | None:
        """The VAE is recognised by a stored fingerprint, so its folder may move."""
        name, is_new = self.config.vae.pretrained, "images" not in self.assets
        if self.loaded_from and (self.loaded_from / "vae").is_dir() and self.latent:
            name = str(self.loaded_from / "vae")
        elif self.loaded_from and name and Path(name).is_absolute() and not Path(name).is_dir():
            raise InputError(
                f"There is no folder {name}. Say where the VAE is: with --vae DIR to sample, "
                "and otherwise with vae.pretrained=DIR."
            )
        vae = Autoencoder(name, "vae.pretrained") if name else None
        if is_new and vae:
            self.assets["latent"] = asdict(LatentFormat.of(vae, self.config.vae))
        if (vae and vae.fingerprint) != (self.latent and self.latent.fingerprint):
            trained = "with another VAE" if self.latent else "on pixels"
            raise InputError(f"This model was trained {trained}. Fix vae.pretrained.")
        return vae

    @cached_property
    def _frechet(self) -> Judges | None:
        try:
            return Judges(self.config.frechet)
        except InputError as error:
            if self.config.frechet.at_validation and not self.loaded_from:
                raise
            log.warning("There is no Frechet distance. %s Or set frechet.samples=0.", error)
            return None

    @property
    def shape(self) -> tuple[int, int, int]:
        """The channels, height and width of the model's input: pixels or latents."""
        size, latent = self.images.size, self.latent
        if latent is None:
            return self.images.channels, size, size
        return len(latent.scale), size // latent.reduction, size // latent.reduction

    @property
    def _patch_size(self) -> int | None:
        return self.config.model.patch_size or self.assets.get("patch_size")

    @property
    def _grid(self) -> int:
        """The tokens along a side."""
        return self.shape[1] // (self._patch_size or coarse_patch(self.shape[1]))

    def inherit_from_run(self, config: Mapping[str, Any], assets: Mapping[str, Any]) -> None:
        self._inherited_size = assets.get("images", {}).get("size", 0)

    def dataset(self, split: SplitName) -> Dataset | None:
        """`ImageDataset` draws each sample's noise and timestep, and puts them in the batch."""
        if (corpus := self._read(split)) is None:
            return None
        self._choose_format(corpus)
        is_train = split == "train"
        if is_train and (fault := self._choose_settings(corpus)):
            log.warning("%s", fault)
        if self.config.frechet.at_validation and self.config.frechet.samples:
            _ = self._frechet  # load its model now, so that a failure comes before training
        data, latents = self.config.data, None
        if self.vae and self.latent:
            scale, shift = self.latent.scale, self.latent.shift
            encoder = LatentEncoder(self.vae, scale, shift, data.skip_bad_samples)
            shape = self.images.size, self.vae.channels
            latents = Latents(corpus, encoder, shape, flips=data.flip and is_train)
        features = draw_kept = None
        if is_train and not self.loaded_from:
            features = self._teacher_features(corpus)
            if (routing := self.config.routing).share:
                draw_kept = partial(routing.draw_kept, self._grid**2)
        return ImageDataset(
            corpus, self.images, self.objective, data, latents, is_train, features, draw_kept
        )

    def inspect(self, split: SplitName) -> Inspection | None:
        problems = Problems(self.config.data.skip_bad_samples)
        corpus = self._read(split, problems)
        if corpus and corpus.ids and split == "train":
            with suppress(InputError):  # `dataset` raises it again, once the files are listed
                self._choose_format(corpus)
                if fault := self._choose_settings(corpus):
                    problems.add(Problem("", "large_patch", fault))
        return inspect_images(corpus, problems, split) if corpus else None

    def build_model(self) -> nn.Module:
        config, (channels, size, _) = self.config, self.shape
        model = config.model.model_copy(update={"patch_size": self._patch_size})
        return model.build(size, channels, len(self.images.classes), config.stability)

    def build_helpers(self) -> dict[str, nn.Module]:
        if not self.config.repa.teacher:
            return {}
        return {"projector": build_projector(self.config.model.width, self.assets["teacher_width"])}

    def row_labels(self) -> dict[str, list[str]]:
        return {"label.weight": [*self.images.classes, ""]}

    def losses(self, model: nn.Module, batch: Batch) -> Losses:
        timesteps = batch["timesteps"]
        noised, target = self.objective.noised_and_target(
            batch["images"], batch["noise"], timesteps
        )
        config, inputs = self.config, [noised, timesteps, batch["labels"]]
        options: dict[str, Any] = {}
        if "kept_tokens" in batch.tensors:
            skipped = config.routing.skipped_blocks(config.model.depth)
            options["route"] = Route(skipped, batch["kept_tokens"])
        if model.training and (config.repa.teacher or config.layer_sync.weight):
            prediction, hidden = model(*inputs, **options, return_hidden=True)
        else:  # validation leaves the methods out, so that its loss compares between runs
            prediction, hidden = model(*inputs, **options), None
        errors = self.objective.errors(prediction, target, timesteps)
        loss = config.edges.loss(errors) if model.training else errors.square().flatten(1).mean(1)

        metrics = {}
        if hidden and "features" in batch.tensors:
            projector = model.get_submodule("helpers.projector")
            metrics["repa"] = config.repa.distance(projector, hidden, batch["features"])
            loss = loss + config.repa.weight * metrics["repa"]
        if hidden and config.layer_sync.weight:
            metrics["layer_sync"] = config.layer_sync.distance(hidden)
            loss = loss + config.layer_sync.weight * metrics["layer_sync"]
        return Losses(loss, metrics=metrics)

    def score_model(
        self, model: nn.Module, dataset: Dataset, indices: np.ndarray
    ) -> dict[str, float]:
        """Compare the split's images with as many generated images."""
        config = self.config.frechet
        is_wanted = config.samples and (self.loaded_from or config.at_validation)
        if is_wanted and (count := min(config.samples, len(indices))) < FEWEST_IMAGES:
            log.warning(
                "There is no Frechet distance: it needs %d images, and this split and "
                "frechet.samples allow %d.",
                *(FEWEST_IMAGES, count),
            )
            return {}
        if not (is_wanted and isinstance(dataset, ImageDataset) and self._frechet):
            return {}
        counts = Counter[int]()

        def real() -> Iterator[Tensor]:
            for index in np.random.default_rng(0).permutation(indices)[: config.samples].tolist():
                with suppress(InputError):  # the loss has named it as unreadable
                    pixels, label = dataset.labelled(index)
                    counts[label] += 1
                    yield torch.from_numpy(pixels)

        def generated() -> Iterator[Tensor]:
            wanted = [(label, n) for label in sorted(counts) for n in range(counts[label])]
            yield from (pixels for _, _, pixels in self._generate(model, wanted))

        scores = self._frechet.compare(real(), generated(), next(model.parameters()).device)
        return scores and scores | {"frechet_samples": counts.total()}

    def preview(self, model: nn.Module, stem: Path) -> Path:
        """A grid with a column for each of the first classes."""
        cells = product(range(min(len(self.images.classes), _GRID_CLASSES)), range(_GRID_ROWS))
        images = [pixels for _, _, pixels in self._generate(model, cells)]
        return save_grid(images, _GRID_ROWS, stem, _GRID_CELL)

    def sample(
        self, model: nn.Module, per_class: int, classes: Sequence[str] = ()
    ) -> Iterator[tuple[str, Image.Image]]:
        known = self.images.classes
        if self.config.sampling.guidance != 1 and not self.config.data.label_dropout:
            raise InputError(
                "This run had data.label_dropout=0, so it cannot guide. Use --guidance 1."
            )
        for name in set(classes) - set(known):
            raise InputError(f"The model has no class '{name}'. {suggest(name, known)}")
        labels = [known.index(name) for name in classes] or range(len(known))
        for label, _, pixels in self._generate(
            model, ((c, n) for c in labels for n in range(per_class))
        ):
            if not pixels.isfinite().all():
                raise InputError(
                    "The model's output is not finite. Use an earlier checkpoint or less guidance."
                )
            yield known[label], to_picture(pixels)

    def signature(self) -> Signature:
        rng = torch.Generator().manual_seed(0)
        examples = [
            {
                "noised": torch.randn(count, *self.shape, generator=rng),
                "timesteps": torch.linspace(999, 100, count).round(),
                "labels": torch.randint(self.images.no_label + 1, (count,), generator=rng),
            }
            for count in (2, 1, 5)
        ]
        return Signature(examples, {name: {0: "batch"} for name in examples[0]}, ["prediction"])

    def prepare_export(self, config: dict[str, Any], assets: dict[str, Any]) -> None:
        if Path(config["vae"]["pretrained"] or "").is_absolute():  # the export holds a copy
            config["vae"]["pretrained"] = "/vae"

    def export_files(self, out: Path) -> None:
        classes = json.dumps(self.images.classes, ensure_ascii=False)
        (out / "classes.json").write_text(classes + "\n", encoding="utf-8")
        if self.vae:
            self.vae.module.save_pretrained(out / "vae")

    def _choose_format(self, corpus: ImageCorpus) -> None:
        """Choose the image size, the channels and the classes, from a new run's training data."""
        if "images" in self.assets:
            return
        config, seen, vae = self.config, survey(corpus), self.vae
        reduction = vae.reduction if vae else 1
        whole = plan.Inputs(len(corpus.ids), 1, 3, seen.side // reduction or 1, bool(vae))
        largest = max(plan.largest_side(config, whole), self._inherited_size // reduction)
        self.assets["images"] = asdict(ImageFormat.of(corpus, seen, largest, config.data, vae))
        size, colour = self.images.size, "grey" if self.images.channels == 1 else "RGB"
        log.info("Images: %d x %d, %s, %d classes", size, size, colour, len(self.images.classes))
        if not (config.model.patch_size or config.is_open("model.patch_size")):
            channels, side, _ = self.shape
            self.assets["patch_size"] = config.model.fitting_patch(side, channels)

    def _choose_settings(self, corpus: ImageCorpus) -> str | None:
        """Returns what is wrong with the patch that the user has set, if anything."""
        (channels, side, _), classes = self.shape, len(self.images.classes)
        inputs = plan.Inputs(len(corpus.ids), classes, channels, side, bool(self.latent))
        plan.choose(self.config, inputs, corpus)
        return self._patch_fault()

    def _teacher_features(self, corpus: ImageCorpus) -> TeacherFeatures | None:
        if not (name := self.config.repa.teacher):
            return None
        teacher = Dino(name, "repa.teacher", "transformers")
        self.assets["teacher_width"] = teacher.width
        return TeacherFeatures(corpus, teacher, self.images.size, self._grid)

    def _patch_fault(self) -> str | None:
        model, (channels, size, _) = self.config.model, self.shape
        patch = self._patch_size or coarse_patch(size)
        outputs_noise = self.config.diffusion.objective != "clean" and not model.stem_channels
        if not (model.is_ours and outputs_noise) or (values := channels * patch**2) <= model.width:
            return None
        return (
            f"A patch of {patch} x {patch} has {values} values, and model.width is {model.width}, "
            "so the model cannot learn to remove all of their noise. In a new run, set "
            f"model.patch_size={model.fitting_patch(size, channels)}, or use a wider model."
        )

    def _read(self, split: SplitName, problems: Problems | None = None) -> ImageCorpus | None:
        paths, required = corpus_paths(self.config.data, split, EMBEDDED)
        classes = self.assets.get("images", {}).get("classes", ())
        return read_images(paths, split, required, self.config.data, problems, classes)

    def _generate(
        self, model: nn.Module, images: Iterable[tuple[int, int]]
    ) -> Iterator[tuple[int, int, Tensor]]:
        """Each image's noise depends on the seed, its class and its number alone."""
        wanted = iter(images)
        size = max(self.config.data.batch_size // self.config.trainer.accumulate, 1)
        while part := list(islice(wanted, size)):
            for (label, number), pixels in zip(part, self._denoise(model, part), strict=True):
                yield label, number, pixels

    def _denoise(self, model: nn.Module, wanted: list[tuple[int, int]]) -> Tensor:
        device = next(model.parameters()).device
        shape, sampling = self.shape, self.config.sampling
        rngs = [np.random.default_rng([self.config.seed, *image]) for image in wanted]
        labels = torch.tensor([label for label, _ in wanted], device=device)
        no_labels = torch.full_like(labels, self.images.no_label)

        def predict(noised: Tensor, timesteps: Tensor, conditioned: bool) -> Tensor:
            return model(noised, timesteps, labels if conditioned else no_labels)

        def noise() -> Tensor:
            drawn = np.array([rng.standard_normal(shape, np.float32) for rng in rngs])
            return torch.from_numpy(drawn).to(device)

        if not (self.vae and self.latent):
            return sample(predict, noise(), self.objective, sampling, 1.0, noise)
        scale, shift = (tensor.to(device) for tensor in self.latent.per_channel())
        latents = sample(predict, noise(), self.objective, sampling, None, noise)
        return self.vae.decode(latents / scale + shift)
