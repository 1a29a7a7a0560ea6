"""The log-mel front end. It is part of the model, so inference cannot differ from training."""

import torch
from pydantic import Field
from torch import Tensor, nn

from steadytrain import Section
from steadytrain.data import import_torchaudio
from steadytrain.nn import length_mask

_FRAMES_PER_SECOND = 100
_WINDOWS_PER_SECOND = 40
_NATS_PER_UNIT = 4.0


class FeatureConfig(Section):
    sample_rate: int = Field(16_000, ge=4_000, le=96_000)
    """Audio is resampled to this rate."""
    mels: int = Field(40, ge=4, le=128)
    """Bins of the log-mel spectrum."""
    dynamic_range_db: float = Field(70.0, gt=0, le=200)
    """Energy this far below an utterance's peak is floored, so digital silence looks like quiet."""

    @property
    def hop(self) -> int:
        return self.sample_rate // _FRAMES_PER_SECOND

    def frames(self, samples: int) -> int:
        return samples // self.hop + 1


class LogMel(nn.Module):
    def __init__(self, config: FeatureConfig) -> None:
        super().__init__()
        self.hop = config.hop
        self.floor = 10 ** (-config.dynamic_range_db / 10)
        window = config.sample_rate // _WINDOWS_PER_SECOND
        size, transforms = 1 << (window - 1).bit_length(), import_torchaudio().transforms
        # Padded with zeros, as in a batch; reflection would differ alone and padded.
        self.spectrum = transforms.Spectrogram(
            size, window, config.hop, power=None, pad_mode="constant"
        )
        self.mel = transforms.MelScale(config.mels, config.sample_rate, n_stft=size // 2 + 1)

    def forward(self, audio: Tensor, samples: Tensor) -> tuple[Tensor, Tensor]:
        """From zero-padded audio to (batch, frames, mels), zero past each length. Always fp32."""
        frames = samples // self.hop + 1
        with torch.autocast(audio.device.type, enabled=False):
            # Not `abs`, whose square root takes longer than the transform.
            parts = torch.view_as_real(self.spectrum(audio)).square()
            power = self.mel(parts[..., 0] + parts[..., 1]).mT
            real = length_mask(frames, power.shape[1])[..., None]
            peak = (power * real).amax((1, 2), keepdim=True).clamp(min=1e-20)
            logs = (power / peak + self.floor).log() * real
            mean = logs.sum(1, keepdim=True) / frames[:, None, None]
            return (logs - mean) * real / _NATS_PER_UNIT, frames
