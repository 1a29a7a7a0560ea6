"""The failures that reach the user as one message and an exit status."""

import difflib
import importlib
from collections.abc import Iterable, Sequence
from types import ModuleType

__all__ = ["abridge", "import_extra", "suggest"]


class SteadytrainError(Exception):
    exit_status = 1


class InputError(SteadytrainError, ValueError):
    """Bad config or data. The message names the file, line or key, and the mend."""

    exit_status = 2


class TrainingError(SteadytrainError, RuntimeError):
    """Training could not go on."""

    exit_status = 3
    cure: Sequence[str] = ()
    """Overrides that the doctor has proven on this fault, if any."""


class MachineError(SteadytrainError, RuntimeError):
    """The disk is full, memory ran out, or another process of the run is gone."""

    exit_status = 3


def import_extra(module: str, extra: str, user: str) -> ModuleType:
    """A module of one of steadytrain's extras. `user` names the setting that needs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{user} needs {module.partition('.')[0]} ({error}). Install steadytrain's "
            f"'{extra}' extra, in a clone with: pip install '.[{extra}]'"
        ) from None


def suggest(name: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name or, if none is near, lists them."""
    choices = sorted(valid)
    if nearest := difflib.get_close_matches(name, choices, n=1, cutoff=0.5):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {abridge(choices, 20)}."


def abridge(names: Iterable[str], limit: int = 5) -> str:
    """The first few names, and how many more there are."""
    listed = list(names)
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest
