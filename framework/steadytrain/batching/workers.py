"""A DataLoader's worker processes: notice one that dies, and leave none behind."""

import signal
import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any

from torch.utils.data import DataLoader

from steadytrain.errors import MachineError
from steadytrain.signals import interruptible

_GRACE_SECONDS = 2.0


def supervised(loader: DataLoader[Any]) -> Generator[Any, None, None]:
    """Yields the loader's items. A worker's death is raised only while waiting for an item.

    torch raises it from a signal handler, which could be in the middle of an update or a save.
    """
    items = iter(loader)
    if not loader.num_workers:
        yield from iter(partial(_next, items), None)
        return
    workers: list[BaseProcess] = items._workers  # type: ignore[attr-defined]
    with _on_child_exit(signal.SIG_DFL):
        try:
            yield from iter(partial(_next_from_workers, items, workers), None)
        finally:
            _end(items, workers)


def _next(items: Iterator[Any]) -> Any:
    with interruptible():  # a read may hang
        return next(items, None)


def _next_from_workers(items: Iterator[Any], workers: list[BaseProcess]) -> Any:
    def check(*_: object) -> None:
        if dead := next((worker for worker in workers if worker.exitcode), None):
            code = dead.exitcode or 0
            how = f"was killed by signal {-code}" if code < 0 else f"exited with {code}"
            raise MachineError(
                f"The data loader's worker {dead.pid} {how}. If memory ran out, lower data.workers "
                "or data.cache_mb. To see an error in reading, set data.workers=0."
            ) from None

    try:
        with _on_child_exit(check):  # a worker that dies mid-send would block this for ever
            check()
            return _next(items)
    except RuntimeError:  # torch may have wrapped our error
        check()
        raise
    except (OSError, EOFError):  # a batch's memory is fetched from the worker that made it
        wait([worker.sentinel for worker in workers], _GRACE_SECONDS)
        check()
        raise


@contextmanager
def _on_child_exit(handler: Any) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "SIGCHLD"):
        yield
        return
    before = signal.signal(signal.SIGCHLD, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGCHLD, before or signal.SIG_DFL)


def _end(items: Any, workers: list[BaseProcess]) -> None:
    """Ends stuck workers, which ignore the SIGTERM that torch sends them."""
    asking = threading.Thread(target=items._shutdown_workers, daemon=True)
    asking.start()
    asking.join(_GRACE_SECONDS)
    for worker in workers:
        worker.kill()
    asking.join(_GRACE_SECONDS)
