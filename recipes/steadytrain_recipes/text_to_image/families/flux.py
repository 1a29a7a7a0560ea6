"""FLUX.1: packed latents with position ids, T5's tokens and CLIP's pooled text."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from steadytrain_recipes.text_to_image.family import Conditioning, Embeddings, Family, pack, unpack

JOINT_ATTENTION = (
    *("to_q", "to_k", "to_v", "to_out.0"),
    *("add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"),
)


class Flux(Family):
    lora_modules = (*JOINT_ATTENTION, "net.0.proj", "net.2", "proj_mlp", "*blocks.*.proj_out")
    timestep_dtype_from: ClassVar[str | None] = "x_embedder"

    def encode_prompt(self, pipeline: Any, prompt: str, max_tokens: int) -> Embeddings:
        text, pooled, _ = pipeline.encode_prompt(prompt, max_sequence_length=max_tokens)
        return {"text": text[0], "pooled": pooled[0]}

    def velocity(self, transformer: Any, latents: Tensor, given: Conditioning) -> Tensor:
        text, (height, width) = given.embeddings["text"], latents.shape[2:]
        tokens = transformer(
            hidden_states=pack(latents),
            timestep=given.sigmas,
            guidance=given.guidance if transformer.config.guidance_embeds else None,
            pooled_projections=given.embeddings["pooled"],
            encoder_hidden_states=text,
            txt_ids=latents.new_zeros(text.shape[1], 3),
            img_ids=position_ids(latents, 1, height // 2, width // 2),
            return_dict=False,
        )[0]
        return unpack(tokens, latents)

    def sampling_arguments(
        self, pipeline: Any, prompt: Embeddings, empty: Embeddings, guidance: float | None
    ) -> dict[str, Any]:
        is_distilled = pipeline.transformer.config.guidance_embeds
        arguments = {"guidance_scale" if is_distilled else "true_cfg_scale": guidance}
        return arguments | {
            "prompt_embeds": prompt["text"][None],
            "pooled_prompt_embeds": prompt["pooled"][None],
            "negative_prompt_embeds": empty["text"][None],
            "negative_pooled_prompt_embeds": empty["pooled"][None],
        }

    def count_tokens(self, pipeline: Any, prompt: str) -> int:
        return len(pipeline.tokenizer_2(prompt).input_ids)

    def comfyui_name(self, layer: str) -> str | None:
        # Under diffusers' names, its loader patches the right rows of its fused layers.
        return f"transformer.{layer}" if "transformer_blocks." in layer else None


def position_ids(like: Tensor, *sizes: int) -> Tensor:
    """A row of coordinates for each place in a grid."""
    return torch.cartesian_prod(*(torch.arange(size, device=like.device) for size in sizes)).float()
