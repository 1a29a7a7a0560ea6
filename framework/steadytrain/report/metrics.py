"""metrics.jsonl and TensorBoard."""

import json
import math
import mimetypes
import mmap
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, SupportsFloat

import numpy as np
import soundfile
from PIL import Image

from steadytrain.errors import InputError


def finite(metrics: Mapping[str, float]) -> dict[str, float]:
    """As plain numbers, without NaN and infinity, which JSON does not have."""
    for name, value in metrics.items():
        if not isinstance(value, SupportsFloat):
            raise InputError(f"The metric '{name}' is a {type(value).__name__}. Log only numbers.")
    return {k: v if type(v) is int else float(v) for k, v in metrics.items() if math.isfinite(v)}


class MetricsWriter:
    """Writes one record for each step logged. Those of steps after `start` are from a lost past."""

    def __init__(self, path: Path, tensorboard: Path, start: int) -> None:
        from torch.utils.tensorboard import SummaryWriter  # slow to import

        self._path = path
        path.touch()
        os.truncate(path, _bytes_until(path, start))
        self._board = SummaryWriter(str(tensorboard), purge_step=start + 1)

    def close(self) -> None:
        self._board.close()

    def write(self, step: int, metrics: Mapping[str, float], preview: Path | None) -> None:
        values = finite(metrics)
        append_record(self._path, {"step": step, **values})
        for name, value in values.items():
            self._board.add_scalar(name, value, step)
        # TensorBoard shows a still image or a sound, if Pillow or libsndfile reads the format.
        with suppress(OSError, soundfile.LibsndfileError):
            if preview and (kind := media_type(preview)[0]) == "image":
                with Image.open(preview) as picture:
                    pixels = np.asarray(picture.convert("RGB"))
                self._board.add_image("preview", pixels, step, dataformats="HWC")
            elif preview and kind == "audio":
                samples, rate = soundfile.read(os.fsencode(preview), always_2d=True)
                self._board.add_audio("preview", samples.mean(1), step, rate)


def append_record(path: Path, record: Mapping[str, Any]) -> None:
    with path.open("ab") as file:
        file.write(json.dumps(record).encode() + b"\n")


def _bytes_until(path: Path, step: int) -> int:
    """From the end, so that a long run resumes as quickly as a short one."""
    if not path.stat().st_size:
        return 0
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        end = text.rfind(b"\n") + 1
        while end:
            start = text.rfind(b"\n", 0, end - 1) + 1
            with suppress(ValueError):  # a line that a crash has spoiled
                if json.loads(text[start:end])["step"] <= step:
                    break
            end = start
        return end


def media_type(file: Path | None) -> tuple[str, str]:
    """Its kind, such as image, audio or video, and its MIME type."""
    found = (file and mimetypes.guess_type(file)[0]) or "application/octet-stream"
    return found.partition("/")[0], found
