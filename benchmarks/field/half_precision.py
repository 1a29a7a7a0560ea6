"""Overflows in fp16. flan-t5's are real; in the tiny models, the large values are planted."""

import itertools
from typing import Any

import timm
import torch
from diffusers import (
    AutoencoderKL,
    CosmosTransformer3DModel,
    WanTransformer3DModel,
)
from diffusers.models.attention_processor import AttnProcessor
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.nn import functional
from torchaudio.transforms import AmplitudeToDB, MelSpectrogram
from transformers import (
    AutoTokenizer,
    BatchEncoding,
    Gemma3ForCausalLM,
    Gemma3TextConfig,
    T5EncoderModel,
    T5ForConditionalGeneration,
    VitsConfig,
)
from transformers.models.vits.modeling_vits import VitsTextEncoder

from field.case import Case, case
from field.parts import (
    SENTENCES,
    add_lora,
    denoising_errors,
    denoising_loss,
    flow_loss,
    image_batch,
    latent_batch,
    own_loss,
    tiny_dit,
    tiny_unet,
    voice,
)


def t5_batches(name: str) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(name)

    pairs = itertools.cycle(zip(SENTENCES[::2], SENTENCES[1::2], strict=True))

    def make() -> Any:
        sources, targets = zip(*next(pairs), strict=True)
        batch = tokenizer(
            list(sources), text_target=list(targets), padding=True, return_tensors="pt"
        )
        batch["labels"][batch["labels"] == 0] = -100
        return batch

    return make


@case
def flan_t5_lora() -> Case:
    """qlora 135, transformers 23918: real flan-t5 loaded in fp16, fp32 LoRA, checkpointing."""
    base = T5ForConditionalGeneration.from_pretrained("google/flan-t5-small", dtype=torch.float16)
    base.gradient_checkpointing_enable()
    model = get_peft_model(
        base, LoraConfig(r=4, target_modules=["q", "v"], task_type="SEQ_2_SEQ_LM")
    ).train()
    make = t5_batches("google/flan-t5-small")
    return Case(
        model,
        own_loss,
        make(),
        "fp16",
        "DenseReluDense.wo",
        [],
        True,
        op="mm",
        cause="fp16_overflow",
        fresh=make,
        seed=3,
    )  # the first dropout seed that fails


@case
def frozen_t5_conditioning() -> Case:
    """tango 17: a frozen, real flan-t5 encoder conditions an audio UNet under fp16 autocast."""
    text = T5EncoderModel.from_pretrained("google/flan-t5-small").requires_grad_(False).eval()
    words = t5_batches("google/flan-t5-small")

    def make() -> Any:
        return {"latents": torch.randn(2, 4, 8, 8), "tokens": words()}

    def loss_fn(model: Any, batch: Any) -> Tensor:
        with torch.no_grad():
            states = model["text"](batch["tokens"].input_ids, batch["tokens"].attention_mask)[0]
        return denoising_errors(model["unet"], batch["latents"], states)[0].mean()

    return Case(
        nn.ModuleDict({"text": text, "unet": tiny_unet(512)}),
        loss_fn,
        make(),
        "fp16",
        "DenseReluDense.wo",
        [],
        True,
        op="mm",
        cause="fp16_overflow",
        fresh=make,
    )


def vae_and_lora_unet(zero_the_nans: bool) -> Case:
    vae: Any = AutoencoderKL(
        block_out_channels=(8, 16),
        norm_num_groups=4,
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
    )
    vae.requires_grad_(False)
    vae.encoder.down_blocks[1].resnets[0].conv2.weight.mul_(
        4e5
    )  # large activations, which later norms undo
    model = nn.ModuleDict(
        {"vae": vae.half(), "unet": add_lora(tiny_unet().half(), ["to_q", "to_v"])}
    )

    def make() -> Any:
        return {"pixels": torch.rand(1, 3, 16, 16) * 2 - 1, "text": torch.randn(1, 5, 16).half()}

    def encode(model: Any, batch: Any) -> Tensor:
        return model["vae"].encode(batch["pixels"].to(model["vae"].dtype)).latent_dist.mean

    def loss_fn(model: Any, batch: Any) -> Tensor:
        latents = encode(model, batch)
        return denoising_errors(
            model["unet"], latents.nan_to_num(0) if zero_the_nans else latents, batch["text"]
        )[0].mean()

    return Case(
        model,
        loss_fn,
        make(),
        "fp16",
        "resnets.0.conv2",
        None,
        True,
        op="convolution",
        cause="fp16_overflow",
        fresh=make,
    )


@case
def half_vae() -> Case:
    """kohya_ss 2674, sliders 30: a VAE stored in fp16 overflows; fp32 LoRA, batch of one."""
    return vae_and_lora_unet(zero_the_nans=False)


