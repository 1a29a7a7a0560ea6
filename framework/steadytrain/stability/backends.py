"""Choices of kernel, changed for the length of a `with` block. torch's are process-wide.

torch has an old and a new switch for TF32, and reading the old one raises while they disagree.
transformers and the compiler read the old one. So these read the new one, and set both.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.backends import cuda, cudnn


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """torch allows it in convolutions by default. A caller who allowed it in matmuls keeps that."""
    layers = [cudnn.conv, cudnn.rnn]  # type: ignore[attr-defined]
    with ExitStack() as stack:
        stack.enter_context(_switched(cudnn, layers, allowed))
        if allowed:
            stack.enter_context(_switched(cuda.matmul, [cuda.matmul], True))
        yield


@contextmanager
def true_fp32() -> Iterator[None]:
    """No TF32 at all, whatever the caller allowed."""
    before = cuda.matmul.fp32_precision
    try:
        if before == "tf32":  # the old switch would lose a caller's "medium"
            cuda.matmul.fp32_precision = "ieee"
        with tf32(allowed=False):
            yield
    finally:
        cuda.matmul.fp32_precision = before


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """For inputs of many shapes: cuDNN builds a plan for each, which takes longer than a step."""
    before = cuda.cudnn_sdp_enabled()
    cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        cuda.enable_cudnn_sdp(before)


@contextmanager
def _switched(old: Any, new: list[Any], allowed: bool) -> Iterator[None]:
    before = [switch.fp32_precision for switch in new]
    if all((value == "tf32") == allowed for value in before):
        yield
        return
    old.allow_tf32 = allowed
    try:
        yield
    finally:
        old.allow_tf32 = not allowed
        for switch, value in zip(new, before, strict=True):
            switch.fp32_precision = value
