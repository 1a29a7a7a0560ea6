"""Cures for a NaN that is a kernel's own: the same mathematics is finite by another route."""

from steadytrain.doctor import wording
from steadytrain.doctor.comparison import beyond_rounding
from steadytrain.doctor.cures import Cure, Proven
from steadytrain.doctor.findings import Finding
from steadytrain.doctor.replay import Replayer
from steadytrain.doctor.trial import Trial, other_steps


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
