"""The models, batches and losses that several cases use."""

import math
from typing import Any

import torch
from diffusers import DDPMScheduler, DiTTransformer2DModel, UNet2DConditionModel
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn
from torch.nn import functional
from torchaudio.functional import rnnt_loss
from torchaudio.models import Conformer
from transformers import (
    BatchFeature,
    SpeechT5HifiGan,
    SpeechT5HifiGanConfig,
    WhisperConfig,
    WhisperForConditionalGeneration,
)


def voice(count: int, samples: int, level: float = 0.1) -> Tensor:
    """Harmonic tones with a slow envelope and a little noise."""
    t = torch.arange(samples) / 16000
    pitch = 100 + 150 * torch.rand(count, 1)
    tone = sum(torch.sin(2 * math.pi * k * pitch * t) / k for k in range(1, 6))
    return level * (tone * (0.6 + 0.4 * torch.sin(20 * t)) + 0.05 * torch.randn(count, samples))


def add_lora(model: Any, targets: Any, **options: Any) -> Any:
    """fp32 adapters on frozen weights, a little way into training."""
    inject_adapter_in_model(LoraConfig(r=4, lora_alpha=4, target_modules=targets, **options), model)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
            if "lora_B" in name:
                nn.init.normal_(parameter, std=1e-3)
    return model


def tiny_unet(text_width: int = 16, **options: Any) -> Any:
    return UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(16, 32),
        layers_per_block=1,
        norm_num_groups=8,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=text_width,
        attention_head_dim=2,
        **options,
    )


def tiny_dit() -> Any:
    return DiTTransformer2DModel(
        num_attention_heads=2,
        attention_head_dim=16,
        num_layers=4,
        sample_size=8,
        num_embeds_ada_norm=10,
    )


def tiny_whisper() -> Any:
    config = WhisperConfig(
        vocab_size=64,
        num_mel_bins=16,
        d_model=32,
        encoder_layers=2,
        decoder_layers=2,
        encoder_ffn_dim=64,
        decoder_ffn_dim=64,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        max_source_positions=20,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
        decoder_start_token_id=1,
        use_cache=False,
    )
    return WhisperForConditionalGeneration(config).train()


def whisper_batch(count: int, dtype: torch.dtype = torch.float32) -> Any:
    return BatchFeature(
        {
            "input_features": torch.randn(count, 16, 40).to(dtype),
            "labels": torch.randint(3, 64, (count, 7)),
        }
    )


def tiny_hifigan() -> Any:
    config = SpeechT5HifiGanConfig(
        model_in_dim=16,
        upsample_initial_channel=32,
        upsample_rates=[8, 4],
        upsample_kernel_sizes=[16, 8],
        resblock_kernel_sizes=[3],
        resblock_dilation_sizes=[[1, 3]],
        normalize_before=False,
        initializer_range=0.1,
    )
    return SpeechT5HifiGan(config).train()


def own_loss(model: Any, batch: Any) -> Tensor:
    return model(**batch).loss


def denoising_errors(unet: Any, latents: Tensor, text: Tensor, scheduler: Any = None) -> Any:
    """Draws its own noise and timesteps. Returns the squared errors and the timesteps."""
    noise, steps = torch.randn(latents.shape), torch.randint(0, 1000, (len(latents),))
    scheduler = scheduler or DDPMScheduler()
    noisy = scheduler.add_noise(latents.float(), noise, steps)
    return (unet(noisy.to(unet.dtype), steps, text).sample.float() - noise).square(), steps


def denoising_loss(unet: Any, batch: Any) -> Tensor:
    return denoising_errors(unet, batch["latents"], batch["text"])[0].mean()


def latent_batch(count: int = 4, dtype: torch.dtype = torch.float32) -> Any:
    return {
        "latents": torch.randn(count, 4, 8, 8).to(dtype),
        "text": torch.randn(count, 5, 16).to(dtype),
        "path": [f"images/{n}.png" for n in range(count)],
    }


