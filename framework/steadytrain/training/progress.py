"""How far a run has come, and its best validations."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

from steadytrain.batching.loading import Position, RankBatch
from steadytrain.optim.schedule import ScheduleConfig
from steadytrain.recipe import Recipe
from steadytrain.schema import TrainerConfig


@dataclass
class Progress:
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
    """Those that were read for steps which a rescue took back, and that do not count."""
    unreported: dict[str, Any] | None = None
    """This step's row of metrics, until its validation is done and it is written."""
    score_to_beat: float | None = None
    stalled: int = 0
    """Validations since the one that set `score_to_beat`."""
    stopped: str | None = None
    """Why the run ends before its limit."""

    @property
    def best_steps(self) -> list[int]:
        return [step for _, step in self.best]

    @property
    def best_step(self) -> int | None:
        return next(iter(self.best_steps), None)

    @property
    def recorded_step(self) -> int:
        """The last one whose metrics may be in the records."""
        return self.step - bool(self.unreported)

    @contextmanager
    def advancing(self, batch: RankBatch) -> Iterator[None]:
        """Around a step. One that raises has not been taken."""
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

    def is_over(self, limits: TrainerConfig) -> bool:
        return bool(self.stopped) or self.share_of_first_limit(limits) >= 1

    def share_of_first_limit(self, limits: TrainerConfig) -> float:
        return max(_shares(limits, self.step, self.epochs, self.minutes))

    def share_of_schedule(self, limits: TrainerConfig) -> float:
        return _shares(limits, self.step, self.epochs, self.minutes)[0]

    def next_lr_factor(
        self, limits: TrainerConfig, schedule: ScheduleConfig, epochs_after: float
    ) -> float:
        """As a share of the peak. Taken at the middle of the coming step, so that none is zero."""
        middle, steps = self.step + 0.5, schedule.warmup_steps
        if steps is not None and self.step <= steps:
            self.warmup_end = [self.epochs, self.minutes]
        if steps is not None and middle < steps:
            return middle / steps
        epochs = (self.epochs + epochs_after - self.epochs_undone) / 2
        done = _shares(limits, middle, epochs, self.minutes)[0]
        warmup = None if steps is None else _shares(limits, steps, *self.warmup_end)[0]
        return schedule.factor(done, warmup)

    def note_validation(self, metrics: dict[str, float], recipe: Recipe[Any]) -> None:
        # The loss breaks ties, which error rates often have.
        score = [metrics.get(f"valid/{name}", math.nan) for name in (recipe.monitor, "loss")]
        score[0] *= -1 if recipe.higher_is_better else 1
        kept = recipe.config.checkpoint.average_best or 1
        if all(map(math.isfinite, score)) and self.step not in self.best_steps:
            self.best = sorted([*self.best, [score, self.step]])[:kept]

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Release 0.1.0 stored fewer fields."""
        vars(self).update(asdict(Progress()) | state, position=Position(*state["position"]))


def _shares(limits: TrainerConfig, *steps_epochs_minutes: float) -> list[float]:
    """Of each limit that is set. The first drives the schedule."""
    most = limits.max_steps, limits.max_epochs, limits.max_minutes
    return [part / limit for part, limit in zip(steps_epochs_minutes, most, strict=True) if limit]
