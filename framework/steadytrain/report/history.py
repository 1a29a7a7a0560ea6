"""Read what a run folder holds. The run may be going on, or have been killed."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadytrain._util.files import read_json
from steadytrain.config.trust import is_known_code
from steadytrain.errors import InputError
from steadytrain.guard.incidents import REPORT_FILE, IncidentFolder
from steadytrain.recipe import recipe_class
from steadytrain.report.summary import badness
from steadytrain.store import migrations
from steadytrain.store.run_folder import RunFolder

log = logging.getLogger(__name__)

MAX_RUNS = 100
_HYDRAS_FILES = ("multirun.yaml", "optimization_results.yaml")


@dataclass
class History:
    name: str
    folder: RunFolder
    config: dict[str, Any]
    summary: dict[str, Any]
    metrics: list[dict[str, Any]]
    events: list[dict[str, Any]]

    @classmethod
    def of(cls, path: Path, name: str) -> "History":
        folder = RunFolder(path)
        metrics = read_records(folder.metrics)
        summary = folder.stored_summary() or {
            "status": "unfinished",
            "step": metrics[-1]["step"] if metrics else 0,
            "minutes": metrics[-1].get("time/minutes", 0) if metrics else 0,
            "metrics": {},
        }
        if not summary["metrics"]:
            last: dict[str, Any] = next(
                (row for row in reversed(metrics) if "valid/loss" in row), {}
            )
            summary["metrics"] = {key: v for key, v in last.items() if key.startswith("valid/")}
        config = folder.stored_config() or {}
        return cls(name, folder, config, summary, metrics, read_records(folder.events))

    @property
    def outcome(self) -> str:
        """Empty for a run that is not over, unless it has diverged."""
        outcome = self.summary.get("outcome", "")
        return outcome if outcome == "diverged" or self.summary["status"] == "finished" else ""

    def series(self, key: str) -> list[tuple[int, float]]:
        return [(row["step"], row[key]) for row in self.metrics if key in row]

    def keys(self, prefix: str) -> list[str]:
        found = dict.fromkeys(key for row in self.metrics for key in row)
        return [key for key in found if key.startswith(prefix)]

    def incidents(self) -> list[dict[str, Any]]:
        return [
            migrations.incident_report(read_json(path / REPORT_FILE))
            for path in IncidentFolder(self.folder.incidents).paths()
        ]


def run_folders(paths: Sequence[Path]) -> list[Path]:
    """A folder that is no run stands for the runs in it, as a sweep's does."""
    found: list[Path] = []
    for path in paths:
        if not (runs := [path] if _is_run(path) else _runs_in(path)):
            raise InputError(f"{path} holds no run. Give a run's folder, or a sweep's.")
        found += (run.resolve() for run in runs)
    if len(found := list(dict.fromkeys(found))) > MAX_RUNS:
        raise InputError(f"That is {len(found)} runs, and a report takes {MAX_RUNS}. Name fewer.")
    return found


def read_histories(paths: Sequence[Path]) -> list[History]:
    shared = os.path.commonpath([path.parent for path in paths])
    return [History.of(path, path.relative_to(shared).as_posix()) for path in paths]


def read_records(path: Path) -> list[dict[str, Any]]:
    records = []
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        with suppress(ValueError):  # a line that a crash has spoiled
            records.append(json.loads(line))
    return records


def _runs_in(folder: Path) -> list[Path]:
    is_sweep = any((folder / name).is_file() for name in _HYDRAS_FILES)
    files = folder.glob("**/config.yaml" if is_sweep else "*/config.yaml")  # subdir may be nested
    runs = list(filter(_is_run, (file.parent for file in files)))
    if is_sweep and len(runs) > MAX_RUNS:
        log.warning("%s has %d runs. The report shows the best %d.", folder, len(runs), MAX_RUNS)
        runs = sorted(runs, key=lambda run: badness(RunFolder(run).stored_summary()))[:MAX_RUNS]
    return sorted(runs, key=lambda run: (len(str(run)), run))


def _is_run(path: Path) -> bool:
    folder = RunFolder(path)
    return folder.config.is_file() and (folder.metrics.is_file() or folder.log.is_file())


def recipe_charts(run: History) -> Mapping[str, str | None]:
    """As `Recipe.charts`. Empty if the recipe is missing or untrusted: a report needs no code."""
    try:
        # The parent too, because the folder that was opened may be a sweep's.
        folders = [run.folder.path, run.folder.path.parent]
        if is_known_code(run.config["recipe"]["_target_"], folders):
            return recipe_class(run.config).charts
        reason = "it is not installed"
    except Exception as error:  # importing a user's module can raise anything
        reason = str(error)
    log.info("%s gets the default charts, because its recipe was not read: %s", run.name, reason)
    return {}
