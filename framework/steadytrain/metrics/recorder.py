"""What a run shows and writes as it goes. On all ranks but the main one, it does nothing."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from steadytrain.metrics.console import ProgressDisplay
from steadytrain.metrics.files import MetricsWriter, append_record
from steadytrain.schema import TrainerConfig
from steadytrain.store.run_folder import RunFolder
from steadytrain.training.progress import Progress


class Recorder:
    def __init__(
        self, folder: RunFolder, limits: TrainerConfig, progress: Progress, is_main: bool
    ) -> None:
        self._folder, self._limits, self._progress = folder, limits, progress
        self._is_main = is_main
        self._events_bytes = 0

    def __enter__(self) -> Self:
        """Takes back what was written after the checkpoint, as those steps will be taken again."""
        if self._is_main:
            events, share = self._folder.events, self._progress.share_of_first_limit(self._limits)
            events.touch()
            os.truncate(events, min(self._events_bytes, events.stat().st_size))
            self._open_metrics()
            self._display = ProgressDisplay(self._limits.max_steps, share)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._is_main:
            self._display.close()
            self._metrics.close()

    def advance(self, loss: float | None) -> None:
        if self._is_main:
            share = self._progress.share_of_first_limit(self._limits)
            self._display.advance(self._progress.step, share, loss)

    def metrics(self, metrics: Mapping[str, float], preview: Path | None) -> None:
        if self._is_main:
            self._metrics.write(self._progress.step, metrics, preview)
            self._display.report(self._progress.step, metrics)

    def event(self, step: int, kind: str, **details: Any) -> None:
        if self._is_main:
            append_record(self._folder.events, {"step": step, "kind": kind, **details})
            self._events_bytes = self._folder.events.stat().st_size

    def rewind(self) -> None:
        """After a rollback. The events stay."""
        if self._is_main:
            self._metrics.close()
            self._open_metrics()

    def sync(self) -> None:
        """Before a checkpoint, which must not be ahead of the records after a power cut."""
        for path in (self._folder.metrics, self._folder.events) if self._is_main else ():
            with path.open("ab") as file:
                os.fsync(file.fileno())

    def state_dict(self) -> dict[str, int]:
        return {"events_bytes": self._events_bytes}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._events_bytes = state["events_bytes"]

    def _open_metrics(self) -> None:
        folder, written = self._folder, self._progress.step - bool(self._progress.unreported)
        self._metrics = MetricsWriter(folder.metrics, folder.tensorboard, written)
