"""What the guard found in a step and did about it, and the count and log of those verdicts."""

import logging
import math
from collections import defaultdict
from dataclasses import dataclass, field
from enum import StrEnum

from steadytrain.doctor.report import Report, sample_names
from steadytrain.errors import TrainingError, abridge, printable
from steadytrain.guard.blow_ups import BlowUp
from steadytrain.stability.flags import ClampBounds, Stability
from steadytrain.stability.layout import describe

log = logging.getLogger(__name__)

_NAMED_IN_FULL = 5
_STEPS_BETWEEN_TOTALS = 100
_COUNTS = (
    "skipped_steps",
    "spikes",
    "rollbacks",
    "zeroed_samples",
    "unreadable_samples",
    "clamped_values",
    "clamped_infinities",
    "clipped_steps",
    "loss_scale_overflows",
)


class StepKind(StrEnum):
    """What the step was like."""

    HEALTHY = "healthy"
    NON_FINITE = "non_finite"
    """The loss, a gradient or a buffer is NaN or infinite."""
    UNSAFE_UPDATE = "unsafe_update"
    """At this learning rate, the update could overflow the weights."""
    SPIKE = "spike"
    """The loss or the gradient norm is finite, and far above its range. The update is bounded."""
    DIVERGED = "diverged"
    """Training has blown up: the loss has risen far, or stalled after the weights grew suddenly."""
    EMPTY = "empty"
    """No sample counted towards the loss."""
    OVERFLOW = "overflow"
    """Only the loss scale was too high. The scaler of another library's loop skips the step."""
    UNFINISHED = "unfinished"
    """More micro-batches are to come. Only under Accelerate's gradient accumulation."""


class Action(StrEnum):
    """What follows from the step. Only `UPDATE` changes weights, buffers or optimizer state."""

    UPDATE = "update"
    SKIP = "skip"
    ROLL_BACK = "roll_back"
    """Go back to a checkpoint. Only steadytrain's own trainer is told to."""
    STOP = "stop"
    ACCUMULATE = "accumulate"
    """Keep the gradients of an unfinished step."""


@dataclass
class Verdict:
    """What happened in a step. It is the same on every rank. Hooks know it as `StepResult`."""

    step: int
    """Counted from 1, skipped steps included."""
    kind: StepKind
    action: Action
    loss: float = math.nan
    """The mean over micro-batches and ranks. NaN if any loss was not finite."""
    grad_norm: float = math.nan
    """Unscaled, and before clipping."""
    reason: str = ""
    """What was wrong, unless the step was healthy."""
    report: Report | None = None
    """The doctor's diagnosis of a bad step or of a silent fault, also if it was then healed."""
    healed: list[str] = field(default_factory=list)
    """The cure that was applied before the step was taken again."""
    clipped: bool = False
    overflows: int = 0
    """How often the loss scale was lowered."""
    clamped: dict[str, tuple[int, int]] = field(default_factory=dict)
    """By module: the gradient values that were clamped, and the infinite ones among them."""
    samples: int = 0
    """How many samples counted. With a scalar loss, each micro-batch is one."""
    suspects: list[str] = field(default_factory=list)
    """The samples whose loss was not finite or, in a spike, the one with the largest."""
    zeroed: list[str] = field(default_factory=list)
    """The samples that `zero_infinity` removed from the loss."""
    metrics: dict[str, float] = field(default_factory=dict)
    """`loss`, `grad_norm` and the means of a recipe's own metrics. Empty without an update."""
    max_norm: float = math.inf
    """Internal. The norm that the gradient is clipped to."""
    rollback_to: int | None = None
    limit: str = ""
    """With `Action.STOP`, the setting that calls for it."""
    blow_up: BlowUp | None = None
    """Internal. On the step that reveals one, and on one that ends in a rollback or a stop."""
    is_rescue: bool = False
    """Internal. With `Action.ROLL_BACK`: go on at `lr_to_try`."""

    @property
    def lr_to_try(self) -> float | None:
        """If training has blown up, a peak learning rate that should be safe."""
        return (self.blow_up and self.blow_up.lr_to_try) or None

    @property
    def updated(self) -> bool:
        return self.action is Action.UPDATE

    @property
    def skipped(self) -> bool:
        """Left out for a fault of its own, which a step that only reveals divergence has not."""
        blameless = StepKind.DIVERGED, StepKind.OVERFLOW, StepKind.UNFINISHED
        return not self.updated and self.kind not in blameless

    @property
    def fault(self) -> str | None:
        """What made the step bad, if it was."""
        is_bad = not (self.updated or self.kind in (StepKind.SPIKE, StepKind.EMPTY))
        return self.reason if is_bad else None

    @property
    def spike(self) -> str | None:
        """What was far outside its recent range, if the step was a spike."""
        return self.reason if self.kind is StepKind.SPIKE else None

    @property
    def was_finite(self) -> bool:
        return self.kind is not StepKind.NON_FINITE

    @property
    def is_usual(self) -> bool:
        """Internal. Healthy at the first attempt."""
        return self.kind is StepKind.HEALTHY and not (self.healed or self.overflows)

    @property
    def cure(self) -> list[str]:
        """Proven, and not yet applied."""
        return self.report.cure if self.report and not self.healed else []

    def error(self, advice: str = "") -> TrainingError:
        """For `Action.STOP`."""
        is_ruined = self.blow_up is not None and self.kind is not StepKind.DIVERGED
        if self.blow_up and is_ruined:
            advice += f" Training has blown up: {self.blow_up.reason}. {self.blow_up.advice}"
            advice += " The weights are damaged, so start from earlier ones."
        elif self.blow_up:
            advice = f" {self.blow_up.advice} Raise that limit to roll back once more."
        error = TrainingError(
            f"Stopped at step {self.step} ({self.limit}), because {self.reason}.{advice}"
        )
        error.cure, error.can_go_on = self.cure, not is_ruined
        return error


