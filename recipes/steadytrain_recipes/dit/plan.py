"""Choose the keys that are `auto` from the images, the run's length and the machine.

The rules rest on two figures: the images in the corpus, and the images that the run will see.
"""

import logging
import math
from typing import Any, NamedTuple

from steadytrain.data import ImageCorpus
from steadytrain.optim import MuonConfig
from steadytrain_recipes.dit.config import DitConfig
from steadytrain_recipes.dit.model import DiTModelConfig, coarse_patch
from steadytrain_recipes.dit.survey import class_likeness, may_mirror, thumbnails

log = logging.getLogger(__name__)


class Size(NamedTuple):
    least_images: float
    least_seen: float
    grid: int
    """The most tokens along a side."""
    width: int
    depth: int
    heads: int
    mlp_ratio: int
    stem_channels: int
    stem_depth: int


# The largest that the corpus and the run both allow is taken.
SIZES = [
    Size(0, 0, 8, 96, 1, 2, 2, 32, 3),
    Size(0, 2e5, 8, 96, 3, 2, 2, 32, 3),
    Size(2e3, 6e5, 8, 128, 4, 2, 2, 48, 3),
    Size(5e3, 2e6, 8, 192, 6, 3, 3, 64, 4),
    Size(1e4, 6e6, 16, 256, 8, 4, 4, 64, 4),
    Size(3e4, 2e7, 16, 384, 12, 6, 4, 96, 4),
    Size(3e5, 1e8, 16, 768, 12, 12, 4, 192, 4),
]
_LARGEST_PATCH, _LARGEST_LATENT_PATCH = 8, 2
_STEPS_PER_IMAGE_IN_BATCH, _LEAST_BATCH = 25, 32
_LR = 8e-3
_GUIDANCE_TIMES_LIKENESS, _LIKENESS_OF_PHOTOS, _SEEN_IN_A_LONG_RUN = 0.15, 0.1, 5e5
_VALIDATIONS, _LEAST_STEPS_BETWEEN = 4, 350


class Inputs(NamedTuple):
    """What the model is given: pixels, or latents."""

    images: int
    classes: int
    channels: int
    side: int
    are_latents: bool


def largest_side(config: DitConfig, inputs: Inputs) -> int:
    """The side up to which this run can do the inputs justice."""
    if not config.is_open("model.patch_size"):
        return 32
    patch = _LARGEST_LATENT_PATCH if inputs.are_latents else _LARGEST_PATCH
    return patch * _size(config, inputs._replace(side=min(inputs.side, 16 * patch))).grid


def choose(config: DitConfig, inputs: Inputs, corpus: ImageCorpus) -> None:
    chosen: dict[str, Any] = {}
    if config.model.is_ours:
        keys = _model_keys(config, _size(config, inputs), inputs)
        chosen |= config.choose({f"model.{name}": value for name, value in keys.items()})
    config.check_blocks()
    seen = _images_seen(config, config.model, inputs)
    chosen |= config.choose({"data.batch_size": _batch_size(config, seen)})
    chosen |= _choose_diffusion(config, inputs)
    if config.is_open("data.flip") or config.is_open("sampling.guidance"):
        classes = thumbnails(corpus)
        flips = seen > inputs.images and may_mirror(classes)  # one sight gains nothing from it
        is_guided = inputs.classes > 1 and config.data.label_dropout
        guidance = _guidance(class_likeness(classes), seen) if is_guided else 1.0
        chosen |= config.choose({"data.flip": flips, "sampling.guidance": guidance})
    chosen |= _choose_schedule(config, seen / config.data.batch_size)
    if chosen:
        listed = " ".join(f"{key}={str(value).lower()}" for key, value in chosen.items())
        log.info("Chose for %s images: %s", f"{inputs.images:,}", listed)


def _size(config: DitConfig, inputs: Inputs) -> Size:
    def allows(size: Size) -> bool:
        model = config.model.model_copy(update=_model_keys(config, size, inputs))
        seen = _images_seen(config, model, inputs)
        return inputs.images >= size.least_images and seen >= size.least_seen

    return next(filter(allows, reversed(SIZES)))


