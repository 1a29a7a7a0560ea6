"""The one place that decides what happens to a step. It sees only numbers."""

import math
from typing import Any, Protocol

from steadytrain.guard.spikes import DivergenceWatch, SpikeDetector
from steadytrain.guard.verdict import Action, StepKind, Verdict
from steadytrain.stability.flags import Stability


class Checkpoints(Protocol):
    def is_intact(self, step: int) -> bool: ...


class Policy:
    def __init__(self, stability: Stability) -> None:
        self._stability = stability
        self._spikes, self._divergence = SpikeDetector(stability), DivergenceWatch()
        self._bad_in_a_row = self._rollbacks = 0
        self._checkpoints: Checkpoints | None = None
        self.good_step: int | None = None
        """The newest checkpoint whose weights have since made a healthy update."""
        self._untried_step: int | None = None

    def heals(self, cure: list[str]) -> bool:
        """Whether to apply a proven cure, and take the step again before deciding."""
        return bool(cure) and self._stability.heal

    def decide(
        self,
        step: int,
        loss: float | None,
        grad_norm: float,
        *,
        fault: str | None = None,
        update_is_safe: bool = True,
        has_cure: bool = False,
    ) -> Verdict:
        """`loss` is None if no sample counted. `fault` says what is not finite, if anything."""
        verdict = Verdict(
            step, StepKind.HEALTHY, Action.UPDATE, math.nan if loss is None else loss, grad_norm
        )
        if fault or not (math.isfinite(loss or 0) and math.isfinite(grad_norm)):
            verdict.kind = StepKind.NON_FINITE
            verdict.reason = fault or "the loss or the gradient's norm is not finite"
            self._after_bad_step(verdict, has_cure)
        elif not update_is_safe:
            verdict.kind = StepKind.UNSAFE_UPDATE
            verdict.reason = "the update could overflow the weights; lower the learning rate"
            self._after_bad_step(verdict, has_cure)
        elif loss is None:
            verdict.kind, verdict.action = StepKind.EMPTY, Action.SKIP
            verdict.reason = "every sample was zeroed or unreadable"
        elif spike := self._spikes.check(loss, grad_norm):
            verdict.kind, verdict.action, verdict.reason = StepKind.SPIKE, Action.SKIP, spike
        elif divergence := self._divergence.check(loss):
            verdict.kind, verdict.reason = StepKind.DIVERGED, divergence
            self._after_divergence(verdict)
        else:
            self._after_healthy_step(loss)
        return verdict

    def allow_rollbacks(self, checkpoints: Checkpoints) -> None:
        """By a loop that will carry out `Action.ROLL_BACK`, and then call `note_rollback`."""
        self._checkpoints = checkpoints

    def note_checkpoint(self, step: int) -> None:
        """Not for one that a signal asked for, or stopping a run would change its course."""
        self._untried_step = step

    def note_rollback(self, earlier: dict[str, Any]) -> None:
        """`earlier` is the checkpoint's `state_dict`. The budget is not restored with it."""
        self._load_history(earlier)
        self._divergence.begin_probation()
        self._bad_in_a_row, self._untried_step = 0, None
        self._rollbacks += 1

    def state_dict(self) -> dict[str, Any]:
        return {
            "spikes": self._spikes.state_dict(),
            "divergence": self._divergence.state_dict(),
            "bad_in_a_row": self._bad_in_a_row,
            "rollbacks": self._rollbacks,
            "steps": [self.good_step, self._untried_step],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._load_history(state)
        self._bad_in_a_row, self._rollbacks = state["bad_in_a_row"], state["rollbacks"]
        self.good_step, self._untried_step = state["steps"]

    def _after_healthy_step(self, loss: float) -> None:
        if self._untried_step and loss <= self._divergence.limit:
            self.good_step = self._untried_step
        self._bad_in_a_row, self._untried_step = 0, None

    def _after_bad_step(self, verdict: Verdict, has_cure: bool) -> None:
        flags = self._stability
        self._bad_in_a_row += 1
        if flags.inf_check == "raise":
            self._stop(verdict, "inf_check=raise")
        elif flags.on_bad_step == "raise":
            self._stop(verdict, "on_bad_step=raise")
        elif self._bad_in_a_row < flags.max_bad_steps:
            verdict.action = Action.SKIP
        elif not has_cure and self._can_roll_back():  # with a cure, the weights are not to blame
            verdict.action, verdict.rollback_to = Action.ROLL_BACK, self.good_step
        else:
            self._stop(verdict, f"max_bad_steps={flags.max_bad_steps}, all in a row")

    def _after_divergence(self, verdict: Verdict) -> None:
        allowed, self._bad_in_a_row = self._stability.max_rollbacks, 0
        if self._can_roll_back():
            verdict.action, verdict.rollback_to = Action.ROLL_BACK, self.good_step
        elif 0 < allowed <= self._rollbacks:
            self._stop(verdict, f"max_rollbacks={allowed}")
        else:  # the update goes ahead, with a warning
            self._divergence.start_afresh()

    def _stop(self, verdict: Verdict, limit: str) -> None:
        verdict.action, verdict.limit = Action.STOP, f"stability.{limit}"
        self._bad_in_a_row = 0  # a resumed run gets a fresh allowance

    def _can_roll_back(self) -> bool:
        if self._checkpoints is None or self.good_step is None:
            return False
        has_budget = self._rollbacks < self._stability.max_rollbacks
        return has_budget and self._checkpoints.is_intact(self.good_step)

    def _load_history(self, state: dict[str, Any]) -> None:
        self._spikes.load_state_dict(state["spikes"])
        self._divergence.load_state_dict(state["divergence"])