@case
def half_vae_zeroed() -> Case:
    """sd-scripts 881.

    The same, but the script turns NaN latents into zeros and trains on nothing.
    """
    return vae_and_lora_unet(zero_the_nans=True)


@case
def sd21_attention() -> Case:
    """Tune-A-Video 103.

    Query-key products near 3e5 in one UNet attention; fp32 weights, checkpointing.
    """
    unet = tiny_unet()
    unet.set_attn_processor(AttnProcessor())
    unet.enable_gradient_checkpointing()
    name = "up_blocks.1.attentions.0.transformer_blocks.0.attn1"
    for layer in (unet.get_submodule(name).to_q, unet.get_submodule(name).to_k):
        layer.weight.data[0] = 0
        layer.bias = nn.Parameter(
            functional.pad(torch.tensor([550.0]), (0, 15)), requires_grad=False
        )
    add_lora(unet, ["attn2.to_q", "attn2.to_v"])
    return Case(
        unet.train(),
        denoising_loss,
        latent_batch(),
        "fp16",
        name,
        [],
        True,
        op="baddbmm",
        cause="fp16_overflow",
        fresh=latent_batch,
    )


@case
def gemma_mlp_lora() -> Case:
    """unsloth-zoo 600: a Gemma down projection overflows; fp16 weights, fp32 LoRA."""
    config = Gemma3TextConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=4,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=16,
        use_cache=False,
    )
    model = Gemma3ForCausalLM(config)
    mlp = model.model.layers[1].mlp
    for layer in (mlp.gate_proj, mlp.up_proj, mlp.down_proj):
        layer.weight.data *= 350

    def make() -> Any:
        ids = torch.randint(3, 64, (4, 12))
        return BatchEncoding({"input_ids": ids, "labels": ids.clone()})

    return Case(
        add_lora(model.half(), ["q_proj", "v_proj"]).train(),
        own_loss,
        make(),
        "fp16",
        "layers.1.mlp.down_proj",
        [],
        True,
        op="mm",
        cause="fp16_overflow",
        fresh=make,
    )


@case
def pure_fp16_no_autocast() -> Case:
    """gemma_pytorch 24 (inferred).

    The same overflow in a loop with no autocast, so `precision` keeps its default.
    """
    made = gemma_mlp_lora()
    made.precision = "fp32"
    return made


@case
def wan_lora() -> Case:
    """musubi-tuner 26 (inferred).

    A video DiT made for bf16, stored in fp16, with fp32 LoRA and checkpointing.
    """
    model: Any = WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=12,
        in_channels=4,
        out_channels=4,
        text_dim=16,
        freq_dim=16,
        ffn_dim=48,
        num_layers=4,
        rope_max_seq_len=16,
    )
    block = model.blocks[2]
    block.ffn.net[0].proj.weight.data *= 500
    block.ffn.net[2].weight.data *= 500
    block.scale_shift_table.data[:, 5] = 0
    model.condition_embedder.time_proj.weight.data *= 0.01
    model.condition_embedder.time_proj.bias.data.fill_(
        0.01
    )  # a small gate keeps the stream itself in range
    model = add_lora(model.half(), ["to_q", "to_v"]).train()
    model.enable_gradient_checkpointing()

    def make() -> Any:
        return {"video": torch.randn(1, 4, 2, 8, 8).half(), "text": torch.randn(1, 5, 16).half()}

    def loss_fn(model: Any, batch: Any) -> Tensor:
        clean, noise, t = batch["video"].float(), torch.randn(batch["video"].shape), torch.rand(1)
        mixed = torch.lerp(clean, noise, t).to(batch["video"].dtype)
        return functional.mse_loss(
            model(mixed, 1000 * t, batch["text"]).sample.float(), noise - clean
        )

    return Case(
        model,
        loss_fn,
        make(),
        "fp16",
        "blocks.2.ffn.net.2",
        None,
        True,
        op="addmm",
        cause="fp16_overflow",
        fresh=make,
    )


def anima_lora(branch: float, gate: float, op: str) -> Case:
    """One channel of every MLP is massive, as in large DiTs. Frozen fp16 weights, fp32 LoRA."""
    model: Any = CosmosTransformer3DModel(
        in_channels=4,
        out_channels=4,
        num_attention_heads=2,
        attention_head_dim=12,
        num_layers=8,
        text_embed_dim=16,
        adaln_lora_dim=8,
        max_size=(1, 16, 16),
        concat_padding_mask=False,
        extra_pos_embed_type=None,
    )
    for block in model.transformer_blocks:
        block.ff.net[2].bias = nn.Parameter(functional.pad(torch.tensor([branch]), (0, 23)))
        block.norm3.linear_2.bias = nn.Parameter(functional.pad(torch.tensor([gate]), (48, 23)))

    def make() -> Any:
        return {"latents": torch.randn(2, 4, 1, 16, 16), "text": torch.randn(2, 5, 16)}

    def loss_fn(model: Any, batch: Any) -> Tensor:
        clean, noise, t = (
            batch["latents"],
            torch.randn(batch["latents"].shape),
            torch.rand(len(batch["text"])),
        )
        return functional.mse_loss(
            model(
                torch.lerp(clean, noise, t.view(-1, 1, 1, 1, 1)), t, batch["text"]
            ).sample.float(),
            noise - clean,
        )

    return Case(
        add_lora(model.half(), ["to_q", "to_v"]).train(),
        loss_fn,
        make(),
        "fp16",
        None,
        [],
        True,
        op=op,
        cause="fp16_overflow",
        clue="fp32_residual",
        fresh=make,
    )


