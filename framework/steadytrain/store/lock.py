"""One run at a time in a folder."""

import errno
import logging
import os
import re
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from steadytrain.errors import InputError

log = logging.getLogger(__name__)

LOCK_FILE = ".lock"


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
