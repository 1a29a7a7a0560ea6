"""Tiny, random, unedited pipelines of each text-to-image family. The tests use them too."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import tokenizers
import torch
import transformers

from families import FAMILIES, TEXT, WIDTH

WORDS = "a an the red green blue square circle stripe photo of on with dark light wide tall"
_CHAT = (
    "{% for m in messages %}{{ m.role }} {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text }}{% endfor %}{% endif %} {% endfor %}"
)
_VOCABULARY = 32
_DECODER: dict[str, Any] = {"vocab_size": _VOCABULARY, "hidden_size": TEXT, "head_dim": 8}
_DECODER |= {"intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
_DECODER |= {"initializer_range": 0.3}
_VISION: dict[str, Any] = {"hidden_size": 8, "intermediate_size": 8}
_diffusers: Any = diffusers
_transformers: Any = transformers


def tokenizer(**settings: Any) -> Any:
    """It knows `WORDS`, and ends each text with a token."""
    vocabulary = {word: n for n, word in enumerate(["<pad>", "<unk>", "<end>", *WORDS.split()])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Split(
        tokenizers.Regex(r"\w+|\S"), "removed", True
    )
    core.post_processor = tokenizers.processors.TemplateProcessing(
        "$A <end>", special_tokens=[("<end>", 2)]
    )
    return _transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", chat_template=_CHAT, **settings
    )


def clip(width: int) -> Any:
    sizes = {"hidden_size": width, "intermediate_size": 8, "num_attention_heads": 2}
    tokens = {"vocab_size": _VOCABULARY, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 2}
    return _transformers.CLIPTextModel(
        _transformers.CLIPTextConfig(**sizes, **tokens, num_hidden_layers=1)
    )


def kl_vae(kind: str = "AutoencoderKL", widths: tuple[int, ...] = (8, 8), **settings: Any) -> Any:
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * len(widths), "layers_per_block": 1}
    blocks |= {"up_block_types": ["UpDecoderBlock2D"] * len(widths), "norm_num_groups": 4}
    return getattr(diffusers, kind)(
        block_out_channels=widths, mid_block_add_attention=False, **blocks, **settings
    )


def qwen_vae(channels: int) -> Any:
    statistics = {"latents_mean": [0.1 * n - 0.2 for n in range(channels)]}
    statistics["latents_std"] = [0.5 + 0.3 * n for n in range(channels)]
    sizes = {"base_dim": 4, "dim_mult": [1, 1], "num_res_blocks": 1, "temperal_downsample": [False]}
    return _diffusers.AutoencoderKLQwenImage(z_dim=channels, **sizes, **statistics)


def flux2_vae() -> Any:
    vae = kl_vae("AutoencoderKLFlux2", latent_channels=4)
    vae.bn.running_mean.normal_(0, 0.3), vae.bn.running_var.uniform_(0.5, 2)
    return vae


def _transformer(family: str, **changes: Any) -> Any:
    small: Any = FAMILIES[family].build()
    return type(small).from_config(small.config, **changes) if changes else small


def _scheduler(**settings: Any) -> Any:
    return _diffusers.FlowMatchEulerDiscreteScheduler(
        **(settings or {"use_dynamic_shifting": True})
    )


def _qwen3(layers: int, kind: str = "Qwen3Model") -> Any:
    return getattr(transformers, kind)(
        _transformers.Qwen3Config(**_DECODER, num_hidden_layers=layers)
    )


def flux(**changes: Any) -> Any:
    transformer = _transformer("flux", **{"in_channels": 16, "guidance_embeds": True} | changes)
    config = transformer.config
    sizes = {"d_model": config.joint_attention_dim, "d_kv": 8, "d_ff": 16, "num_heads": 2}
    t5 = _transformers.T5Config(vocab_size=_VOCABULARY, num_layers=1, **sizes)
    return _diffusers.FluxPipeline(
        _scheduler(),
        kl_vae(latent_channels=config.in_channels // 4, scaling_factor=0.7, shift_factor=0.2),
        clip(config.pooled_projection_dim),
        tokenizer(model_max_length=16),
        _transformers.T5EncoderModel(t5),
        tokenizer(),
        transformer,
    )


def flux2() -> Any:
    text = _DECODER | {"model_type": "mistral", "num_hidden_layers": 30}
    vision = _VISION | {"model_type": "pixtral", "num_hidden_layers": 1, "num_attention_heads": 1}
    config = _transformers.Mistral3Config(text_config=text, vision_config=vision)
    processor = _transformers.PixtralProcessor(
        _transformers.PixtralImageProcessor(), tokenizer(), chat_template=_CHAT
    )
    sizes = {"in_channels": 16, "joint_attention_dim": 3 * TEXT, "guidance_embeds": True}
    encoder = _transformers.Mistral3ForConditionalGeneration(config)
    return _diffusers.Flux2Pipeline(
        _scheduler(), flux2_vae(), encoder, processor, _transformer("flux2", **sizes)
    )


def flux2_klein() -> Any:
    transformer = _transformer("flux2", in_channels=16, joint_attention_dim=3 * TEXT)
    return _diffusers.Flux2KleinPipeline(
        _scheduler(), flux2_vae(), _qwen3(27, "Qwen3ForCausalLM"), tokenizer(), transformer
    )


def qwen_image() -> Any:
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
    text = _DECODER | {"num_hidden_layers": 1, "rope_parameters": rope}
    vision = _VISION | {"depth": 1, "num_heads": 1, "out_hidden_size": TEXT}
    config = _transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
    encoder = _transformers.Qwen2_5_VLForConditionalGeneration(config)
    transformer = _transformer("qwen_image", in_channels=16, out_channels=4)
    return _diffusers.QwenImagePipeline(
        _scheduler(), qwen_vae(4), encoder, tokenizer(), transformer
    )


def z_image() -> Any:
    vae = kl_vae(latent_channels=4, scaling_factor=0.7, shift_factor=0.2)
    return _diffusers.ZImagePipeline(
        _scheduler(shift=3.0), vae, _qwen3(2), tokenizer(), _transformer("z_image")
    )


def anima() -> Any:
    widths = dict.fromkeys(["source_dim", "target_dim", "model_dim"], TEXT)
    conditioner = _diffusers.AnimaTextConditioner(
        **widths,
        num_layers=1,
        num_attention_heads=2,
        target_vocab_size=_VOCABULARY,
        min_sequence_length=8,
    )
    pipeline = _diffusers.AnimaModularPipeline()
    pipeline.update_components(
        text_encoder=_qwen3(1),
        tokenizer=tokenizer(),
        t5_tokenizer=tokenizer(),
        text_conditioner=conditioner,
        transformer=_transformer("cosmos", concat_padding_mask=True, max_size=(1, 64, 64)),
        scheduler=_scheduler(shift=3.0),
        vae=qwen_vae(4),
    )
    return pipeline


PIPELINES: dict[str, Callable[[], Any]] = {
    build.__name__: build for build in (anima, flux, flux2, flux2_klein, qwen_image, z_image)
}


@torch.no_grad()
def overflowing_anima() -> Any:
    """Each branch's output and its gate fit fp16, and their product does not.

    All that is added to the stream grows, so behind the norms the model learns as before.
    """
    transformer = (pipeline := anima()).transformer
    transformer.patch_embed.proj.weight *= 10_000
    transformer.time_embed.t_embedder.linear_2.weight[2 * WIDTH :] *= 500
    for block in transformer.transformer_blocks:
        for norm in (block.norm1, block.norm2, block.norm3):
            norm.linear_2.weight[2 * WIDTH :] *= 500
        for layer in (block.attn1.to_out[0], block.attn2.to_out[0], block.ff.net[2]):
            layer.weight *= 500
    return pipeline


@torch.no_grad()
def save(pipeline: Any, folder: Path) -> None:
    """With weights in the transformer that bf16 holds exactly, as those of the real ones are."""
    for parameter in pipeline.transformer.parameters():
        parameter.copy_(parameter.bfloat16())
    pipeline.save_pretrained(str(folder))


def load(folder: Path) -> Any:
    """As a user would, in fp32."""
    if (folder / "model_index.json").exists():
        pipeline = _diffusers.DiffusionPipeline.from_pretrained(folder)
    else:
        pipeline = _diffusers.ModularPipeline.from_pretrained(str(folder))
        pipeline.load_components()
    pipeline.set_progress_bar_config(disable=True)
    return pipeline
