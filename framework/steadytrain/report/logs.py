"""Log lines, on standard error and in the run's log file."""

import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from steadytrain.errors import SteadytrainError, printable


def _line(record: logging.LogRecord) -> str:
    label = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
    return label + printable(record.getMessage()).replace("\n", "\n  ")


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Asked each time, because a task of Slurm becomes a rank only later.
        level = logging.INFO if is_main_process() else logging.ERROR
        if record.levelno >= level and not getattr(record, "file_only", False):
            print(_line(record), file=sys.stderr, flush=True)  # a live bar redirects sys.stderr


def is_main_process() -> bool:
    """Of the ranks, the one that speaks and writes."""
    return os.environ.get("RANK", "0") == "0" or os.environ.get("WORLD_SIZE", "1") == "1"


@contextmanager
def console_log(prints: bool = True) -> Iterator[None]:
    """Without `prints`, lines reach only the program's own handlers, and the run's log."""
    root, handler = logging.getLogger(), _ConsoleHandler()
    level = root.level
    root.setLevel(min(level, logging.INFO))
    if prints:
        root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)
        root.setLevel(level)


class RunLog(logging.Handler):
    """Holds lines back until there is a run folder, so that refused input leaves none behind."""

    def __init__(self, without_secrets: Callable[[str], str] = str) -> None:
        super().__init__()
        self._without_secrets = without_secrets
        self._path: Path | None = None
        self._waiting: list[str] = []

    def __enter__(self) -> Self:
        logging.getLogger().addHandler(self)
        return self

    def __exit__(self, *exception: object) -> None:
        logging.getLogger().removeHandler(self)

    def write_to(self, path: Path) -> None:
        self._path = path
        handlers = logging.getLogger().handlers
        # Hydra logs a script named train.py to this very file.
        if str(path) in (getattr(handler, "baseFilename", None) for handler in handlers):
            logging.getLogger().removeHandler(self)
            self._waiting.clear()

    def record(self, error: Exception) -> None:
        """For an error that the command line will show. One that we did not expect is in full."""
        is_ours = isinstance(error, SteadytrainError)
        text = str(error) if is_ours else "".join(traceback.format_exception(error)).rstrip()
        self.emit(logging.LogRecord(__name__, logging.ERROR, "", 0, text, (), None))

    def emit(self, record: logging.LogRecord) -> None:
        time = logging.Formatter().formatTime(record, "%Y-%m-%d %H:%M:%S")
        self._waiting.append(f"{time} {self._without_secrets(_line(record))}\n")
        if self._path:
            lines, self._waiting = self._waiting, []
            # On a full disk the console still has the lines, and the next save reports it.
            with suppress(OSError), self._path.open("a", encoding="utf-8") as file:
                file.writelines(lines)
