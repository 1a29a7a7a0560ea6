"""What the contenders share: their terms, and the stopwatch."""

import json
import sys
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.utils import counters

from benchmarks.scale.memory import resident_megabytes


@dataclass
class Terms:
    overrides: list[str]
    """Those of our run."""
    config: dict[str, Any]
    """Its whole config, from which a peer takes sizes, batch, precision and data."""
    device: str
    warm_up: int
    steps: int
    """Those that are timed."""
    turn: int
    """How many of them a contender takes before the next has the machine."""
    peers_emulate_fast: bool = False
    peak_is_after_warm_up: bool = False

    @classmethod
    def given(cls) -> "Terms":
        terms = cls(**json.loads(sys.argv[1]))
        if terms.device == "cuda" and terms.config["trainer"]["tf32"]:
            torch.set_float32_matmul_precision("high")
        return terms

    def peers_matmuls(self) -> AbstractContextManager[Any]:
        if not self.peers_emulate_fast:
            return nullcontext()
        from steadytrain.stability.precision import fast_matmuls

        return fast_matmuls(torch.device(self.device), self.config["trainer"]["precision"])


class Stopwatch:
    """Make it after the imports, and call it after each step with the images or seconds.

    In `built`, after the warm-up and after each turn, it prints a result and waits for a line.
    """

    def __init__(self, terms: Terms) -> None:
        self._is_cuda, self._terms = terms.device == "cuda", terms
        self._imported_mb, self._steps = resident_megabytes(), 0
        self._amount, self._started = 0.0, self._now()

    def built(self) -> None:
        self._report({})

    def __call__(self, amount: Any) -> None:
        self._steps, self._amount = self._steps + 1, self._amount + amount
        if (timed := self._steps - self._terms.warm_up) < 0 or timed % self._terms.turn:
            return
        seconds, peak = self._now() - self._started, resident_megabytes("VmHWM")
        used = peak - self._imported_mb
        if self._is_cuda:
            used = torch.cuda.max_memory_allocated() / 1e6
        if not timed and self._terms.peak_is_after_warm_up:
            Path("/proc/self/clear_refs").write_text(
                "5"
            )  # Linux's way to reset this process's peak
            if self._is_cuda:
                torch.cuda.reset_peak_memory_stats()
        result = {"amount": float(self._amount), "seconds": seconds}
        result["compiled_graphs"] = counters["stats"].pop("unique_graphs", 0)
        self._report(result | {"process_mb": peak, "training_mb": used})

    def _report(self, result: dict[str, float]) -> None:
        print(json.dumps(result), flush=True)
        if not sys.stdin.readline():
            raise KeyboardInterrupt  # on which the trainer ends with no checkpoint
        self._amount, self._started = 0.0, self._now()

    def _now(self) -> float:
        if self._is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter()
