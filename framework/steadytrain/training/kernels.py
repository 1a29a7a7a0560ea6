"""Suit a CPU's use of oneDNN, which builds a kernel for each shape, to the data."""

import os
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from steadytrain.data.dataset import Dataset
from steadytrain.stability.precision import compute_dtype

_FEWEST_ROWS = 2000  # fewer do not repay oneDNN's reordering of the weights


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


class ConvolvingLinear(nn.Linear):
    """Trains on many fp32 rows as a 1 x 1 convolution."""

    def forward(self, x: Tensor) -> Tensor:
        if (
            not self.training
            or torch.compiler.is_compiling()  # its copies between layouts cost more than is gained
            or is_in_torch_dispatch_mode(False)  # the doctor should name the product as written
            or compute_dtype(x) != torch.float32
            or x.numel() < _FEWEST_ROWS * self.in_features
        ):
            return super().forward(x)
        picture = x.reshape(1, len(x), -1, x.shape[-1]).permute(0, 3, 1, 2)  # channels last
        product = functional.conv2d(picture, self.weight[:, :, None, None], self.bias)
        return product.permute(0, 2, 3, 1).contiguous().view(*x.shape[:-1], self.out_features)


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
