"""How far a run has come, and the learning rate that follows from that."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import InitVar, asdict, dataclass, field
from typing import Any

from steadytrain.batching.loading import Position, RankBatch
from steadytrain.schema import Config, ScheduleConfig

log = logging.getLogger(__name__)


@dataclass
class Progress:
    config: InitVar[Config]
    step: int = 0
    minutes: float = 0.0
    epochs: float = 0.0
    position: Position = field(default_factory=Position)
    best: list[list[Any]] = field(default_factory=list)
    """The score and step of the best validations, best first."""
    best_data: str = ""
    """The fingerprint of the samples that those were scored on."""
    previewed: list[int] = field(default_factory=list)
    """The steps whose checkpoints are kept for the sake of their previews."""
    warmup_end: list[float] = field(default_factory=lambda: [0.0, 0.0])
    """The epochs and minutes at which `schedule.warmup_steps` were done."""
    epochs_undone: float = 0.0
    """The epochs of the steps that a rescue took back. They do not count."""
    unreported: dict[str, Any] | None = None
    """This step's row of metrics, until its validation is done and it is written."""
    score_to_beat: float | None = None
    stalled: int = 0
    """Validations since the one that set `score_to_beat`."""
    stopped: str | None = None
    """Why the run ends before its limit."""

    def __post_init__(self, config: Config) -> None:
        self._config = config
        self.ranks_steps = True
        """False if validation is on training data, whose score cannot show overfitting."""

    @property
    def best_steps(self) -> list[int]:
        return [step for _, step in self.best]

    @property
    def best_step(self) -> int | None:
        return next(iter(self.best_steps), None) if self.ranks_steps else None

    @property
    def recorded_step(self) -> int:
        """The last step whose metrics may be in the records."""
        return self.step - bool(self.unreported)

    @contextmanager
    def advancing(self, batch: RankBatch) -> Iterator[None]:
        """Goes around a step. A step that raises does not count."""
        before = self.step, self.position, self.epochs
        self.step, self.position = self.step + 1, batch.following
        self.epochs = batch.epochs - self.epochs_undone
        try:
            yield
        except BaseException:
            self.step, self.position, self.epochs = before
            raise

    def go_on_from(self, spent: "Progress", counts_epochs: bool) -> None:
        """After a rollback from `spent`, whose position in the data and whose minutes stay."""
        self.position, self.minutes = spent.position, spent.minutes
        self.epochs = spent.epochs if counts_epochs else self.epochs
        self.epochs_undone = spent.epochs_undone + (spent.epochs - self.epochs)

    def is_over(self) -> bool:
        return bool(self.stopped) or self.share_done() >= 1

    def is_due_for_checkpoint(self) -> bool:
        kept = [*self.best_steps, *self.previewed]
        return self.step % self._config.checkpoint.every_steps == 0 or self.step in kept

    def share_done(self) -> float:
        """The share of whichever limit is nearest."""
        return max(self._shares(self.step, self.epochs, self.minutes))

    def share_of_schedule(self) -> float:
        return self._shares(self.step, self.epochs, self.minutes)[0]

    def next_lr_factor(self, epochs_after: float) -> float:
        """The coming step's share of the peak rate. It is taken at the middle, so none is zero."""
        schedule = self._config.schedule
        middle, steps = self.step + 0.5, schedule.warmup_steps
        if steps is not None and self.step <= steps:
            self.warmup_end = [self.epochs, self.minutes]
        if steps is not None and middle < steps:
            return middle / steps
        epochs = (self.epochs + epochs_after - self.epochs_undone) / 2
        warmup = schedule.warmup if steps is None else self._shares(steps, *self.warmup_end)[0]
        return lr_factor(schedule, self._shares(middle, epochs, self.minutes)[0], warmup)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(asdict(Progress(self._config, **state)))
        self.position = Position(*self.position)

    def _shares(self, *steps_epochs_minutes: float) -> list[float]:
        """The share of each limit that is set. The first limit drives the schedule."""
        trainer = self._config.trainer
        limits = trainer.max_steps, trainer.max_epochs, trainer.max_minutes
        return [
            part / most for part, most in zip(steps_epochs_minutes, limits, strict=True) if most
        ]


def lr_factor(schedule: ScheduleConfig, done: float, warmup: float) -> float:
    """The learning rate's multiplier. `done` and `warmup` are fractions of the run."""
    if done < warmup:
        return done / warmup
    decayed = min((done - warmup) / (1 - warmup), 1.0) if warmup < 1 else 0.0
    left = (1 + math.cos(math.pi * decayed)) / 2 if schedule.decay == "cosine" else 1 - decayed
    return schedule.final + (1 - schedule.final) * left


class Rescues:
    """The learning rate of a run that was rolled back after it blew up.

    `optim.lr` stays as the user gave it, so that the same command resumes the same run.
    """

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
