"""Throughput, and the time spent waiting for data. Validation and saving are left out."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal


class Throughput:
    def __init__(self) -> None:
        self._start_afresh()

    @contextmanager
    def timing(self, activity: Literal["waiting", "stepping"]) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[activity] += time.perf_counter() - started

    def add(self, samples: int) -> None:
        self._samples += samples

    def take_metrics(self) -> dict[str, float]:
        """Since the last call."""
        total = sum(self._seconds.values())
        metrics = {
            "time/samples_per_second": self._samples / total,
            "time/data_wait_share": self._seconds["waiting"] / total,
        }
        self._start_afresh()
        return metrics

    def _start_afresh(self) -> None:
        self._samples, self._seconds = 0, {"waiting": 0.0, "stepping": 0.0}
