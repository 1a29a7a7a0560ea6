"""Caches in memory and on disk. Those on disk are safe to delete between runs."""

import hashlib
import logging
import math
import os
import time
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save
from torch import Tensor

from steadytrain._util.files import replacing
from steadytrain._util.paths import cache_folder
from steadytrain._util.signals import interruptible
from steadytrain.errors import InputError, MachineError

log = logging.getLogger(__name__)

T = TypeVar("T")

_ROWS_IN_A_FILE = 256
_SECONDS_BETWEEN_LINES = 30
Array = TypeVar("Array", Tensor, np.ndarray, dict[str, Tensor])

_BYTES_OF_AN_ENTRY = 300  # overhead, which is significant for tiny images
_ENTRIES_TO_ESTIMATE_FROM = 16

Entry = dict[str, Tensor]


class ArrayCache:
    """An array for each sample, on disk. `key` and the sample's stamp cover all of its inputs.

    Rows are stored a few hundred to a file, so interrupted work resumes where it stopped.
    To stay within `limit_gb`, it removes the least recently used files of other runs.
    """

    def __init__(
        self, name: str, key: str, stamps: Sequence[str], limit_gb: float | None = None
    ) -> None:
        self._name, self._limit_gb, folder = name, limit_gb, cache_folder(name) / digest(key)
        starts = range(0, len(stamps), _ROWS_IN_A_FILE)
        self._parts = [range(len(stamps))[start : start + _ROWS_IN_A_FILE] for start in starts]
        names = (digest("\n".join(stamps[row] for row in part)) for part in self._parts)
        self._files = [folder / f"{name}.npy" for name in names]

    def fill(self, compute: Callable[[range], np.ndarray]) -> None:
        count, progress = len(self._files), ProgressLog(self._name)
        for number in in_rank_order(range(count)):
            if not _is_whole(file := self._files[number]):
                progress.note(f"part {number + 1} of {count}")
                rows = compute(self._parts[number])
                with drafted(file) as draft:
                    np.save(draft, rows)
            mark_used(file)
        size = sum(file.stat().st_size for file in self._files)
        make_room(cache_folder(self._name), self._limit_gb, set(self._files), size)

    def __getitem__(self, index: int) -> np.ndarray:
        number, row = divmod(index, _ROWS_IN_A_FILE)
        try:
            return np.array(np.load(self._files[number], mmap_mode="r")[row])
        except FileNotFoundError as error:
            raise removed(error) from None


class ProgressLog:
    """Logs the first note, and then one every so often."""

    def __init__(self, title: str) -> None:
        self._title, self._logged_at = title, -math.inf

    def note(self, position: str) -> None:
        if time.monotonic() - self._logged_at >= _SECONDS_BETWEEN_LINES:
            self._logged_at = time.monotonic()
            log.info("Computing %s: %s", self._title, position)


def in_rank_order(items: Sequence[T]) -> list[T]:
    """Under torchrun each rank starts at a different item, so the ranks share the work."""
    first = len(items) * int(os.environ.get("RANK", 0)) // int(os.environ.get("WORLD_SIZE", 1))
    return [*items[first:], *items[:first]]


def removed(error: FileNotFoundError) -> MachineError:
    return MachineError(f"{error.filename} was removed. Run the command again.")


def mark_used(file: Path) -> None:
    with suppress(OSError):  # the cache may be read-only
        os.utime(file)


def make_room(folder: Path, limit_gb: float | None, in_use: Collection[Path], size: float) -> None:
    """Removes the oldest other files, until the files in use can take up `size` bytes."""
    if limit_gb is None:
        return
    others = []
    for file in folder.glob("*/[!.]*"):
        with suppress(FileNotFoundError):  # another run is doing the same
            others += [] if file in in_use else [(file.stat(), file)]
    for status, file in sorted(others, key=lambda other: -other[0].st_mtime_ns):
        if (size := size + status.st_size) > limit_gb * 1e9:
            with suppress(OSError):
                file.unlink()


def file_stamp(path: str, status: os.stat_result | None = None) -> str:
    try:
        status = status or Path(path).stat()
    except (OSError, ValueError):
        return path
    # `cp -p`, rsync and tar keep the modification time, but no program can keep the change time.
    return f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()


def _is_whole(file: Path) -> bool:
    try:
        np.load(file, mmap_mode="r")
    except (OSError, ValueError, EOFError):
        return False
    return True


@contextmanager
def drafted(file: Path) -> Iterator[Path]:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file, syncs=False) as draft:
            yield draft
    except OSError as error:
        raise cannot_write(file.parent, error) from None


