"""A live bar on a terminal, and plain lines everywhere else."""

import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

log = logging.getLogger(__name__)

T = TypeVar("T")

_TASKS_AT_ONCE = 1024
_ON_EACH_LINE = ("train/loss", "train/grad_norm", "train/lr", "train/loss_scale")


class ProgressDisplay:
    def __init__(self, max_steps: int | None, share_done: float) -> None:
        self._max_steps = max_steps
        self._is_live = sys.stderr.isatty()
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
            console=Console(stderr=True, soft_wrap=True),
            refresh_per_second=2,
            transient=True,
            disable=not self._is_live,
        )
        self._task = self._bar.add_task("starting", total=1)
        self._bar.reset(self._task, completed=share_done)  # type: ignore[arg-type]

        if self._is_live:
            self._bar.start()

    def close(self) -> None:
        if self._is_live:
            self._bar.stop()

    def advance(self, step: int, share_done: float, loss: float | None) -> None:
        outcome = "skipped" if loss is None else f"loss {loss:.4f}"
        description = f"{self._step_text(step)}  {outcome}"
        self._bar.update(self._task, completed=share_done, description=description)

    def report(self, step: int, metrics: Mapping[str, float]) -> None:
        training = [name for name in _ON_EACH_LINE if name in metrics]
        validation = [name for name in metrics if name.startswith("valid/")]
        # On a terminal, the bar stands in for the training lines.
        for names, file_only in [(training, self._is_live), (validation, False)]:
            if figures := "  ".join(f"{name} {metrics[name]:.4g}" for name in names):
                log.info("%s  %s", self._step_text(step), figures, extra={"file_only": file_only})

    def _step_text(self, step: int) -> str:
        return f"step {step}/{self._max_steps}" if self._max_steps else f"step {step}"


def in_parallel(work: Callable[[int], T], count: int, title: str) -> Iterator[T]:
    """`work(0)`, `work(1)` and so on from threads, with a bar on a terminal."""
    console = Console(stderr=True, quiet=not sys.stderr.isatty())
    with (
        ThreadPoolExecutor(min(os.cpu_count() or 1, 16) + 2) as pool,
        Progress(console=console, transient=True, disable=not sys.stderr.isatty()) as bar,
    ):
        task = bar.add_task(title, total=count)
        for start in range(0, count, _TASKS_AT_ONCE):
            for result in pool.map(work, range(start, min(start + _TASKS_AT_ONCE, count))):
                bar.advance(task)
                yield result
