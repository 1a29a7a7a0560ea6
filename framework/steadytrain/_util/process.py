"""The process's environment variables, console and reading threads."""

import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, TypeVar

from rich.console import Console
from rich.progress import Progress

T = TypeVar("T")

_TASKS_AT_ONCE = 1024


@contextmanager
def environment_kept() -> Iterator[None]:
    """torch's compiler, W&B and other libraries set variables when they are first used."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update({k: v for k, v in before.items() if os.environ.get(k) != v})


@contextmanager
def outliving_the_console() -> Iterator[None]:
    """A print that fails must not end a run, whose log file has the same lines."""
    out, err = (stream and _Lenient(stream) for stream in (sys.stdout, sys.stderr))
    with redirect_stdout(out), redirect_stderr(err):  # type: ignore[type-var]
        yield


def discard(stream: TextIO) -> None:
    """From now on. Otherwise the flush as Python exits would fail too, and change its status."""
    with suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), stream.fileno())


class _Lenient:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except OSError:
            discard(self._stream)
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError:
            discard(self._stream)


def in_parallel(work: Callable[[int], T], count: int, title: str) -> Iterator[T]:
    """`work(0)`, `work(1)` and so on from threads, with a bar on a terminal."""
    console = Console(stderr=True, quiet=not sys.stderr.isatty())
    with (
        ThreadPoolExecutor(min(os.cpu_count() or 1, 16) + 2) as pool,
        Progress(console=console, transient=True, disable=not sys.stderr.isatty()) as bar,
    ):
        task = bar.add_task(title, total=count)
        for start in range(0, count, _TASKS_AT_ONCE):
            for result in pool.map(work, range(start, min(start + _TASKS_AT_ONCE, count))):
                bar.advance(task)
                yield result
