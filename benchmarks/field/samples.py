"""Faults that one sample, or one random draw, brings about."""

from typing import Any

import torch
from diffusers import DDPMScheduler
from diffusers.training_utils import compute_snr
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence
from torch.nn import functional
from transformers import (
    Wav2Vec2Config,
    Wav2Vec2FeatureExtractor,
    Wav2Vec2ForCTC,
)

from field.case import Case, case
from field.parts import (
    Recogniser,
    Transducer,
    add_lora,
    ctc_with,
    denoising_errors,
    joined_targets,
    latent_batch,
    own_loss,
    tiny_hifigan,
    tiny_unet,
    tiny_whisper,
    transducer_batch,
    transducer_loss,
    voice,
    whisper_batch,
)


@case
def all_labels_ignored() -> Case:
    """cosmos-rl 155, pytorch 116349: in a batch of one, every label is -100."""
    batch = whisper_batch(1)
    batch["labels"][:] = -100
    return Case(
        tiny_whisper(),
        own_loss,
        batch,
        "bf16",
        None,
        [0],
        op="nll_loss.*",
        cause="undefined_operation|bad_input",
        clue="label|ignor|-100",
    )


@case
def empty_loss_mask() -> Case:
    """Magic-Me 14.

    A masked diffusion loss divides by the area of an empty mask; bf16 weights, fp32 LoRA.
    """
    batch = latent_batch(4, torch.bfloat16) | {"mask": (torch.rand(4, 1, 8, 8) > 0.5).float()}
    batch["mask"][2] = 0

    def loss_fn(model: Any, batch: Any) -> Tensor:
        errors, _ = denoising_errors(model, batch["latents"], batch["text"])
        return ((errors * batch["mask"]).sum((1, 2, 3)) / batch["mask"].sum((1, 2, 3))).mean()

    return Case(
        add_lora(tiny_unet().bfloat16(), ["to_q", "to_v"]),
        loss_fn,
        batch,
        "bf16",
        None,
        [2],
        op="div",
        cause="undefined_operation",
    )


@case
def wav2vec2_short_clip() -> Case:
    """transformers 28582: Wav2Vec2ForCTC, a BatchFeature, and a clip too short for its text."""
    config = Wav2Vec2Config(
        vocab_size=12,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
        conv_dim=(16,) * 7,
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2,
        feat_extract_norm="layer",
    )
    extract = Wav2Vec2FeatureExtractor(return_attention_mask=True)

    def make() -> Any:
        clips = [voice(1, n)[0].numpy() for n in (12000, 2000, 11000, 9000)]
        batch = extract(clips, sampling_rate=16000, padding=True, return_tensors="pt")
        batch["labels"] = torch.randint(1, 12, (4, 9))
        return batch

    batch = make()
    return Case(
        Wav2Vec2ForCTC(config).train(),
        own_loss,
        batch,
        "fp32",
        None,
        [1],
        True,
        op="_ctc_loss",
        cause="unalignable",
        fresh=make,
    )


@case
def lstm_ctc_short_clip() -> Case:
    """deepspeech.pytorch 567.

    Packed LSTM, flat targets, nn.CTCLoss beside the model, a clip too short.
    """
    criterion = nn.CTCLoss()

    def make() -> Any:
        return joined_targets(torch.randn(4, 40, 16), [40, 36, 8, 30], [6, 5, 7, 4])

    return Case(
        Recogniser(),
        ctc_with(criterion),
        make(),
        "fp32",
        None,
        [2],
        True,
        op="_ctc_loss",
        cause="unalignable",
        fresh=make,
    )


@case
def lstm_ctc_silent_clip() -> Case:
    """deepspeech.pytorch 272: the loader standardises a silent clip into NaN; flat targets."""
    spectra = torch.randn(4, 40, 16)
    spectra[1] = 0
    spectra = (spectra - spectra.mean((1, 2), keepdim=True)) / spectra.std((1, 2), keepdim=True)
    return Case(
        Recogniser(),
        ctc_with(nn.CTCLoss()),
        joined_targets(spectra, [40, 36, 34, 30], [6, 5, 7, 4]),
        "fp32",
        None,
        [1],
        cause="bad_input",
    )


@case
def rnnt_one_frame_clip() -> Case:
    """Speech 2783 (inferred).

    Per-clip normalisation meets a clip of one frame; torchaudio's RNN-T loss.
    """

    def loss_fn(model: Any, batch: Any) -> Tensor:
        spread = torch.stack(
            [clip[:n].std(0) for clip, n in zip(batch["features"], batch["frames"], strict=True)]
        )
        return transducer_loss(
            model, batch | {"features": batch["features"] / (spread[:, None] + 1e-5)}
        )

    batch = transducer_batch([30, 26, 22, 1], [4, 6, 3, 1])
    return Case(
        Transducer(), loss_fn, batch, "fp32", None, [3], op="std", cause="undefined_operation"
    )


@case
def distribution_refuses_nan() -> Case:
    """TTS 2363 (inferred).

    NaN reaches torch.distributions, which raises; here from the log of a silent clip.
    """
    power = torch.rand(4, 20, 16) + 0.1
    power[2] = 0

    def loss_fn(model: Any, batch: Any) -> Tensor:
        mean, spread = model(batch.log()).mean(1).chunk(2, -1)
        # An earlier torch.compile in the process would turn the default validation off.
        return kl_divergence(
            Normal(mean, functional.softplus(spread), validate_args=True), Normal(0.0, 1.0)
        ).mean()

    return Case(
        nn.Linear(16, 8), loss_fn, power, "fp32", None, [2], op="log", cause="undefined_operation"
    )


