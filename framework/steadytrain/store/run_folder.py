"""The folder that a run owns: its files, its lock, and whether a config may resume it."""

import errno
import logging
import math
import os
import re
import socket
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import yaml

from steadytrain._util.files import DamagedFile, read_json, write_json, write_text
from steadytrain._util.outputs import Outputs
from steadytrain._util.text import whole_text
from steadytrain.batching.splits import split_names
from steadytrain.config import secrets
from steadytrain.config.changes import refuse_changes
from steadytrain.config.stored import read_yaml
from steadytrain.errors import InputError, describe
from steadytrain.schema import Config
from steadytrain.store.checkpoints import Checkpoints
from steadytrain.store.weights import ONNX_FILE, WEIGHTS_FILE

log = logging.getLogger(__name__)

_FIXED_ON_RESUME = ("seed", "recipe._target_", "optim._target_")
_FREE_DATA_KEYS = {"test", "test_sets", "workers", "cache_mb", "max_unreadable", "allow_commands"}
_FREE_DATA_KEYS |= {"min_seconds", "max_seconds", "max_held_out", "ignore_columns", "disk_cache_gb"}
_FREE_DATA_KEYS |= {"blank_transcripts", "skip_bad_samples", "caption_lines", "literal_captions"}
_PART_OF_A_RUN = re.compile(r"/(checkpoints|incidents)/((damaged-)?step-[\d-]+|best|last)$")
_OF_A_STEP = "step-" + "[0-9]" * 8 + "*"
LOCK_FILE = ".lock"


def unused_folder(stem: Path) -> Path:
    if int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
        raise InputError("Set run.dir, or a restart by torchrun would begin a new run.")
    path, number = stem, 1
    while path.exists():
        number += 1
        path = stem.with_name(f"{stem.name}-{number}")
    return path


def results_file(split: str) -> str:
    return f"{split.replace('/', '-')}.jsonl"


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
        self.incidents = path / "incidents"
        self.results = path / "results"
        self.launches = path / "launches.json"
        self.report = path / "report.html"
        self.checkpoints = Checkpoints(path)

    def stored_config(self) -> dict[str, Any] | None:
        """None if the folder holds no run."""
        # Another program's config.yaml may not even parse.
        is_ours = self.config.is_file() and "format_version" in whole_text(self.config)
        if "recipe" not in (values := read_yaml(self.config) if is_ours else {}):
            return None
        run = values.get("run") or {}  # its other keys are opt-ins, which only the user may give
        kept = {key: run.get(key) for key in ("dir", "init_from")}
        return values | {"run": kept | {key: run[key] for key in run.keys() & {secrets.KEY}}}

    def contents(self) -> list[Path]:
        """All that the run stores, except its report."""
        files = [self.config, self.summary, self.metrics, self.events, self.log, self.launches]
        folders = [self.results, self.previews, self.tensorboard]
        return [*files, self.weights, *folders, self.path / "checkpoints", self.incidents]

    def check_fits(self, config: Config, also_fixed: Iterable[str] = ()) -> None:
        """Rejects a launch that would overwrite other files, or resume with a different config."""
        stored, has_checkpoint = self.stored_config(), bool(self.checkpoints.steps())
        if has_checkpoint and not stored:
            raise InputError(f"{self.path} holds checkpoints, but no run. Use another run.dir.")
        goes_on = has_checkpoint or (self.is_finished() and not config.run.force)
        self._check_outputs(config, bool(stored), goes_on)
        if not (stored and goes_on):
            return
        advice = f"To start a new run, use a run.dir other than {self.path}."
        keys = [*config.fixed_on_resume(), *_FIXED_ON_RESUME, *also_fixed]
        refuse_changes(stored, config, keys, advice)
        if not config.run.accept_data_change:
            keys = [f"data.{key}" for key in config.to_values()["data"].keys() - _FREE_DATA_KEYS]
            advice += " If the data has only moved, add run.accept_data_change=true."
            refuse_changes(stored, config, keys, advice)

    def _check_outputs(self, config: Config, has_config: bool, goes_on: bool) -> None:
        force, copies = config.run.force, self.checkpoints.copied_links()
        if has_config and not (goes_on or force) and (self.weights.exists() or copies):
            trained = self.weights if self.weights.exists() else copies[0]
            raise InputError(
                f"{self.path} has no checkpoint to resume from, and starting over would replace "
                f"{trained}. Use another run.dir, perhaps with run.init_from={trained}, or add "
                "--force."
            )
        outputs = Outputs(config.input_paths(), force, "run.dir")
        was_launched = goes_on or (has_config and bool(self.stored_launches()))
        outputs.check(self.config, lambda _: has_config, self._clash(self.config))
        outputs.check(self.weights, lambda _: goes_on, self._clash(self.weights))
        outputs.check(self.path / LOCK_FILE, is_lock_file)
        written = [self.summary, self.metrics, self.events, self.launches]
        written += [self.results / results_file(split) for split in split_names(config.data)[1:]]
        written += [*self.previews.glob(_OF_A_STEP), *self.path.glob(f"incidents/{_OF_A_STEP}/*")]
        if not was_launched:  # a later launch works around these
            outputs.check(self.report, is_report)
            written += [self.path / "checkpoints" / name for name in ("best", "last")]
        for path in written:
            if not (force and path in copies):  # those are set aside
                outputs.check(path, lambda _: was_launched, self._clash(path))

    def _clash(self, path: Path) -> str:
        return f"{self.path} holds {path.relative_to(self.path)}, but no run"

    def has_failed_with(self, error: Exception, config: Config) -> bool:
        summary = self.stored_summary() if self.stored_config() else None
        return bool(summary and summary.get("error") == config.without_secrets(describe(error)))

    def is_finished(self) -> bool:
        summary = self.stored_summary() if self.stored_config() else None
        return bool(summary and summary["status"] == "finished")

    def stored_summary(self) -> dict[str, Any] | None:
        return read_json(self.summary) if self.summary.is_file() else None

    def stored_launches(self) -> list[dict[str, Any]]:
        try:
            return read_json(self.launches)["launches"]
        except (DamagedFile, KeyError):  # they are only a record, and must not stop a resume
            return []

    def open(self, config: Config, overrides: Sequence[str], warm_starts: list[Any]) -> None:
        self.write_config(config)
        earlier = self.stored_launches()
        resumed = earlier[-1].get("run_id") if earlier and self.checkpoints.steps() else None
        launch = {
            "run_id": resumed or uuid.uuid4().hex,
            "overrides": list(map(config.without_secrets, overrides)),
            "warm_starts": warm_starts,
        }
        write_json({"launches": [*earlier, launch]}, self.launches)
        self.summary.unlink(missing_ok=True)
        if not self.checkpoints.steps():  # a new start, over whatever `check_fits` allowed
            self.weights.unlink(missing_ok=True)
            self.metrics.unlink(missing_ok=True)
            if config.run.force:
                self.report.unlink(missing_ok=True)

    def write_config(self, config: Config) -> None:
        write_text(config_yaml(config), self.config)

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_json(summary, self.summary)


