"""What the trainer asks of data."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from steadytrain.batching.config import DataConfig

SplitName = Literal["train", "valid", "test"]
LEAST_DISTINCT = 0.3
"""Samples of one name are held out together, unless under this share of the names differ."""
MANY_SAMPLES = 20_000
"""Above this, start-up does no work for each sample that it can cache or avoid."""


@dataclass(frozen=True)
class Batch:
    """Samples with all their random draws made. Each list and tensor has a row for each id."""

    ids: list[str]
    tensors: dict[str, Tensor]
    weights: list[float] | None = None
    """What each sample adds to the loss's denominator, such as its tokens. None: 1 each."""
    texts: dict[str, list[str]] = field(default_factory=dict)
    files: list[str] | None = None
    """Where each sample comes from, for the doctor to name."""
    on_host: Sequence[str] = ()
    """Tensors that stay on the CPU, such as lengths, so that reading them waits for no device."""
    indices: list[int] | None = None
    """Internal. The index of each sample in its dataset. The loader sets it."""
    step: int = 0
    """The number of the training step, from 1, as for a loss that warms up. 0 in evaluation."""

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name]

    def sample_weights(self) -> list[float]:
        return [1.0] * len(self) if self.weights is None else self.weights

    def select(self, rows: Sequence[int]) -> "Batch":
        """The batch cut down to these rows, with nothing changed for them."""
        return Batch(
            [self.ids[row] for row in rows],
            {name: tensor[list(rows)] for name, tensor in self.tensors.items()},
            None if self.weights is None else [self.weights[row] for row in rows],
            {name: [texts[row] for row in rows] for name, texts in self.texts.items()},
            None if self.files is None else [self.files[row] for row in rows],
            self.on_host,
            None if self.indices is None else [self.indices[row] for row in rows],
            self.step,
        )

    def to(self, device: torch.device) -> "Batch":
        return self._map(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"))

    def pin_memory(self) -> "Batch":
        return self._map(Tensor.pin_memory)

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        moved = {name: change(t) for name, t in self.tensors.items() if name not in self.on_host}
        return replace(self, tensors=self.tensors | moved)


class Blocks(NamedTuple):
    """Where a dataset's samples are stored. Both arrays have an entry for each sample."""

    ids: np.ndarray
    """Neighbours with one id are one block. It is 0 for a file of its own, positive for a stretch
    of a shard, and negative for a row group, which can only be read whole."""
    sizes: np.ndarray
    """The bytes that reading the sample takes. In a row group, those are the whole group's."""


class Contents(Protocol):
    """Three ways to tell that two samples differ, from the cheapest to the surest."""

    def lengths(self, indices: np.ndarray) -> np.ndarray: ...

    def probe(self, index: int) -> bytes:
        """A hash of a few stored bytes."""

    def digest(self, index: int) -> bytes | None:
        """A hash of the decoded sample. None if it says nothing, as silence does."""


class Dataset(ABC):
    batch_size: float
    """Samples in a batch or, with `sizes`, the limit on a batch's padded size."""
    sizes: np.ndarray | None = None
    """Each sample's length, in the unit of `batch_size`. Similar lengths are batched together."""
    bucket_keys: Sequence[Hashable] | None = None
    """Each sample's bucket key, such as its height and width. A batch has samples of one key."""
    has_one_shape = False
    """Whether all samples have the same shapes. Only then does attention use cuDNN's kernels."""
    groups: Sequence[str] | None = None
    """Samples of one group, such as a speaker, are held out for validation together."""
    corpus_numbers: Sequence[int] | np.ndarray | None = None
    """For `data.weights`: the place in `data.train` of the path that each sample comes from."""
    blocks: Blocks | None = None
    """Where samples that are read from shards are stored. It comes from the corpus."""
    is_trained_on = False
    """Set it on a validation set that is made of training samples. No step is then the best."""
    training_indices: np.ndarray | None = None
    """The samples that are trained on, in rising order. The trainer sets it. A row that mixes in
    other samples may take only these."""
    input_name = "input"
    """What messages call the model's input, such as "audio"."""

    @abstractmethod
    def __len__(self) -> int: ...

    def sample_keys(self) -> Iterable[tuple[str, str]] | None:
        """Each sample's name, such as its path, and its transcript or class.

        With these, the held-out set stays the same in any order, and a changed corpus is noticed.
        """
        return None

    def sample_file(self, index: int) -> str | None:
        """Its bytes tell a validation set from one with the same names, such as a noisy copy."""
        return None

    def contents(self) -> Contents | None:
        """With these, copies of scored samples are kept out of training."""
        return None

    def total_hours(self, indices: np.ndarray) -> float | None:
        """Of these samples, if they have a duration."""
        return None

    def prepare(self, device: torch.device) -> None:  # noqa: B027 (most have nothing to do)
        """Heavy work before the first batch, which `steadytrain check` leaves out."""

    def at_step(self, batch: Batch, step: int) -> Batch:
        """A training batch as this step gets it, as with augmentation that starts late."""
        return batch

    def with_swapped_targets(
        self, first: int, second: int, rngs: Sequence[np.random.Generator]
    ) -> Batch | None:
        """Both samples as in evaluation, each with the other's target. None if those are equal.

        With this, the trainer notices a model that ignores its input.
        """
        return None

    def eased(self, batch: Batch) -> Batch:
        """A training batch without the augmentation that keeps such a model from learning."""
        return batch

    @abstractmethod
    def batch(
        self, indices: Sequence[int], rngs: Sequence[np.random.Generator], training: bool
    ) -> Batch:
        """Draw all that is random about a sample from its own generator in `rngs`.

        Raise `InputError` for a sample that cannot be read: it is then left out, and named.
        """


def collate(rows: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
    """From each sample's arrays and numbers to a batch's tensors.

    The first dimension is padded with zeros, and float64 becomes float32.
    """
    return {name: torch.from_numpy(_stacked([row[name] for row in rows])) for name in rows[0]}


def corpus_paths(data: DataConfig, split: SplitName, embedded: Path) -> tuple[list[Path], bool]:
    """Where a split is, and whether it has to be there: a whole corpus may lack valid or test."""
    if (named := getattr(data, split)) is not None:
        return named if isinstance(named, list) else [named], True
    if data.train is not None:
        return [], False
    return [data.root or embedded], split == "train"


def _stacked(values: list[Any]) -> np.ndarray:
    """In NumPy, whose small copies cost a fraction of torch's."""
    arrays = list(map(np.asarray, values))
    dtype = np.result_type(*{array.dtype for array in arrays if array.size} or [np.int64])
    dtype = np.dtype(np.float32) if dtype == np.float64 else dtype
    if not arrays[0].ndim:
        return np.array(values, dtype)
    padded = np.zeros((len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]), dtype)
    for target, array in zip(padded, arrays, strict=True):
        target[: len(array)] = array
    return padded
