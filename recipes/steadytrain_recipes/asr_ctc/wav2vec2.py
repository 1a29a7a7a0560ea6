"""A Hugging Face encoder of the wav2vec 2.0 family, with a CTC head."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from steadytrain import InputError, Stability
from steadytrain.nn import GroupNorm, length_mask
from steadytrain_recipes.asr import FeatureConfig
from steadytrain_recipes.asr_ctc import hub
from steadytrain_recipes.asr_ctc.encoders import Encoder
from steadytrain_recipes.asr_ctc.feature_models import FeatureEncoder
from steadytrain_recipes.asr_ctc.hub_encoder import HubEncoder, HubModelConfig


class Wav2Vec2Config(HubModelConfig):
    def encoder(self, features: FeatureConfig, assets: dict[str, Any]) -> Encoder:
        if "encoder" not in assets:
            assets["encoder"] = hub.describe(self.pretrained, self.language)
        described = assets["encoder"]
        if (rate := described["sample_rate"]) != features.sample_rate:
            raise InputError(f"{self.pretrained} takes {rate} Hz. Set features.sample_rate={rate}.")
        kind = _Wav2Vec2Encoder if hub.is_in_families(described["config"]) else FeatureEncoder
        return kind(self, described, features.hop)


class _Wav2Vec2Encoder(HubEncoder):
    def __init__(self, config: HubModelConfig, described: dict[str, Any], hop: int) -> None:
        super().__init__(config, described, hop)
        self.stride = self.field = 1
        sizes = described["config"]
        self.reads_padding = sizes["model_type"] == "data2vec-audio"  # in its convolved positions
        for kernel, stride in zip(sizes["conv_kernel"], sizes["conv_stride"], strict=True):
            self.field, self.stride = self.field + (kernel - 1) * self.stride, self.stride * stride

    def module(self, classes: int, stability: Stability) -> nn.Module:
        return Wav2Vec2(self, classes, stability)

    def own_name(self, name: str, original: Any) -> str:
        return name.removeprefix(f"{original.base_model_prefix}.")


class Wav2Vec2(nn.Module):
    """Calls the checkpoint's parts itself, to mask padding and to take masks from the batch."""

    def __init__(self, kind: _Wav2Vec2Encoder, classes: int, stability: Stability) -> None:
        super().__init__()
        self.kind = kind
        base = hub.build_base(kind.described["config"], kind.config.dropout)
        self.feature_extractor = _FeatureExtractor(base.feature_extractor, stability)
        self.feature_projection = base.feature_projection
        # Made here, because transformers leaves it as raw memory where a checkpoint lacks it.
        self.masked_spec_embed = nn.Parameter(torch.rand(base.config.hidden_size))
        self.encoder = base.encoder
        self.dropout = nn.Dropout(base.config.final_dropout)
        self.output = nn.Linear(base.config.hidden_size, classes)

    def forward(
        self,
        audio: Tensor,
        samples: Tensor,
        kept_frames: Tensor | None = None,
        kept_bins: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        kind = self.kind
        if kind.described["normalizes"]:
            real, count = length_mask(samples, audio.shape[1]), samples[:, None]
            audio = (audio - audio.sum(1, keepdim=True) / count) * real
            audio = audio * (audio.square().sum(1, keepdim=True) / count + 1e-7).rsqrt()
        if not torch.compiler.is_exporting() and audio.shape[1] < kind.field:
            audio = functional.pad(audio, (0, kind.field - audio.shape[1]))
        x = self.feature_projection(self.feature_extractor(audio, samples).mT)
        x, frames = x[0] if isinstance(x, tuple) else x, kind.frames(samples)
        if kept_frames is not None and kept_bins is not None:
            times = torch.arange(x.shape[1], device=x.device) * kind.stride // kind.hop
            bands = torch.arange(x.shape[2], device=x.device) * kept_bins.shape[1] // x.shape[2]
            x = x.where(kept_frames[:, times, None], self.masked_spec_embed.to(x.dtype))
            x = x * kept_bins[:, None, bands]
        x = self.encoder(x, attention_mask=length_mask(frames, x.shape[1])).last_hidden_state
        return self.output(self.dropout(x)), frames


class _FeatureExtractor(nn.Module):
    def __init__(self, original: Any, stability: Stability) -> None:
        super().__init__()
        self.conv_layers = original.conv_layers
        self.is_masked = isinstance(getattr(self.conv_layers[0], "layer_norm", None), nn.GroupNorm)
        if self.is_masked:
            self.conv_layers[0] = _MaskedFirstLayer(self.conv_layers[0], stability)

    def forward(self, audio: Tensor, samples: Tensor) -> Tensor:
        x = audio[:, None]
        for number, layer in enumerate(self.conv_layers):
            x = layer(x, samples) if self.is_masked and not number else layer(x)
        return x


class _MaskedFirstLayer(nn.Module):
    """The original's norm takes its statistics over the padding too."""

    def __init__(self, original: Any, stability: Stability) -> None:
        super().__init__()
        self.conv, self.activation, norm = original.conv, original.activation, original.layer_norm
        self.layer_norm = GroupNorm(norm.num_groups, norm.num_channels, stability, norm.eps)

    def forward(self, audio: Tensor, samples: Tensor) -> Tensor:
        x = self.conv(audio)
        lengths = (samples - self.conv.kernel_size[0]) // self.conv.stride[0] + 1
        return self.activation(self.layer_norm(x, length_mask(lengths, x.shape[2])))
