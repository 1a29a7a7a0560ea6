"""Z-Image: lists of images and captions, and time that runs from noise to data."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from steadytrain_recipes.text_to_image.family import (
    Conditioning,
    Embeddings,
    Family,
    count_chat_tokens,
)

_STACKS = ("layers.", "noise_refiner.", "context_refiner.")


class ZImage(Family):
    lora_modules = ("to_q", "to_k", "to_v", "to_out.0", "w1", "w2", "w3")
    shift: ClassVar[Mapping[str, Any] | None] = {"shift": 2.0}  # as in musubi-tuner

    def encode_prompt(self, pipeline: Any, prompt: str, max_tokens: int) -> Embeddings:
        (text,), _ = pipeline.encode_prompt(
            prompt, do_classifier_free_guidance=False, max_sequence_length=max_tokens
        )
        return {"text": text}

    def velocity(self, transformer: Any, latents: Tensor, given: Conditioning) -> Tensor:
        padded = zip(given.embeddings["text"], given.lengths, strict=True)
        captions = [text[:length] for text, length in padded]
        outputs = transformer(
            list(latents.unsqueeze(2)), 1 - given.sigmas, captions, return_dict=False
        )[0]
        return -torch.stack(outputs).squeeze(2)

    def sampling_arguments(
        self, pipeline: Any, prompt: Embeddings, empty: Embeddings, guidance: float | None
    ) -> dict[str, Any]:
        return {
            "prompt_embeds": [prompt["text"]],
            "negative_prompt_embeds": [empty["text"]],
            "guidance_scale": guidance and guidance - 1,  # this pipeline calls unguided 0
        }

    def count_tokens(self, pipeline: Any, prompt: str) -> int:
        return count_chat_tokens(pipeline.tokenizer, prompt, enable_thinking=True)

    def comfyui_name(self, layer: str) -> str | None:
        return f"diffusion_model.{layer}" if layer.startswith(_STACKS) else None
