"""Read many files at once."""

import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress

T = TypeVar("T")

_TASKS_AT_ONCE = 1024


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