StepResult = Verdict


class StepCounters:
    def __init__(self, stability: Stability, logs: bool = True) -> None:
        """Every rank counts, and one `logs`."""
        self._stability, self._logs = stability, logs
        self.counts = dict.fromkeys(_COUNTS, 0)
        self._named: dict[str, set[object]] = defaultdict(set)
        self._unreported: set[str] = set()

    def count(self, verdict: Verdict) -> None:
        step, reason = verdict.step, verdict.reason
        for sample in verdict.zeroed:
            message = f"zero_infinity left {sample} out of the loss"
            self._add("zeroed_samples", 1, step, message, about=sample)
        self._count_clamps(verdict)
        if verdict.overflows:
            retaken = "it was taken again at a lower loss scale"
            outcome = "the scaler skipped it" if verdict.kind is StepKind.OVERFLOW else retaken
            message = f"fp16 gradients overflowed, so {outcome}"
            self._add("loss_scale_overflows", verdict.overflows, step, message, level=logging.INFO)
        if verdict.kind is StepKind.SPIKE:
            if verdict.samples > 1:
                reason += f"; the largest loss is that of {verdict.suspects[0]}"
            self.counts["skipped_steps"] += verdict.skipped
            action = "skipped" if verdict.skipped else "bounded"
            self._add("spikes", 1, step, f"{action} as a spike, because {reason}")
        elif verdict.skipped:
            self._add("skipped_steps", 1, step, f"skipped, because {reason}{_blamed(verdict)}")
        if (blow_up := verdict.blow_up) and not (verdict.is_rescue or verdict.limit):
            self._log(f"Step {step}: training has blown up: {blow_up.reason}. {blow_up.advice}")
        self.counts["clipped_steps"] += verdict.clipped
        if step % _STEPS_BETWEEN_TOTALS == 0:
            self.log_totals(step)

    def count_unreadable(self, step: int, problem: str) -> None:
        self._add("unreadable_samples", 1, step, f"left out: {problem}", about=problem)

    def count_rollback(self, step: int, target: int, reason: str, lr: float | None) -> None:
        self.counts["rollbacks"] += 1
        self._log(
            f"Step {step}: rolled back to step {target} ({self.counts['rollbacks']} of at most "
            f"{self._stability.max_rollbacks}), because {reason}. The {step - target} batches "
            "between are skipped." + (f" The learning rate is now {lr:g}." if lr else "")
        )

    def log_totals(self, step: int) -> None:
        if self._unreported:
            totals = ", ".join(f"{kind} {self.counts[kind]}" for kind in sorted(self._unreported))
            self._log(f"Totals by step {step}: {totals}")
            self._unreported.clear()

    def _count_clamps(self, verdict: Verdict) -> None:
        for module, (values, infinite) in verdict.clamped.items():
            place = f"gradient values at {describe(module)}"
            message = f"grad_clamp changed {values} {place}"
            self._add("clamped_values", values, verdict.step, message, module, logging.INFO)
            if infinite and ClampBounds.parse(self._stability.grad_clamp).warn:
                message = f"grad_clamp met {infinite} infinite {place}"
                self._add("clamped_infinities", infinite, verdict.step, message)
            else:
                self.counts["clamped_infinities"] += infinite

    def _add(
        self,
        kind: str,
        amount: int,
        step: int,
        message: str,
        about: str | None = None,
        level: int = logging.WARNING,
    ) -> None:
        """Name the first few of a kind in full, and each sample or module only once."""
        self.counts[kind] += amount
        named, subject = self._named[kind], step if about is None else about
        if len(named) < _NAMED_IN_FULL and subject not in named:
            named.add(subject)
            self._log(f"Step {step}: {message}", level)
        else:
            self._unreported.add(kind)

    def _log(self, message: str, level: int = logging.WARNING) -> None:
        if self._logs:
            log.log(level, "%s", printable(message))


def _blamed(verdict: Verdict) -> str:
    """A report is logged once for each kind of fault, and later steps have other samples."""
    report = verdict.report
    if not (report and report.samples) or report.samples == verdict.suspects:
        return ""
    files = f" ({abridge(report.files, 3)})" if report.files else ""
    return f"; the doctor blames {abridge(sample_names(report.samples), 3)}{files}"
