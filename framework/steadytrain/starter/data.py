"""The data: three spirals, or your own arrays."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from steadytrain import InputError
from steadytrain.data import Batch, Dataset, collate


class Points(Dataset):
    def __init__(self, x: np.ndarray, y: np.ndarray, batch_size: int, jitter: float) -> None:
        self.x, self.y = x.astype(np.float32), y.astype(np.int64)
        self.batch_size, self.jitter = batch_size, jitter

    def __len__(self) -> int:
        return len(self.x)

    def batch(
        self, indices: Sequence[int], rngs: Sequence[np.random.Generator], training: bool
    ) -> Batch:
        rows = []
        for index, rng in zip(indices, rngs, strict=True):
            # Each sample draws from its own generator, so a step can be replayed and cut down.
            noise = rng.standard_normal(self.x.shape[1], np.float32) * self.jitter * training
            rows.append({"x": self.x[index] + noise, "y": self.y[index]})
        return Batch([f"row-{index}" for index in indices], collate(rows))


def spirals(count: int = 3000) -> tuple[np.ndarray, np.ndarray]:
    y, radius = np.arange(count) % 3, np.linspace(0.1, 2, count)
    angle = 2 * np.pi * y / 3 + 3 * radius + np.random.default_rng(0).normal(0, 0.2, count)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1), y


def read_arrays(path: Path) -> tuple[np.ndarray, np.ndarray]:
    advice = "Write it with numpy.savez(path, x=rows_of_features, y=class_numbers)."
    try:
        arrays = np.load(path)
        x, y = arrays["x"].astype(np.float32), arrays["y"]
    except (OSError, EOFError, ValueError, LookupError, zipfile.BadZipFile):
        raise InputError(f"Cannot read arrays x and y from {path}. {advice}") from None
    if x.ndim != 2 or y.shape != x.shape[:1] or y.dtype.kind not in "iu" or not len(y):
        raise InputError(f"{path} has x of {x.shape} and {y.dtype} y of {y.shape}. {advice}")
    return x, y
