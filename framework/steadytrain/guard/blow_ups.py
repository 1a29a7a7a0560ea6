"""Tell when the learning rate has ruined the weights, and which rate to try instead.

The loss alone often does not show it: a model whose weights are overwritten every few steps may
just stay on a plateau. So the first evidence is how fast its weights grow.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

WINDOW = 25
"""Steps. A blow-up shows at most about this long after it began."""
_EVERY = 5
# Within a window, the shipped recipes' weights grow by 1.07x at most. At 30 times their learning
# rate, they grow by 1.7x or more.
_JUMP, _LEAP = 1.4, 2.5
_LEAST_MATRICES = 6  # in a shallow model, growth is how the weights learn
_PATIENCE = 3 * WINDOW
_PROGRESS = 0.4  # the share of the loss that has to go, for a jump to be harmless
_SOLVED = 0.95  # the share of the first loss whose going shows that the model has learnt
_HEALTHY_MOVE = 0.2  # of the weights' size, in a window at the peak rate
_EARLY_EXPONENT = 0.3
_FARTHEST_MOVE = 2.0  # a larger one says nothing more about the rate


class Rates(NamedTuple):
    """The learning rate of the group with the highest one."""

    now: float = 0.0
    peak: float = 0.0


@dataclass(frozen=True)
class BlowUp:
    reason: str
    lr_to_try: float
    """As a peak. Zero if the rate is zero, and so not to blame."""
    recovered_below: float
    """The loss that would show that the run has got over it."""
    is_from_start: bool = False

    @property
    def advice(self) -> str:
        return f"Try a learning rate of {self.lr_to_try:g}." if self.lr_to_try else ""

    def describe(self) -> dict[str, Any]:
        """For summary.json."""
        return {"reason": self.reason, "lr_to_try": self.lr_to_try or None}


def is_measured(step: int) -> bool:
    """Whether this step needs the weights' norms. Without a warm-up, the first steps are enough."""
    return step <= 2 * _EVERY or step % _EVERY == 0