def flow_loss(dit: Any, batch: Any) -> Tensor:
    clean, label = batch
    noise, t = torch.randn_like(clean), torch.rand(len(clean))
    mixed = torch.lerp(clean, noise, t.view(-1, 1, 1, 1))
    return functional.mse_loss(dit(mixed, (1000 * t).long(), label).sample.float(), noise - clean)


def image_batch() -> Any:
    return torch.randn(4, 4, 8, 8), torch.randint(0, 10, (4,))


class Recogniser(nn.Module):
    """A convolution that halves the frames, a packed bidirectional LSTM, and a head."""

    def __init__(self) -> None:
        super().__init__()
        self.front = nn.Conv1d(16, 24, 3, stride=2, padding=1)
        self.rnn = nn.LSTM(24, 24, batch_first=True, bidirectional=True)
        self.head = nn.Linear(48, 12)

    def forward(self, features: Tensor, lengths: Tensor) -> Any:
        x, lengths = self.front(features.transpose(1, 2)).relu().transpose(1, 2), (lengths + 1) // 2
        packed = nn.utils.rnn.pack_padded_sequence(
            x, lengths, batch_first=True, enforce_sorted=False
        )
        return self.head(nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0])[0]), lengths


def joined_targets(features: Tensor, frames: Any, tokens: Any) -> Any:
    """The usual CTC collation: all transcripts in one flat tensor."""
    return (
        features,
        torch.randint(1, 12, (sum(tokens),)),
        torch.tensor(frames),
        torch.tensor(tokens),
    )


def ctc_with(criterion: Any, normalise: Any = lambda x: x.log_softmax(-1)) -> Any:
    def loss_fn(model: Any, batch: Any) -> Tensor:
        features, targets, frames, tokens = batch
        logits, frames = model(features, frames)
        return criterion(normalise(logits.float()), targets, frames, tokens)

    return loss_fn


class Transducer(nn.Module):
    def __init__(self, classes: int = 32) -> None:
        super().__init__()
        self.encoder = Conformer(16, 2, 32, 1, 7, use_group_norm=True)
        self.embed, self.predictor = nn.Embedding(classes, 16), nn.LSTM(16, 16, batch_first=True)
        self.joiner = nn.Linear(16, classes)

    def forward(self, features: Tensor, frames: Any, targets: Any) -> Any:
        heard, _ = self.encoder(features, frames)
        said, _ = self.predictor(self.embed(functional.pad(targets, (1, 0))))
        return self.joiner((heard[:, :, None] + said[:, None]).tanh())


def transducer_batch(frames: Any, tokens: Any) -> Any:
    return {
        "features": torch.randn(len(frames), max(frames), 16),
        "frames": torch.tensor(frames, dtype=torch.int32),
        "targets": torch.randint(1, 32, (len(frames), max(tokens)), dtype=torch.int32),
        "tokens": torch.tensor(tokens, dtype=torch.int32),
    }


def transducer_loss(model: Any, batch: Any) -> Tensor:
    logits = model(batch["features"], batch["frames"], batch["targets"])
    return rnnt_loss(logits.float(), batch["targets"], batch["frames"], batch["tokens"], blank=0)


SENTENCES = [
    ("translate English to German: My neighbour grows beans.", "Mein Nachbar baut Bohnen an."),
    ("summarize: It rained all week, so the match was moved to June.", "The match was moved."),
    ("translate English to German: The train is late again.", "Der Zug ist wieder zu spät."),
    ("Answer the question: what colour is grass?", "green"),
    ("a dog barks while rain falls on a tin roof", "dog and rain"),
    ("summarize: The shop shuts at five and opens at nine.", "Open nine to five."),
    ("Is this review positive? The soup was cold.", "no"),
    ("a crowd cheers, then a whistle blows", "a stadium"),
    ("birds sing at dawn near a river", "birds"),
    ("What is 17 plus 25?", "42"),
    ("Fix the grammar: he go to school yesterday", "He went to school yesterday."),
    ("water drips; footsteps echo", "a cave"),
    ("List three fruits.", "apple, pear, plum"),
    ("A man speaks as an engine idles and a door slams shut.", "a street"),
]
