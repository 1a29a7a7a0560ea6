"""Warm-up and decay of the learning rate, as a function of the run's progress."""

import math
import re
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, field_validator

from steadytrain.config.section import Section
from steadytrain.fields import Share


class ScheduleConfig(Section):
    warmup: Share = 0.05
    """The fraction of the run (in steps, epochs or minutes) spent on learning rate warm-up."""
    warmup_steps: NonNegativeInt | None = None
    """The warm-up as a number of steps, which overrides `warmup`."""
    decay: Literal["cosine", "linear"] = "cosine"
    """How the learning rate decays after the warm-up."""
    final: float = Field(0.0, ge=0, le=1)
    """The final learning rate, as a fraction of `optim.lr`. 1 keeps it constant."""

    @field_validator("warmup", mode="before")
    @classmethod
    def _not_steps(cls, value: Any) -> Any:
        if type(value) in (int, float) and 1 <= value < math.inf:
            raise ValueError(
                f"it is a fraction of the run, under 1. Write schedule.warmup_steps={value:.0f}"
            )
        return value

    @field_validator("warmup_steps", mode="before")
    @classmethod
    def _not_a_share(cls, value: Any) -> Any:
        if type(value) is float and 0 < value < 1:
            raise ValueError(f"for a fraction of the run, write schedule.warmup={value}")
        return value

    @field_validator("decay", mode="before")
    @classmethod
    def _not_constant(cls, value: Any) -> Any:
        if re.match(r"const|no(ne)?$|false$|off$|flat$|fixed$", str(value), re.IGNORECASE):
            raise ValueError("for a constant learning rate, write schedule.final=1")
        return value

    def factor(self, done: float, warmup: float | None = None) -> float:
        """The learning rate's multiplier. `done` and `warmup` are fractions of the run."""
        warmup = self.warmup if warmup is None else warmup
        if done < warmup:
            return done / warmup
        decayed = min((done - warmup) / (1 - warmup), 1.0) if warmup < 1 else 0.0
        left = (1 + math.cos(math.pi * decayed)) / 2 if self.decay == "cosine" else 1 - decayed
        return self.final + (1 - self.final) * left
