"""Faults of the weights, which every sample meets."""

from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.nn import functional
from transformers import (
    CLIPConfig,
    CLIPModel,
)

from field.case import Case, case
from field.parts import (
    latent_batch,
    own_loss,
    tiny_hifigan,
    tiny_unet,
    tiny_whisper,
    voice,
    whisper_batch,
)


@case
def weight_norm_of_zeros() -> Case:
    """pytorch 19126: weight norm over a zero-initialised convolution."""
    model = tiny_hifigan()
    nn.init.zeros_(model.resblocks[1].convs2[0].weight)
    model.apply_weight_norm()

    return Case(
        model,
        lambda m, b: functional.l1_loss(m(b[0]), b[1]),
        (torch.randn(4, 32, 16), voice(4, 1024)),
        "fp32",
        "resblocks.1.convs2.0.parametrizations.weight.0",
        [],
        op="_weight_norm.*",
        cause="undefined_operation",
    )


@case
def dora_zero_rows() -> Case:
    """peft 2049: DoRA divides by the norm of a base weight's zero rows; bf16 weights."""
    base = tiny_whisper().bfloat16()
    base.model.decoder.layers[1].self_attn.out_proj.weight.data[3:5] = 0
    model = get_peft_model(base, LoraConfig(r=4, target_modules=["out_proj"], use_dora=True))

    return Case(
        model,
        own_loss,
        whisper_batch(4, torch.bfloat16),
        "bf16",
        "layers.1.self_attn.out_proj.lora_magnitude_vector.default",
        [],
        op="div",
        cause="undefined_operation",
    )


@case
def clip_temperature() -> Case:
    """kornia 3481, CLIP 530: an unclamped contrastive log-temperature has grown to 100."""
    tower = {
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = CLIPConfig(
        text_config=tower | {"vocab_size": 32, "bos_token_id": 0, "eos_token_id": 2},
        vision_config=tower | {"image_size": 16, "patch_size": 8},
        projection_dim=8,
        logit_scale_init_value=100.0,
    )
    batch = {"input_ids": torch.randint(3, 32, (6, 5)), "pixel_values": torch.randn(6, 3, 16, 16)}
    return Case(
        CLIPModel(config),
        lambda m, b: m(**b, return_loss=True).loss,
        batch,
        "bf16",
        None,
        [],
        op="exp",
        cause="overflow",
    )


@case
def learned_variance() -> Case:
    """DALLE2-pytorch 138: the variational term exponentiates an unbounded log-variance."""
    model = tiny_unet(out_channels=8)
    model.conv_out.bias.data[4:] = -100

    def loss_fn(model: Any, batch: Any) -> Tensor:
        noise, steps = (
            torch.randn_like(batch["latents"]),
            torch.randint(0, 1000, (len(batch["latents"]),)),
        )
        guess, log_variance = model(batch["latents"] + noise, steps, batch["text"]).sample.chunk(
            2, 1
        )
        error = (guess - noise).square()
        return error.mean() + 1e-3 * (log_variance + error.detach() * (-log_variance).exp()).mean()

    return Case(model, loss_fn, latent_batch(), "fp32", None, [], op="exp", cause="overflow")


@case
def clamp_after_exp() -> Case:
    """YOLOF 51.

    A clamp after exp hides the overflow until backward; here in an inverse-STFT vocoder head.
    """

    class Head(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.project = nn.Conv1d(16, 66, 1)

        def forward(self, x: Tensor) -> Any:
            level, phase = self.project(x).chunk(2, 1)
            return torch.istft(
                torch.polar(level.exp().clamp(max=100), phase), 64, window=torch.hann_window(64)
            )

    model: Any = nn.Sequential()
    model.add_module("body", nn.Conv1d(16, 16, 3, padding=1))
    model.add_module("head", Head())
    model.head.project.bias.data[7] = 95
    return Case(
        model,
        lambda m, b: functional.l1_loss(m(b[0]), b[1]),
        (torch.randn(4, 16, 33), voice(4, 512)),
        "fp32",
        "head",
        [],
        op="exp",
        cause="overflow",
    )
