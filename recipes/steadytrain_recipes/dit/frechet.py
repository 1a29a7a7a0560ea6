"""The Frechet distance between real and generated images, on DINOv2's features."""

import logging
import math
from collections.abc import Iterator
from itertools import islice

import torch
from pydantic import NonNegativeInt
from torch import Tensor, nn
from torch.nn.functional import interpolate

from steadytrain import InputError, Section
from steadytrain.errors import import_extra
from steadytrain.fields import FolderOrHubName
from steadytrain.pretrained import check_unused, loading

log = logging.getLogger(__name__)

_KEY, _IMAGES_AT_ONCE, _SIDE = "frechet.features", 16, 224
FEWEST_IMAGES = 100
"""With fewer, the distance says more about their number than about the model."""
_MEAN_AND_DEVIATION = [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]  # of ImageNet


class FrechetConfig(Section):
    samples: NonNegativeInt = 1000
    """The most real images of a split to compare with as many generated ones. Under 100: no
    distance."""
    at_validation: bool = False
    """Compute the distance whenever training scores a split, and not only in `steadytrain eval`."""
    features: FolderOrHubName = "facebook/dinov2-small"
    """The DINOv2 model whose class token describes an image."""


class FrechetDistance:
    def __init__(self, name: str) -> None:
        library = import_extra("torchmetrics.image.fid", "frechet", _KEY)
        transformers = import_extra("transformers", "frechet", _KEY)
        with loading(_KEY, name), torch.random.fork_rng(devices=[]):
            model, found = transformers.AutoModel.from_pretrained(
                name, use_safetensors=True, dtype=torch.float32, output_loading_info=True
            )
        check_unused(found["unexpected_keys"], model, name, _KEY)
        if "dino" not in model.config.model_type:
            raise InputError(f"{name} is not a DINOv2 model. Fix {_KEY}.")
        # One process scores all the images, so the metric must not wait for the others.
        self._metric = library.FrechetInceptionDistance(_Features(model), sync_on_compute=False)

    def between(
        self, real: Iterator[Tensor], generated: Iterator[Tensor], device: torch.device
    ) -> float | None:
        """Of images from -1 to 1. The real ones are read first. None if there are under two."""
        log.info("Computing the Frechet distance. frechet.samples=0 leaves it out.")
        metric = self._metric.to(device).eval()
        try:
            for images in (real, generated):
                while part := list(islice(images, _IMAGES_AT_ONCE)):
                    if not (pixels := torch.stack(part).to(device)).isfinite().all():
                        return math.nan
                    with torch.autocast(device.type, enabled=False):
                        metric.update(pixels, real=images is real)
            return float(metric.cpu().compute()) if metric.real_features_num_samples > 1 else None
        finally:
            metric.cpu().reset()


class _Features(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.num_features = model, model.config.hidden_size  # type: ignore[union-attr]

    def forward(self, pixels: Tensor) -> Tensor:
        levels = ((pixels.float().clamp(-1, 1) + 1) * 127.5).round() / 255  # as a file would hold
        resized = interpolate(levels, (_SIDE, _SIDE), mode="bicubic", antialias=True).clamp(0, 1)
        mean, deviation = levels.new_tensor(_MEAN_AND_DEVIATION)[..., None, None]
        return self.model((resized - mean) / deviation).pooler_output
