"""The one rule for replacing files.

Without --force, a command replaces only its own earlier output. It never replaces an input.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadytrain._util.paths import is_within
from steadytrain.errors import InputError


@dataclass(frozen=True)
class Outputs:
    inputs: Sequence[Path] = ()
    """Files that the command reads, and folders whose files it may read."""
    force: bool = False
    option: str = "--out"
    """What the user changes to write elsewhere."""

    def check(self, path: Path, is_own: Callable[[Path], bool], clash: str = "") -> None:
        """Refuses a path that must not be written. `is_own` judges a file by its content.

        `clash` replaces the usual message about a file that another program wrote.
        """
        is_input = any(_are_same(path, other) for other in self.inputs)
        if not is_input:
            if not os.path.lexists(path) or (
                path.is_file() and (not path.stat().st_size or is_own(path))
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
