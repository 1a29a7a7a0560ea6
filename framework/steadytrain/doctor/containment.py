"""Cures for a step that fails in fp32 too. They contain the fault, and spare other samples."""

import math
from contextlib import ExitStack

from torch import Tensor

from steadytrain.doctor import wording
from steadytrain.doctor.cures import WHOLE_MODEL, Cure, Proven
from steadytrain.doctor.findings import Finding
from steadytrain.doctor.replay import Replayer
from steadytrain.doctor.trial import other_steps
from steadytrain.stability.grad_clamp import hook_border_gradients
from steadytrain.stability.guards import Guards
from steadytrain.stability.selection import blocks_and_output

_UNCHANGED = 1e-3  # relative error of the other samples' loss and gradient
_CLAMP_MARGIN = 4  # headroom over this step's healthy gradients, for later steps


def contain(replay: Replayer, cause: Finding, others: list[int] | None) -> Proven | None:
    """`others` are the rows that are not to blame, if some are."""
    if cause.shortfalls:
        cure: Cure = {"zero_infinity": True}
    elif cause.origin.phase == "backward":
        cure = _clamp_at(replay, cause.origin.module or "", others)
    else:
        return None
    cured = replay.if_possible(cure)
    if not (cured and cured.is_finite):
        return None
    proof = "with it, the step is finite"
    healthy = replay.if_possible(rows=others or [])
    if healthy and healthy.is_finite:  # or the loss has its own copy of the failing rows' targets
        spared = replay.if_possible(cure, rows=others)
        if not (spared and max(spared.errors(healthy)) <= _UNCHANGED):
            return None
        proof += ", and the other samples' share unchanged"
    seeds, batches = other_steps(replay)
    outcomes = (other.if_possible(cure) for other in (*seeds, *batches))
    proof += wording.also_finite([bool(outcome and outcome.is_finite) for outcome in outcomes])
    return Proven(cure, proof)


def _clamp_at(replay: Replayer, module: str, healthy_rows: list[int] | None) -> Cure:
    """A gradient clamp whose bound is a round number above the healthy gradients."""
    model, peaks = replay.case.model, [0.0]

    def record(gradient: Tensor) -> Tensor:
        peaks.append(float(gradient.abs().nan_to_num(0, 0, 0).max()))
        return gradient

    with ExitStack() as hooks:
        # The output too: early in training, inner gradients are far smaller than later on.
        for watched in {model, model.get_submodule(module)}:
            for handle in hook_border_gradients(watched, record):
                hooks.enter_context(handle)
        replay.if_possible(rows=healthy_rows)
    bound = 10 ** math.ceil(math.log10(_CLAMP_MARGIN * max(peaks))) if max(peaks) else 1
    modules = [module or WHOLE_MODEL]
    guards = Guards.of(model)
    if guards and guards.stability.grad_clamp is not None:  # one bound serves all: keep the user's
        already = guards.stability.grad_clamp_modules or [
            name or WHOLE_MODEL for name in blocks_and_output(model)
        ]
        return {"grad_clamp_modules": [*already, *modules]}
    return {"grad_clamp": bound, "grad_clamp_modules": modules}
