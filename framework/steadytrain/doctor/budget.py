"""What a diagnosis may spend."""

import math
import time
from typing import Literal

Resource = Literal["replays", "time", "memory"]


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