@contextmanager
def locked(file: Path) -> Iterator[None]:
    """So that of all ranks and runs, one computes the file. The lock ends with its process."""
    lock = FileLock(file.with_name(f".{file.name}.lock"))
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            log.info("Waiting for another process that is indexing the same data")
            with interruptible():
                lock.acquire()
    except NotImplementedError:  # the file system has no locks, so each process does the work
        pass
    except OSError as error:
        raise cannot_write(file.parent, error) from None
    try:
        yield
    finally:
        lock.release()


def cannot_write(folder: Path, error: OSError) -> MachineError:
    return MachineError(
        f"Cannot write to {folder} ({error}). Set XDG_CACHE_HOME to a folder with space."
    )


def probe(content: IO[bytes], place: str = "") -> bytes:
    """A hash of an open file's size, some bytes from its middle, and a `place` in it."""
    content.seek((size := content.seek(0, os.SEEK_END)) // 2)
    return hashlib.blake2b(f"{size} {place} ".encode() + content.read(2**10)).digest()


class MemoryCache:
    """Keeps what `read` returns until it is full; the rest is read each time it is needed.

    Nothing is evicted: in shuffled epochs every sample is equally likely to come next.
    """

    def __init__(self, megabytes: float) -> None:
        self._kept: dict[Hashable, Any] = {}
        self._free_bytes = megabytes * 1e6

    def get(self, key: Hashable, read: Callable[[], Array]) -> Array:
        """Do not change the result in place."""
        if key in self._kept:
            return self._kept[key]
        array = read()
        parts = array.values() if isinstance(array, dict) else [array]
        if (size := sum(part.nbytes + _BYTES_OF_AN_ENTRY for part in parts)) <= self._free_bytes:
            self._kept[key] = array
            self._free_bytes -= size
        return array


class TensorCache:
    """A key is text that covers all of an entry's inputs.

    To stay within `limit_gb`, it removes the least recently used entries of other runs.
    """

    def __init__(self, name: str, limit_gb: float | None = None) -> None:
        self._folder, self._limit_gb = cache_folder(name), limit_gb
        self._in_use: dict[Path, int] = {}

    def lacks(self, keys: Sequence[str]) -> list[str]:
        """Those to compute, in this rank's order. The others count as in use from now on."""
        return [key for key in in_rank_order(list(dict.fromkeys(keys))) if not self._claim(key)]

    def fill(
        self,
        keys: Sequence[str],
        compute: Callable[[str], Mapping[str, Tensor] | None],
        title: str = "tensors",
    ) -> None:
        """`keys` are from `lacks`. If `compute` gives None, nothing is stored.

        `title` names the work in the log.
        """
        start, room = sum(self._in_use.values()), 0.0
        used, progress = start, ProgressLog(title)
        for done, key in enumerate(keys, 1):
            if self._claim(key):  # another rank has been here
                used += self._in_use[self._file(key)]
                continue
            progress.note(f"{done:,} of {len(keys):,}")
            if (entry := compute(key)) is not None:
                content = save({name: t.detach().cpu().contiguous() for name, t in entry.items()})
                used += len(content)
                expected = start + (used - start) / done * len(keys)
                self._check_fits(expected if done >= _ENTRIES_TO_ESTIMATE_FROM else used)
                if used > room:
                    room = expected
                    make_room(self._folder, self._limit_gb, self._in_use, room)
                with drafted(self._file(key)) as draft:
                    draft.write_bytes(content)
                self._in_use[self._file(key)] = len(content)
        make_room(self._folder, self._limit_gb, self._in_use, used)

    def __getitem__(self, key: str) -> Entry:
        file = self._file(key)
        try:
            content = file.read_bytes()
        except FileNotFoundError as error:
            raise removed(error) from None
        mark_used(file)
        return load(content)

    def _file(self, key: str) -> Path:
        name = digest(key)
        return self._folder / name[:2] / f"{name[2:]}.safetensors"

    def _claim(self, key: str) -> bool:
        file = self._file(key)
        try:
            with safe_open(file, "pt"):  # it refuses a truncated file
                self._in_use[file] = file.stat().st_size
        except (OSError, SafetensorError):
            return False
        mark_used(file)
        return True

    def _check_fits(self, size: float) -> None:
        if self._limit_gb and size > self._limit_gb * 1e9:
            raise InputError(
                f"This run needs at least {size / 1e9:.3g} GB in {self._folder}, which is over "
                f"data.disk_cache_gb={self._limit_gb:g}. Raise that."
            )
