"""Cures that are not about precision: contain a fault of fp32 too, or avoid a faulty kernel."""

import math
from contextlib import ExitStack

from torch import Tensor

from steadytrain.doctor.causes import wording
from steadytrain.doctor.cures.trial import Trial, beyond_rounding, other_steps
from steadytrain.doctor.replay.replayer import Replayer
from steadytrain.doctor.replay.trace import Finding
from steadytrain.stability.applying import Guards
from steadytrain.stability.cures import WHOLE_MODEL, Cure, Proven
from steadytrain.stability.grad_clamp import hook_border_gradients
from steadytrain.stability.layout import find_blocks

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
        already = guards.stability.grad_clamp_modules or [WHOLE_MODEL, *find_blocks(model)]
        return {"grad_clamp_modules": [*already, *modules]}
    return {"grad_clamp": bound, "grad_clamp_modules": modules}


def is_in_attention(finding: Finding | None) -> bool:
    return bool(finding and (finding.origin.op or "").startswith("_scaled_dot_product"))


def other_attention_backend(replay: Replayer, finding: Finding | None) -> Proven | None:
    """Fused ones first: math keeps every attention weight, which may not fit in memory."""
    failed = (finding and finding.origin.op) or ""
    is_on_gpu = replay.case.device.type == "cuda" and is_in_attention(finding)
    fused = [name for name in ("efficient", "flash") if is_on_gpu and name not in failed]
    proofs = (prove(replay, {"attention_backend": name}) for name in (*fused, "math"))
    return next(filter(None, proofs), None)


def prove(replay: Replayer, cure: Cure, untouched: bool = False) -> Proven | None:
    """The fp32 reference has the cure too, or it would meet the same kernel."""
    cured, case = replay.on(replay.case, cure), replay.case
    if (plain := cured.if_possible()) is None or not plain.is_finite:
        return None
    if untouched:  # compiled code outside the model is out of a flag's reach
        as_run = cured.on(case).if_possible(untouched=True)
        if not (as_run and as_run.is_finite):
            return None
    proof = "with it, the step is finite"
    if case.precision != "fp32" and (trial := Trial.of(cured)):
        outcome = trial.attempt({}, case.loss_scale)
        if not (outcome and outcome.is_finite):
            return None
        # An error that no module shows is the rounding that a healthy step has too.
        if not trial.is_right(outcome) and beyond_rounding(outcome, trial.reference):
            return None
        rounding = None if trial.is_exact(outcome) else trial.rounding[1]
        proof = wording.proof(outcome.errors(trial.reference), rounding, None)
    seeds, batches = other_steps(cured)
    outcomes = (other.if_possible() for other in (*seeds, *batches))
    return Proven(cure, proof + wording.also_finite([bool(o and o.is_finite) for o in outcomes]))