def _model_keys(config: DitConfig, size: Size, inputs: Inputs) -> dict[str, Any]:
    """Those of this size that the user has left open, made to fit the others."""
    keys = {k: v for k, v in size._asdict().items() if k in DiTModelConfig.model_fields}
    patches = (p for p in range(2, inputs.side + 1, 2) if inputs.side % p == 0)
    keys["patch_size"] = next((p for p in patches if inputs.side <= p * size.grid), 1)
    keys["depth"] = max(size.depth, 3 if config.routing.share or config.layer_sync.weight else 1)
    given = {k: getattr(config.model, k) for k in keys if not config.is_open(f"model.{k}")}
    keys |= given
    if "stem_channels" not in given:  # so that a position has room for its values
        values = inputs.channels * config.model.patch_of_stem(keys["patch_size"] or 2) ** 2
        keys["stem_channels"] = max(size.stem_channels, min(math.ceil(values / 16) * 16, 128))
    if "width" not in given:
        keys["width"] = math.ceil(size.width / (4 * keys["heads"])) * 4 * keys["heads"]
    elif "heads" not in given:
        keys["heads"] = math.gcd(max(keys["width"] // 64, 2), keys["width"] // 4)
    return keys


def _choose_diffusion(config: DitConfig, inputs: Inputs) -> dict[str, Any]:
    chosen = config.choose({"diffusion.objective": "clean" if config.model.is_ours else "flow"})
    values: dict[str, Any] = {}
    # Noise averages out over the pixels of a large image, so it takes more to hide the same shapes.
    fineness = 1 if inputs.are_latents else max(inputs.side / 32, 1)
    if config.diffusion.objective == "clean":
        values |= {"diffusion.sigma_floor": 0.25, "diffusion.shift": 0.75 * fineness}
    if config.diffusion.objective in ("clean", "flow"):
        values["sampling.shift"] = 3.0 * fineness
    is_for_the_eye = config.diffusion.objective == "clean" and not inputs.are_latents
    values["edges.weight"] = 1.5 if is_for_the_eye else 0.0
    return chosen | config.choose(values)


def _guidance(likeness: float, seen: float) -> float:
    """Where the class already says much of an image, guidance soon makes them all alike."""
    extra = round(_GUIDANCE_TIMES_LIKENESS / max(likeness, _LIKENESS_OF_PHOTOS), 1)
    # A well-trained model follows the class with less help.
    return round(1 + (extra if seen < _SEEN_IN_A_LONG_RUN else extra / 2), 2)


def _choose_schedule(config: DitConfig, steps: float) -> dict[str, Any]:
    # Wide models, small batches and long runs need less. Muon's steps may be longer than AdamW's.
    lr = _LR * min(96 / config.model.width * config.data.batch_size / 64, 1) ** 0.5
    lr *= min(4000 / steps, 1) ** 0.25 / (1 if isinstance(config.optim, MuonConfig) else 4)
    chosen = config.choose({"optim.lr": float(f"{lr:.2g}")})
    # The weights should forget their start about twice over, whatever the run's length.
    decay = max(2 / max(float(config.optim.lr) * steps, 20), 0.01)
    between = max(math.ceil(steps / _VALIDATIONS / 50) * 50, _LEAST_STEPS_BETWEEN)
    values = {
        "optim.weight_decay": float(f"{decay:.2g}"),
        "ema.decay": 0.999 if steps < 30_000 else 0.9999,
        "trainer.validate_every": min(between, 10_000),
    }
    return chosen | config.choose(values)


def _images_seen(config: DitConfig, model: DiTModelConfig, inputs: Inputs) -> float:
    batch, steps = config.data.batch_size, config.trainer.max_steps
    if steps and config.is_open("data.batch_size"):  # the one that this many steps will be given
        batch = _batch_size(config, steps**2 / _STEPS_PER_IMAGE_IN_BATCH)
    speed = config.machine_speed / _cost(model, inputs.side)
    return config.trainer.data_until_limit(min(batch, inputs.images), inputs.images, speed)


def _batch_size(config: DitConfig, seen: float) -> int:
    """A longer run spends its images on more steps and on larger ones, in equal parts."""
    most = 64 if config.machine_speed < 4 else 256  # a few cores are fastest within their cache
    batch = 2 ** round(math.log2(max(seen / _STEPS_PER_IMAGE_IN_BATCH, 1)) / 2)
    return min(max(batch, _LEAST_BATCH), most)


def _cost(model: DiTModelConfig, side: int) -> float:
    """Roughly, the seconds that one core takes to train on an image."""
    patch = model.patch_size or coarse_patch(side)
    tokens, positions = (side / patch) ** 2, (side / model.patch_of_stem(patch)) ** 2
    # Norms and activations cost as much as more columns in each matrix would.
    block = model.width * ((4 + 2 * model.mlp_ratio) * (model.width + 150) + 6 * tokens)
    stem = 18 * (model.stem_depth + 1) * model.stem_channels * (model.stem_channels + 12)
    return 2e-4 + 2e-11 * (tokens * model.depth * block + positions * stem)