@case
def packed_corrupt_mel() -> Case:
    """Real-Time-Voice-Cloning 797.

    A cached mel file holds NaN; here the clips are packed end to end.
    """

    def pack(clips: list[Tensor]) -> Any:
        return {
            "frames": torch.cat(clips),
            "lengths": torch.tensor([len(c) for c in clips]),
            "path": [f"mels/{n}.npy" for n in range(len(clips))],
        }

    clips = [torch.randn(n, 16) for n in (20, 31, 17, 25)]
    clips[2][6, 3] = torch.nan

    def loss_fn(model: Any, batch: Any) -> Tensor:
        owner = torch.repeat_interleave(batch["lengths"])
        return functional.mse_loss(
            model(batch["frames"], src_mask=owner[:, None] != owner), batch["frames"]
        )

    return Case(
        nn.TransformerEncoderLayer(16, 2, 32),
        loss_fn,
        pack(clips),
        "bf16",
        None,
        [2],
        cause="bad_input",
    )


@case
def stft_log_of_silence() -> Case:
    """auraloss 63.

    A log-magnitude STFT loss with no epsilon, a weight-normed HiFi-GAN, a zero-padded clip.
    """
    model = tiny_hifigan()
    model.apply_weight_norm()
    batch = {"mel": torch.randn(4, 32, 16), "audio": voice(4, 1024)}
    batch["audio"][1, 400:] = 0

    def loss_fn(model: Any, batch: Any) -> Tensor:
        def log_magnitude(wave: Tensor, size: int) -> Tensor:
            return (
                torch.stft(wave.float(), size, window=torch.hann_window(size), return_complex=True)
                .abs()
                .log()
            )

        made = model(batch["mel"])
        return torch.stack(
            [
                functional.l1_loss(log_magnitude(made, n), log_magnitude(batch["audio"], n))
                for n in (64, 256)
            ]
        ).sum()

    return Case(model, loss_fn, batch, "fp32", None, [1], op="log", cause="undefined_operation")


@case
def gradient_penalty() -> Case:
    """stylegan2-ada-pytorch 133, pytorch 2534.

    A gradient penalty's root, where the critic is flat.
    """
    critic: Any = nn.Sequential(nn.Conv1d(1, 8, 15, 4), nn.ReLU(), nn.Conv1d(8, 1, 5))
    nn.init.constant_(critic[0].bias, -0.01)
    waves = voice(4, 512, level=0.5)[:, None]
    waves[3] *= 1e-3  # too quiet to wake any unit

    def loss_fn(model: Any, batch: Any) -> Tensor:
        x = batch.detach().requires_grad_()
        score = model(x).mean((1, 2))
        (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
        return -score.mean() + 10 * (slope.square().sum((1, 2)).sqrt() - 1).square().mean()

    return Case(
        critic, loss_fn, waves, "fp32", None, [3], op="sqrt|pow", cause="undefined_operation"
    )


@case
def contrastive_lone_speaker() -> Case:
    """SupContrast 141: an in-batch contrastive loss, and one sample with no positive."""
    batch = {"features": torch.randn(7, 16), "speaker": torch.tensor([0, 0, 1, 1, 2, 3, 3])}

    def loss_fn(model: Any, batch: Any) -> Tensor:
        z = functional.normalize(model(batch["features"]), dim=1)
        itself = torch.eye(len(z), dtype=torch.bool)
        log_p = (z @ z.T / 0.1).masked_fill(itself, -1e4).log_softmax(1)
        positive = (batch["speaker"][:, None] == batch["speaker"]) & ~itself
        return -((log_p * positive).sum(1) / positive.sum(1)).mean()

    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8))
    return Case(model, loss_fn, batch, "fp32", None, [4], op="div", cause="undefined_operation")


@case
def distillation_padding() -> Case:
    """trl 5594.

    Teacher log-probabilities are padded with -inf; the loss is finite and its gradient is not.
    """
    batch = dict(whisper_batch(4)) | {"teacher": torch.randn(4, 7, 64).log_softmax(-1)}
    batch["labels"][2, 4:], batch["teacher"][2, 4:] = -100, -torch.inf

    def loss_fn(model: Any, batch: Any) -> Tensor:
        student = (
            model(batch["input_features"], labels=batch["labels"]).logits.float().log_softmax(-1)
        )
        reverse_kl = (student.exp() * (student - batch["teacher"])).sum(-1)
        return reverse_kl[batch["labels"] != -100].mean()

    return Case(
        tiny_whisper(),
        loss_fn,
        batch,
        "bf16",
        None,
        [2],
        cause="bad_input|undefined_operation",
        clue="teacher",
    )


@case
def zero_snr_draw() -> Case:
    """sd-scripts 889, SimpleTuner 187 (inferred).

    The loss draws the last timestep, where SNR is zero.
    """
    scheduler = DDPMScheduler(rescale_betas_zero_snr=True)

    def loss_fn(model: Any, batch: Any) -> Tensor:
        errors, steps = denoising_errors(model, batch["latents"], batch["text"], scheduler)
        return (errors.mean((1, 2, 3)) * compute_snr(scheduler, steps).rsqrt()).mean()

    model, batch = tiny_unet(), latent_batch()

    def draws_the_last(seed: int) -> bool:
        torch.manual_seed(seed)
        torch.randn(batch["latents"].shape)
        return 999 in torch.randint(0, 1000, (4,))

    # No image is at fault: the same batch is fine under any other draw.
    return Case(
        model,
        loss_fn,
        batch,
        "fp32",
        None,
        [],
        op="rsqrt",
        cause="undefined_operation",
        seed=next(filter(draws_the_last, range(9999))),
    )
