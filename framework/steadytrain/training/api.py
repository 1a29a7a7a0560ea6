"""Train from Python."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from steadytrain.distributed.ranks import joined
from steadytrain.html_report.history import read_records
from steadytrain.metrics.logs import console_log
from steadytrain.metrics.streams import outliving_the_console
from steadytrain.store.run_folder import RunFolder
from steadytrain.training.jobs import RecipeGiven, assign_folders, load_job
from steadytrain.training.launch import launch


@dataclass(frozen=True)
class RunResult:
    """What `train` returns."""

    dir: Path
    summary: dict[str, Any]
    """As in summary.json."""
    history: list[dict[str, Any]] = field(repr=False)
    """The rows of metrics.jsonl."""


def train(
    *overrides: str, recipe: RecipeGiven = None, config_dir: Path | str | None = None
) -> RunResult:
    """Train or resume as `steadytrain train` does. Its errors are raised.

    `recipe` is a name, or a class that then needs no YAML file. Beside "recipe=NAME", a class takes
    that recipe's settings. A signal saves the run, and raises KeyboardInterrupt.
    """
    with outliving_the_console(), console_log(prints=not logging.getLogger().handlers):
        job = load_job(overrides, config_dir, recipe)
        recorded = [f"recipe={recipe}", *overrides] if isinstance(recipe, str) else overrides
        with joined(job.config.trainer) as ranks:
            assign_folders([job], [overrides], False, ranks)
            folder = RunFolder(job.config.run.dir)
            summary = launch(job, folder, ranks, recorded)
    if summary["status"] == "interrupted":  # so that a loop over runs stops too
        raise KeyboardInterrupt(f"The run is saved. To go on, give run.dir={folder.path}")
    return RunResult(folder.path, summary, read_records(folder.metrics))
