"""Audio of any length, for inference."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from steadytrain.data.audio.opening import RATES
from steadytrain.data.audio.reading import Clip, audio_blocks, audio_header, resample
from steadytrain.errors import InputError


class Recording:
    """A file, or samples with their sample rate. Read in order, as seeking in MP3 is not exact."""

    def __init__(
        self,
        audio: Path | str | Tensor | np.ndarray,
        rate: int | None = None,
        language: str | None = None,
    ) -> None:
        self.language = language
        """The spoken language, if a manifest states it."""
        self._held, self._held_from = torch.zeros(0), 0
        self._blocks: Iterator[Tensor] = iter([])
        if isinstance(audio, Path | str):
            self.name, self._blocks = str(audio), audio_blocks(Clip(audio))
            self.seconds, self._rate = audio_header(Clip(audio), is_thorough=True)
            return
        if not isinstance(audio, Tensor | np.ndarray):
            raise InputError(f"Give one path or one array, not a {type(audio).__name__}.")
        samples = torch.as_tensor(audio if isinstance(audio, Tensor) else audio.copy()).squeeze()
        if not (samples.ndim == 1 and len(samples) and samples.is_floating_point()):
            raise InputError("Give the samples of one channel, as floats from -1 to 1.")
        if rate not in RATES:
            raise InputError("Give the sample_rate of the samples, such as 16000.")
        self.name, self._held, self._rate = "the audio", samples.float().cpu(), int(rate or 0)
        self.seconds = len(samples) / self._rate

    def read(self, offset: float, duration: float | None, sample_rate: int) -> Tensor:
        """`offset` must not precede the last read."""
        start = round(offset * self._rate)
        count = round((duration or self.seconds - offset) * self._rate)
        while self._held_from + len(self._held) < start + count:
            if (block := next(self._blocks, None)) is None:
                break
            self._held = torch.cat([self._held, block])
        self._held, self._held_from = self._held[start - self._held_from :], start
        part = self._held[:count] if len(self._held) else torch.zeros(count)
        return resample(part, self._rate, sample_rate)
