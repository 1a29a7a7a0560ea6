"""Import Hugging Face's libraries late, keep them quiet, and word their failures."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from steadytrain.errors import InputError, import_extra

_LIBRARIES = ("transformers", "diffusers")
# Inside `loading`, this holds the callbacks that restore the libraries' settings.
_restorers: ContextVar[ExitStack | None] = ContextVar("restorers", default=None)


def import_quietly(library: str, user: str) -> Any:
    """transformers or diffusers. Inside `loading`, it logs only errors and draws no progress bar.

    `user` names the setting that needs the library, for the message if it is not installed.
    """
    module = import_extra(library, library, user)
    if (restorers := _restorers.get()) is not None:
        _silence(module, restorers)
    return module


@contextmanager
def loading(key: str, name: str) -> Iterator[None]:
    """Turns a failure to read `name`, the value of a config key, into one message.

    Hugging Face's libraries are quiet until the block ends.
    """
    if name.startswith(("/", ".", "~")) and not os.path.isdir(name):  # noqa: PTH112
        raise InputError(f"There is no folder {name}. Fix {key}.")
    try:
        with quiet():
            yield
    except InputError:
        raise
    except Exception as error:  # the hub, safetensors and each library have kinds of their own
        reason = (str(error).strip().splitlines() or [repr(error)])[0].rstrip(".")
        raise InputError(
            f"Cannot load {name}: {reason}. Set {key} to a hub name or a folder that has "
            "safetensors weights; pickled ones are never read."
        ) from None


@contextmanager
def quiet() -> Iterator[None]:
    """Hugging Face's libraries log only errors and draw no progress bar, until the block ends."""
    with ExitStack() as restorers:
        restorers.callback(_restorers.reset, _restorers.set(restorers))
        for name in ("httpx", "httpx2"):  # they log each request
            _set_level(name, logging.WARNING, restorers)
        for library in filter(None, map(sys.modules.get, _LIBRARIES)):
            _silence(library, restorers)
        yield


def _silence(library: Any, restorers: ExitStack) -> None:
    settings = library.logging  # first, because importing it sets the logger's level
    _set_level(library.__name__, logging.ERROR, restorers)
    if settings.is_progress_bar_enabled():
        # transformers also overwrites the hub's own switches, which have no public getter.
        hub = getattr(sys.modules.get("huggingface_hub.utils.tqdm"), "progress_bar_states", {})
        restorers.callback(hub.update, dict(hub))
        restorers.callback(hub.clear)
        restorers.callback(settings.enable_progress_bar)
        settings.disable_progress_bar()


def _set_level(name: str, level: int, restorers: ExitStack) -> None:
    logger = logging.getLogger(name)
    restorers.callback(logger.setLevel, logger.level)
    logger.setLevel(level)
