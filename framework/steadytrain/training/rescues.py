"""The learning rate of a run that has been rolled back after it blew up."""

import logging
from typing import Any

log = logging.getLogger(__name__)


class Rescues:
    """`optim.lr` stays as the user gave it, so that the same command resumes the same run."""

    def __init__(self, configured_lr: float) -> None:
        self._configured = self.lr = configured_lr
        """The peak that is in force."""
        self.listed: list[dict[str, Any]] = []
        """For summary.json."""

    @property
    def lr_factor(self) -> float:
        return self.lr / self._configured if self._configured else 1.0

    def add(self, step: int, target: int, reason: str, lr: float) -> None:
        self.listed += [
            {"step": step, "to": target, "from_lr": self.lr, "lr": lr, "reason": reason}
        ]
        self.lr = lr

    def state_dict(self) -> dict[str, Any]:
        return {"configured_lr": self._configured, "lr": self.lr, "listed": self.listed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.listed = state["listed"]
        if state["lr"] == state["configured_lr"]:
            return
        if state["configured_lr"] == self._configured:
            self.lr = state["lr"]
            log.info("Keeping the learning rate of %g that the run was rescued with.", self.lr)
        else:
            log.info("The new optim.lr replaces the rescue's rate of %g.", state["lr"])
