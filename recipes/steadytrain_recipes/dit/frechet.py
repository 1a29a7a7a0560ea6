"""Compare generated images with real ones: Frechet distances, precision and recall."""

import logging
import math
from collections.abc import Iterator
from itertools import islice

import torch
from pydantic import NonNegativeInt
from torch import Tensor, nn

from steadytrain import Section
from steadytrain.errors import import_extra
from steadytrain.fields import FolderOrHubName
from steadytrain.nn import fast_inference
from steadytrain_recipes.dit.dino import Dino
from steadytrain_recipes.dit.inception import Inception

log = logging.getLogger(__name__)

_KEY, _IMAGES_AT_ONCE = "frechet.features", 16
FEWEST_IMAGES = 100
"""With fewer, the distance says more about their number than about the model."""


class FrechetConfig(Section):
    samples: NonNegativeInt = 1000
    """The most real images of a split to compare with as many generated ones. Under 100: no
    distance."""
    at_validation: bool = False
    """Compute the distance whenever training scores a split, and not only in `steadytrain eval`."""
    features: FolderOrHubName = "facebook/dinov2-small"
    """The DINOv2 model whose class token describes an image."""
    inception: FolderOrHubName | None = None
    """An Inception v3, such as `timm/inception_v3.tv_in1k`, with which to give the FID, precision
    and recall too."""


class Judges:
    def __init__(self, config: FrechetConfig) -> None:
        self._fid = import_extra("torch_fidelity.metric_fid", "frechet", _KEY)
        self._prc = import_extra("torch_fidelity.metric_prc", "frechet", _KEY)
        self._networks = nn.ModuleDict({"frechet_distance": Dino(config.features, _KEY, "frechet")})
        if config.inception:
            self._networks["fid"] = Inception(config.inception)

    def compare(
        self, real: Iterator[Tensor], generated: Iterator[Tensor], device: torch.device
    ) -> dict[str, float]:
        """Of images from -1 to 1. The real ones are read first. Empty if too few are readable."""
        log.info("Computing the Frechet distance. frechet.samples=0 leaves it out.")
        self._networks.to(device).eval()
        try:
            of_real, of_generated = self.features(real, device), self.features(generated, device)
        finally:
            self._networks.cpu()
        if not of_real or len(of_real["frechet_distance"]) < FEWEST_IMAGES // 2:
            return {}
        if not all(features.isfinite().all() for features in of_generated.values()):
            return dict.fromkeys(of_real, math.nan)
        scores = {name: self._distance(of_real[name], of_generated[name]) for name in of_real}
        if "fid" in scores:
            found = self._prc.prc_features_to_metric(
                of_generated["fid"], of_real["fid"], save_cpu_ram=True, verbose=False
            )
            scores |= {"precision": found["precision"], "recall": found["recall"]}
        return scores

    @torch.no_grad()
    def features(self, images: Iterator[Tensor], device: torch.device) -> dict[str, Tensor]:
        """By the name of the distance that is computed on them."""
        found: dict[str, list[Tensor]] = {}
        while part := list(islice(images, _IMAGES_AT_ONCE)):
            pixels = torch.stack(part).to(device).float()
            as_in_a_file = ((pixels.clamp(-1, 1) + 1) * 127.5).round() / 127.5 - 1
            as_in_a_file = as_in_a_file.where(pixels.isfinite(), math.nan)
            for name, network in self._networks.items():
                with torch.autocast(device.type, enabled=False), fast_inference():
                    found.setdefault(name, []).append(network(as_in_a_file).cpu())
        return {name: torch.cat(parts) for name, parts in found.items()}

    def _distance(self, first: Tensor, second: Tensor) -> float:
        gaussians = (self._fid.fid_features_to_statistics(f.double()) for f in (first, second))
        return self._fid.fid_statistics_to_metric(*gaussians, False)[self._fid.KEY_METRIC_FID]
