"""Which samples go together in each epoch's batches."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from steadytrain.batching.dataset import Dataset

# Lengths are jittered by up to this fraction before sorting, so neighbours vary between epochs.
_LENGTH_BLUR = 0.2


@dataclass(frozen=True)
class Batches:
    """An epoch's batches, each sliced on demand."""

    indices: np.ndarray
    bounds: np.ndarray
    order: np.ndarray

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, number: int) -> np.ndarray:
        return self._part(self.order[number])

    def largest(self, sizes: np.ndarray | None) -> list[np.ndarray]:
        """The largest batches: by padded size, by squared length (attention), and by length."""
        counts = np.diff(self.bounds)
        if sizes is None:
            return [self._part(counts.argmax())]
        longest = np.maximum.reduceat(sizes[self.indices], self.bounds[:-1])
        costs = (counts * longest, counts * longest**2, longest)
        return [self._part(part) for part in sorted({cost.argmax() for cost in costs})]

    def _part(self, part: int | np.integer) -> np.ndarray:
        return self.indices[self.bounds[part] : self.bounds[part + 1]]


@dataclass(frozen=True)
class Split:
    dataset: Dataset
    indices: np.ndarray
    noise_keys: np.ndarray | None = None
    """The seed of each sample's random draws in evaluation. None uses the sample's index."""
    fingerprint: str = ""
    """A checksum of the samples that does not depend on their order."""

    @classmethod
    def whole(cls, dataset: Dataset) -> "Split":
        if dataset.sizes is not None:
            dataset.sizes = np.asarray(dataset.sizes)
        return cls(dataset, np.arange(len(dataset)))

    def by_bucket(self) -> list[np.ndarray]:
        """The indices, with the buckets in the order of their first samples."""
        if (keys := self.dataset.bucket_keys) is None:
            return [self.indices]
        members = defaultdict(list)
        for index in self.indices.tolist():
            members[keys[index]].append(index)
        return list(map(np.array, members.values()))

    def batches(self, rng: np.random.Generator | None = None) -> Batches:
        """Every sample once: shuffled with `rng`, and in a fixed order without."""
        indices, counts = zip(*(self._cut(part, rng) for part in self.by_bucket()), strict=True)
        bounds = np.concatenate([[0], *counts]).cumsum()
        order = np.arange(len(bounds) - 1)
        if rng is not None and (self.dataset.sizes is not None or len(indices) > 1):
            order = rng.permutation(len(order))
        return Batches(np.concatenate(indices), bounds, order)

    def _cut(
        self, indices: np.ndarray, rng: np.random.Generator | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """One bucket's samples in order, and how many of them each batch takes."""
        indices = indices if rng is None else rng.permutation(indices)
        sizes, limit = self.dataset.sizes, self.dataset.batch_size
        if sizes is None:  # even sizes, so that no epoch ends on a tiny batch
            count = math.ceil(len(indices) / limit)
            size, extra = divmod(len(indices), count)
            return indices, size + (np.arange(count) < extra)
        blur = 1 if rng is None else 1 + _LENGTH_BLUR * rng.random(len(indices))
        indices = indices[np.argsort(sizes[indices] * blur, kind="stable")]
        return indices, np.diff([0, *_cuts(sizes[indices].tolist(), limit), len(indices)])


def _cuts(sizes: list[float], limit: float) -> list[int]:
    """Where to start a new batch, so that each, padded to its longest, stays within the limit."""
    cuts, start, longest = [], 0, 0.0
    for position, size in enumerate(sizes):
        longest = size if size > longest else longest
        if position > start and longest * (position - start + 1) > limit:
            cuts.append(position)
            start, longest = position, size
    return cuts
