"""A run's checkpoints: one folder for each step kept. Each appears and disappears whole."""

import logging
import re
import shutil
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from steadytrain.errors import InputError
from steadytrain.stability.precision import widen
from steadytrain.store import storage

log = logging.getLogger(__name__)

_CHECKSUMS_FILE = "checksums.json"
_FILES = (storage.WEIGHTS_FILE, "state.safetensors", "state.json")


class Checkpoints:
    def __init__(self, run_dir: Path) -> None:
        self._folder = run_dir / "checkpoints"

    def path(self, step: int) -> Path:
        return self._folder / f"step-{step:08d}"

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
            stored = storage.read_json(folder / _CHECKSUMS_FILE).get("crc32", {})
            bad = next((n for n in _FILES if stored.get(n) != _checksum(folder / n)), None)
        except storage.DamagedFile:
            bad = _CHECKSUMS_FILE
        if bad:
            log.warning("Passing over the checkpoint %s, because its %s is damaged.", folder, bad)
        return not bad

    def load(self, step: int) -> dict[str, Any]:
        if not self.path(step).is_dir():
            raise InputError(
                f"This process cannot see {self.path(step)}. Put run.dir where all nodes share it."
            )
        return storage.load_state(self.path(step) / "state")

    def average(self, steps: Sequence[int]) -> dict[str, Tensor]:
        """The mean of their weights for inference."""
        total: dict[str, Tensor] = {}
        for step in steps:
            tensors = storage.Weights.load(self.path(step) / storage.WEIGHTS_FILE).tensors
            for name, tensor in tensors.items():
                if tensor.is_floating_point():
                    total[name] = total.get(name, 0) + widen(tensor) / len(steps)
        return total

    def save(self, step: int, weights: storage.Weights, state: Mapping[str, Any]) -> None:
        draft = self._folder / ".draft"
        shutil.rmtree(draft, ignore_errors=True)
        try:
            draft.mkdir(parents=True)
            weights.save(draft)
            storage.save_state(state, draft / "state")
            checksums = {name: _checksum(draft / name) for name in _FILES}
            storage.write_json({"crc32": checksums}, draft / _CHECKSUMS_FILE)
            draft.rename(self.path(step))
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        storage.sync_folder(self._folder)

    def prune(self, keep: int, protected: Iterable[int | None]) -> None:
        for step in set(self.steps()[:-keep]) - set(protected):
            self._remove(step)

    def remove_after(self, step: int) -> None:
        for later in reversed(self.steps()):
            if later > step:
                self._remove(later)

    def set_aside_after(self, step: int) -> None:
        """For damaged ones, whose steps will be saved again. Part of one may be of use."""
        for path in (self.path(later) for later in self.steps() if later > step):
            aside = path.with_name(f"damaged-{path.name}")
            shutil.rmtree(aside, ignore_errors=True)
            path.rename(aside)

    def link(self, best_step: int | None) -> None:
        steps = self.steps()
        for name, step in {"best": best_step, "last": max(steps, default=None)}.items():
            with suppress(OSError):  # not every file system has links, and resuming needs none
                (self._folder / name).unlink(missing_ok=True)
                if step is not None and step in steps:
                    (self._folder / name).symlink_to(self.path(step).name, True)

    def _remove(self, step: int) -> None:
        trash = self._folder / ".trash"
        shutil.rmtree(trash, ignore_errors=True)
        shutil.rmtree(self.path(step).rename(trash), ignore_errors=True)


def _checksum(path: Path) -> int | None:
    checksum = 0
    try:
        with path.open("rb") as file:
            while chunk := file.read(1 << 24):
                checksum = zlib.crc32(chunk, checksum)
    except OSError:
        return None
    return checksum