def monitored(summary: Mapping[str, Any]) -> float | None:
    """A finished run's monitored metric. Release 0.1.0 did not store which that is."""
    return (
        summary["metrics"].get(summary.get("monitor")) if summary["status"] == "finished" else None
    )


def describe_outcome(summary: Mapping[str, Any]) -> str:
    outcome, blow_up = summary["outcome"], summary["blow_up"]
    if not blow_up:
        return f"{outcome}. {_comparison(summary)}".removesuffix(". ")
    text = f"{outcome}. Training blew up and did not recover: {blow_up['reason']}."
    if lr := blow_up["lr_to_try"]:
        text += f" Start a new run with optim.lr={lr:g}"
        text += "." if summary["rescues"] else ", or with stability.heal=true."
    return text


def _comparison(summary: Mapping[str, Any]) -> str:
    name, outcome = summary.get("monitor"), summary["outcome"]
    before, score = summary.get("before_training", {}).get(name), monitored(summary)
    if score is None:
        return ""
    text = f"{name} is {score:.4g}"
    text += "." if before is None else f", and was {before:.4g} before training."
    chance, sign = summary.get("chance"), -1 if summary["higher_is_better"] else 1
    if outcome == "worse":
        text += " Training has made the model worse. Try a lower optim.lr, or more data."
    elif outcome == "no_progress" and chance is not None and sign * (score - chance) >= 0:
        text += " That is no better than saying nothing, or guessing. Train for longer."
    return text


def badness(summary: Mapping[str, Any] | None) -> float:
    """Sorts runs from the best to those that have no score."""
    if not summary or (score := monitored(summary)) is None:
        return math.inf
    return -score if summary["higher_is_better"] else score


def is_report(file: Path) -> bool:
    with file.open("rb") as page:
        start = page.read(2**14)
    return start.startswith(b"<!doctype html>") and b" - steadytrain</title>\n<style>" in start


def opened_folder(path: Path) -> Path:
    """The run's folder for one of its checkpoints or incidents, and otherwise the path's folder."""
    folder = path.resolve() if path.is_dir() else path.absolute().parent.resolve()
    return folder.parents[1] if _PART_OF_A_RUN.search(folder.as_posix()) else folder


def weights_file(run: Path) -> Path:
    """The weights file of a run, a checkpoint or an export."""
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


@contextmanager
def made_folder(folder: Path) -> Iterator[None]:
    """Creates the folder, and removes it again if nothing was written to it."""
    made = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    with _writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        with suppress(OSError):
            for path in made:
                path.rmdir()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """As `made_folder`, and no other process can lock it meanwhile."""
    with made_folder(folder), ExitStack() as stack:
        with _writing_to(folder):
            file = stack.enter_context((folder / LOCK_FILE).open("a+", encoding="utf-8"))
        _acquire(file, folder)
        try:
            yield
        finally:
            if [path.name for path in folder.glob("*")] == [LOCK_FILE]:
                with suppress(OSError):
                    (folder / LOCK_FILE).unlink()


@contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Fix run.dir.") from None


def is_lock_file(file: Path) -> bool:
    with file.open("rb") as held:
        return bool(re.fullmatch(rb"process \d+ on \S*", held.read(1000)))


def _acquire(file: IO[str], folder: Path) -> None:
    file.seek(0)
    try:
        # Unlike flock, this is not inherited by loader workers, so it dies with this process.
        os.lockf(file.fileno(), os.F_TLOCK, 0)
    except (OSError, AttributeError) as error:
        if getattr(error, "errno", None) in (errno.EACCES, errno.EAGAIN):
            raise InputError(
                f"{folder} is in use by {file.read() or 'another process'}. Wait for that run to "
                "end, or use another run.dir."
            ) from None
        log.warning("%s cannot be locked, so take care to start only one run in it.", folder)
    with suppress(OSError):
        file.truncate(0)
        os.write(file.fileno(), f"process {os.getpid()} on {socket.gethostname()}".encode())
