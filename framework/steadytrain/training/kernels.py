"""Suit a CPU's use of oneDNN, which builds a kernel for each shape, to the data."""

import os
from pathlib import Path

import torch
from torch import nn

from steadytrain.batching.dataset import Dataset
from steadytrain.nn.linear import ConvolvingLinear


def suit_kernels(model: nn.Module, dataset: Dataset) -> None:
    """It has to come before the first convolution."""
    if dataset.sizes is not None:
        # The turnover of 1,024 kept kernels fragments the heap, which grows for thousands of steps.
        for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(name, "16")
    elif _convolves_faster():
        for module in model.modules():
            if type(module) is nn.Linear and module.weight.is_cpu:
                module.__class__ = ConvolvingLinear


def _convolves_faster() -> bool:
    """On AMD's CPUs with AVX-512, oneDNN's convolutions outrun MKL's matrix products."""
    backends = torch.backends
    if not (backends.mkl.is_available() and backends.cpu.get_cpu_capability() == "AVX512"):
        return False
    try:
        with Path("/proc/cpuinfo").open("rb") as listing:
            return b"AuthenticAMD" in listing.read(200)
    except OSError:
        return False
