"""Account for what each step did. Whatever is zeroed, clamped or skipped is counted and named."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

from steadytrain.errors import InputError
from steadytrain.schema import Config
from steadytrain.stability.flags import ClampBounds
from steadytrain.stability.selection import describe
from steadytrain.training.step import StepResult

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


def too_many_unreadable(
    problems: list[str], samples: int, limit: int, split: str
) -> InputError | None:
    if len(problems) <= min(limit, samples // 2):
        return None
    rule = f"data.max_unreadable={limit}" if len(problems) > limit else "half"
    return InputError(
        f"In the {split} split, {len(problems)} of {samples} samples turned out unreadable, which "
        f"is over {rule}. The last: {problems[-1]}"
    )


class Ledger:
    def __init__(self, config: Config, samples: int, record: Callable[..., None]) -> None:
        self._stability, self._max_unreadable = config.stability, config.data.max_unreadable
        self._samples = samples
        self.record = record
        """Adds to events.jsonl, which unlike the log leaves nothing out."""
        self.counts = dict.fromkeys(_COUNTS, 0)
        self._unreadable: list[str] = []
        self._window: dict[str, list[float]] = defaultdict(list)
        self._named: dict[str, set[object]] = defaultdict(set)
        self._unreported: set[str] = set()

    def enter(self, step: int, result: StepResult) -> None:
        for name, value in result.metrics.items():
            self._window[name].append(value)
        for sample in result.zeroed:
            message = f"zero_infinity left {sample} out of the loss"
            self._count("zeroed_samples", 1, step, message, about=sample)
        if result.zeroed:
            self.record(step, "zeroed", samples=result.zeroed)
        self._enter_clamps(step, result)
        if result.overflows:
            message = "fp16 gradients overflowed, so it was taken again at a lower loss scale"
            self._count("loss_scale_overflows", result.overflows, step, message, level=logging.INFO)
        if result.spike:
            self.counts["spikes"] += 1
            self.record(step, "spike", reason=result.spike, samples=result.suspects)
            reason = f"{result.spike}; the largest loss is that of {result.suspects[0]}"
            self._count("skipped_steps", 1, step, f"skipped as a spike, because {reason}")
        elif not result.updated:
            reason = result.fault or "every sample was zeroed or unreadable"
            self.record(step, "skipped", reason=reason, samples=result.suspects)
            self._count("skipped_steps", 1, step, f"skipped, because {reason}")
        self.counts["clipped_steps"] += result.clipped
        if step % _STEPS_BETWEEN_TOTALS == 0:
            self.log_totals(step)

    def enter_unreadable(self, step: int, by_rank: Iterable[list[str]]) -> InputError | None:
        """The reason to stop, if too many samples have turned out unreadable."""
        for problem in chain(*by_rank):
            if problem not in self._unreadable:
                self._unreadable.append(problem)
                self.record(step, "unreadable", reason=problem)
                self._count("unreadable_samples", 1, step, f"left out: {problem}", about=problem)
        if error := too_many_unreadable(
            self._unreadable, self._samples, self._max_unreadable, "train"
        ):
            self._unreadable = []  # a resumed run gets a fresh allowance
        return error

    def enter_rollback(self, step: int, target: int, reason: str) -> None:
        self.counts["rollbacks"] += 1
        self._window.clear()
        self.record(step, "rollback", to=target, reason=reason)
        log.warning(
            "Step %d: rolled back to step %d (%d of at most %d), because %s. The %d batches "
            "between are passed over.",
            *(step, target, self.counts["rollbacks"], self._stability.max_rollbacks),
            *(reason, step - target),
        )

    def take_metrics(self) -> dict[str, float]:
        """Means over the updates since the last call, and the totals of the whole run."""
        means = {name: sum(values) / len(values) for name, values in self._window.items()}
        self._window.clear()
        return means | self.counts

    def log_totals(self, step: int) -> None:
        if self._unreported:
            totals = ", ".join(f"{kind} {self.counts[kind]}" for kind in sorted(self._unreported))
            log.warning("Totals by step %d: %s", step, totals)
            self._unreported.clear()

    def state_dict(self) -> dict[str, Any]:
        return {"counts": self.counts, "window": self._window, "unreadable": self._unreadable}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.counts |= state["counts"]
        self._window.update(state["window"])
        self._unreadable = state["unreadable"]

    def _enter_clamps(self, step: int, result: StepResult) -> None:
        for module, (values, infinite) in result.clamped.items():
            message = f"grad_clamp changed {values} gradient values at {describe(module)}"
            self._count("clamped_values", values, step, message, module, logging.INFO)
            if infinite and ClampBounds.parse(self._stability.grad_clamp).warn:
                message = (
                    f"grad_clamp met {infinite} infinite gradient values at {describe(module)}"
                )
                self._count("clamped_infinities", infinite, step, message)
            else:
                self.counts["clamped_infinities"] += infinite

    def _count(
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
            log.log(level, "Step %d: %s", step, message)
        else:
            self._unreported.add(kind)
