"""Aspect-ratio buckets: the sizes to which images are scaled and cropped."""

import math
from collections import Counter
from collections.abc import Sequence

from steadytrain import InputError
from steadytrain.data import CaptionedImages, Problem, Problems
from steadytrain_recipes.text_to_image.config import CaptionedDataConfig

Size = tuple[int, int]
"""Width and height."""

_STEPS_IN_A_SIDE = 16  # which gives the usual 64 pixels at a resolution of 1024
_NOTABLE_CROP, _NOTABLE_ENLARGEMENT = 0.05, 1.25


def choose_buckets(sizes: Sequence[Size], config: CaptionedDataConfig, multiple: int) -> list[Size]:
    """For each image, the bucket that crops it least. Its sides are multiples of `multiple`."""
    if (side := config.resolution // multiple * multiple) < multiple:
        raise InputError(f"Set data.resolution to {multiple} or more for this pipeline.")
    step = multiple * max(side // (_STEPS_IN_A_SIDE * multiple), 1)
    buckets = [(side, side)]
    for short in range(side // step * step, 0, -step):
        long = config.resolution**2 // short // step * step
        if short < long <= short * config.max_aspect_ratio:
            buckets += [(long, short), (short, long)]
    nearest = {size: min(buckets, key=lambda b: _cropped(size, b)) for size in set(sizes)}
    return [nearest[size] for size in sizes]


def count_buckets(buckets: Sequence[Size]) -> dict[str, int]:
    counts = sorted(Counter(buckets).items(), key=lambda item: item[0][0] / item[0][1])
    return {f"{width} x {height}": count for (width, height), count in counts}


def note_changes(images: CaptionedImages, buckets: Sequence[Size], problems: Problems) -> None:
    """What fitting the images to their buckets does to them."""
    shares = list(map(_cropped, images.sizes, buckets))
    if any(shares):
        mean = math.fsum(shares) / len(shares)
        problems.notes.append(
            f"Cropping removes {mean:.1%} on average, and {max(shares):.1%} at most."
        )
    for index in sorted(range(len(shares)), key=lambda index: -shares[index]):
        (width, height), bucket = images.sizes[index], buckets[index]
        change = f"{width} x {height} becomes {bucket[0]} x {bucket[1]}"
        if shares[index] > _NOTABLE_CROP:
            edges = "sides" if width / height > bucket[0] / bucket[1] else "top and bottom"
            message = f"{change}, and loses {shares[index]:.0%} at the {edges}."
            problems.add(Problem(images.file(index), "cropped", message))
        if (scale := max(bucket[0] / width, bucket[1] / height)) > _NOTABLE_ENLARGEMENT:
            message = f"{change}, so it is enlarged {scale:.1f} times, which teaches blur."
            problems.add(Problem(images.file(index), "enlarged", message))


def _cropped(size: Size, bucket: Size) -> float:
    """The share of the image that is lost."""
    wider, taller = size[0] * bucket[1], size[1] * bucket[0]
    return 1 - min(wider, taller) / max(wider, taller)