@dataclass
class BlowUpWatch:
    opening: list[float] = field(default_factory=list)
    """The first finite losses, spikes included, as in `recent`."""
    recent: list[float] = field(default_factory=list)
    first_norms: list[float] = field(default_factory=list)
    sizes: list[list[float]] = field(default_factory=list)
    """In the window: the step, the weights' size relative to the first, and `rate_sum`."""
    rate_sum: float = 0.0
    jump: dict[str, float] | None = None
    """A sudden growth of the weights, while it is not known to be harmless."""
    standing: BlowUp | None = None
    """One that the run has not recovered from."""

    def check(
        self, step: int, loss: float | None, norms: Sequence[float], rates: Rates
    ) -> BlowUp | None:
        """For a finite step, with the `norms` of some weight matrices if it `is_measured`."""
        self._note_weights(step, norms, rates)
        if loss is None:
            return None
        self.opening += [loss] * (len(self.opening) < WINDOW)
        self.recent = [*self.recent, loss][-WINDOW:]
        if self.standing:
            if statistics.median(self.recent) < self.standing.recovered_below:
                self.standing = self.jump = None
            return None
        return self._after_jump(step, rates) or self._above_first_loss(step, rates)

    def check_bad_step(self, step: int, norms: Sequence[float], rates: Rates) -> BlowUp | None:
        """The blow-up that a non-finite step would be a symptom of."""
        self._note_weights(step, norms, rates._replace(now=0))
        if self.standing or self.jump:
            return self.standing or self._of_jump("a step was not finite", rates)
        last = self.recent[-3:]
        usual = statistics.median(self.recent) if len(self.recent) == WINDOW else None
        before = self.opening[0] if usual is None and last else usual
        if before is None:
            return None
        # Layers without norms can overflow within two steps, before most weights have grown.
        is_steep = last[-1] - before > 49 * abs(before)
        if is_steep or (len(self.recent) > 3 and min(last) - before > 4 * abs(before)):
            reason = f"the loss rose from {before:.3g} to {last[-1]:.3g}, and a step was not finite"
            return of_loss(reason, before, rates.peak / 10)
        return None

    def with_jump(self, symptom: str, rates: Rates) -> BlowUp | None:
        """If the weights have grown suddenly, any other symptom is enough."""
        return self._of_jump(symptom, rates) if self.jump else None

    def has_improved(self) -> bool:
        """Whether the recent losses are below the first ones by more than their noise."""
        count = len(self.opening) // 2 if self.opening == self.recent else len(self.opening)
        if count < 5:
            return False
        before, now = statistics.median(self.opening[:count]), self.recent[-count:]
        return before - statistics.median(now) > abs(before) / 100 + 10 * _noise(now) / count**0.5

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "BlowUpWatch":
        watch = cls(**state)
        watch.standing = BlowUp(**state["standing"]) if watch.standing else None
        return watch

    def _note_weights(self, step: int, norms: Sequence[float], rates: Rates) -> None:
        if len(norms) != len(self.first_norms) and norms:  # the first, or others train now
            self.first_norms, self.sizes = [n if math.isfinite(n) else 0.0 for n in norms], []
        pairs = zip(norms, self.first_norms, strict=False)
        ratios = [min(1e9, now / first) for now, first in pairs if first]
        if len(ratios) >= _LEAST_MATRICES:
            earlier = [row for row in self.sizes if step - row[0] <= WINDOW and row[1]]
            self.sizes = [*earlier, [step, statistics.median(ratios), self.rate_sum]]
            self._note_growth(step)
        self.rate_sum += rates.now

    def _note_growth(self, step: int) -> None:
        since, smallest, rate_sum = min(reversed(self.sizes), key=lambda row: row[1])
        growth = self.sizes[-1][1] / smallest if smallest else 1.0
        if growth >= _JUMP and self.jump is None:
            # The updates are about orthogonal to the weights, and in proportion to the rate.
            move = min(math.sqrt(growth**2 - 1), _FARTHEST_MOVE)
            rate = (self.rate_sum - rate_sum) / WINDOW * _HEALTHY_MOVE / move
            # The first updates all point one way, and so move further than their share.
            rate *= (WINDOW / max(step - since, 1)) ** _EARLY_EXPONENT
            self.jump = {"step": step, "rate": rate, "growth": 0}
        if self.jump and growth > self.jump["growth"]:
            self.jump |= {"growth": growth, "steps": step - since}

    def _after_jump(self, step: int, rates: Rates) -> BlowUp | None:
        if not (jump := self.jump):
            return None
        first, latest = self.opening[0], statistics.median(self.recent[-5:])
        if len(self.recent) >= 5 and latest > first + abs(first) / 10:
            return self._of_jump(f"the loss is {latest:.3g}, above its first of {first:.3g}", rates)
        if len(self.opening) < WINDOW:
            return None
        level = jump.setdefault("level", statistics.median(self.recent))
        latest = statistics.median(self.recent[-10:])
        if latest < max(_below(level, _PROGRESS), _below(first, _SOLVED)):
            self.jump, self.sizes = None, self.sizes[-1:]
        elif step - jump["step"] >= (WINDOW if jump["growth"] >= _LEAP else _PATIENCE):
            target = _below(min(first, statistics.median(self.opening)), 0.25)
            return self._of_jump(f"the loss has stalled at {latest:.3g}", rates, target)
        return None

    def _of_jump(self, symptom: str, rates: Rates, recovered_below: float | None = None) -> BlowUp:
        assert self.jump
        growth, steps = self.jump["growth"], self.jump["steps"]
        span = "one step" if steps == 1 else f"{steps:.0f} steps"
        reason = f"the weights grew {growth:.3g}-fold in {span}, and {symptom}"
        if recovered_below is None:
            opening = self.opening or [0.0]
            fives = (opening[start : start + 5] for start in range(max(len(opening) - 4, 1)))
            recovered_below = _below(min(opening[0], *map(statistics.median, fives)), 0.5)
        return BlowUp(reason, _rounded(min(self.jump["rate"], rates.peak / 3)), recovered_below)

    def _above_first_loss(self, step: int, rates: Rates) -> BlowUp | None:
        """As when the first updates ruin pretrained weights, before there is a usual loss."""
        if len(self.recent) < WINDOW or step > 2 * WINDOW:
            return None
        first, now = self.opening[0], statistics.median(self.recent)
        if min(self.recent) - first > abs(first) and now - first > 4 * _noise(self.recent):
            reason = f"the loss rose from {first:.3g} at the start to {now:.3g}"
            return of_loss(reason, first, rates.peak / 10, is_from_start=True)
        return None


def of_loss(reason: str, before: float, rate: float, is_from_start: bool = False) -> BlowUp:
    """For a loss that was at `before`."""
    return BlowUp(reason, _rounded(rate), before + abs(before) / 4, is_from_start)


def _below(loss: float, share: float) -> float:
    return loss - share * abs(loss)


def _noise(losses: list[float]) -> float:
    median = statistics.median(losses)
    return statistics.median(abs(loss - median) for loss in losses)


def _rounded(rate: float) -> float:
    return float(f"{rate:.1g}")
