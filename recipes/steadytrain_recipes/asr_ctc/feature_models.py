"""Any CTC model of transformers, run whole behind its own feature extractor."""

from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from steadytrain import InputError, Stability
from steadytrain.nn import length_mask
from steadytrain_recipes.asr_ctc import hub
from steadytrain_recipes.asr_ctc.hub_encoder import HubEncoder, HubModelConfig

_FEWEST_SAMPLES = 1600  # an extractor needs a few frames for its statistics


class FeatureEncoder(HubEncoder):
    reads_padding = True

    def __init__(self, config: HubModelConfig, described: dict[str, Any], hop: int) -> None:
        super().__init__(config, described, hop)
        self.stride, self.field = described["stride"], described["field"]

    @cached_property
    def extractor(self) -> Any:
        return hub.feature_extractor(self.described)

    def input_features(self, audio: Tensor) -> tuple[np.ndarray, int]:
        missing = max(max(_FEWEST_SAMPLES, self.field) - len(audio), 0)
        with torch.autocast("cpu", enabled=False):
            return hub.extract(self.extractor, np.pad(audio.float().cpu().numpy(), (0, missing)))

    def module(self, classes: int, stability: Stability) -> nn.Module:
        return FeatureModel(self, classes)

    def own_name(self, name: str, original: Any) -> str:
        return f"base.{name}"


class FeatureModel(nn.Module):
    def __init__(self, kind: FeatureEncoder, classes: int) -> None:
        super().__init__()
        self.kind, config = kind, kind.described["config"]
        masks = {key: 0.0 for key in ("mask_time_prob", "mask_feature_prob") if key in config}
        size = {"vocab_size": config.get("vocab_size") or 1}
        self.base = base = hub.build_whole(config | masks | size, kind.config.dropout)
        head = getattr(base, name := hub.head_name(base))
        if f"{name}.weight" in (base._tied_weights_keys or ()):
            raise InputError(
                f"A model of type {config['model_type']} uses its head inside its encoder too, "
                "which recipe=asr_ctc does not support. Use another model.pretrained."
            )
        setattr(base, name, nn.Identity())
        self.output = nn.Linear(head.weight.shape[1], classes)

    def train(self, mode: bool = True) -> Self:
        """BatchNorm keeps its pretrained statistics, or samples would affect each other."""
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                module.eval()
        return self

    def forward(
        self,
        audio: Tensor,
        samples: Tensor,
        kept_frames: Tensor | None = None,
        kept_bins: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Takes waveforms, or else `input_features` with their lengths, as a loader makes them."""
        x, steps = (audio, samples) if audio.ndim == 3 else self._features(audio, samples)
        if kept_frames is not None and kept_bins is not None:
            x = x * self._kept(x, kept_frames, kept_bins)
        mask = length_mask(steps, x.shape[1]).long()
        hidden = self.base(x.squeeze(2), attention_mask=mask).logits
        return self.output(hidden), hub.output_frames(self.base, steps)

    def _features(self, audio: Tensor, samples: Tensor) -> tuple[Tensor, Tensor]:
        clips = (row[:count] for row, count in zip(audio, samples.tolist(), strict=True))
        features, steps = zip(*map(self.kind.input_features, clips), strict=True)
        padded = pad_sequence(list(map(torch.from_numpy, features)), batch_first=True)
        return padded.to(audio.device), samples.new_tensor(steps)

    def _kept(self, x: Tensor, kept_frames: Tensor, kept_bins: Tensor) -> Tensor:
        """A step may stack several frames of mel bins."""
        kind, (steps, values) = self.kind, x.shape[1:]
        times = torch.arange(steps, device=x.device) * kind.described["step"] // kind.hop
        kept = kept_frames[:, times.clamp(max=kept_frames.shape[1] - 1), None]
        if values == 1:
            return kept
        mels = kind.extractor.feature_size
        bands = torch.arange(values, device=x.device) % mels * kept_bins.shape[1] // mels
        return kept & kept_bins[:, None, bands]
