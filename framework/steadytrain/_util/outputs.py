"""The one rule for replacing files.

Without --force, a command replaces only its own earlier output. It never replaces an input.
"""

import hashlib
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadytrain._util.files import read_json, write_json
from steadytrain._util.paths import is_within
from steadytrain.errors import InputError

LISTING = ".steadytrain.json"


@dataclass(frozen=True)
class Outputs:
    inputs: Sequence[Path] = ()
    """Files that the command reads, and folders whose files it may read."""
    force: bool = False
    option: str = "--out"
    """What the user changes to write elsewhere."""

    def check(self, path: Path, is_own: bool = False, clash: str = "") -> None:
        """Refuses a path that must not be written. `is_own` if a file there is this command's.

        `clash` replaces the usual message about a file that another program wrote.
        """
        is_input = any(_are_same(path, other) for other in self.inputs)
        if not is_input:
            if not os.path.lexists(path) or (
                path.is_file() and (not path.stat().st_size or is_own)
            ):
                return
            is_input = any(is_within(path, other) for other in self.inputs)
        if is_input:
            fault, fix = f"{path} is among this command's inputs", ""
        elif path.exists() and not path.is_file():
            fault, fix = f"{path} exists, and is not a regular file", ""
        elif not self.force:
            fault, fix = (
                clash or f"{path} exists, and is not this command's output",
                ", or add --force to replace it",
            )
        else:
            return
        raise InputError(f"{fault}, so nothing was written. Give another {self.option}{fix}.")


class OutputFolder:
    """A folder with a listing of the hashes of what was written, which tells our files apart."""

    def __init__(self, path: Path, outputs: Outputs, listing: str = LISTING) -> None:
        self.path, self._outputs, self._listing = path, outputs, path / listing
        self.earlier: dict[str, Any] = {}
        """The listing as it was."""
        with suppress(InputError):  # there is none, or another program wrote it
            self.earlier = values if "sha256" in (values := read_json(self._listing)) else {}
        outputs.check(self._listing, bool(self.earlier))
        self._hashes: dict[str, str] = dict(self.earlier.get("sha256", {}))

    def check(self, file: Path, new_hash: str | None = None) -> None:
        known = new_hash, self._hashes.get(self._name(file))
        self._outputs.check(file, file.is_file() and file_hash(file) in known)

    def note(self, file: Path) -> None:
        self._hashes[self._name(file)] = file_hash(file)

    def write_listing(self, **more: Any) -> None:
        if self._hashes:
            write_json(more | {"sha256": self._hashes}, self._listing)

    @contextmanager
    def draft(self, listed: Mapping[str, Any] | None = None) -> Iterator[Path]:
        """A folder to write in. If the block ends well, all of its files are moved, or none."""
        out = self.path
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out if out.is_dir() else out.parent) as scratch:
            yield Path(scratch)
            parts = sorted(filter(Path.is_file, Path(scratch).glob("**/*")))
            moves = {part: out / part.relative_to(scratch) for part in parts}
            hashes = {file: file_hash(part) for part, file in moves.items()}
            for file, new_hash in hashes.items():
                self.check(file, new_hash)
            for part, file in moves.items():
                file.parent.mkdir(parents=True, exist_ok=True)
                part.replace(file)
                self._hashes[self._name(file)] = hashes[file]
        self.write_listing(**listed or {})

    def _name(self, file: Path) -> str:
        return file.relative_to(self.path).as_posix()


def file_hash(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def paths_in(values: Any) -> Iterator[Path]:
    """Of a config's `model_dump()`."""
    if isinstance(values, Path):
        yield values
    elif isinstance(values, dict | list):
        for value in values.values() if isinstance(values, dict) else values:
            yield from paths_in(value)


def _are_same(path: Path, other: Path) -> bool:
    if path.exists() and other.exists():
        return path.samefile(other)
    return os.path.realpath(path) == os.path.realpath(other)
