"""What a few hundred images say of a corpus: their size, their colours and their symmetry."""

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


def may_mirror(corpus: ImageCorpus) -> bool:
    """Whether a mirrored image would pass for one of its class.

    It would not if the images of a class differ from their mirror images in the same way, as
    letters do, or shoes that all point left.
    """
    by_class = defaultdict(list)
    for index, label in enumerate(corpus.labels):
        by_class[label].append(index)
    classes = _spread(list(by_class.values()), _CLASSES_COMPARED)
    agreement, pairs = 0.0, 0
    for indices in classes:
        directions = []
        for index in _spread(indices, _IMAGES_COMPARED // len(classes)):
            with suppress(InputError):
                pixels = to_pixels(corpus.picture(index), _THUMBNAIL, 1)
                difference = (pixels - pixels[..., ::-1]).ravel()
                directions.append(difference / max(float(np.linalg.norm(difference)), 1e-6))
        if (count := len(directions)) > 1:
            cosines = np.array(directions) @ np.array(directions).T
            agreement += float(cosines.sum() - cosines.trace())
            pairs += count * (count - 1)
    return agreement < _MOST_SHARED_ASYMMETRY * pairs


def _spread(items: list, most: int) -> list:
    return items[:: -(-len(items) // most)]
