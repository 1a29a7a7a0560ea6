"""From audio to log-mel tokens, and back."""

import torch
from pydantic import Field, PositiveInt
from torch import Tensor
from torch.nn import functional

from steadytrain import Section
from steadytrain.data import import_torchaudio

LIMIT = 2.0
"""Silence is at -LIMIT, and an utterance's peak at LIMIT."""
_FRAMES_PER_SECOND, _HOPS_PER_WINDOW = 64, 3
_UNMIXING_ROUNDS = 10


class MelConfig(Section):
    sample_rate: int = Field(16_000, ge=4_000, le=96_000)
    """Training audio is resampled to this rate, and speech is generated at it."""
    mels: int = Field(48, ge=4, le=128)
    """Bins of the log-mel spectrum."""
    stack: int = Field(2, ge=1, le=8)
    """Frames of 1/64 s in a token. Keep `mels` times this below `model.width`."""
    dynamic_range_db: float = Field(60.0, gt=0, le=200)
    """Energy this far below an utterance's peak is silence."""
    iterations: PositiveInt = 32
    """The iterations of Griffin-Lim."""

    @property
    def values(self) -> int:
        return self.stack * self.mels

    def tokens(self, seconds: float) -> int:
        return int(seconds * _FRAMES_PER_SECOND / self.stack) + 1


class Mel:
    """On the CPU, in fp32."""

    def __init__(self, config: MelConfig) -> None:
        torchaudio, hop = import_torchaudio(), config.sample_rate // _FRAMES_PER_SECOND
        size, transforms = _HOPS_PER_WINDOW * hop, torchaudio.transforms
        self._config, self._decades = config, config.dynamic_range_db / 20
        self._spectrum = transforms.Spectrogram(size, hop_length=hop, power=1, pad_mode="constant")
        self._vocoder = transforms.GriffinLim(size, config.iterations, hop_length=hop, power=1)
        bank = transforms.MelScale(config.mels, config.sample_rate, n_stft=size // 2 + 1).fb
        self._spreading, self._pooling = bank.T, bank / bank.sum(0).clamp(min=1e-9)

    def encode(self, audio: Tensor) -> Tensor:
        """(tokens, values)."""
        mel, stack = self._spectrum(audio).T @ self._pooling, self._config.stack
        levels = (mel / mel.max().clamp(min=1e-10)).log10().clamp(min=-self._decades)
        values = LIMIT * (1 + 2 * levels / self._decades)
        values = functional.pad(values, (0, 0, 0, -len(values) % stack), value=-LIMIT)
        return values.reshape(len(values) // stack, -1)

    def decode(self, tokens: Tensor) -> Tensor:
        values = tokens.float().cpu().reshape(-1, self._config.mels)
        values = functional.pad(values, (0, 0, 1, 1), value=-LIMIT)  # a window's worth at least
        mel = 10 ** ((values / LIMIT - 1) * self._decades / 2)
        with torch.autocast("cpu", enabled=False), torch.random.fork_rng(devices=[]):
            magnitudes = mel @ self._spreading
            for _ in range(_UNMIXING_ROUNDS):  # least squares would give negative magnitudes
                magnitudes *= (mel / (magnitudes @ self._pooling).clamp(min=1e-9)) @ self._spreading
            torch.default_generator.manual_seed(0)  # for the first phases
            audio = self._vocoder(magnitudes.T)
        return 0.9 * audio / audio.abs().max()
