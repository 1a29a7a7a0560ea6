"""A run's checkpoints: one folder for each step kept. Saving and deleting are atomic."""

import itertools
import logging
import re
import shutil
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from steadytrain._util.files import (
    DamagedFile,
    load_state,
    read_json,
    save_state,
    sync_folder,
    write_json,
)
from steadytrain.errors import InputError
from steadytrain.stability.precision import widen
from steadytrain.store import migrations
from steadytrain.store.weights import WEIGHTS_FILE, Weights, stored_helpers

log = logging.getLogger(__name__)

_CHECKSUMS_FILE = "checksums.json"
_FILES = (WEIGHTS_FILE, "state.safetensors", "state.json")


class Checkpoints:
    def __init__(self, run_dir: Path) -> None:
        self._folder = run_dir / "checkpoints"

    def path(self, step: int) -> Path:
        """The start is only for a rollback: it is not among the `steps`, and never resumed."""
        return self._folder / (f"step-{step:08d}" if step else "start")

    def steps(self) -> list[int]:
        matches = (re.fullmatch(r"step-(\d{8,})", path.name) for path in self._folder.glob("*"))
        return sorted(int(match[1]) for match in matches if match)

    def newest_intact(self) -> int | None:
        """None if there is no checkpoint at all."""
        steps = self.steps()
        intact = next(filter(self.is_intact, reversed(steps)), None)
        if steps and intact is None:
            raise InputError(
                f"Every checkpoint in {self._folder} is damaged. Restore one, or use another "
                "run.dir."
            )
        return intact

    def is_intact(self, step: int) -> bool:
        folder = self.path(step)
        try:
            stored = read_json(folder / _CHECKSUMS_FILE).get("crc32", {})
            bad = next(
                (n for n in (*_FILES, *stored) if stored.get(n) != _checksum(folder / n)), None
            )
        except DamagedFile:
            bad = _CHECKSUMS_FILE
        if bad:
            log.warning("Skipping the checkpoint %s, because its %s is damaged.", folder, bad)
        return not bad

    def load(self, step: int) -> dict[str, Any]:
        if not self.path(step).is_dir():
            raise InputError(
                f"This process cannot see {self.path(step)}. Put run.dir where all nodes share it."
            )
        return migrations.state(load_state(self.path(step) / "state"))

    def config(self, step: int) -> dict[str, Any]:
        return Weights.load_header(self.path(step) / WEIGHTS_FILE).config

    def best_steps_at(self, step: int) -> list[int]:
        """The steps that would be the best again after a rollback to this checkpoint."""
        try:
            state = read_json(self.path(step) / "state.json")
        except DamagedFile:  # or missing; either way, nothing can roll back to it
            return []
        return [best for _, best in state["progress"]["best"]]

    def copied_links(self) -> list[Path]:
        """`cp -rL`, zip and object stores turn the links into folders."""
        paths = (self._folder / name for name in ("best", "last"))
        return [path for path in paths if path.is_dir() and not path.is_symlink()]

    def average(self, steps: Sequence[int]) -> dict[str, Tensor]:
        """The average of these checkpoints' inference weights."""
        total: dict[str, Tensor] = {}
        for step in steps:
            file = self.path(step) / WEIGHTS_FILE
            tensors = {**Weights.load(file).tensors, **stored_helpers(file)}
            for name, tensor in tensors.items():
                if tensor.is_floating_point():
                    total[name] = total.get(name, 0) + widen(tensor) / len(steps)
        return total

    def save(
        self,
        step: int,
        weights: Weights,
        state: Mapping[str, Any],
        is_damaged: bool = False,
    ) -> None:
        draft = self._folder / ".draft"
        shutil.rmtree(draft, ignore_errors=True)
        try:
            draft.mkdir(parents=True)
            weights.save(draft)
            save_state(state, draft / "state")
            checksums = {
                name: _checksum(draft / name)
                for name in sorted(file.name for file in draft.iterdir())
            }
            write_json({"crc32": checksums}, draft / _CHECKSUMS_FILE)
            draft.rename(self._cleared_aside(step) if is_damaged else self.path(step))
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        sync_folder(self._folder)

    def prune(self, keep: int, protected: Iterable[int | None]) -> None:
        for step in set(self.steps()[:-keep]) - set(protected):
            self._remove(self.path(step))

    def remove_start(self) -> None:
        if self.path(0).is_dir():
            self._remove(self.path(0))

    def remove_after(self, step: int) -> None:
        for later in reversed(self.steps()):
            if later > step:
                self._remove(self.path(later))

    def set_aside_after(self, step: int) -> None:
        """Moves damaged checkpoints aside to free their steps. Parts may still be usable."""
        for later in self.steps():
            if later > step:
                self.path(later).rename(self._cleared_aside(later))

    def link(self, best_step: int | None) -> None:
        steps = self.steps()
        for copy in self.copied_links():
            self._clear_copy(copy)
        for name, step in {"best": best_step, "last": max(steps, default=None)}.items():
            with suppress(OSError):  # not every file system has links, and resuming needs none
                (self._folder / name).unlink(missing_ok=True)
                if step is not None and step in steps:
                    (self._folder / name).symlink_to(self.path(step).name, True)

    def _cleared_aside(self, step: int) -> Path:
        shutil.rmtree(aside := self._folder / f"damaged-{self.path(step).name}", ignore_errors=True)
        return aside

    def _clear_copy(self, copy: Path) -> None:
        def contents(folder: Path) -> tuple[set[str], int | None]:
            return {file.name for file in folder.iterdir()}, _checksum(folder / _CHECKSUMS_FILE)

        twins = (step for step in self.steps() if contents(self.path(step)) == contents(copy))
        if any(map(self.is_intact, twins)):
            self._remove(copy)
            return
        names = (copy.with_name(f"{copy.name}-copy-{number}") for number in itertools.count(1))
        kept = copy.rename(next(name for name in names if not name.exists()))
        log.warning("%s was a folder that no checkpoint matches. It is now %s.", copy, kept.name)

    def _remove(self, folder: Path) -> None:
        trash = self._folder / ".trash"
        shutil.rmtree(trash, ignore_errors=True)
        shutil.rmtree(folder.rename(trash), ignore_errors=True)


def _checksum(path: Path) -> int | None:
    checksum = 0
    try:
        with path.open("rb") as file:
            while chunk := file.read(1 << 24):
                checksum = zlib.crc32(chunk, checksum)
    except OSError:
        return None
    return checksum
