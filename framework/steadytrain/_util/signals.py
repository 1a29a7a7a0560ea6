"""Signals that ask a run to save and stop."""

import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Self


def _existing(*names: str) -> list[signal.Signals]:
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


_ALWAYS = _existing("SIGINT", "SIGTERM", "SIGUSR1")
# Only where they would end the process: nohup ignores SIGHUP, and a launcher may use the others.
_IF_FATAL = _existing("SIGHUP", "SIGQUIT", "SIGUSR2", "SIGXCPU", "SIGALRM", "SIGVTALRM", "SIGPWR")
_ECHO_SECONDS = 1.0  # a launcher passes on the Ctrl-C that the terminal has also sent
_PROCESS, _PARENT = os.getpid(), os.getppid()


class Stopped(BaseException):
    """A signal has stopped the run. It is no `Exception`, so that readers do not catch it."""


class StopSignals:
    """Notes a signal, for the loop to act on between steps. A second Ctrl-C stops at once."""

    active: ClassVar["StopSignals | None"] = None

    def __init__(self, also: Sequence[signal.Signals] = ()) -> None:
        """`also` are taken over from whatever handles them."""
        self._also = list(also)
        self._has_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
        self._received: str | None = None
        self.raises = False
        self._interrupted_at: float | None = None
        self._handlers: dict[int, Any] = {}

    @property
    def received(self) -> str | None:
        """A signal that torchrun does not handle kills it, and never reaches its workers."""
        # A forked process, such as a loader worker, has another parent.
        is_orphan = self._has_torchrun and os.getpid() == _PROCESS and os.getppid() != _PARENT
        return self._received or ("the end of torchrun" if is_orphan else None)

    @received.setter
    def received(self, name: str | None) -> None:
        self._received = name

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            fatal = [number for number in _IF_FATAL if signal.getsignal(number) == signal.SIG_DFL]
            taken = {*_ALWAYS, *fatal, *self._also}
            self._handlers = {number: signal.signal(number, self._note) for number in taken}
            StopSignals.active = self
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
        if StopSignals.active is self:
            StopSignals.active = None

    def _note(self, number: int, frame: object) -> None:
        self.received = self.received or signal.Signals(number).name
        if number == signal.SIGINT:
            self._interrupted_at = self._interrupted_at or time.monotonic()
            if time.monotonic() - self._interrupted_at > _ECHO_SECONDS:
                raise KeyboardInterrupt
        if self.raises:
            self.raises = False
            raise Stopped(self.received)


def stop_if_signalled() -> None:
    if StopSignals.active and (received := StopSignals.active.received):
        raise Stopped(received)


@contextmanager
def interruptible() -> Iterator[None]:
    """For work that changes no state and may take long. A signal raises `Stopped` inside it."""
    is_main = threading.current_thread() is threading.main_thread()
    signals = (is_main and StopSignals.active) or StopSignals()
    try:
        signals.raises = True
        yield
    finally:
        signals.raises = False


def leave_stopping_to_parent(worker: int) -> None:
    """For loader workers. Terminals and schedulers signal every process of a job."""
    for number in _ALWAYS + _IF_FATAL:
        signal.signal(number, signal.SIG_IGN)
