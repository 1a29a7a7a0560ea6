"""The failures that reach the user as one message and an exit status."""

import difflib
import errno
import importlib
import logging
import re
import sysconfig
import textwrap
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

__all__ = ["abridge", "import_extra", "suggest"]

_NO_MEMORY = re.compile(
    r"(can't|cannot|failed to) allocate memory|out of memory|not enough memory|bad_alloc"
    r"|_ALLOC_FAILED",
    re.IGNORECASE,
)
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_FRAME = re.compile(r'^  File "(?P<file>.*)", line (?P<line>\d+), in .*\n(    .*\n)*', re.MULTILINE)


class SteadytrainError(Exception):
    exit_status = 1


class InputError(SteadytrainError, ValueError):
    """Bad config or data. The message names the file, line or key, and the fix."""

    exit_status = 2


class MissingExtraError(InputError):
    """The input is sound, but needs a package that is not installed."""


class NotWholeNumberError(InputError):
    """A key for whole numbers was given a fraction."""


class AmbiguousTableError(InputError):
    """The file is a table of the right kind, but its columns can be read in several ways."""


class TrainingError(SteadytrainError, RuntimeError):
    """Training could not go on."""

    exit_status = 3
    cure: Sequence[str] = ()
    """Overrides that the doctor has proven on this fault, if any."""
    can_go_on = True
    """False if the run had reached its end."""


class MachineError(SteadytrainError, RuntimeError):
    """The disk is full, memory ran out, or another process of the run is gone."""

    exit_status = 3


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, torch raises a plain RuntimeError."""
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    is_torchs = isinstance(error, RuntimeError) and not isinstance(error, SteadytrainError)
    return is_torchs and bool(_NO_MEMORY.search(str(error)))


def describe(error: BaseException) -> str:
    """An exception that we did not expect, with the last line of the user's code that it passed."""
    if isinstance(error, SteadytrainError):
        return str(error)
    # From the text, because one from a loader worker has its traceback in its message.
    text = "".join(traceback.format_exception(error, chain=False))
    if not (frames := list(_FRAME.finditer(text))):
        return text.strip()
    libraries = (str(Path(__file__).parent), *map(sysconfig.get_path, ("stdlib", "purelib")))
    frame = ([f for f in frames if not f["file"].startswith(libraries)] or frames)[-1]
    return f"{text[frames[-1].end() :].strip()} (at {frame['file']}:{frame['line']})"


def shortened(error: BaseException) -> str:
    return f"{type(error).__name__}: {textwrap.shorten(str(error), 200)}"


def import_extra(module: str, extra: str, user: str) -> ModuleType:
    """A module of one of steadytrain's extras. `user` names the setting that needs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{user} needs {module.partition('.')[0]} ({error}). {install_advice(extra)}"
        ) from None


def install_advice(extra: str) -> str:
    return f"Install steadytrain's '{extra}' extra, in a clone with: pip install '.[{extra}]'"


@contextmanager
def warnings_hidden(level: int = logging.WARNING) -> Iterator[None]:
    """Around work whose log lines, up to this level, the user gets elsewhere or does not need."""
    before = logging.root.manager.disable
    logging.disable(max(before, level))
    try:
        yield
    finally:
        logging.disable(before)


def suggest(name: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name or, if none is near, lists them."""
    choices = sorted(valid)
    if nearest := difflib.get_close_matches(name, choices, n=1, cutoff=0.5):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {abridge(choices, 20)}."


def printable(text: str) -> str:
    """Ids, paths and transcripts must not be able to drive the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def abridge(names: Iterable[str], limit: int = 5) -> str:
    """The first few names, and how many more there are."""
    listed = list(names)
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest
