"""A Hugging Face encoder of the wav2vec 2.0 family, with a CTC head."""

from typing import Any, Literal

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from steadytrain import InputError, Pretrained, Stability
from steadytrain.errors import import_extra, suggest
from steadytrain.fields import FolderOrHubName, Names, Share
from steadytrain.nn import GroupNorm, length_mask
from steadytrain_recipes.asr_ctc import hub
from steadytrain_recipes.asr_ctc.encoders import Encoder, EncoderConfig
from steadytrain_recipes.asr_ctc.features import FeatureConfig


class Wav2Vec2Config(EncoderConfig):
    pretrained: FolderOrHubName = "facebook/wav2vec2-base-960h"
    """A hub name or a folder."""
    head: Literal["auto", "own", "new"] = "auto"
    """`auto`: its own, if it has a vocabulary and `tokenizer.kind` is `auto`."""
    freeze_feature_extractor: bool = True
    """Leave the convolutions on the waveform as they are."""
    dropout: Share | None = None
    """Null: the checkpoint's own dropout rates."""
    lora_rank: PositiveInt | None = None
    """Train only low-rank adapters of this rank, and the head."""
    lora_alpha: PositiveFloat = 16.0
    """The adapters' output is scaled by this over their rank."""
    lora_modules: Names = ["q_proj", "v_proj"]  # noqa: RUF012 (pydantic copies defaults)
    """The linear layers that get adapters."""

    def encoder(self, features: FeatureConfig, assets: dict[str, Any]) -> Encoder:
        if "encoder" not in assets:
            assets["encoder"] = hub.describe(self.pretrained)
        if (rate := assets["encoder"]["sample_rate"]) != features.sample_rate:
            raise InputError(f"{self.pretrained} takes {rate} Hz. Set features.sample_rate={rate}.")
        return _Wav2Vec2Encoder(self, assets["encoder"], features.hop)


class _Wav2Vec2Encoder(Encoder):
    window_seconds = 30.0

    def __init__(self, config: Wav2Vec2Config, described: dict[str, Any], hop: int) -> None:
        self.config, self.described, self.hop = config, described, hop
        self.stride = self.field = 1  # the field is the samples that one frame sees
        sizes = described["config"]
        self.reads_padding = sizes["model_type"] == "data2vec-audio"  # in its convolved positions
        for kernel, stride in zip(sizes["conv_kernel"], sizes["conv_stride"], strict=True):
            self.field, self.stride = self.field + (kernel - 1) * self.stride, self.stride * stride

    def frames(self, samples: Any) -> Any:
        return (samples > self.field) * (samples - self.field) // self.stride + 1

    def build(self, classes: int, stability: Stability) -> nn.Module:
        model, config = Wav2Vec2(self, classes, stability), self.config
        if config.lora_rank:
            _add_lora(model, config, self.described["config"]["model_type"])
        elif config.freeze_feature_extractor:
            model.feature_extractor.requires_grad_(False)
        return model.train()

    def own_tokens(self, kind: str) -> dict[str, Any] | None:
        head, labels = self.config.head, self.described["labels"]
        if head == "own" and not labels:
            raise InputError(f"{self.config.pretrained} has no vocab.json. Set model.head=new.")
        if head == "own" and kind != "auto":
            raise InputError(f"tokenizer.kind={kind} needs another head. Set model.head=new.")
        if head == "new" or kind != "auto" or not labels:
            return None
        letters = "".join(label for label in labels if len(label) == 1)
        case = "upper" if letters.isupper() else "lower" if letters.islower() else "keep"
        return {"kind": "char", "tokens": list(filter(None, labels)), "case": case}

    def pretrained(self, keeps_head: bool) -> Pretrained:
        tensors = hub.read_tensors(self.config.pretrained)
        for part in ("weight", "bias") if keeps_head and "lm_head.bias" in tensors else ():
            tensors[f"output.{part}"] = tensors.pop(f"lm_head.{part}")
        labels = dict.fromkeys(["output.weight", "output.bias"], self.described["labels"])
        return Pretrained(self.config.pretrained, tensors, labels)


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


def _add_lora(model: Wav2Vec2, config: Wav2Vec2Config, family: str) -> None:
    peft = import_extra("peft", "transformers", "model.lora_rank")
    if family == "wavlm" and any(name.endswith("_proj") for name in config.lora_modules):
        raise InputError(
            "WavLM's attention passes adapters by. Set "
            "'model.lora_modules=[intermediate_dense,output_dense]'."
        )
    layers = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    for wanted in config.lora_modules:
        if not any(f".{name}".endswith(f".{wanted}") for name in layers):
            advice = suggest(wanted, {name.rpartition(".")[2] for name in layers})
            raise InputError(f"model.lora_modules: no linear layer is named '{wanted}'. {advice}")
    lora = {"r": config.lora_rank, "lora_alpha": config.lora_alpha}
    peft.inject_adapter_in_model(peft.LoraConfig(**lora, target_modules=config.lora_modules), model)
    model.output.requires_grad_(True)
    model.masked_spec_embed.requires_grad_(True)
    if not config.freeze_feature_extractor:
        model.feature_extractor.requires_grad_(True)
