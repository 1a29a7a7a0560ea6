"""What a report says about each cause, and what to do about it."""

from collections.abc import Iterable

import torch
from torch import nn

from steadytrain.doctor.budget import Resource
from steadytrain.doctor.probes.updates import MASTER_WEIGHTS
from steadytrain.doctor.replay.case import Case
from steadytrain.doctor.report import Cause, Origin, Report, sample_names
from steadytrain.errors import abridge
from steadytrain.stability.cures import parse_overrides

CAUSES: dict[Cause, str] = {
    "fp16_overflow": "a value exceeded fp16's limit of 65,504. The step is finite in fp32.",
    "fp16_underflow": "a small value, such as an epsilon, became zero in fp16. The step is finite "
    "in fp32.",
    "precision_loss": "half precision has too few digits here.",
    "bad_input": "the batch holds values that are not finite, or far larger than in other samples.",
    "unalignable": "CTC has too few frames for a transcript.",
    "undefined_operation": "an operation has no finite result for these inputs, in fp32 too.",
    "overflow": "a value is too large even for fp32.",
    "non_finite_weights": "the model held a non-finite value before the step. No flag can repair "
    "that.",
    "gradient_norm_overflow": "every gradient is finite, but their norm is not. This parameter's "
    "gradient dominates.",
    "non_finite_buffer": "the step made a buffer non-finite.",
    "loss_scale_overflow": "the gradients overflow only because the loss scale is too high.",
    "kernel_fault": "a kernel gave values that are not finite, and another kernel does not.",
    "not_reproduced": "the fault did not reproduce: a replay of the step was finite.",
    "unknown": "the step is not finite, and the doctor could not tell why.",
}
FINITE_UNTOUCHED = "A first replay, with any compiled code left as it is, was finite."
ONLY_COMPILED = "the step is not finite when it is compiled, and finite when it is not."
NO_FP32 = "The step does not run in fp32, so a cure has no reference to match."
HEALTHY = "The step is healthy."
NOT_AGAIN = "If it failed before, the fault did not reproduce."
RAN_OUT: dict[Resource, str] = {
    "replays": "The replay budget ran out, so this report may be incomplete. Raise max_replays.",
    "time": "The other ranks could wait no longer, so this report may be incomplete. Run "
    "`steadytrain diagnose` on the incident.",
    "memory": "A replay ran out of memory, so this report may be incomplete. Diagnose a smaller "
    "batch, or turn on activation checkpointing.",
}
_BY_CAUSE: dict[Cause | None, str] = {
    "fp16_overflow": "Use bf16 or fp32, or keep these values smaller.",
    "fp16_underflow": "Use a larger epsilon, or bf16 or fp32.",
    "precision_loss": "Run this part in fp32.",
    "unalignable": "Fix or remove these samples, subsample less, or give the CTC loss "
    "zero_infinity=True.",
    "gradient_norm_overflow": "Look at the scale of that parameter's inputs, and of the loss.",
    "non_finite_buffer": "Look at the scale of that module's input.",
    "loss_scale_overflow": "This is routine: lower the scale and continue.",
    "not_reproduced": "Look for state outside the model, batch and seed, or for faulty hardware.",
}
_BY_OPERATION = {  # by the start of its name
    ("nll_loss",): "A mean over no labels is NaN, as when all are ignore_index. Sum the loss, and "
    "divide it by the count of labels or by 1, whichever is larger.",
    ("_softmax", "_log_softmax", "_scaled_dot_product"): "If a row is masked whole, keep one "
    "position unmasked, or mask with a finite value.",
    ("_ctc_loss",): "Mask classes with a finite value such as -1e4, not with -inf.",
    ("log",): "Clamp its input above zero.",
    ("sqrt", "rsqrt", "pow"): "Keep its input above zero, with an epsilon or a clamp.",
    ("div", "reciprocal"): "Keep the divisor away from zero, with an epsilon or a clamp.",
    ("_weight_norm",): "A weight of all zeros has no direction. Initialise it otherwise.",
    ("std", "var", "mean"): "It has too few values, or no spread. Handle that case apart.",
    ("acos", "asin", "atanh"): "Clamp its input to just inside -1 and 1.",
}


def proof(errors: tuple[float, float], rounding: float | None, loss_scale: float | None) -> str:
    text = (
        f"with it, the loss is within {errors[0]:.2%} and the gradient within {errors[1]:.2%} of "
        "the fp32 replay's"
    )
    text += f", at a loss scale of {loss_scale:,.0f}" if loss_scale and loss_scale != 1 else ""
    if rounding is not None:
        text += f". Rounding alone moves this model's gradient by {rounding:.1%}"
    return text


def also_holds(seeds: int, batches: int, worst: float, unusable: int) -> str:
    places, text = [], ""
    if seeds:
        places.append(f"under {seeds} other seed{'s' * (seeds > 1)}")
    if batches:
        places.append(f"on {batches} more batch{'es' * (batches > 1)}")
    if places:
        text += f". It holds {' and '.join(places)}, with gradients within {worst:.1%}"
    if unusable:
        text += f". {unusable} of the other steps fail in fp32 too, so they prove nothing"
    return text


def also_finite(finite: list[bool]) -> str:
    return (
        f". It is finite for {sum(finite)} of {len(finite)} other seeds or batches"
        if finite
        else ""
    )


