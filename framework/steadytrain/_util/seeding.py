"""Every random draw derives from the run's seed and a position, never from an earlier draw."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_SAMPLE, _FIXED_SAMPLE, _ORDER, _OTHER_SAMPLE, _CORPUS = range(5)


def sample_rng(seed: int, epoch: int | None, index: int) -> np.random.Generator:
    """For a sample's augmentation and noise. Evaluation has no epoch, so its noise is fixed."""
    return _rng(seed, _FIXED_SAMPLE, index) if epoch is None else _rng(seed, _SAMPLE, epoch, index)


def other_sample_rng(seed: int, draw: int, index: int) -> np.random.Generator:
    """For the doctor, to try a sample under draws that training does not make."""
    return _rng(seed, _OTHER_SAMPLE, draw, index)


def order_rng(seed: int, epoch: int) -> np.random.Generator:
    return _rng(seed, _ORDER, epoch)


def corpus_rng(seed: int, corpus: int, epoch: int) -> np.random.Generator:
    """In a weighted mix, each corpus counts its own epochs."""
    return _rng(seed, _CORPUS, corpus, epoch)


def dropout_seed(seed: int, step: int, micro_batch: int, rank: int = 0) -> int:
    position = f"{seed} {rank} {step} {micro_batch}".encode()
    return int.from_bytes(hashlib.blake2b(position, digest_size=7).digest())


def seed_torch(seed: int, device: torch.device) -> None:
    # Not torch.manual_seed, which records a stack trace for each kind of device not in use.
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


def seed_all(seed: int, device: torch.device) -> None:
    seed_torch(seed, device)
    random.seed(seed)
    np.random.seed(seed)


class RandomState(NamedTuple):
    """Of the generators that a forward pass may draw from without being given one."""

    cpu: Tensor
    cuda: Tensor | None
    python: Any
    numpy: Any

    @classmethod
    def now(cls, device: torch.device) -> "RandomState":
        cuda = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
        return cls(torch.get_rng_state(), cuda, random.getstate(), np.random.get_state(False))


RandomStart = int | RandomState
"""A seed for torch, or a state to return to."""


def start_from(start: RandomStart, device: torch.device) -> None:
    if isinstance(start, int):
        seed_torch(start, device)
        return
    torch.set_rng_state(start.cpu)
    if start.cuda is not None:
        torch.cuda.set_rng_state(start.cuda, device)
    random.setstate(start.python)
    np.random.set_state(start.numpy)


@contextmanager
def random_state_kept(device: torch.device) -> Iterator[None]:
    before = RandomState.now(device)
    try:
        yield
    finally:
        start_from(before, device)


def _rng(seed: int, *position: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=position))
