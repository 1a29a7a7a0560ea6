"""Cut a recording into Whisper's windows at its pauses, and leave out what cannot be speech."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from steadytrain import InputError
from steadytrain.data import Recording

_BLOCK_SECONDS = 60
_BAND_EDGES_HZ = (150, 500, 1000, 1700, 2700, 4000, 8000)
_SMOOTHING, _LONGEST_SOUND, _MARGIN = 0.1, 1.5, 0.5  # seconds
_LEAST_RISE_DB, _LOUD_RISE_DB, _SILENT_POWER = 6.0, 20.0, 1e-9
_VOICE_HZ, _PITCH_HZ, _LEAST_PERIODICITY, _VOWEL = (80, 2000), (60, 500), 0.3, 0.06
_PAUSES = (0.06, 0.42)  # seconds: a cut is best within a long pause, or else within a short one


class Window(NamedTuple):
    """Frames of a recording, in order but perhaps with gaps. Each field has a row for each."""

    samples: Tensor
    numbers: Tensor
    """Each frame's place in the recording."""
    rise: Tensor
    """The decibels by which it stands out from the steady sound around it."""

    def part(self, rows: slice | Tensor) -> "Window":
        return Window(*(field[rows] for field in self))

    def after_pause_near(self, frame: int, reach: int) -> "Window":
        """It is always shorter than this one, and never empty."""
        first = min(max(frame - reach, reach), self.frames - 1)
        power = self.samples[first : max(frame, first) + reach].square().mean(1)
        quietest = functional.avg_pool1d(power[None], 5, 1, 2, count_include_pad=False).argmin()
        return self.part(slice(first + int(quietest), None))

    @property
    def frames(self) -> int:
        return len(self.numbers)

    @property
    def is_active(self) -> Tensor:
        return self.rise > _LEAST_RISE_DB

    @property
    def is_loud(self) -> Tensor:
        return self.rise > _LOUD_RISE_DB

    @property
    def has_gaps(self) -> bool:
        return int(self.numbers[-1] - self.numbers[0]) >= self.frames


class Cutter:
    """Whisper invents words in silence and in steady noise, so it is not given those."""

    def __init__(self, rate: int, frame_samples: int) -> None:
        self._rate, self._hop = rate, frame_samples

    def windows(self, audio: Recording, most_frames: int) -> Iterator[Window]:
        held = None
        for block in self._blocks(audio):
            near = _pooled(block.is_active.float(), self._width(2 * _MARGIN)) > 0
            block = block.part(near & (block.numbers >= 0))
            held = Window(*map(torch.cat, zip(held, block, strict=True))) if held else block
            while held.frames > most_frames:
                cut = self._quietest(held.samples[:most_frames])
                yield held.part(slice(cut))
                held = held.part(slice(cut, None))
        if held and held.is_active.any():
            yield held

    def whole(self, samples: Tensor) -> Window:
        """With every frame."""
        frames = functional.pad(samples, (0, -len(samples) % self._hop)).view(-1, self._hop)
        return Window(frames, torch.arange(len(frames)), self._rise(frames))

    def has_voice(self, window: Window) -> bool:
        """Whether sound that stands out is periodic, at a voice's pitch, for as long as a vowel."""
        size = 2 * self._hop
        parts = functional.pad(window.samples.flatten(), (0, self._hop)).unfold(0, size, self._hop)
        taper, hertz = torch.hann_window(size), torch.fft.rfftfreq(2 * size, 1 / self._rate)
        # Magnitudes in place of powers, so that one strong resonance does not pass for a pitch.
        spectra = torch.fft.rfft(parts * taper, 2 * size).abs()
        correlation = torch.fft.irfft(spectra * (hertz > _VOICE_HZ[0]) * (hertz < _VOICE_HZ[1]))
        lags = slice(*(self._rate // pitch for pitch in reversed(_PITCH_HZ)))
        is_voiced = correlation[:, lags].amax(1) > _LEAST_PERIODICITY * correlation[:, 0]
        is_silent = ~(is_voiced & window.is_active)
        return bool((_pooled(is_silent.float(), self._width(_VOWEL)) == 0).any())

    def _blocks(self, audio: Recording) -> Iterator[Window]:
        """Each has some frames of its neighbours, whose numbers are -1."""
        period = self._hop / self._rate
        count, context = round(_BLOCK_SECONDS / period), self._width(_LONGEST_SOUND + 2 * _MARGIN)
        for first in range(0, int(np.ceil(audio.seconds / period)), count):
            start = max(first - context, 0)
            seconds = min((first + count + context) * period, audio.seconds) - start * period
            samples = audio.read(start * period, seconds, self._rate)
            if not samples.isfinite().all():
                raise InputError(f"{audio.name} has samples that are not finite. Repair it.")
            block = self.whole(samples)
            numbers = block.numbers + start
            is_own = (numbers >= first) & (numbers < first + count)
            yield block._replace(numbers=numbers.where(is_own, -1))

    def _rise(self, frames: Tensor) -> Tensor:
        """In the band where it is highest. Speech is peaks of under a second in every band."""
        taper = torch.hann_window(self._hop)
        power = torch.fft.rfft(frames * taper).abs().square() / self._hop**2
        edges = [round(hertz * self._hop / self._rate) for hertz in _BAND_EDGES_HZ]
        bands = torch.stack([power[:, low:high].sum(1) for low, high in pairwise(edges)])
        level = 10 * (self._averaged(bands, _SMOOTHING) + _SILENT_POWER).log10()
        # A morphological opening keeps the plateaus, such as a noise that starts and goes on.
        width = self._width(_LONGEST_SOUND)
        steady = _pooled(-_pooled(-level, width), width)
        return (level - steady).amax(0)

    def _quietest(self, frames: Tensor) -> int:
        """In the last quarter."""
        power, first = frames.square().mean(1)[None], 3 * len(frames) // 4
        around = sum(self._averaged(power, seconds)[0] for seconds in _PAUSES)
        return first + int(torch.as_tensor(around)[first:].argmin())

    def _averaged(self, rows: Tensor, seconds: float) -> Tensor:
        width = self._width(seconds)
        return functional.avg_pool1d(rows, width, 1, width // 2, count_include_pad=False)

    def _width(self, seconds: float) -> int:
        """An odd number of frames."""
        return round(seconds * self._rate / self._hop) | 1


def _pooled(values: Tensor, width: int) -> Tensor:
    """The highest value around each, along the last dimension."""
    return functional.max_pool1d(values[None], width, 1, width // 2)[0]
