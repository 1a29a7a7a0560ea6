"""Qwen-Image: packed latents, and captions of any length with a mask."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from steadytrain_recipes.text_to_image.families.flux import JOINT_ATTENTION
from steadytrain_recipes.text_to_image.family import Conditioning, Embeddings, Family, pack, unpack


class QwenImage(Family):
    lora_modules = (*JOINT_ATTENTION, "net.0.proj", "net.2")
    shift: ClassVar[Mapping[str, Any] | None] = {"shift": 2.2}  # as in musubi-tuner
    timestep_dtype_from = "img_in"

    def encode_prompt(self, pipeline: Any, prompt: str, max_tokens: int) -> Embeddings:
        return {"text": pipeline.encode_prompt(prompt, max_sequence_length=max_tokens)[0][0]}

    def velocity(self, transformer: Any, latents: Tensor, given: Conditioning) -> Tensor:
        images, _, height, width = latents.shape
        tokens = transformer(
            hidden_states=pack(latents),
            timestep=given.sigmas,
            guidance=given.guidance if transformer.config.guidance_embeds else None,
            encoder_hidden_states=given.embeddings["text"],
            encoder_hidden_states_mask=given.text_mask(),
            img_shapes=[[(1, height // 2, width // 2)]] * images,
            return_dict=False,
        )[0]
        return unpack(tokens, latents)

    def sampling_arguments(
        self, pipeline: Any, prompt: Embeddings, empty: Embeddings, guidance: float | None
    ) -> dict[str, Any]:
        return {
            "prompt_embeds": prompt["text"][None],
            "negative_prompt_embeds": empty["text"][None],
            "true_cfg_scale": guidance,
        }

    def count_tokens(self, pipeline: Any, prompt: str) -> int:
        tokens = pipeline.tokenizer(pipeline.prompt_template_encode.format(prompt)).input_ids
        return len(tokens) - pipeline.prompt_template_encode_start_idx

    def unused_modules(self, transformer: Any) -> list[str]:
        """The last block's text stream goes nowhere."""
        last = f"transformer_blocks.{len(transformer.transformer_blocks) - 1}"
        parts = ("attn.add_q_proj", "attn.norm_added_q", "attn.to_add_out", "txt_mlp")
        return [f"{last}.{part}" for part in parts]

    def comfyui_name(self, layer: str) -> str | None:
        return f"diffusion_model.{layer}" if layer.startswith("transformer_blocks.") else None
