"""Tell finite trouble from noise: one step far out of range, or a loss that has run away."""

import math
import statistics
from collections import deque
from typing import Any

from steadytrain.stability.flags import Stability

_RANGE_STEPS, _LEAST_STEPS = 100, 10
_TREND_STEPS, _PROBATION_STEPS = 25, 5


class SpikeDetector:
    """Compares a step with the upper quartile of the recent ones.

    Spikes are among those, so a change that lasts for a quarter of them becomes the new range.
    """

    def __init__(self, stability: Stability) -> None:
        self._stability = stability
        self._recent = {name: deque[float](maxlen=_RANGE_STEPS) for name in ("norms", "losses")}
        self._first_loss: float | None = None

    def check(self, loss: float, norm: float) -> str | None:
        """Describes the spike, if this step is one."""
        if not (math.isfinite(loss) and math.isfinite(norm)):
            return None
        norms, losses, factor = *self._recent.values(), self._stability.spike_factor
        spike = None
        if factor and len(norms) >= _LEAST_STEPS:
            usual_norm = _quartiles(norms)[1]
            low, high = _quartiles(losses)
            if self._first_loss is None:
                self._first_loss = low
            # Near zero, a hard batch is many times the usual loss, and should be learnt from.
            unit = max(abs(high), high - low, abs(self._first_loss) / factor)
            if norm > factor * usual_norm > 0:
                spike = f"its gradient norm is {norm:.3g}, where {usual_norm:.3g} is usual"
            elif loss - high > (factor - 1) * unit > 0:
                spike = f"its loss is {loss:.3g}, where {high:.3g} is usual"
        norms.append(norm)
        losses.append(loss)
        return spike

    def forget_norms(self) -> None:
        self._recent["norms"].clear()

    def state_dict(self) -> dict[str, Any]:
        recent = {name: list(values) for name, values in self._recent.items()}
        return recent | {"first_loss": self._first_loss}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._recent = {name: deque(state[name], _RANGE_STEPS) for name in self._recent}
        self._first_loss = state["first_loss"]


class DivergenceWatch:
    """Follows the median loss of the recent updates."""

    def __init__(self) -> None:
        self.start_afresh()

    def start_afresh(self) -> None:
        self._recent: list[float] = []
        self._first = self.best = self.limit = math.inf
        self._probation = 0

    def begin_probation(self) -> None:
        """After a rollback. If good weights have a high loss too, it is the data that changed."""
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