@case
def anima_stream() -> Case:
    """sd-scripts 2277: every branch is in range, and their sum is not."""
    return anima_lora(branch=1e4, gate=2.0, op="add")


@case
def anima_gate() -> Case:
    """sd-scripts 2302: the product of gate and branch overflows too."""
    return anima_lora(branch=2e3, gate=50.0, op="mul")


def mel_classifier() -> Case:
    class Tagger(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.mel, self.decibels = (
                MelSpectrogram(16000, n_fft=2048, hop_length=256, n_mels=32),
                AmplitudeToDB(),
            )
            self.net = timm.create_model("test_resnet", in_chans=1, num_classes=5)

        def forward(self, waves: Tensor) -> Any:
            return self.net(self.decibels(self.mel(waves))[:, None] / 40)

    def make() -> Any:
        waves = voice(8, 8000, level=0.05)
        waves[5] *= 12  # one loud clip, still within full scale
        return waves, torch.randint(0, 5, (8,))

    def loss_fn(model: Any, batch: Any) -> Tensor:
        return functional.cross_entropy(model(batch[0]), batch[1])

    batch = make()
    return Case(
        Tagger(),
        loss_fn,
        batch,
        "fp16",
        "mel.mel_scale",
        [5],
        True,
        op="_to_copy|b?mm",
        cause="fp16_overflow",
        fresh=make,
    )


@case
def mel_power() -> Case:
    """birdclef2023-2nd-place-solution 2.

    torchaudio's mel power of a loud clip passes fp16's range.
    """
    return mel_classifier()


@case
def mel_power_compiled() -> Case:
    """audioset_tagging_cnn 17: the same kind of front end, here inside torch.compile."""
    made = mel_classifier()
    made.model = torch.compile(made.model, backend="aot_eager")
    return made


@case
def mel_power_fullgraph() -> Case:
    """pytorch-image-models 2616 (its set-up only).

    A timm model compiled with fullgraph=True; the mel fault.
    """
    made = mel_classifier()
    made.model.net = torch.compile(made.model.net, backend="eager", fullgraph=True)
    return made


@case
def vits_kl() -> Case:
    """espnet 4236 (inferred): the KL term exponentiates a prior log-scale that is still fp16."""
    config = VitsConfig(
        vocab_size=20, hidden_size=16, num_hidden_layers=2, ffn_dim=32, flow_size=8, layerdrop=0.0
    )
    config._attn_implementation = "eager"
    model: Any = nn.ModuleDict(
        {"prior": VitsTextEncoder(config), "posterior": nn.Conv1d(16, 8, 3, padding=1)}
    )
    model["prior"].project.bias.data[8] = -6  # one channel has grown very sure

    def make() -> Any:
        return {"text": torch.randint(0, 20, (4, 10)), "mel": torch.randn(4, 16, 10)}

    def loss_fn(model: Any, batch: Any) -> Tensor:
        prior = model["prior"](
            batch["text"], torch.ones(len(batch["text"]), 10, 1, dtype=torch.bool)
        )
        z = model["posterior"](batch["mel"]).transpose(1, 2)
        with torch.autocast("cpu", enabled=False):
            log_scale = prior.prior_log_variances
            return (
                log_scale + 0.5 * (z - prior.prior_means).square() * (-2 * log_scale).exp()
            ).mean()

    return Case(
        model, loss_fn, make(), "fp16", None, [], True, op="exp", cause="fp16_overflow", fresh=make
    )


@case
def adaln_overflow() -> Case:
    """PixelDiT 6: one block's AdaLN scale has run away, here far enough to overflow fp16."""
    model = tiny_dit().train()
    model.transformer_blocks[2].norm1.linear.bias.data[4 * 32 : 5 * 32] = 3e4  # the MLP's scale
    return Case(
        model,
        flow_loss,
        image_batch(),
        "fp16",
        "transformer_blocks.2",
        [],
        True,
        op="mul",
        cause="fp16_overflow",
        fresh=image_batch,
    )
