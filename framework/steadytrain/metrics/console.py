"""A live bar on a terminal, and plain lines everywhere else."""

import logging
import multiprocessing
import sys
from collections.abc import Mapping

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

_ON_EACH_LINE = ("train/loss", "train/grad_norm", "train/lr", "train/loss_scale")


class ProgressDisplay:
    def __init__(self, max_steps: int | None, share_done: float) -> None:
        self._max_steps = max_steps
        # Parallel jobs, such as joblib's, would draw over each other's bars.
        self._is_live = sys.stderr.isatty() and multiprocessing.parent_process() is None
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
