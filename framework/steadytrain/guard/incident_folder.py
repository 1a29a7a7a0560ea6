"""Incidents on disk: one folder for each kind of bad step."""

import shutil
from pathlib import Path
from typing import Any, NamedTuple

from steadytrain.storage import read_json, write_json

REPORT_FILE = "report.json"
BATCH_STEM = "batch"
"""An incident of a plain loop holds its batch under this name, and no weights."""
FIRST_BATCH = "first batch"
"""The signature of a silent fault. Its incident holds only the report."""
_STEPS_LISTED = 1000


class Incident(NamedTuple):
    path: Path | None
    values: dict[str, Any]
    """Those of its report.json."""


class IncidentFolder:
    """Without a path, the reports are kept in memory."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._in_memory: dict[str, Incident] = {}

    def paths(self) -> list[Path]:
        """Oldest first."""
        reports = self._path.glob(f"step-*/{REPORT_FILE}") if self._path else ()
        return sorted(report.parent for report in reports)

    def count(self) -> int:
        return len(self.paths()) + len(self._in_memory)

    def find(self, signature: str) -> Incident | None:
        stored = (Incident(path, read_json(path / REPORT_FILE)) for path in self.paths())
        matches = (incident for incident in stored if incident.values["signature"] == signature)
        return next(matches, self._in_memory.get(signature))

    def size_in_bytes(self) -> int:
        return sum(file.stat().st_size for path in self.paths() for file in path.iterdir())

    def create(self, step: int, signature: str) -> Incident:
        """A resumed run may meet another fault at a step that already has an incident."""
        if self._path is None:
            return Incident(None, {"signature": signature})
        path, number = self._path / f"step-{step:08d}", 1
        while (path / REPORT_FILE).exists():
            number += 1
            path = self._path / f"step-{step:08d}-{number}"
        shutil.rmtree(path, ignore_errors=True)  # what a crash left
        path.mkdir(parents=True)
        return Incident(path, {"signature": signature})

    def note_step(self, incident: Incident, step: int) -> None:
        """Write the report, with one more step at which its fault was met."""
        values, steps = incident.values, incident.values.get("steps", [])
        if step not in steps:  # a resumed run takes some steps again
            values.update(count=values.get("count", 0) + 1, steps=[*steps, step][:_STEPS_LISTED])
        if incident.path:
            write_json(values, incident.path / REPORT_FILE)
        else:
            self._in_memory[values["signature"]] = incident
