"""The folder that a run owns."""

import logging
import os
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import yaml

from steadytrain.config.changes import refuse_changes
from steadytrain.config.compose import read_yaml
from steadytrain.errors import InputError
from steadytrain.schema import Config
from steadytrain.store.checkpoints import Checkpoints
from steadytrain.store.storage import (
    ONNX_FILE,
    WEIGHTS_FILE,
    DamagedFile,
    read_json,
    write_json,
    write_text,
)

log = logging.getLogger(__name__)

_FIXED_ON_RESUME = ("seed", "recipe._target_", "optim._target_")
_FREE_DATA_KEYS = {"test", "workers", "cache_mb", "max_unreadable", "allow_commands"}


def new_run_dir(name: str) -> Path:
    if int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
        raise InputError("Set run.dir, or a restart by torchrun would begin a new run.")
    stem = Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}").absolute()
    path, number = stem, 1
    while path.exists():
        number += 1
        path = stem.with_name(f"{stem.name}-{number}")
    return path


def config_yaml(config: Config) -> str:
    return yaml.safe_dump(config.to_values(), sort_keys=False, allow_unicode=True)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.summary = path / "summary.json"
        self.metrics = path / "metrics.jsonl"
        self.events = path / "events.jsonl"
        self.log = path / "train.log"
        self.weights = path / WEIGHTS_FILE
        self.tensorboard = path / "tensorboard"
        self.previews = path / "previews"
        self.results = path / "results"
        self.launches = path / "launches.json"
        self.report = path / "report.html"
        self.checkpoints = Checkpoints(path)

    def stored_config(self) -> dict[str, Any] | None:
        """None if the folder holds no run. Files of another program are never overwritten."""
        values = read_yaml(self.config) if self.config.is_file() else {}
        if "format_version" in values and "recipe" in values:
            return values
        for file in (
            self.config,
            self.summary,
            self.metrics,
            self.weights,
            self.path / "checkpoints",
        ):
            if file.exists():
                raise InputError(f"{self.path} holds {file.name}, but no run. Use another run.dir.")
        return None

    def check_fits(self, config: Config, also_fixed: Iterable[str] = ()) -> None:
        stored, wanted = self.stored_config(), config.to_values()
        if not (stored and (self.checkpoints.steps() or self.weights.exists())):
            return
        advice = f"To start a new run, use a run.dir other than {self.path}."
        keys = [*config.fixed_by_weights, *_FIXED_ON_RESUME, *also_fixed]
        refuse_changes(stored, wanted, keys, advice)
        if not config.run.accept_data_change:
            keys = [f"data.{key}" for key in wanted["data"].keys() - _FREE_DATA_KEYS]
            advice += " If the data has only moved, add run.accept_data_change=true."
            refuse_changes(stored, wanted, keys, advice)

    def stored_summary(self) -> dict[str, Any] | None:
        return read_json(self.summary) if self.summary.is_file() else None

    def stored_launches(self) -> list[dict[str, Any]]:
        try:
            return read_json(self.launches)["launches"]
        except DamagedFile:  # or absent. They are only a record, which must not stop a resume
            return []

    def open(self, config: Config, overrides: Sequence[str], warm_starts: list[Any]) -> None:
        self.write_config(config)
        launch = {"overrides": list(overrides), "warm_starts": warm_starts}
        write_json({"launches": [*self.stored_launches(), launch]}, self.launches)
        self.summary.unlink(missing_ok=True)

    def write_config(self, config: Config) -> None:
        write_text(config_yaml(config), self.config)

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_json(summary, self.summary)


def weights_file(run: Path) -> Path:
    """Of a run, a checkpoint or an export."""
    if run.is_file() and run.suffix in (".safetensors", ".onnx"):
        return run
    folder = RunFolder(run)
    summary = folder.stored_summary()
    is_final = summary and summary["status"] == "finished" and folder.weights.is_file()
    if not is_final and (step := folder.checkpoints.newest_intact()):
        newest = folder.checkpoints.path(step)
        log.info("The run has no final weights, so this uses %s", newest)
        return RunFolder(newest).weights
    if found := next(filter(Path.is_file, [folder.weights, run / ONNX_FILE]), None):
        return found
    raise InputError(f"{run} holds no trained model. Give the folder of one run, such as SWEEP/0.")