def without_compilation(by_flag: bool) -> str:
    if by_flag:
        return (
            "Remove torch.compile, or give it another backend. In a replay, the step was also "
            "finite after stabilize(model, ['stability.disable_compile=true'])."
        )
    return "Remove torch.compile from the loss function too, or give it another backend."


def unnormalised_ctc(total: float) -> tuple[str, str]:
    """The explanation, and the advice."""
    return (
        "the CTC loss needs normalised log-probabilities, or its value and gradient are wrong. "
        f"Here the probabilities of a typical frame sum to {total:.3g}, not to 1.",
        "Apply log_softmax over the classes, and no other activation, just before the loss.",
    )


def in_the_samples(facts: list[str]) -> str:
    return f" Where it fails, {abridge(facts, 3)}." if facts else ""


def by_the_draw(ids: list[str | int]) -> str:
    subject = f"It met {abridge(sample_names(ids), 3)}, which" if ids else "The batch"
    return f" {subject} passed under another random draw."


def not_compared(error: str) -> str:
    return f"It does not run in fp32 ({error}), so finite but wrong results go undetected."


def only_rounding(loss_error: float, gradient_error: float) -> str:
    return (
        f"Its loss differs from fp32's by {loss_error:.1%} and its gradient by "
        f"{gradient_error:.1%}, because of rounding or gradient underflow. "
        "No module's output is far off."
    )


def finite_but_wrong(loss_error: float, gradient_error: float) -> str:
    return (
        f"The results are finite but wrong: the loss differs from fp32's by {loss_error:.1%} "
        f"and the gradient by {gradient_error:.1%}."
    )


def shortfalls(ids: list[str | int], frames: Iterable[tuple[int, int]]) -> str:
    pairs = zip(ids, frames, strict=True)
    return (
        abridge(
            f"Sample {name} has {had} frames and needs {needed}" for name, (had, needed) in pairs
        )
        + "."
    )


def for_report(report: Report, case: Case) -> str:
    if report.loss_scale and report.loss_scale > case.loss_scale:
        return (
            "Small gradients underflow at your loss scale. Use a GradScaler, or a loss scale of "
            f"about {report.loss_scale:,.0f}."
        )
    return (_with_cure if report.cure else _without_cure)(report, case.model)


def _without_cure(report: Report, model: nn.Module) -> str:
    origin = report.origin
    if report.cause == "bad_input":
        if report.samples:
            return "Fix or remove these samples. No flag can correct them."
        return "Check the code that makes this tensor. No flag can correct it."
    if origin and report.cause == "non_finite_weights":
        return _for_weights(origin, model)
    if report.cause == "overflow":
        advice = ["Clamp the input of exp, before it is taken."] * bool(
            origin and origin.op == "exp"
        )
        if not report.samples and _is_trained(origin, model):
            advice += ["If training made it so large, go back and use a lower learning rate."]
        advice = advice or ["Scale that operation's inputs down."]
        return " ".join([*advice, *_for_blame(report)])
    if report.cause == "undefined_operation":
        op = (origin and origin.op) or ""
        hints = (hint for names, hint in _BY_OPERATION.items() if op.startswith(names))
        hint = next(hints, "Guard that line, for example with an epsilon or a mask.")
        return " ".join([hint, *_for_blame(report)])
    return _BY_CAUSE.get(report.cause, "")


def _with_cure(report: Report, model: nn.Module) -> str:
    cure = parse_overrides(report.cure)
    if "zero_infinity" in cure:
        return "The flag skips such samples. To keep them, fix their text or subsample less."
    if "grad_clamp_modules" in cure:
        return "The clamp only limits the damage. Fix that operation's backward pass if you can."
    if report.cause == "kernel_fault":
        return "The cure may cost speed and memory. Try without it after an upgrade of torch."
    if report.cause == "fp16_overflow" and not report.samples and _is_trained(report.origin, model):
        return "These weights are being trained. If values keep growing, lower the learning rate."
    return ""


def _for_blame(report: Report) -> list[str]:
    if report.blame == "draw":
        return ["Or keep the random draw away from the value that does this."]
    return ["Or fix or remove the samples named."] if report.samples else []


def _for_weights(origin: Origin, model: nn.Module) -> str:
    weight = dict(model.named_parameters()).get(origin.tensor or "")
    if weight is None:
        return "An earlier batch may have spoiled this buffer. Load an earlier checkpoint."
    in_fp16 = weight.dtype == torch.float16
    if not weight.requires_grad:
        fix = "If it is finite in its file, load it in bf16 or fp32." * in_fp16
        return f"It is frozen, so it was loaded like this. {fix or 'Check its file.'}"
    if in_fp16:
        return (
            "It is trained in fp16, where an optimizer such as Adam divides by zero, because its "
            f"epsilon underflows. Load an earlier checkpoint. {MASTER_WEIGHTS}"
        )
    return "An update with a non-finite gradient is the usual cause. Load an earlier checkpoint."


def _is_trained(origin: Origin | None, model: nn.Module) -> bool:
    """Whether most weights are trainable in the smallest module around the fault that has any."""
    name = (origin and origin.module) or ""
    while name and next(model.get_submodule(name).parameters(), None) is None:
        name = name.rpartition(".")[0]
    weights = list(model.get_submodule(name).parameters())
    return 2 * sum(p.numel() for p in weights if p.requires_grad) > sum(p.numel() for p in weights)
