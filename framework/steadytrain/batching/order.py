"""Which samples go together in each epoch's batches."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from steadytrain._util.seeding import order_rng
from steadytrain.batching.dataset import Dataset
from steadytrain.batching.mixing import Runs, mixed

# Lengths are jittered by up to this fraction before sorting, so neighbours vary between epochs.
_LENGTH_BLUR = 0.2
# Measuring a whole epoch's batches at once would be a large corpus's peak of memory.
_BATCHES_AT_A_TIME = 2**14


@dataclass(frozen=True)
class Batches:
    """An epoch's batches, each sliced on demand."""

    indices: np.ndarray
    """In a weighted mix, a repeated sample's is higher by a multiple of the dataset's length."""
    bounds: np.ndarray
    order: np.ndarray

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, number: int) -> np.ndarray:
        return self._part(self.order[number])

    def largest(self, sizes: np.ndarray | None) -> list[np.ndarray]:
        """The largest batches: by padded size, by squared length (attention), and by length."""
        if sizes is None:
            return [self._part(np.diff(self.bounds).argmax())]
        highest, parts = np.full(3, -np.inf), np.zeros(3, int)
        for first in range(0, len(self), _BATCHES_AT_A_TIME):
            bounds = self.bounds[first : first + _BATCHES_AT_A_TIME + 1]
            lengths = sizes[self.indices[bounds[0] : bounds[-1]] % len(sizes)]
            counts, longest = np.diff(bounds), np.maximum.reduceat(lengths, bounds[:-1] - bounds[0])
            costs = np.array([counts * longest, counts * longest**2, longest])
            parts = np.where(costs.max(1) > highest, first + costs.argmax(1), parts)
            highest = np.maximum(highest, costs.max(1))
        return [self._part(part) for part in np.unique(parts)]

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
    window_bytes: float = math.inf
    """How much of the dataset's blocks is shuffled together."""
    weights: Sequence[float] | None = None
    is_trained_on: bool = False
    """For a scored split: whether it is mostly training data."""
    _last_epoch: dict[tuple[int, int], Batches] = field(default_factory=dict, init=False)

    @classmethod
    def whole(cls, dataset: Dataset, window_bytes: float = math.inf) -> "Split":
        if dataset.sizes is not None:
            dataset.sizes = np.asarray(dataset.sizes)
        indices, is_trained_on = np.arange(len(dataset)), dataset.is_trained_on
        return cls(dataset, indices, window_bytes=window_bytes, is_trained_on=is_trained_on)

    def by_bucket(self, indices: np.ndarray | None = None) -> list[np.ndarray]:
        """The indices, with the buckets in the order of their first samples."""
        indices = self.indices if indices is None else indices
        if (keys := self.dataset.bucket_keys) is None:
            return [indices]
        members = defaultdict(list)
        for index in indices.tolist():
            members[keys[index % len(keys)]].append(index)
        return list(map(np.array, members.values()))

    def epoch(self, seed: int, epoch: int) -> Batches:
        """For training. The last one is kept, as start-up asks for it several times."""
        if (seed, epoch) not in self._last_epoch:
            self._last_epoch.clear()
            rng = order_rng(seed, epoch)
            if self.weights:
                runs = mixed(self.dataset, self.indices, self.weights, seed, epoch)
                batches = self._batched(runs.windows(self.window_bytes), rng, runs.lengths.sum())
            else:
                batches = self.batches(rng)
            self._last_epoch[seed, epoch] = batches
        return self._last_epoch[seed, epoch]

    def batches(self, rng: np.random.Generator | None = None) -> Batches:
        """Every sample once: shuffled with `rng`, and in a fixed order without."""
        windows: Iterable[np.ndarray] = [self.indices]
        if self.dataset.blocks is not None:
            runs = Runs.of(self.indices, self.dataset.blocks)
            if runs.sizes.sum() > self.window_bytes:
                runs = runs if rng is None else runs.shuffled(rng)
                windows = runs.windows(self.window_bytes)
        return self._batched(windows, rng, len(self.indices))

    def _batched(
        self, windows: Iterable[np.ndarray], rng: np.random.Generator | None, samples: int
    ) -> Batches:
        indices, filled = np.empty(samples, int), 0
        counts, orders, made = [np.zeros(1, int)], [], 0
        for window in windows:
            parts, lengths = zip(*(self._cut(b, rng) for b in self.by_bucket(window)), strict=True)
            np.concatenate(parts, out=indices[filled : (filled := filled + len(window))])
            counts += lengths
            order = np.arange(sum(map(len, lengths)))
            if rng is not None and (self.dataset.sizes is not None or len(parts) > 1):
                order = rng.permutation(len(order))
            orders.append(made + order)
            made += len(order)
        return Batches(indices, np.concatenate(counts).cumsum(), np.concatenate(orders))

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
        sizes = sizes[indices % len(sizes)]
        order = np.argsort(sizes * blur, kind="stable")
        cuts = np.fromiter(_cuts(sizes[order].astype(float).data, limit), int)
        return indices[order], np.diff(cuts, prepend=0, append=len(indices))


def _cuts(sizes: Iterable[float], limit: float) -> Iterator[int]:
    """Where to start a new batch, so that each, padded to its longest, stays within the limit."""
    start, longest = 0, 0.0
    for position, size in enumerate(sizes):
        longest = size if size > longest else longest
        if position > start and longest * (position - start + 1) > limit:
            yield position
            start, longest = position, size
