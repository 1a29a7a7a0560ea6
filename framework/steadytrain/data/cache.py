"""A disk cache for results that are slow to compute. It is safe to delete between runs."""

import hashlib
import logging
import os
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from steadytrain.errors import MachineError
from steadytrain.paths import cache_folder

log = logging.getLogger(__name__)

_ROWS_IN_A_FILE = 256
_SECONDS_BETWEEN_LINES = 30


class ArrayCache:
    """An array for each sample, on disk. `key` and the sample's stamp cover all of its inputs.

    Rows are stored a few hundred to a file, so interrupted work resumes where it stopped.
    """

    def __init__(self, name: str, key: str, stamps: Sequence[str]) -> None:
        self._name, folder = name, cache_folder(name) / digest(key)
        starts = range(0, len(stamps), _ROWS_IN_A_FILE)
        self._parts = [range(len(stamps))[start : start + _ROWS_IN_A_FILE] for start in starts]
        names = (digest("\n".join(stamps[row] for row in part)) for part in self._parts)
        self._files = [folder / f"{name}.npy" for name in names]

    def fill(self, compute: Callable[[range], np.ndarray]) -> None:
        """Under torchrun each rank starts at a different file, so the ranks share the work."""
        count, spoke = len(self._files), -float(_SECONDS_BETWEEN_LINES)
        first = count * int(os.environ.get("RANK", 0)) // int(os.environ.get("WORLD_SIZE", 1))
        for number in (*range(first, count), *range(first)):
            if not _is_whole(file := self._files[number]):
                if time.monotonic() - spoke >= _SECONDS_BETWEEN_LINES:
                    spoke = time.monotonic()
                    log.info("Computing %s: part %d of %d", self._name, number + 1, count)
                _store(compute(self._parts[number]), file)

    def __getitem__(self, index: int) -> np.ndarray:
        number, row = divmod(index, _ROWS_IN_A_FILE)
        try:
            return np.array(np.load(self._files[number], mmap_mode="r")[row])
        except FileNotFoundError as error:
            raise MachineError(f"{error.filename} was removed. Run the command again.") from None


def file_stamp(path: str, status: os.stat_result | None = None) -> str:
    try:
        status = status or Path(path).stat()
    except OSError:
        return path
    return f"{path} {status.st_size} {status.st_mtime_ns}"


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()


def _is_whole(file: Path) -> bool:
    try:
        np.load(file, mmap_mode="r")
    except (OSError, ValueError, EOFError):
        return False
    return True


def _store(rows: np.ndarray, file: Path) -> None:
    draft = file.with_name(f".{uuid.uuid4().hex}.npy")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            np.save(draft, rows)
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise MachineError(
            f"Cannot write to {file.parent} ({error}). Set XDG_CACHE_HOME to a folder with space."
        ) from None
