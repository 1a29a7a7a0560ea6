"""Decide what happens to a step, from its loss and gradient norm. Start at `Policy.decide`."""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from steadytrain.guard.blow_ups import WINDOW, BlowUp, BlowUpWatch, Rates, of_loss
from steadytrain.guard.verdict import Action, StepKind, Verdict
from steadytrain.stability.flags import Stability

_TRIAL_STEPS = WINDOW + 5
_RANGE_STEPS, _LEAST_STEPS = 100, 10
_TREND_STEPS, _PROBATION_STEPS = 25, 5
_MOST_SUSPECTS = 1000


class Policy:
    def __init__(self, stability: Stability) -> None:
        self._stability = stability
        self._spikes, self._divergence = SpikeDetector(stability), DivergenceWatch()
        self.blow_ups, self._rates = BlowUpWatch(), Rates()
        self._bad_in_a_row = self._rollbacks = 0
        self._rolls_back = self._has_start = False
        self.good_step: int | None = None
        """The newest checkpoint whose weights have since made a healthy update."""
        self._untried_step: int | None = None

    @property
    def steps_to_keep(self) -> list[int]:
        """The checkpoints that a rollback may need."""
        return [step for step in (self.good_step, self._untried_step) if step]

    def watch(
        self, step: int, loss: float | None, is_finite: bool, norms: Sequence[float], rates: Rates
    ) -> BlowUp | None:
        """Return any evidence that training has blown up. Call this before each `decide`."""
        self._rates = rates
        if is_finite:
            return self.blow_ups.check(step, loss, norms, rates)
        return self.blow_ups.check_bad_step(step, norms, rates)

    def forget_norms(self) -> None:
        """Call this when more parameters begin to train, since the earlier norms no longer
        compare."""
        self._spikes.forget_norms()
        self.blow_ups.first_norms = []

    def heals(self, cure: list[str], blow_up: BlowUp | None = None) -> bool:
        """Whether to apply a proven cure, and take the step again before deciding."""
        return bool(cure) and self._stability.heal and self._rescue_target(blow_up) is None

    def decide(
        self,
        step: int,
        loss: float | None,
        grad_norm: float,
        *,
        fault: str | None = None,
        update_is_safe: bool = True,
        has_cure: bool = False,
        blow_up: BlowUp | None = None,
        worst_sample: str | None = None,
    ) -> Verdict:
        """Return the verdict: update, skip, roll back or stop.

        `loss` is None if every sample was left out. `fault` says which value is not finite, if any.
        """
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
        else:
            spike = self._spikes.check(loss, grad_norm, worst_sample)
            if spike:
                verdict.kind, verdict.reason = StepKind.SPIKE, spike.reason
                verdict.max_norm = spike.max_norm
            if spike and spike.is_corrupt:
                verdict.action = Action.SKIP
            elif divergence := self._divergence.check(loss):
                verdict.kind, verdict.reason = StepKind.DIVERGED, divergence
                blow_up = self._after_divergence(verdict, blow_up)
            elif not (spike or blow_up):
                self._after_healthy_step(step, loss)
        if blow_up:
            self._after_blow_up(verdict, blow_up)
        verdict.max_norm = min(verdict.max_norm, self._stability.clip_norm or math.inf)
        return verdict

    def allow_rollbacks(self, has_start: bool) -> None:
        """Only a loop with checkpoints can roll back. `has_start` says whether step 0 is saved."""
        self._rolls_back, self._has_start = True, has_start

    def forget_checkpoint(self, step: int) -> None:
        """Drop a rollback's target that has turned out damaged. The next step is judged anew."""
        self._has_start &= step > 0
        self.good_step = None if step == self.good_step else self.good_step
        self.blow_ups.standing = None

    def note_checkpoint(self, step: int) -> None:
        """Offer a periodic checkpoint as a target for rollbacks.

        A checkpoint that a signal caused is not offered, so that stopping a run changes nothing.
        """
        if not (self._stability.heal and self._untried_step):
            self._untried_step = step

    def note_rollback(self, earlier: dict[str, Any], step: int) -> None:
        """Restore the history in `earlier`, a checkpoint's state, and count the rollback."""
        self._load_history(earlier)
        self._divergence.begin_probation()
        self._bad_in_a_row, self.good_step, self._untried_step = 0, step or None, None
        self._rollbacks += 1

    def state_dict(self) -> dict[str, Any]:
        return {
            "spikes": self._spikes.state_dict(),
            "divergence": self._divergence.state_dict(),
            "blow_ups": self.blow_ups.state_dict(),
            "bad_in_a_row": self._bad_in_a_row,
            "rollbacks": self._rollbacks,
            "steps": [self.good_step, self._untried_step],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._load_history(state)
        self._bad_in_a_row, self._rollbacks = state["bad_in_a_row"], state["rollbacks"]
        self.good_step, self._untried_step = state["steps"]

    def _after_healthy_step(self, step: int, loss: float) -> None:
        self._bad_in_a_row, untried, watch = 0, self._untried_step, self.blow_ups
        is_early = untried and (step - untried < _TRIAL_STEPS or watch.jump or watch.standing)
        if is_early and self._stability.heal:  # a rescue needs one from before the blow-up began
            return
        if untried and loss <= self._divergence.limit:
            self.good_step = untried
        self._untried_step = None

    def _after_bad_step(self, verdict: Verdict, has_cure: bool) -> None:
        flags = self._stability
        self._bad_in_a_row += 1
        if flags.inf_check == "raise":
            self._stop(verdict, "inf_check=raise")
        elif flags.on_bad_step == "raise":
            self._stop(verdict, "on_bad_step=raise")
        elif self._bad_in_a_row < flags.max_bad_steps:
            verdict.action = Action.SKIP
        elif not has_cure and self.can_roll_back(self.good_step):  # or the weights are innocent
            verdict.action, verdict.rollback_to = Action.ROLL_BACK, self.good_step
        else:
            self._stop(verdict, f"max_bad_steps={flags.max_bad_steps}, all in a row")

    def _after_divergence(self, verdict: Verdict, blow_up: BlowUp | None) -> BlowUp | None:
        """A change of the data can look the same, so a first rollback keeps the learning rate."""
        allowed, self._bad_in_a_row = self._stability.max_rollbacks, 0
        blow_up = blow_up or self.blow_ups.with_jump(verdict.reason, self._rates)
        risen = of_loss(verdict.reason, self._divergence.best, self._rates.peak / 4)
        if self.can_roll_back(self.good_step):
            verdict.action, verdict.rollback_to = Action.ROLL_BACK, self.good_step
            return blow_up or (risen if self._rollbacks else None)
        if 0 < allowed <= self._rollbacks:
            self._stop(verdict, f"max_rollbacks={allowed}")
        else:  # the update goes ahead, with a warning
            self._divergence.start_afresh()
        return blow_up or risen

    def _after_blow_up(self, verdict: Verdict, blow_up: BlowUp) -> None:
        is_new = self.blow_ups.standing is None
        self.blow_ups.standing = self.blow_ups.standing or blow_up
        if verdict.kind is StepKind.HEALTHY:
            verdict.kind, verdict.reason = StepKind.DIVERGED, blow_up.reason
        if (target := self._rescue_target(blow_up)) is not None:
            verdict.action, verdict.rollback_to, verdict.limit = Action.ROLL_BACK, target, ""
            verdict.is_rescue = True
        if is_new or verdict.action in (Action.ROLL_BACK, Action.STOP):
            verdict.blow_up = blow_up

    def _rescue_target(self, blow_up: BlowUp | None) -> int | None:
        """Return the step that a rescue would go back to, or None if there is to be no rescue."""
        if not (blow_up and blow_up.lr_to_try and self._stability.heal):
            return None
        steps = [0] if blow_up.is_from_start else [self.good_step, 0]
        return next(filter(self.can_roll_back, steps), None)

    def _stop(self, verdict: Verdict, limit: str) -> None:
        verdict.action, verdict.limit = Action.STOP, f"stability.{limit}"
        self._bad_in_a_row = 0  # a resumed run gets a fresh allowance

    def can_roll_back(self, step: int | None) -> bool:
        is_saved = self._rolls_back and step is not None and (step > 0 or self._has_start)
        return is_saved and self._rollbacks < self._stability.max_rollbacks

    def _load_history(self, state: dict[str, Any]) -> None:
        self._spikes.load_state_dict(state["spikes"])
        self._divergence.load_state_dict(state["divergence"])
        self.blow_ups = BlowUpWatch.from_state(state["blow_ups"])


class Spike(NamedTuple):
    reason: str
    max_norm: float
    """The limit on this step's gradient norm."""
    is_corrupt: bool = False
    """Whether the batch is so far from the others that it is skipped."""


class SpikeDetector:
    """Compares a step with the upper quartiles of the recent steps and of the first steps.

    A batch of rare data has a loss like those at the start of training, so it is not a spike.
    Spikes count among the recent steps, so a lasting change becomes the new range.
    """

    def __init__(self, stability: Stability) -> None:
        self._stability = stability
        self._recent = {name: deque[float](maxlen=_RANGE_STEPS) for name in ("norms", "losses")}
        self._first_loss: float | None = None
        self._first_norm: float | None = None
        self._suspects: list[str] = []

    def check(self, loss: float, norm: float, sample: str | None = None) -> Spike | None:
        """Judge a finite step. `sample` is the id of the sample with the largest loss, if known."""
        norms, losses, factor = *self._recent.values(), self._stability.spike_factor
        spike = None
        if factor and len(norms) >= _LEAST_STEPS:
            spike = self._judge(loss, norm, sample, factor)
        norms.append(norm)
        losses.append(loss)
        return spike

    def _judge(self, loss: float, norm: float, sample: str | None, factor: float) -> Spike | None:
        (_, usual_norm), (low, high) = map(_quartiles, self._recent.values())
        if self._first_loss is None:
            self._first_loss = high
        if self._first_norm is None:
            self._first_norm = usual_norm
        unit = max(abs(high), high - low, abs(self._first_loss))
        of_loss = f"its loss is {loss:.3g}, where {high:.3g} is usual"
        # A loss that is near zero from the start, as a fine-tune's may be, is no measure of this.
        if loss - high > factor**2 * max(unit, 1.0):
            if sample in self._suspects:  # it is part of the data, and so has to be learnt
                return Spike(of_loss, factor * usual_norm)
            self._suspects = [*self._suspects, *filter(None, [sample])][-_MOST_SUSPECTS:]
            return Spike(of_loss, 0.0, is_corrupt=True)
        max_norm = factor * max(usual_norm, self._first_norm) or math.inf
        if norm > max_norm:
            return Spike(
                f"its gradient norm is {norm:.3g}, where {usual_norm:.3g} is usual", max_norm
            )
        return Spike(of_loss, max_norm) if loss - high > (factor - 1) * unit > 0 else None

    def forget_norms(self) -> None:
        self._recent["norms"].clear()
        self._first_norm = None

    def state_dict(self) -> dict[str, Any]:
        recent = {name: list(values) for name, values in self._recent.items()}
        first = {"first_loss": self._first_loss, "first_norm": self._first_norm}
        return recent | first | {"suspects": self._suspects}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._recent = {name: deque(state[name], _RANGE_STEPS) for name in self._recent}
        self._first_loss, self._first_norm = state["first_loss"], state["first_norm"]
        self._suspects = state["suspects"]


class DivergenceWatch:
    """Follows the median loss of the recent updates."""

    def __init__(self) -> None:
        self.start_afresh()

    def start_afresh(self) -> None:
        self._recent: list[float] = []
        self._first = self.best = self.limit = math.inf
        self._probation = 0

    def begin_probation(self) -> None:
        """Call this after a rollback. If the restored weights do badly too, the data has
        changed."""
        self._probation = _PROBATION_STEPS

    def check(self, loss: float) -> str | None:
        """Describes the divergence, if there is one."""
        if self._probation == 1 and loss > self.limit:
            self.start_afresh()
        self._probation = max(self._probation - 1, 0) if loss > self.limit else 0
        self._recent = [*self._recent, loss][-_TREND_STEPS:]
        if len(self._recent) < _TREND_STEPS:
            return None
        median = statistics.median(self._recent)
        if median < self.best:
            self._first = median if self._first == math.inf else self._first
            noise = statistics.median(abs(each - median) for each in self._recent)
            # It has to double, lose a fifth of all that was gained, and stand clear of the noise.
            margin = max(abs(median), (self._first - median) / 5, 6 * noise)
            # A fine-tune's loss is mostly near zero and sometimes far above, so its median wanders.
            self.best, self.limit = median, max(median + margin, sorted(self._recent)[-2])
        if median > self.limit and not self._probation:
            return f"the loss has diverged: its median rose from {self.best:.3g} to {median:.3g}"
        return None

    def state_dict(self) -> dict[str, Any]:
        levels = [self._first, self.best, self.limit] if self.best < math.inf else None
        return {"recent": self._recent, "levels": levels, "probation": self._probation}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._recent, self._probation = state["recent"], state["probation"]
        self._first, self.best, self.limit = state["levels"] or [math.inf] * 3


def _quartiles(values: deque[float]) -> tuple[float, float]:
    ordered = sorted(values)
    return ordered[len(ordered) // 4], ordered[3 * len(ordered) // 4]
