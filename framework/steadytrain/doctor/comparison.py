"""Find where a half-precision step goes wrong while all its results stay finite."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from steadytrain.doctor import tensors
from steadytrain.doctor.cures import Cure
from steadytrain.doctor.findings import Finding
from steadytrain.doctor.replay import Outcome, Replayer
from steadytrain.doctor.sites import Site

_BEYOND_ROUNDING = 0.2  # relative error of a module's output
_VALUES_KEPT = 8192


def silent_fault(
    replay: Replayer, cure: Cure, outcome: Outcome, reference: Outcome
) -> Finding | None:
    """Both outcomes are traced. None means that they differ by no more than rounding."""
    if finding := absorbed_overflow(outcome, reference):
        return finding
    exact = _module_outputs(replay, lambda: replay(in_fp32=True))
    for call, output in _module_outputs(replay, lambda: replay(cure, only_compared=True)).items():
        if call in exact and exact[call].shape == output.shape:
            expected, found = (t.nan_to_num(0, 0, 0).double() for t in (exact[call], output))
            if (found - expected).norm() > _BEYOND_ROUNDING * expected.norm():
                return Finding.at(Site(False, call[0], None, None), output=output)
    return None


def absorbed_overflow(outcome: Outcome, reference: Outcome) -> Finding | None:
    """As when 1 / inf gives 0, or a model clips its stream. A mask's -inf does no harm."""
    assert outcome.tracer and reference.tracer
    also_in_fp32 = {finding.place for finding in reference.tracer.findings}
    for finding in outcome.tracer.findings:
        if finding.site and not finding.looks_like_mask and finding.place not in also_in_fp32:
            return finding
    return None


def _module_outputs(replay: Replayer, run: Callable[[], Any]) -> dict[tuple[str, int], Tensor]:
    """By module and call, in the order in which they finish."""
    outputs: dict[tuple[str, int], Tensor] = {}

    def recorder(name: str) -> Any:
        calls: list[None] = []

        def record(module: Any, args: Any, output: Any) -> None:
            for tensor in tensors.float_tensors(output):
                if not tensor.is_complex():
                    outputs[name, len(calls)] = _sample(tensor.detach())
                    calls.append(None)

        return record

    with ExitStack() as hooks:
        for name, module in replay.case.model.named_modules():
            hooks.enter_context(module.register_forward_hook(recorder(name)))
        run()
    return outputs


def _sample(tensor: Tensor) -> Tensor:
    """Few enough values to keep for every module, at a stride that meets every channel."""
    if tensor.numel() <= _VALUES_KEPT:
        return tensor.clone()
    stride = tensor.numel() // _VALUES_KEPT | 1
    while math.gcd(stride, tensor.numel()) > 1:
        stride += 2
    return tensor.flatten()[::stride].clone()
