"""The Conformer with a CTC head."""

from typing import Any

from torch import Tensor, nn

from steadytrain import Stability
from steadytrain.nn import Linear
from steadytrain_recipes.asr import BLANK, Conformer, ConformerSettings, FeatureConfig
from steadytrain_recipes.asr_ctc.encoders import Encoder, EncoderConfig

_BLANK_LOGIT = 3.0  # most frames are blank, which the first steps then need not learn


class ConformerConfig(ConformerSettings, EncoderConfig):
    def encoder(self, features: FeatureConfig, assets: dict[str, Any]) -> Encoder:
        return _ConformerEncoder(self, features)

    def build(self, features: FeatureConfig, classes: int, stability: Stability) -> nn.Module:
        """Override it for a model of your own that has the Conformer's output frames."""
        return CtcConformer(self, features, classes, stability)


class CtcConformer(Conformer):
    def __init__(
        self, config: ConformerConfig, features: FeatureConfig, classes: int, stability: Stability
    ) -> None:
        super().__init__(config, features, stability)
        self.output = Linear(config.width, classes)
        self.output.bias.data[BLANK] = _BLANK_LOGIT

    def forward(
        self,
        audio: Tensor,
        samples: Tensor,
        kept_frames: Tensor | None = None,
        kept_bins: Tensor | None = None,
        warped_bins: Tensor | None = None,
        distortion: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return logits of (batch, frames, classes), and each utterance's number of frames."""
        x, frames = super().forward(audio, samples, kept_frames, kept_bins, warped_bins, distortion)
        return self.output(x), frames


class _ConformerEncoder(Encoder):
    def __init__(self, config: ConformerConfig, features: FeatureConfig) -> None:
        self._config, self._features = config, features
        self.stride = features.hop * config.subsampling
        if config.subsampling > 1:
            self.more_frames = f"less subsampling (model.subsampling={config.subsampling // 2}), "

    def frames(self, samples: Any) -> Any:
        return self._config.frames(self._features.frames(samples))

    def build(self, classes: int, stability: Stability) -> nn.Module:
        return self._config.build(self._features, classes, stability)
