"""A run's incidents: one folder for each kind of bad step."""

import shutil
from pathlib import Path
from typing import Any

from steadytrain.storage import read_json, write_json

REPORT_FILE = "report.json"
_STEPS_LISTED = 1000


class Incidents:
    def __init__(self, run_dir: Path) -> None:
        self._folder = run_dir / "incidents"

    def folders(self) -> list[Path]:
        """Oldest first."""
        return sorted(report.parent for report in self._folder.glob(f"step-*/{REPORT_FILE}"))

    def find(self, signature: str) -> tuple[Path, dict[str, Any]] | None:
        reports = ((folder, read_json(folder / REPORT_FILE)) for folder in self.folders())
        return next((found for found in reports if found[1]["signature"] == signature), None)

    def size_in_bytes(self) -> int:
        return sum(file.stat().st_size for file in self._folder.glob("*/*"))

    def create(self, step: int) -> Path:
        """A resumed run may meet another fault at a step that already has an incident."""
        folder, number = self._folder / f"step-{step:08d}", 1
        while (folder / REPORT_FILE).exists():
            number += 1
            folder = self._folder / f"step-{step:08d}-{number}"
        shutil.rmtree(folder, ignore_errors=True)  # what a crash left
        folder.mkdir(parents=True)
        return folder

    def count(self, folder: Path, report: dict[str, Any], step: int) -> None:
        """Write the report with one more step at which its fault was met."""
        steps = report.get("steps", [])
        if step not in steps:  # a resumed run takes some steps again
            report |= {"count": report.get("count", 0) + 1, "steps": [*steps, step][:_STEPS_LISTED]}
        write_json(report, folder / REPORT_FILE)
