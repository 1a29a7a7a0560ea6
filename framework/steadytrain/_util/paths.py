"""Paths as users type them."""

import os
import re
from pathlib import Path

from steadytrain.errors import InputError

_URL = re.compile(r"[a-z][a-z0-9+]+://", re.IGNORECASE)
_LONGEST_NAME, _LONGEST_PATH = 255, 4000  # bytes; a run's own files need some room below 4,096


def path_fault(path: str | Path) -> str | None:
    """Why this cannot be a path on this machine, and the fix."""
    text = str(path)
    if _URL.match(text):
        return "it is a URL. Copy or mount its files, and give their local path"
    if "\0" in text:
        return "it holds a NUL character. Remove that"
    stored = text.encode(errors="replace")
    if len(stored) > _LONGEST_PATH or max(map(len, stored.split(b"/"))) > _LONGEST_NAME:
        return f"a name may have {_LONGEST_NAME} bytes, and a path {_LONGEST_PATH:,}. Shorten it"
    return None


def local_path(path: str | Path) -> Path:
    """Check the text before `Path` sees it, which would turn s3://a into s3:/a."""
    if fault := path_fault(path):
        raise InputError(f"Cannot use the path {path}: {fault}.")
    return Path(os.path.expanduser(path))  # noqa: PTH111 (it never raises)


def is_within(path: Path, folder: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def cache_folder(name: str) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(home, "steadytrain", name)
