"""What a few hundred images say of a corpus: their size, colours, symmetry and likeness."""

from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from steadytrain import InputError
from steadytrain.data import ImageCorpus, to_pixels

_IMAGES_INSPECTED = 64
_CLASSES_COMPARED, _IMAGES_COMPARED, _THUMBNAIL = 16, 256, 16
_MOST_SHARED_ASYMMETRY = 0.02  # photographs have under 0.01, and digits or shoes over 0.1


class Survey(NamedTuple):
    side: int
    """The median of the images' shorter sides."""
    is_grey: bool


def survey(corpus: ImageCorpus) -> Survey:
    spread = range(0, len(corpus.ids), len(corpus.ids) // _IMAGES_INSPECTED + 1)
    seen = []
    for index in spread:
        try:
            picture = corpus.picture(index)
            seen.append((min(picture.size), picture.mode))
        except InputError:  # training will leave it out, and name it
            if not seen and index == spread[-1]:
                raise
    sides, modes = zip(*seen, strict=True)
    return Survey(int(np.median(sides)), set(modes) == {"L"})


def thumbnails(corpus: ImageCorpus) -> list[np.ndarray]:
    """For some of the classes, some of their images, as (images, 3, side, side)."""
    by_class = defaultdict(list)
    for index, label in enumerate(corpus.labels):
        by_class[label].append(index)
    classes, found = _spread(list(by_class.values()), _CLASSES_COMPARED), defaultdict(list)
    for number, indices in enumerate(classes):
        for index in _spread(indices, _IMAGES_COMPARED // len(classes)):
            with suppress(InputError):
                found[number].append(to_pixels(corpus.picture(index), _THUMBNAIL, 3))
    return [np.array(images) for images in found.values() if images]


def may_mirror(classes: list[np.ndarray]) -> bool:
    """Whether a mirrored image would pass for one of its class.

    It would not if the images of a class differ from their mirror images in the same way, as
    letters do, or shoes that all point left.
    """
    return _agreement([images - images[..., ::-1] for images in classes]) < _MOST_SHARED_ASYMMETRY


def class_likeness(classes: list[np.ndarray]) -> float:
    """Roughly, the share of the pixels' variance that the class explains."""
    mean = np.concatenate(classes).mean(0) if classes else 0
    return _agreement([images - mean for images in classes])


def _agreement(groups: list[np.ndarray]) -> float:
    """The mean cosine between two arrays of the same group."""
    total, pairs = 0.0, 0
    for group in groups:
        rows = group.reshape(len(group), -1)
        rows = rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-6)
        cosines = rows @ rows.T
        total += float(cosines.sum() - cosines.trace())
        pairs += len(rows) * (len(rows) - 1)
    return total / max(pairs, 1)


def _spread(items: list, most: int) -> list:
    return items[:: -(-len(items) // most)]
