"""What a report says about each cause."""

from collections.abc import Iterable

from steadytrain.doctor.budget import Resource
from steadytrain.doctor.cures import Cure
from steadytrain.doctor.report import Cause
from steadytrain.errors import abridge

_WIDER = "Use bf16 or fp32, or keep these values smaller."

CAUSES: dict[Cause, tuple[str, str]] = {  # the explanation, and the advice if no cure is proven
    "fp16_overflow": (
        "a value exceeded fp16's limit of 65,504. The step is finite in fp32.",
        _WIDER,
    ),
    "fp16_underflow": (
        "a small value, such as an epsilon, became zero in fp16. The step is finite in fp32.",
        "Use a larger epsilon, or bf16 or fp32.",
    ),
    "precision_loss": ("half precision has too few digits here.", "Run this part in fp32."),
    "bad_input": (
        "the batch holds values that are not finite, or far larger than in other samples.",
        "Fix or remove these samples. No flag can correct them.",
    ),
    "unalignable": (
        "CTC has too few frames for a transcript.",
        "Fix or remove these samples, subsample less, or give the CTC loss zero_infinity=True.",
    ),
    "undefined_operation": (
        "an operation has no finite result for these inputs, in fp32 too.",
        "Guard that line, for example with an epsilon or a mask, or remove the samples named.",
    ),
    "overflow": (
        "a value is too large even for fp32.",
        "If the weights have grown this large, go back to a checkpoint at a lower learning rate.",
    ),
    "non_finite_weights": (
        "the model held a non-finite value before the step.",
        "Load an earlier checkpoint. No flag can repair weights.",
    ),
    "gradient_norm_overflow": (
        "every gradient is finite, but their norm is not. This parameter's gradient dominates.",
        "Look at the scale of that parameter's inputs and of the loss, or lower the learning rate.",
    ),
    "non_finite_buffer": (
        "the step made a buffer non-finite.",
        "Look at the scale of that module's input.",
    ),
    "loss_scale_overflow": (
        "the gradients overflow only because the loss scale is too high.",
        "This is routine: lower the scale and continue.",
    ),
    "kernel_fault": (
        "a kernel gave values that are not finite, and another kernel does not.",
        "The eager step has a fault too. Set stability.disable_compile=true, and diagnose again.",
    ),
    "not_reproduced": (
        "the fault did not reproduce: a replay of the step was finite.",
        "Look for state outside the model, batch and seed, or for faulty hardware.",
    ),
    "unknown": ("the step is not finite, and the doctor could not tell why.", ""),
}
ONLY_COMPILED = "the step is not finite when it is compiled, and finite when it is not."
NO_FP32 = "The step does not run in fp32, so a cure has no reference to match."
HEALTHY = "The step is healthy. If it failed before, the fault did not reproduce."
RAN_OUT: dict[Resource, str] = {
    "replays": "The replay budget ran out, so this report may be incomplete. Raise max_replays.",
    "time": "The other ranks could wait no longer, so this report may be incomplete. Run "
    "`steadytrain diagnose` on the incident.",
    "memory": "A replay ran out of memory, so this report may be incomplete. Diagnose a smaller "
    "batch, or turn on activation checkpointing.",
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


def needs_loss_scale(scale: float) -> str:
    return (
        "Small gradients underflow at your loss scale. Use a GradScaler, or a loss scale of "
        f"about {scale:,.0f}."
    )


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


def advice_with(cure: Cure, cause: Cause | None) -> str:
    if "zero_infinity" in cure:
        return "The flag skips such samples. To keep them, fix their text or subsample less."
    if "grad_clamp_modules" in cure:
        return "The clamp only limits the damage. Fix that operation's backward pass if you can."
    if cause == "kernel_fault":
        return "The cure may cost speed and memory. Try without it after an upgrade of torch."
    if cause == "fp16_overflow":
        return "If values keep growing after the cure, the learning rate may be too high."
    return ""
