"""For recipes that read Hugging Face's models."""

import hashlib
import json
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from steadytrain.errors import InputError, import_extra
from steadytrain.paths import cache_folder

__all__ = ["fingerprint", "import_quietly", "loading", "quiet"]

log = logging.getLogger(__name__)

_BYTES_WORTH_A_LINE = 2**31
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


def fingerprint(folder: Path) -> str:
    """Of a saved model or tokenizer: its tensors, however they are sharded, and its settings.

    A file of tensors is read once. Its digest is then cached, until the file changes.
    """
    total = 0
    for file in folder.iterdir():
        if file.suffix == ".safetensors":
            total += _digest_of_tensors(file)
        elif file.suffix == ".json" and not file.name.endswith(".index.json"):
            values = json.loads(file.read_bytes())
            if isinstance(values, dict):  # saving again rewrites paths and library versions
                values = {k: v for k, v in values.items() if not re.match(r"_|.*_version$", k)}
            total += _digest(json.dumps(values, sort_keys=True).encode())
        elif file.suffix in (".model", ".txt", ".jinja"):
            total += _digest(file.read_bytes())
    return f"{total % 2**128:032x}"


def _digest_of_tensors(file: Path) -> int:
    status = file.stat()
    stamp = f"{file.resolve()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    record = cache_folder("fingerprints") / f"{_digest(os.fsencode(stamp)):x}"
    with suppress(OSError, ValueError):
        return int(record.read_text())
    if status.st_size > _BYTES_WORTH_A_LINE:
        log.info("Computing the fingerprint of %s", file)
    total = 0
    with safe_open(file, "pt") as tensors:
        for name in tensors.keys():  # noqa: SIM118 (it is not a dict)
            content = tensors.get_tensor(name).reshape(-1).view(torch.uint8).numpy()
            total += _digest(f"{name} {_digest(content)}".encode())
    with suppress(OSError):  # without the record, the next start is only slower
        record.parent.mkdir(parents=True, exist_ok=True)
        (draft := record.with_suffix(f".{os.getpid()}")).write_text(str(total))
        draft.replace(record)
    return total


def _digest(content: Any) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:16])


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
