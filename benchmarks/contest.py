"""What the contenders of speed.py share: their terms, and the stopwatch."""

import json
import sys
import time
from dataclasses import dataclass
from typing import Any

import torch

from memory import resident_megabytes

WARM_UP = 20


@dataclass
class Terms:
    overrides: list[str]
    """Those of our run."""
    config: dict[str, Any]
    """Its whole config, from which a peer takes sizes, batch, precision and data."""
    device: str
    steps: int

    @classmethod
    def given(cls) -> "Terms":
        terms = cls(**json.loads(sys.argv[1]))
        if terms.device == "cuda" and terms.config["trainer"]["tf32"]:
            torch.set_float32_matmul_precision("high")
        return terms


class Stopwatch:
    """Make it after the imports, and call it after each step with the images or seconds."""

    def __init__(self, terms: Terms) -> None:
        self._is_cuda, self._last = terms.device == "cuda", terms.steps
        self._imported_mb, self._steps, self._amount = resident_megabytes(), 0, 0.0

    def __call__(self, amount: float) -> None:
        """Prints the result and ends the process once enough steps are timed."""
        self._steps += 1
        self._amount += amount * (self._steps > WARM_UP)
        if self._steps == WARM_UP:
            self._started = self._now()
        if self._steps == WARM_UP + self._last:
            seconds, peak = self._now() - self._started, resident_megabytes("VmHWM")
            used = peak - self._imported_mb
            if self._is_cuda:
                used = torch.cuda.max_memory_allocated() / 1e6
            result = {"rate": self._amount / seconds, "step": seconds / self._last}
            print(json.dumps(result | {"process_mb": peak, "training_mb": used}), flush=True)
            sys.exit(0)

    def _now(self) -> float:
        if self._is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter()
