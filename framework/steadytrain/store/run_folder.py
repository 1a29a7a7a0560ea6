"""The folder that a run owns: its files, its lock, and whether a config may resume it."""

import errno
import logging
import os
import re
import socket
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, cast

import yaml

from steadytrain._util.files import DamagedFile, read_json, write_json, write_text
from steadytrain._util.outputs import Outputs
from steadytrain._util.text import whole_text
from steadytrain.batching.splits import split_names
from steadytrain.config import secrets
from steadytrain.config.changes import refuse_changes
from steadytrain.errors import InputError
from steadytrain.schema import Config
from steadytrain.store import migrations
from steadytrain.store.checkpoints import Checkpoints
from steadytrain.store.weights import HELPERS_FILE, ONNX_FILE, WEIGHTS_FILE

log = logging.getLogger(__name__)

_FIXED_ON_RESUME = ("seed", "recipe._target_", "optim._target_")
_PART_OF_A_RUN = re.compile(r"/(checkpoints|incidents)/((damaged-)?step-[\d-]+|best|last)$")
_OF_A_STEP = "step-" + "[0-9]" * 8 + "*"
LOCK_FILE = ".steadytrain.lock"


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
        if "recipe" not in (values := _read_yaml(self.config) if is_ours else {}):
            return None
        run = values.get("run") or {}  # its other keys are opt-ins, which only the user may give
        kept = {key: run.get(key) for key in ("dir", "init_from")}
        return migrations.config(values) | {
            "run": kept | {key: run[key] for key in run.keys() & {secrets.KEY}}
        }

    def contents(self) -> list[Path]:
        """All that the run stores, except its report."""
        files = [self.config, self.summary, self.metrics, self.events, self.log, self.launches]
        folders = [self.results, self.previews, self.tensorboard]
        return [
            *files,
            self.weights,
            self.path / HELPERS_FILE,
            *folders,
            self.path / "checkpoints",
            self.incidents,
        ]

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
            keys = [f"data.{key}" for key in config.data.fixed_on_resume()]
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
        outputs.check(self.config, has_config, self._clash(self.config))
        outputs.check(self.weights, goes_on, self._clash(self.weights))
        outputs.check(self.path / HELPERS_FILE, was_launched)
        written = [self.summary, self.metrics, self.events, self.launches]
        written += [self.results / results_file(split) for split in split_names(config.data)[1:]]
        written += [*self.previews.glob(_OF_A_STEP), *self.path.glob(f"incidents/{_OF_A_STEP}/*")]
        if not was_launched:  # a later launch works around these
            outputs.check(self.report, is_report(self.report))
            written += [self.path / "checkpoints" / name for name in ("best", "last")]
        for path in written:
            if not (force and path in copies):  # those are set aside
                outputs.check(path, was_launched, self._clash(path))

    def _clash(self, path: Path) -> str:
        return f"{self.path} holds {path.relative_to(self.path)}, but no run"

    def is_finished(self) -> bool:
        summary = self.stored_summary() if self.stored_config() else None
        return bool(summary and summary["status"] == "finished")

    def stored_summary(self) -> dict[str, Any] | None:
        return migrations.summary(read_json(self.summary)) if self.summary.is_file() else None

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
            (self.path / HELPERS_FILE).unlink(missing_ok=True)
            if config.run.force:
                self.report.unlink(missing_ok=True)

    def write_config(self, config: Config) -> None:
        write_text(config_yaml(config), self.config)

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_json(summary, self.summary)


def is_report(file: Path) -> bool:
    """A page says so itself, since it is a lone file that may be anywhere."""
    if not file.is_file():
        return False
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
    if not run.exists():
        raise InputError(f"There is no {run}. Give the folder of a run, a checkpoint or an export.")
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


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        return cast(dict[str, Any], dict(yaml.safe_load(whole_text(path))))
    except InputError:
        raise
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}. Fix it or use another run.dir.") from None
