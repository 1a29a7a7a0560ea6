"""Mark the doctor's report on a case, and try its cure in a plain loop."""

import copy
import re
from typing import Any

import torch

import steadytrain
from field.case import CPU, Case
from steadytrain import Report
from steadytrain.seeding import seed_all
from steadytrain.stability.nested import map_tensors
from steadytrain.stability.precision import autocast, fast_matmuls, widen

_FRESH_BATCHES, _LOSS_TOLERANCE = 6, 0.02
_LOWER_SCALES = (1, 2**-5, 2**-10, 2**-16)


def diagnose(case: Case) -> Report:
    trained = [p for p in case.model.parameters() if p.requires_grad]
    optimizer = case.optimizer(trained) if case.optimizer else None
    step = case.model, case.loss_fn, case.batch, case.precision
    return steadytrain.diagnose(*step, optimizer=optimizer, loss_scale=case.loss_scale)


def marks(case: Case, report: Report) -> dict[str, bool]:
    """By question that the case asks, whether the answer is right. It applies the cure."""
    if case.is_healthy:
        return {"quiet": report.cause is None}
    origin = report.origin
    found = {"detects": report.cause is not None}
    if case.op:
        found["operation"] = bool(origin and re.fullmatch(case.op, origin.op or ""))
    if case.module:
        found["module"] = bool(origin and (origin.module or "").endswith(case.module))
    if case.rows is not None:
        found["sample" if case.rows else "blames none"] = report.samples == case.rows
    if case.cause:
        found["cause"] = bool(re.fullmatch(case.cause, report.cause or ""))
    if case.clue:
        found["clue"] = bool(re.search(case.clue, str(report)))
    if case.curable:
        return found | {"cure": bool(report.cure) and _holds(case, report.cure)}
    return found | {"no false cure": not report.cure}


def plain_step(case: Case, batch: Any, loss_scale: float) -> float:
    """Forward and backward, as in a user's loop."""
    seed_all(case.seed, CPU)
    case.model.zero_grad()
    with fast_matmuls(CPU, case.precision):
        with autocast(CPU, case.precision):
            loss = case.loss_fn(case.model, batch)
        (loss.float() * loss_scale).backward()
    return loss.item()


def _holds(case: Case, cure: list[str]) -> bool:
    """On fresh batches, with an update after each. The first one's loss must be that of fp32."""
    assert case.fresh
    exact = copy.copy(case)
    exact.model = copy.deepcopy(getattr(case.model, "_orig_mod", case.model)).float()
    exact.precision = "fp32"
    steadytrain.stabilize(case.model, cure)
    trained = [p for p in case.model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-5)
    for number, batch in enumerate([case.fresh() for _ in range(_FRESH_BATCHES)]):
        case.seed = exact.seed = 100 + number
        for scale in (case.loss_scale * share for share in _LOWER_SCALES):  # as a scaler would
            loss = plain_step(case, batch, scale)
            if all(p.grad.div_(scale).isfinite().all() for p in trained if p.grad is not None):
                break
        else:
            return False
        is_compared = not number and case.precision != "fp32"
        expected = plain_step(exact, map_tensors(widen, batch), 1.0) if is_compared else loss
        if not abs(loss - expected) <= _LOSS_TOLERANCE * abs(expected):
            return False
        optimizer.step()
    return True
