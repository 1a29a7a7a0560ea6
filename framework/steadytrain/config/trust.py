"""A stored config names Python code. Code that came in the same folder runs only on opt-in."""

import hashlib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from steadytrain._util.paths import cache_folder, is_within
from steadytrain.config.projects import module_files
from steadytrain.errors import InputError

_KEYS_THAT_NAME_CODE = ("_target_", "reader")
_MODEL_FILES = ("model.safetensors", "model.onnx", "launches.json")


def refuse_bundled_code(stored: Mapping[str, Any], wanted: Mapping[str, Any], folder: Path) -> None:
    """`wanted` is `stored` with the user's overrides, and those may name any code."""
    if isinstance(run := wanted.get("run"), Mapping) and run.get("trust_code") is True:
        return
    for key, name in sorted(set(_code_names(stored)) & set(_code_names(wanted))):
        module = name.rpartition(".")[0]
        files = [] if module in sys.modules else module_files(module)
        if place := _bundled_place(files, folder):
            raise InputError(
                f"The stored {key}={name} would run {place}. If you trust that code, add "
                "run.trust_code=true."
            )


def is_known_code(name: str, folders: Sequence[Path]) -> bool:
    """Whether this dotted path is installed or the user's own, and came in none of the folders."""
    if (module := name.rpartition(".")[0]) in sys.modules:
        return True
    if not (files := module_files(module)) or not _is_installed_or_recorded(files):
        return False
    return not any(_bundled_place(files, folder) for folder in folders)


def remember_own_code(values: Mapping[str, Any]) -> None:
    """Records the code that the user's own config names, so that their run opens again."""
    for _, name in _code_names(values):
        files = module_files(name.rpartition(".")[0])
        if files and is_within(files[0], Path.cwd()):
            with suppress(OSError):  # run.trust_code still works
                (record := _record(files[-1])).parent.mkdir(parents=True, exist_ok=True)
                record.touch()


def _bundled_place(files: list[Path], folder: Path) -> str | None:
    """Where the code is, in words, if it may have come with the folder."""
    inside = [f for f in files if is_within(f, folder) or is_within(f.parent, folder)]
    if inside and not _is_users_own(inside, folder):
        return f"{inside[-1]}, which is inside {folder}"
    if not inside and _may_have_come_with(files, folder):
        return f"{files[-1]}, whose package {files[0]} also holds this model"
    return None


def _is_users_own(files: list[Path], folder: Path) -> bool:
    if not is_within(files[0].parent, folder):  # the folder is itself imported, as a package
        return False
    return _is_installed_or_recorded(files)


def _may_have_come_with(files: list[Path], folder: Path) -> bool:
    """For example, theirs/helper.py came with theirs/export if `theirs` is itself a model."""
    holders = (package for package in files if is_within(folder, package))
    is_in_model = any((package / name).is_file() for package in holders for name in _MODEL_FILES)
    return is_in_model and not _is_installed_or_recorded(files)


def _is_installed_or_recorded(files: list[Path]) -> bool:
    is_installed = files[0].parent not in (Path.cwd(), Path.cwd() / "src")  # as in a .venv
    return is_installed or _record(files[-1]).exists()


def _record(file: Path) -> Path:
    return cache_folder("own_code") / hashlib.sha256(os.fsencode(file)).hexdigest()


def _code_names(values: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    items = enumerate(values) if isinstance(values, list) else values.items()
    for key, value in items:
        if isinstance(value, Mapping | list):
            yield from _code_names(value, f"{prefix}{key}.")
        elif key in _KEYS_THAT_NAME_CODE and isinstance(value, str):
            yield f"{prefix}{key}", value
