"""What a run shows and writes as it goes. Every rank keeps the means; the main one writes."""

import logging
import multiprocessing
import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from steadytrain.guard.verdict import StepKind, Verdict
from steadytrain.report.metrics import MetricsWriter, append_record
from steadytrain.report.wandb import WandbMirror
from steadytrain.store.run_folder import RunFolder

log = logging.getLogger(__name__)

_ON_EACH_LINE = ("train/loss", "train/grad_norm", "train/lr", "train/loss_scale")


class Recorder:
    def __init__(self, paths: RunFolder, max_steps: int | None, is_main: bool) -> None:
        self._paths, self._max_steps, self._is_main = paths, max_steps, is_main
        self.mirrors: list[WandbMirror] = []
        self._samples, self._seconds = 0, {"waiting": 0.0, "stepping": 0.0}
        self._window: dict[str, list[float]] = defaultdict(list)
        self._events_bytes = 0

    @contextmanager
    def recording(self, recorded_step: int, share_done: float) -> Iterator[None]:
        """Takes back what was written after the checkpoint, as those steps will be taken again."""
        if not self._is_main:
            yield
            return
        events = self._paths.events
        events.touch()
        os.truncate(events, min(self._events_bytes, events.stat().st_size))
        self._open_metrics(recorded_step)
        self._display = ProgressDisplay(self._max_steps, share_done)
        try:
            yield
        finally:
            self._display.close()
            self._metrics.close()

    @contextmanager
    def timing(self, activity: Literal["waiting", "stepping"]) -> Iterator[None]:
        """For the throughput, which leaves out validation and saving."""
        started = time.perf_counter()
        yield
        self._seconds[activity] += time.perf_counter() - started

    def note_step(self, verdict: Verdict, share_done: float) -> None:
        """events.jsonl, unlike the log, leaves nothing out."""
        for name, value in verdict.metrics.items():
            self._window[name].append(value)
        self._samples += verdict.samples
        if self._is_main:
            self._display.advance(verdict.step, share_done, verdict.metrics.get("loss"))
        if verdict.healed:
            self.event(verdict.step, "healed", cure=verdict.healed)
        if verdict.zeroed:
            self.event(verdict.step, "zeroed", samples=verdict.zeroed)
        if verdict.skipped or verdict.kind is StepKind.SPIKE:
            kind = "spike" if verdict.kind is StepKind.SPIKE else "skipped"
            self.event(verdict.step, kind, reason=verdict.reason, samples=verdict.suspects)
        if verdict.blow_up and verdict.rollback_to is None:
            advice = {"lr_to_try": verdict.lr_to_try}
            self.event(verdict.step, "diverged", reason=verdict.blow_up.reason, **advice)

    def note_rollback(
        self, step: int, target: int, reason: str, lr: float | None, recorded_step: int
    ) -> None:
        """The metrics of the steps between are taken back. Their events stay."""
        self._window.clear()
        self.event(step, "rollback", to=target, reason=reason, **{"lr": lr} if lr else {})
        if self._is_main:
            self._metrics.close()
            self._open_metrics(recorded_step)

    def event(self, step: int, kind: str, **details: Any) -> None:
        if self._is_main:
            append_record(self._paths.events, {"step": step, "kind": kind, **details})
            self._events_bytes = self._paths.events.stat().st_size

    def take_metrics(self) -> dict[str, float]:
        """The means and the throughput since the last call."""
        metrics = {f"train/{name}": sum(v) / len(v) for name, v in self._window.items()}
        total = sum(self._seconds.values())
        metrics["time/samples_per_second"] = self._samples / total
        metrics["time/data_wait_share"] = self._seconds["waiting"] / total
        self._window.clear()
        self._samples, self._seconds = 0, dict.fromkeys(self._seconds, 0.0)
        return metrics

    def write_metrics(self, step: int, metrics: Mapping[str, float], preview: Path | None) -> None:
        if self._is_main:
            for mirror in self.mirrors:
                mirror.write(step, metrics, preview)
            self._metrics.write(step, metrics, preview)
            self._display.report(step, metrics)

    def sync(self) -> None:
        """Before a checkpoint, which must not be ahead of the records after a power cut."""
        for path in (self._paths.metrics, self._paths.events) if self._is_main else ():
            with path.open("ab") as file:
                os.fsync(file.fileno())

    def state_dict(self) -> dict[str, Any]:
        return {"events_bytes": self._events_bytes, "window": self._window}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._events_bytes = state["events_bytes"]
        self._window.update(state["window"])

    def _open_metrics(self, recorded_step: int) -> None:
        self._metrics = MetricsWriter(self._paths.metrics, self._paths.tensorboard, recorded_step)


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
