"""What follows trouble that a skipped step does not end: a rollback, or a stop."""

import logging
from typing import Any

from steadytrain.errors import TrainingError
from steadytrain.guard.counters import Ledger
from steadytrain.guard.spikes import DivergenceWatch
from steadytrain.stability.flags import Stability
from steadytrain.store.training_state import TrainingState
from steadytrain.training.progress import Progress
from steadytrain.training.step import StepResult

log = logging.getLogger(__name__)

# What has happened is not undone with the weights.
_SURVIVES_ROLLBACK = ("ledger", "clinic", "recorder", "recovery")


class RolledBack(Exception):
    """The run is at an earlier step now."""


class Recovery:
    def __init__(
        self, stability: Stability, state: TrainingState, progress: Progress, ledger: Ledger
    ) -> None:
        self._flags, self._state = stability, state
        self._progress, self._ledger = progress, ledger
        self._watch = state.track("divergence", DivergenceWatch())
        self.bad_in_a_row = 0
        self.good_step: int | None = None
        """The newest checkpoint whose weights have since made a healthy update."""
        self._untried_step: int | None = None

    def note_checkpoint(self) -> None:
        """Not for one that a signal asked for, or stopping a run would change its course."""
        self._untried_step = self._progress.step

    def judge(self, result: StepResult, cure: list[str]) -> TrainingError | None:
        """The reason to stop, if there is one. Raises `RolledBack` after a rollback."""
        if result.fault:
            return self._after_bad_step(result.fault, cure)
        if not result.updated:
            return None
        self.bad_in_a_row, loss = 0, result.metrics["loss"]
        if divergence := self._watch.check(loss):
            return self._after_divergence(divergence)
        if self._untried_step and loss <= self._watch.limit:
            self.good_step = self._untried_step
        self._untried_step = None
        return None

    def state_dict(self) -> dict[str, Any]:
        return {"bad_in_a_row": self.bad_in_a_row, "steps": [self.good_step, self._untried_step]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.bad_in_a_row = state["bad_in_a_row"]
        self.good_step, self._untried_step = state["steps"]

    def _after_bad_step(self, fault: str, cure: list[str]) -> TrainingError | None:
        flags = self._flags
        self.bad_in_a_row += 1
        if flags.inf_check == "raise" or flags.on_bad_step == "raise":
            rule = f"stability.{'inf_check' if flags.inf_check == 'raise' else 'on_bad_step'}=raise"
        elif self.bad_in_a_row >= flags.max_bad_steps:
            if not cure:
                self._try_rollback(f"{self.bad_in_a_row} steps in a row were bad")
            rule = f"stability.max_bad_steps={flags.max_bad_steps}, all in a row"
        else:
            return None
        self.bad_in_a_row = 0  # a resumed run gets a fresh allowance
        error = TrainingError(f"Stopped at step {self._progress.step} ({rule}), because {fault}.")
        error.cure = cure
        return error

    def _after_divergence(self, divergence: str) -> TrainingError | None:
        step, allowed = self._progress.step, self._flags.max_rollbacks
        self._try_rollback(divergence)
        if allowed and self._ledger.counts["rollbacks"] >= allowed:
            return TrainingError(
                f"Stopped at step {step} (stability.max_rollbacks={allowed}), because "
                f"{divergence}. Lower optim.lr, and raise that limit to roll back once more."
            )
        log.warning("Step %d: %s. No rollback is possible; try a lower optim.lr.", step, divergence)
        self._ledger.record(step, "diverged", reason=divergence)
        self._watch.start_afresh()
        return None

    def _try_rollback(self, reason: str) -> None:
        progress, target = self._progress, self.good_step
        step, spent = progress.step, (progress.position, progress.epochs, progress.minutes)
        if target is None or self._ledger.counts["rollbacks"] >= self._flags.max_rollbacks:
            return
        if self._state.rewind(target, _SURVIVES_ROLLBACK):
            progress.position, progress.epochs, progress.minutes = spent
            self.bad_in_a_row, self._untried_step = 0, None
            self._watch.begin_probation()
            self._ledger.enter_rollback(step, target, reason)
            raise RolledBack
