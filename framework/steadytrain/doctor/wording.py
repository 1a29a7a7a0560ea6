"""What a report says about each cause."""

from collections.abc import Iterable

from steadytrain.doctor.budget import Resource
from steadytrain.doctor.report import Cause, sample_names
from steadytrain.errors import abridge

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
