"""How close a healthy model is to overflowing fp16."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from steadytrain.doctor.replay.tensors import float_tensors
from steadytrain.stability.buffers import BufferSnapshot
from steadytrain.stability.layout import find_blocks
from steadytrain.stability.precision import FP16_MAX, no_autocast

log = logging.getLogger(__name__)

_LOW_HEADROOM = 4.0
_LARGE_LOGIT, _LOGIT_GROWTH = 1000.0, 4.0


class HeadroomWatch:
    def __init__(self, model: nn.Module, is_sharded: bool = False) -> None:
        self._model, self._is_sharded = model, is_sharded
        self._warned_at: dict[str, float] = {}

    def measure(
        self, forward: Callable[[], object], step: int, first_logit: float | None = None
    ) -> dict[str, float]:
        """Runs `forward` once more, so that ordinary steps carry no hook.

        `first_logit` is the largest at the start of the run: some healthy models have huge ones.
        It raises only if a sharded model's pass does, as the other ranks then wait for this one.
        """
        finished: list[object] = []
        try:
            return self._measure(lambda: finished.append(forward()), step, first_logit or 0.0)
        except Exception as error:
            if self._is_sharded and not finished:
                raise
            if self._is_news("failure", 1):
                log.warning(
                    "The doctor failed to measure headroom, and training continues: %r", error
                )
            return {}

    def _measure(
        self, forward: Callable[[], object], step: int, first_logit: float
    ) -> dict[str, float]:
        blocks = find_blocks(self._model)
        seen: list[tuple[str, str, bool, Tensor]] = []  # block, module, is it fp16, peak
        failures: list[Exception] = []

        def recorder(block: str, name: str) -> Any:
            def record(module: nn.Module, args: Any, output: Any) -> None:
                with _noting(failures):
                    for tensor in float_tensors(output):
                        peak = tensor.abs().nan_to_num(0, 0, 0).max().float()
                        seen.append((block, name, tensor.dtype == torch.float16, peak))

            return record

        with ExitStack() as stack, torch.no_grad():
            stack.callback(BufferSnapshot(self._model).restore)
            for block_name, block in (blocks or {"model": self._model}).items():
                for name, module in block.named_modules(prefix=block_name):
                    stack.enter_context(module.register_forward_hook(recorder(block_name, name)))
            logits = stack.enter_context(AttentionLogits(failures))
            forward()
        if failures:
            raise failures[0]

        metrics: dict[str, float] = {}
        peaks = torch.stack([peak for *_, peak in seen]).tolist() if seen else []
        for (block_name, name, is_fp16, _), peak in zip(seen, peaks, strict=True):
            if peak:
                key = f"headroom/{block_name}"
                metrics[key] = min(metrics.get(key, math.inf), FP16_MAX / peak)
            if is_fp16 and peak * _LOW_HEADROOM > FP16_MAX and self._is_news(block_name, peak):
                log.warning(
                    "Step %d: the fp16 output of '%s' reaches %.0f, within %.1fx of overflow. "
                    "Consider the fp32 flags, stability.fp32_modules=[%s] or stability.heal=true.",
                    *(step, name, peak, FP16_MAX / peak, block_name),
                )
        if (largest := logits.largest) is not None:
            metrics["attention/max_logit"] = largest
            limit = max(_LARGE_LOGIT, _LOGIT_GROWTH * first_logit)
            if limit < largest < math.inf and self._is_news("attention", largest):
                log.warning(
                    "Step %d: an attention logit has grown to %.0f, which can precede divergence. "
                    "Consider QK-norm or a lower optim.lr.",
                    *(step, largest),
                )
        return metrics

    def _is_news(self, subject: str, peak: float) -> bool:
        """Warn again only when it has doubled."""
        if peak < 2 * self._warned_at.get(subject, 0.0):
            return False
        self._warned_at[subject] = peak
        return True


@contextmanager
def _noting(failures: list[Exception]) -> Iterator[None]:
    """The forward pass has to go on, because other ranks may be gathering weights with this one."""
    try:
        yield
    except Exception as error:
        failures.append(error)


class AttentionLogits(TorchFunctionMode):
    """The fused kernel never shows its logits, so they are computed again beside it."""

    def __init__(self, failures: list[Exception]) -> None:
        super().__init__()
        self._failures = failures
        self._peaks: list[Tensor] = []

    @property
    def largest(self) -> float | None:
        return float(torch.stack(self._peaks).max()) if self._peaks else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention:
            with _noting(self._failures):
                self._measure(dict(zip(("query", "key"), args, strict=False)) | kwargs)
        return func(*args, **kwargs)

    def _measure(self, given: dict[str, Any]) -> None:
        query, key = given["query"].float(), given["key"].float()
        if given.get("enable_gqa"):
            key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
        scale = given.get("scale") or query.shape[-1] ** -0.5
        with no_autocast(query):
            for rows in query.split(256, -2):  # bounds the memory
                self._peaks.append((rows @ key.mT).abs().max() * scale)
