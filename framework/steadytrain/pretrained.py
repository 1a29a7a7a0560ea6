"""For recipes that read Hugging Face's models."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from steadytrain.errors import InputError, import_extra

__all__ = ["import_quietly", "loading"]


def import_quietly(library: str, user: str) -> Any:
    """transformers or diffusers, without their own account of loading, which ours replaces."""
    module = import_extra(library, library, user)
    module.logging.set_verbosity_error()
    module.logging.disable_progress_bar()
    for name in ("httpx", "httpx2"):  # they tell of each request
        logging.getLogger(name).setLevel(logging.WARNING)
    return module


@contextmanager
def loading(key: str, name: str) -> Iterator[None]:
    """Turns a failure to read `name`, the value of a config key, into one message."""
    if name.startswith(("/", ".", "~")) and not os.path.isdir(name):  # noqa: PTH112
        raise InputError(f"There is no folder {name}. Mend {key}.")
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the hub, safetensors and each library have kinds of their own
        reason = (str(error).strip().splitlines() or [repr(error)])[0].rstrip(".")
        raise InputError(
            f"Cannot load {name}: {reason}. Set {key} to a hub name or a folder that has "
            "safetensors weights; pickled ones are never read."
        ) from None
