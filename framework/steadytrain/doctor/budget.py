"""What a diagnosis may spend."""

import math
import time
from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from steadytrain.config.section import Section

MAX_REPLAYS = 80
Resource = Literal["replays", "time", "memory"]


class DoctorConfig(Section):
    enabled: bool = True
    """Diagnose and store bad steps. `stability.heal` turns this on too."""
    check_first_batch: bool = True
    """Replay the first step, to find faults that leave it finite. It needs `enabled` or `heal`."""
    max_replays: PositiveInt = MAX_REPLAYS
    """The most replays in one diagnosis. Most replays take part of the batch, or stop after the
    forward pass."""
    max_incidents: NonNegativeInt = 10
    """The most kinds of bad step to store."""
    max_disk_mb: NonNegativeFloat = 5000.0
    """Disk space for all incidents together. Beyond it, a new incident keeps only its report."""
    watch_every: PositiveInt | None = 200
    """Steps between measurements of the headroom to fp16's limit. Null: never."""


class OutOfBudget(Exception):
    def __init__(self, resource: Resource) -> None:
        super().__init__(resource)
        self.resource = resource


class Budget:
    def __init__(self, replays: int, deadline: float = math.inf) -> None:
        self.spent, self._replays, self._deadline = 0, replays, deadline

    def spend(self) -> None:
        if self.spent >= self._replays:
            raise OutOfBudget("replays")
        if time.monotonic() > self._deadline:
            raise OutOfBudget("time")
        self.spent += 1
