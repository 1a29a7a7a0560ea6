"""Warm-up and decay of the learning rate, over the share of the run that is done."""

import math
from typing import Literal

from pydantic import Field

from steadytrain.config.section import Section
from steadytrain.fields import Share


class ScheduleConfig(Section):
    warmup: Share = 0.05
    """The share of the run, in steps or minutes, over which the rate rises from zero."""
    decay: Literal["cosine", "linear"] = "cosine"
    """How the rate falls after the warm-up."""
    final: float = Field(0.0, ge=0, le=1)
    """The last rate, as a share of `optim.lr`. 1 keeps the rate constant."""

    def factor(self, done: float) -> float:
        if done < self.warmup:
            return done / self.warmup
        decayed = min((done - self.warmup) / (1 - self.warmup), 1.0)
        left = (1 + math.cos(math.pi * decayed)) / 2 if self.decay == "cosine" else 1 - decayed
        return self.final + (1 - self.final) * left
