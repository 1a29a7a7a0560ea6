"""Audio from a command, a URL or a Lhotse cut. Commands and URLs get here only on opt-in."""

import io
import json
import subprocess
from http.client import HTTPException
from types import ModuleType
from typing import IO
from urllib.request import urlopen

import numpy as np

from steadytrain.errors import InputError, import_extra

MAX_BYTES = 2**31
_TIMEOUT_SECONDS = 60


def run_command(command: str, folder: str) -> io.BytesIO:
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, shell=True, cwd=folder, **pipes) as process:  # type: ignore[call-overload]
        output = _bounded(process.stdout, f"The output of '{command}'")
    if process.returncode:
        raise InputError(f"'{command}' exited with status {process.returncode} in {folder}.")
    return output


def download(url: str) -> io.BytesIO:
    try:
        with urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            return _bounded(response, url)
    except (OSError, ValueError, HTTPException) as error:
        raise InputError(f"Cannot fetch {url} ({error}).") from None


def import_lhotse() -> ModuleType:
    return import_extra("lhotse", "lhotse", "A cut that is mixed, padded or transformed")


def load_cut(text: str, name: str) -> tuple[np.ndarray, int]:
    lhotse = import_lhotse()
    try:
        cut = lhotse.cut.set.deserialize_cut(json.loads(text))
        # Its other backends put file names into shell commands.
        with lhotse.audio_backend("LibsndfileBackend"):
            return np.ascontiguousarray(cut.load_audio().T, np.float32), cut.sampling_rate
    except Exception as error:  # Lhotse raises many exception types for a bad manifest
        reason = (str(error).splitlines() or [type(error).__name__])[0][:200]
        raise InputError(f"Lhotse cannot load the cut of {name} ({reason}).") from None


def _bounded(stream: IO[bytes], name: str) -> io.BytesIO:
    content = io.BytesIO()
    while chunk := stream.read(2**20):
        if content.write(chunk) and content.tell() > MAX_BYTES:
            raise InputError(f"{name} is over {MAX_BYTES // 2**30} GiB. Segment it.")
    content.seek(0)
    return content
