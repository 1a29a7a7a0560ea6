"""Compare an export, as the library that it is for reads it, with the model that it came from."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import zip_longest

import torch
from torch import Tensor

from steadytrain.errors import InputError, shortened
from steadytrain.pretrained.libraries import quiet

TOLERANCE = {"fp32": 1e-3, "fp16": 2e-2}
"""Relative L2 error from the fp32 model, for each output and example."""


class _Mismatch(Exception):
    pass


@contextmanager
def reloading(library: str) -> Iterator[None]:
    """Around the loading and the comparisons. Any failure means that nothing is exported."""
    try:
        with quiet(), torch.no_grad():
            yield
    except Exception as error:  # each library has kinds of its own
        fault = error if isinstance(error, _Mismatch) else f"it fails ({shortened(error)})"
        raise InputError(
            f"Nothing was exported. When {library} reads the export, {fault}. Use --precision "
            "fp32, or else --format safetensors."
        ) from None


def compare_values(what: str, found: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    """`dtype` is the export's."""
    limit = TOLERANCE["fp32" if dtype == torch.float32 else "fp16"]
    if (error := relative_error(found, expected)) > limit:
        raise _Mismatch(f"{what} are off by {error:.2%}, over {limit:.1%}")


def compare_texts(what: str, found: Iterable[object], expected: Iterable[object]) -> None:
    for theirs, ours in zip_longest(found, expected):
        if theirs != ours:
            raise _Mismatch(f"{what} {theirs!r} in place of {ours!r}")


def relative_error(found: Tensor, expected: Tensor) -> float:
    if found.shape != expected.shape or not (found.isfinite().all() and expected.isfinite().all()):
        return math.inf
    return float((found.double() - expected).norm() / expected.double().norm().clamp(min=1e-9))
