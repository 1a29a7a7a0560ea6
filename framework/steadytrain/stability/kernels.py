"""Choose kernels: the attention backend, compiled or eager code, TF32 and cuDNN.

torch has an old and a new switch for TF32, and reading the old one raises while they disagree.
transformers and the compiler read the old one. So `tf32` reads the new one, and sets both.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.backends import cuda, cudnn
from torch.nn.attention import SDPBackend, sdpa_kernel

from steadytrain.stability.layout import find_blocks
from steadytrain.stability.patching import Forward, Patch, is_patchable, patch

_BACKENDS = {
    "math": SDPBackend.MATH,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
}


def use_attention_backend(model: nn.Module, name: str) -> list[Patch]:
    """Patches each module that may attend, since activation checkpointing may call any alone."""
    backends = list(dict.fromkeys([_BACKENDS[name], SDPBackend.MATH]))  # math takes any input
    wrapper = partial(_with_backends, backends)
    return [patch(m, wrapper) for m in model.modules() if is_patchable(m) and _may_attend(m)]


def _may_attend(module: nn.Module) -> bool:
    is_torchs_layer = type(module).__module__.startswith("torch.nn.") and not module._modules
    return not is_torchs_layer


def _with_backends(backends: list[SDPBackend], forward: Forward, /, *args: Any, **kw: Any) -> Any:
    with sdpa_kernel(backends):
        return forward(*args, **kw)


def is_compiled(model: nn.Module) -> bool:
    """By `torch.compile` or `Module.compile`, as a whole or in parts."""
    return any(
        "_orig_mod" in module._modules
        or module._compiled_call_impl
        or _has_compiled_forward(module)
        for module in model.modules()
    )


def _has_compiled_forward(module: nn.Module) -> bool:
    return hasattr(module.forward, "_torchdynamo_orig_callable")


class Uncompiled:
    """Until `remove`, the model runs eagerly, with whatever compiled functions it calls."""

    def __init__(self, model: nn.Module) -> None:
        self._undo = ExitStack()
        entries = {model, *find_blocks(model).values()}
        for module in model.modules():
            # Bypassed, because a graph break would be an error under `fullgraph=True`.
            if "_orig_mod" in module._modules:
                (inner,) = module.children()
                self._set(module, "forward", inner.__call__)
                entries.add(inner)
            if module._compiled_call_impl:
                self._set(module, "_compiled_call_impl", None)
            if _has_compiled_forward(module):
                entries.add(module)
        for module in filter(is_patchable, entries):
            self._undo.callback(patch(module, _eagerly).remove)

    def remove(self) -> None:
        self._undo.close()

    def _set(self, module: nn.Module, name: str, value: Any) -> None:
        self._undo.callback(vars(module).update, {name: getattr(module, name)})
        vars(module)[name] = value


def _eagerly(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_exporting():
        return forward(*args, **kwargs)
    return torch.compiler.disable(_in_eager_stance)(partial(forward, *args, **kwargs))


def _in_eager_stance(call: Callable[[], Any]) -> Any:
    with torch.compiler.set_stance("force_eager"):
        return call()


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
