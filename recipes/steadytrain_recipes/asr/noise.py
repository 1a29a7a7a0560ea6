"""Background noise and reverberation, from the user's own recordings."""

from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from steadytrain import InputError
from steadytrain.data import Clip, Recording, audio_files, read_audio
from steadytrain_recipes.asr.augment import AugmentConfig

_LONGEST_RESPONSE_SECONDS = 5.0


class NoiseAndReverb:
    def __init__(self, config: AugmentConfig, sample_rate: int) -> None:
        self._config, self._rate = config, sample_rate

    @cached_property
    def recordings(self) -> dict[str, list[Clip]]:
        """By key. They are listed on first use, since only training needs them."""
        keys = ("noise", "reverb")
        return {key: _recordings(getattr(self._config, key), f"augment.{key}") for key in keys}

    def __call__(self, audio: Tensor, rng: np.random.Generator) -> Tensor:
        """The length stays. Without folders, nothing is drawn from `rng`."""
        config, (noises, responses) = self._config, self.recordings.values()
        if responses and rng.random() < config.reverb_probability:
            audio = self._reverberated(audio, responses[rng.integers(len(responses))])
        if noises and rng.random() < config.noise_probability:
            noise = self._stretch_of(noises[rng.integers(len(noises))], len(audio), rng)
            lowest, highest = config.noise_snr_db
            level = 10 ** (-rng.uniform(lowest, highest) / 20)
            audio = audio + noise * _gain(noise, level * audio.norm())
        return audio

    def _reverberated(self, audio: Tensor, clip: Clip) -> Tensor:
        seconds = min(clip.duration or 0, _LONGEST_RESPONSE_SECONDS)
        # One microphone: the mean of an array's would be no room's response.
        response = self._read(clip._replace(duration=seconds, channel=0))
        if not response.any():
            raise InputError(f"The impulse response {clip.name} is silent. Remove it.")
        size = 1 << (len(audio) + len(response)).bit_length()
        wet = torch.fft.irfft(torch.fft.rfft(audio, size) * torch.fft.rfft(response, size), size)
        wet = wet[int(response.abs().argmax()) :][: len(audio)]  # the direct sound is not delayed
        return wet * _gain(wet, audio.norm())

    def _stretch_of(self, clip: Clip, samples: int, rng: np.random.Generator) -> Tensor:
        """From a random start. A recording that is too short is repeated."""
        seconds, start = samples / self._rate, rng.random()
        if (spare := (clip.duration or 0) - seconds) > 0:
            noise = self._read(clip._replace(offset=start * spare, duration=seconds))
            return noise[torch.arange(samples) % len(noise)]
        noise = self._read(clip)
        return noise[(torch.arange(samples) + int(start * len(noise))) % len(noise)]

    def _read(self, clip: Clip) -> Tensor:
        if not (audio := read_audio(clip, self._rate)).isfinite().all():
            raise InputError(f"{clip.name} holds NaN or infinity. Remove it from the folder.")
        return audio


def _gain(audio: Tensor, norm: Tensor) -> Tensor:
    return norm / audio.norm().clamp(min=1e-12)


def _recordings(places: Path | list[Path] | None, key: str) -> list[Clip]:
    clips = []
    for place in [places] if isinstance(places, Path) else places or ():
        if not place.exists():
            raise InputError(f"There is no {place}. Fix {key}.")
        try:
            files = audio_files(place) if place.is_dir() else [place]
            clips += [Clip(file, duration=Recording(file).seconds) for file in files]
        except InputError as error:
            raise InputError(f"{key}: {error}") from None
    return clips
