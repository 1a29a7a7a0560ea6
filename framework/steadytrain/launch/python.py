"""`steadytrain.train`: a job from Python, or from the config of the user's own Hydra script."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.types import RunMode
from omegaconf import DictConfig

from steadytrain._util.process import environment_kept, outliving_the_console
from steadytrain.errors import InputError
from steadytrain.launch.composer import RecipeGiven, check_are_text, dotted_path, python_job
from steadytrain.launch.hydra_job import job_of
from steadytrain.launch.job import Job, launch
from steadytrain.report.history import read_records
from steadytrain.report.logs import console_log
from steadytrain.report.summary import monitored


@dataclass(frozen=True)
class RunResult:
    """What `train` returns."""

    dir: Path
    summary: dict[str, Any]
    """As in summary.json."""
    history: list[dict[str, Any]] = field(repr=False)
    """The rows of metrics.jsonl."""

    @property
    def score(self) -> float | None:
        """The recipe's monitored validation metric, for a sweeper. None without validation."""
        return monitored(self.summary)


def train(
    *overrides: str | Mapping[Any, Any],
    recipe: RecipeGiven = None,
    config_dir: Path | str | None = None,
) -> RunResult:
    """Train or resume as `steadytrain train` does. Its errors are raised.

    The first argument may be a config that your own Hydra application has composed. `recipe` is a
    name, or a class that then needs no YAML file. Beside "recipe=NAME", a class takes that recipe's
    settings. A signal saves the run, and raises KeyboardInterrupt.
    """
    prints = not logging.getLogger().handlers
    with outliving_the_console(), console_log(prints), environment_kept():
        if overrides and isinstance(config := overrides[0], Mapping):
            if config_dir is not None:
                raise InputError("A config is composed already, so leave out config_dir.")
            job = _job_of_config(config, overrides[1:], recipe)
        else:
            job = composed = python_job(overrides, config_dir, recipe)
            if composed.config.hydra.mode == RunMode.MULTIRUN:
                raise InputError(
                    "train() runs one job. Add hydra.mode=RUN, or use the command line."
                )
        summary = launch(job)
    if summary["status"] == "interrupted":  # so that a loop over runs stops too
        raise KeyboardInterrupt(f"The run is saved. To go on, give run.dir={job.folder.path}")
    return RunResult(job.folder.path, summary, read_records(job.folder.metrics))


def _job_of_config(config: Mapping[Any, Any], overrides: Sequence[Any], recipe: RecipeGiven) -> Job:
    check_are_text(overrides)
    if isinstance(recipe, str):
        raise InputError("A composed config names its recipe. Pick it in the defaults list.")
    if recipe is not None:
        named = [] if "name" in config.get("recipe", ()) else [f"recipe.name={recipe.__name__}"]
        overrides = [f"recipe._target_={dotted_path(recipe)}", *named, *overrides]
    elif "recipe" not in config:
        raise InputError(
            "The config has no recipe. Add one to its defaults list, as 'recipe: NAME'."
        )
    return job_of(config if isinstance(config, DictConfig) else dict(config), overrides)
