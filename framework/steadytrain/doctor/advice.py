"""What to do about a fault, from what the diagnosis has shown."""

import torch
from torch import nn

from steadytrain.doctor.case import Case
from steadytrain.doctor.cures import parse_overrides
from steadytrain.doctor.report import Cause, Origin, Report
from steadytrain.doctor.updates import MASTER_WEIGHTS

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
