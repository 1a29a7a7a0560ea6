"""Steps that must raise no alarm."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torchaudio.transforms import MelSpectrogram
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Wav2Vec2ForCTC,
    Wav2Vec2Processor,
    WhisperForConditionalGeneration,
    WhisperProcessor,
)

from field.case import Case, case
from field.parts import (
    SENTENCES,
    Transducer,
    add_lora,
    denoising_loss,
    latent_batch,
    own_loss,
    tiny_hifigan,
    tiny_unet,
    transducer_batch,
    transducer_loss,
    voice,
)
from steadytrain.stability.precision import Precision


def well(model: Any, loss_fn: Any, batch: Any, precision: Precision) -> Case:
    return Case(model, loss_fn, batch, precision, None, [], is_healthy=True)


@case
def whisper_tiny_lora() -> Case:
    """Real whisper-tiny stored in bf16, fp32 LoRA, checkpointing, a BatchFeature of one."""
    processor = WhisperProcessor.from_pretrained("openai/whisper-tiny")
    model = WhisperForConditionalGeneration.from_pretrained(
        "openai/whisper-tiny", dtype=torch.bfloat16
    )
    model.gradient_checkpointing_enable()
    batch = processor(
        audio=voice(1, 32000)[0].numpy(), sampling_rate=16000, return_tensors="pt"
    ).to(torch.bfloat16)
    batch["labels"] = processor.tokenizer(["Someone is humming."], return_tensors="pt").input_ids[
        :, 1:
    ]
    return well(add_lora(model, ["q_proj", "v_proj"]).train(), own_loss, batch, "bf16")


@case
def wav2vec2_base() -> Case:
    """Real wav2vec2-base-960h under fp16 autocast, with SpecAugment and LayerDrop."""
    processor = Wav2Vec2Processor.from_pretrained("facebook/wav2vec2-base-960h")
    model = Wav2Vec2ForCTC.from_pretrained(
        "facebook/wav2vec2-base-960h", ctc_loss_reduction="mean"
    ).train()
    model.freeze_feature_encoder()
    batch = processor(audio=list(voice(2, 12000).numpy()), sampling_rate=16000, return_tensors="pt")
    batch["labels"] = processor.tokenizer(["OH NO", "AH SO"], return_tensors="pt").input_ids
    return well(model, own_loss, batch, "fp16")


@case
def distilgpt2_pure_bf16() -> Case:
    """Real distilgpt2 in pure bf16, with a padded BatchEncoding."""
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")
    batch = tokenizer([source for source, _ in SENTENCES[:3]], padding=True, return_tensors="pt")
    batch["labels"] = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    return well(
        AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.bfloat16).train(),
        own_loss,
        batch,
        "bf16",
    )


@case
def unet_lora_fp16() -> Case:
    """A diffusers UNet stored in fp16, fp32 LoRA, checkpointing, its own noise and timesteps."""
    model = add_lora(tiny_unet().half(), ["to_q", "to_v"]).train()
    model.enable_gradient_checkpointing()
    return well(model, denoising_loss, latent_batch(4, torch.float16), "fp16")


@case
def unet_lora_fp8() -> Case:
    """Frozen weights in fp8, by diffusers' layerwise casting, as in sd-scripts 1464."""
    model = tiny_unet().bfloat16()
    model = add_lora(model, ["to_q", "to_v"]).train()
    model.enable_layerwise_casting(
        torch.float8_e4m3fn, torch.bfloat16, skip_modules_pattern=("norm", "lora_")
    )
    return well(model, denoising_loss, latent_batch(4, torch.bfloat16), "bf16")


@case
def resnet18_bf16() -> Case:
    """timm's real resnet18 under bf16 autocast, BatchNorm in training mode."""
    import timm  # the tests use this module without it

    images = functional.interpolate(torch.randn(8, 3, 8, 8), 64, mode="bicubic")
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10).train()
    return well(
        model,
        lambda m, b: functional.cross_entropy(m(b[0]), b[1]),
        (images, torch.randint(0, 10, (8,))),
        "bf16",
    )


@case
def transducer_bf16() -> Case:
    """torchaudio's Conformer, an LSTM and the RNN-T loss in fp32, under bf16 autocast."""
    return well(
        Transducer(), transducer_loss, transducer_batch([30, 26, 22, 20], [4, 6, 3, 2]), "bf16"
    )


@case
def hifigan_mel_bf16() -> Case:
    """A weight-normed HiFi-GAN with a clamped log-mel loss, under bf16 autocast."""
    model, mel = tiny_hifigan(), MelSpectrogram(16000, n_fft=256, n_mels=20, power=1.0)
    model.apply_weight_norm()

    def loss_fn(model: Any, batch: Any) -> Tensor:
        made, real = (
            mel(wave.float()).float().clamp(min=1e-5).log() for wave in (model(batch[0]), batch[1])
        )
        return functional.l1_loss(made, real)

    return well(model, loss_fn, (torch.randn(4, 32, 16), voice(4, 1024)), "bf16")
