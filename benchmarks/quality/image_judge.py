"""Score generated images for `image_race` and `image_methods`. What OUT holds is not made again."""

import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import interpolate

import steadytrain
from steadytrain.data import read_images, to_pixels
from steadytrain.nn import has_bf16_units
from steadytrain_recipes.dit.dino import Dino

SAMPLES, REAL_IMAGES, IMAGES_SEARCHED = 2000, 5000, 500
# The defaults were tuned with the first two. DINOv2 is REPA's teacher, so no fair judge of that.
NETWORKS = {
    "ResNet-18": "resnet18.a1_in1k",
    "DINOv2": "facebook/dinov2-small",
    "ResNet-50": "resnet50.a1_in1k",
}
# Takes a network and a split. It draws the samples and their features only when they are needed.
Distance = Callable[[str, str], float]


def autocast() -> torch.autocast:
    return torch.autocast("cpu", torch.bfloat16, enabled=has_bf16_units(torch.device("cpu")))


def load_images(folder: Path, size: int, most: int | None = None) -> tuple[Tensor, Tensor]:
    """The pixels of a folder's images, from -1 to 1, and the numbers of their classes."""
    corpus = read_images(folder, "train")
    assert corpus
    rows = np.random.default_rng(0).permutation(len(corpus.ids))[:most].tolist()
    pixels = np.array([to_pixels(corpus.picture(row), size, 3) for row in rows])
    labels = np.unique(corpus.labels, return_inverse=True)[1][rows]
    return torch.from_numpy(pixels), torch.from_numpy(labels)


class Judge:
    """`images` has the folders `train` and `test`. Only distances to `train` may decide a try."""

    def __init__(self, images: Path, size: int, out: Path, samples: int = SAMPLES) -> None:
        self.images, self.size, self.out, self.samples = images, size, out, samples
        out.mkdir(parents=True, exist_ok=True)

    def score(self, name: str, draw: Callable[[], Tensor]) -> Distance:
        def distance(network: str, split: str) -> float:
            def real() -> Tensor:
                return load_images(self.images / split, self.size, REAL_IMAGES)[0]

            drawn = self._features(name, network, lambda: self._kept(name, draw))
            return _distance(drawn, self._features(split, network, real))

        return distance

    def train(self, name: str, overrides: Sequence[str], code: Path | None = None) -> float:
        """Run the command, from this checkout or from `code`. Returns the minutes that it took."""
        if not (file := self.out / f"{name}.minutes").exists():
            path = [f"PYTHONPATH={code}/framework:{code}/recipes"] if code else []
            command = ["env", *path, sys.executable, "-m", "steadytrain", "train", "recipe=dit"]
            given = [f"data.train={self.images / 'train'}", f"run.dir={self.out / name}"]
            started = time.monotonic()
            subprocess.run([*command, *given, *overrides], check=True, stdout=sys.stderr)
            file.write_text(str((time.monotonic() - started) / 60))
        return float(file.read_text())

    def draw(self, run: str, count: int, **sampling: float | str) -> Tensor:
        overrides = [f"sampling.{key}={value}" for key, value in sampling.items()]
        model = steadytrain.load(self.out / run, *overrides)
        classes = len(list((self.images / "train").iterdir()))
        pictures: Any = model.each_sample(per_class=-(-count // classes))
        return torch.from_numpy(np.array([to_pixels(p, self.size, 3) for _, p in pictures]))

    def score_run(self, run: str, **sampling: float | str) -> Distance:
        name = "-".join([run, *(f"{key}={value}" for key, value in sampling.items())])
        return self.score(name, lambda: self.draw(run, self.samples, **sampling))

    def score_real(self) -> Distance:
        """Training images in the place of samples: the least distance that can be measured."""
        load = partial(load_images, self.images / "train", self.size, self.samples)
        return self.score("real", lambda: load()[0])

    def nearest_training_image(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The distances in pixels to the nearest one or its mirror, for these and for test images.

        Each is over the distance to the tenth nearest, since a plain image is near to many.
        """
        known = load_images(self.images / "train", self.size)[0].flatten(1)
        unseen = load_images(self.images / "test", self.size, len(pixels))[0]

        def ratios(images: Tensor) -> Tensor:
            views = (torch.cdist(view.flatten(1), known) for view in (images, images.flip(-1)))
            nearest = torch.minimum(*views).topk(10, largest=False).values
            return nearest[:, 0] / nearest[:, -1]

        return ratios(pixels), ratios(unseen)

    def _features(self, name: str, network: str, pixels: Callable[[], Tensor]) -> Tensor:
        return self._kept(f"{name}-{network}", lambda: _features(network, pixels()))

    def _kept(self, name: str, make: Callable[[], Tensor]) -> Tensor:
        if not (file := self.out / f"{name}.safetensors").exists():
            save_file({"values": make().contiguous()}, file)
        return load_file(file)["values"]


@cache
def _network(name: str) -> Callable[[Tensor], Tensor]:
    """At about half of its usual resolution, which is still finer than the images."""
    if name == "DINOv2":
        dino = Dino(NETWORKS[name], "the judge", "benchmarks").eval()
        return lambda pixels: dino(pixels, 112)
    model: Any = timm.create_model(NETWORKS[name], pretrained=True, num_classes=0).eval()
    levels = [model.pretrained_cfg[key] for key in ("mean", "std")]
    mean, deviation = torch.tensor(levels)[..., None, None]

    def features(pixels: Tensor) -> Tensor:
        resized = interpolate((pixels + 1) / 2, 128, mode="bilinear")
        return model(((resized - mean) / deviation).contiguous(memory_format=torch.channels_last))

    return features


@torch.no_grad()
def _features(network: str, pixels: Tensor) -> Tensor:
    as_in_a_file = ((pixels.clamp(-1, 1) + 1) * 127.5).round() / 127.5 - 1
    with autocast():
        return torch.cat([_network(network)(part).float() for part in as_in_a_file.split(25)])


def _distance(first: Tensor, second: Tensor) -> float:
    """The trace of the matrix root is the sum of the singular values of the factors' product."""
    a, b = ((x - x.mean(0)).double() / (len(x) - 1) ** 0.5 for x in (first, second))
    factors = [torch.linalg.qr(x, mode="r")[1] for x in (a, b)]
    shared = torch.linalg.svdvals(factors[0] @ factors[1].T).sum()
    means = (first.mean(0) - second.mean(0)).square().sum()
    return float(means + a.square().sum() + b.square().sum() - 2 * shared)
