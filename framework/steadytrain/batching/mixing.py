"""The order of samples that are stored together, or that come from several weighted corpora.

Blocks of stored samples are shuffled and packed into windows, so that each is read once an epoch.
With `data.weights`, an epoch has as many samples as the corpora together. Each corpus goes through
all of its samples before it repeats one, and carries on in the next epoch from where it stopped.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from steadytrain._util.seeding import corpus_rng
from steadytrain.batching.dataset import Blocks, Dataset


class Runs(NamedTuple):
    """`entries`, divided where the block changes. The other arrays have an entry for each run."""

    entries: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of(cls, indices: np.ndarray, blocks: Blocks | None) -> "Runs":
        if blocks is None:
            count = len(indices)
            return cls(indices, np.arange(count), np.ones(count, int), np.zeros(count))
        ids, sizes = blocks.ids[indices], blocks.sizes[indices]
        starts = np.flatnonzero(np.append(True, (ids[1:] != ids[:-1]) | (ids[1:] == 0)))
        totals = np.where(ids[starts] < 0, sizes[starts], np.add.reduceat(sizes, starts))
        return cls(indices, starts, np.diff(starts, append=len(indices)), totals.astype(float))

    @classmethod
    def joined(cls, parts: Sequence["Runs"]) -> "Runs":
        offsets = np.cumsum([0, *(len(part.entries) for part in parts[:-1])])
        moved = (p._replace(starts=p.starts + n) for p, n in zip(parts, offsets, strict=True))
        return cls(*map(np.concatenate, zip(*moved, strict=True)))

    def take(self, runs: np.ndarray | slice) -> "Runs":
        return Runs(self.entries, self.starts[runs], self.lengths[runs], self.sizes[runs])

    def shuffled(self, rng: np.random.Generator) -> "Runs":
        return self.take(rng.permutation(len(self.starts)))

    def in_order(self) -> np.ndarray:
        """The entries, run by run."""
        places = np.repeat(self.starts - self.lengths.cumsum() + self.lengths, self.lengths)
        places += np.arange(len(places))
        return self.entries[places]

    def windows(self, most_bytes: float) -> Iterator[np.ndarray]:
        """The entries of as many runs at a time as fit, and at least of one."""
        before, first = np.append(0, self.sizes.cumsum()), 0
        while first < len(self.starts):
            end = int(np.searchsorted(before, before[first] + most_bytes, side="right")) - 1
            end = max(end, first + 1)
            yield self.take(slice(first, end)).in_order()
            first = end


def by_corpus(dataset: Dataset, indices: np.ndarray, count: int) -> list[np.ndarray]:
    assert dataset.corpus_numbers is not None
    numbers = np.asarray(dataset.corpus_numbers)[indices]
    return [indices[numbers == number] for number in range(count)]


def draws_in_an_epoch(weights: Sequence[float], samples: int) -> list[int]:
    shares = np.array(weights) / max(weights)
    return [max(round(share * samples), 1) for share in (shares / shares.sum()).tolist()]


def mixed(
    dataset: Dataset, indices: np.ndarray, weights: Sequence[float], seed: int, epoch: int
) -> Runs:
    """An entry is a sample's index, plus the dataset's length for each time that it has come up
    in this epoch before. A repeat thereby gets other random draws."""
    parts, times = [], []
    corpora = by_corpus(dataset, indices, len(weights))
    for number, draws in enumerate(draws_in_an_epoch(weights, len(indices))):
        size, whole = len(corpora[number]), Runs.of(corpora[number], dataset.blocks)
        first, end, lengths = epoch * draws, (epoch + 1) * draws, []
        for repeat, lap in enumerate(range(first // size, (end - 1) // size + 1)):
            order = whole.shuffled(corpus_rng(seed, number, lap)).in_order()
            drawn = order[max(first - lap * size, 0) : end - lap * size]
            runs = Runs.of(drawn, dataset.blocks)
            parts.append(runs._replace(entries=drawn + repeat * len(dataset)))
            lengths.append(runs.lengths)
        run_lengths = np.concatenate(lengths)
        times.append((run_lengths.cumsum() - run_lengths / 2) / draws)
    # Each corpus is spread evenly over the epoch, so every window has about its share.
    return Runs.joined(parts).take(np.argsort(np.concatenate(times), kind="stable"))
