"""FLUX.2 dev and klein. Their autoencoder gives 2 x 2 patches, so a position is a token."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from steadytrain_recipes.text_to_image.families.flux import JOINT_ATTENTION, Flux, position_ids
from steadytrain_recipes.text_to_image.family import (
    Conditioning,
    Embeddings,
    count_chat_tokens,
    pack,
    unpack,
)


class Flux2(Flux):
    lora_modules = (*JOINT_ATTENTION, "linear_in", "linear_out", "to_qkv_mlp_proj", "attn.to_out")
    patch_size = 1
    timestep_dtype_from = None
    # As in musubi-tuner and ai-toolkit. The pipeline's own also depends on its number of steps.
    shift: ClassVar[Mapping[str, Any] | None] = {
        "use_dynamic_shifting": True,
        **{"base_image_seq_len": 256, "base_shift": 0.5},
        **{"max_image_seq_len": 4096, "max_shift": 1.15},
    }

    def encode_prompt(self, pipeline: Any, prompt: str, max_tokens: int) -> Embeddings:
        return {"text": pipeline.encode_prompt(prompt, max_sequence_length=max_tokens)[0][0]}

    def velocity(self, transformer: Any, latents: Tensor, given: Conditioning) -> Tensor:
        text = given.embeddings["text"]
        tokens = transformer(
            hidden_states=pack(latents, 1),
            timestep=given.sigmas,
            guidance=given.guidance if transformer.config.guidance_embeds else None,
            encoder_hidden_states=text,
            txt_ids=position_ids(latents, 1, 1, 1, text.shape[1]),
            img_ids=position_ids(latents, 1, *latents.shape[2:], 1),
            return_dict=False,
        )[0]
        return unpack(tokens, latents, 1)

    def sampling_arguments(
        self, pipeline: Any, prompt: Embeddings, empty: Embeddings, guidance: float | None
    ) -> dict[str, Any]:
        return {"prompt_embeds": prompt["text"][None], "guidance_scale": guidance}

    def count_tokens(self, pipeline: Any, prompt: str) -> int:
        from diffusers.pipelines.flux2.pipeline_flux2 import format_input

        chat = format_input([prompt], pipeline.system_message)
        tokens = pipeline.tokenizer.apply_chat_template(chat, tokenize=True, return_dict=True)
        return len(tokens["input_ids"][0])


class Flux2Klein(Flux2):
    def sampling_arguments(
        self, pipeline: Any, prompt: Embeddings, empty: Embeddings, guidance: float | None
    ) -> dict[str, Any]:
        arguments = super().sampling_arguments(pipeline, prompt, empty, guidance)
        return arguments | {"negative_prompt_embeds": empty["text"][None]}

    def count_tokens(self, pipeline: Any, prompt: str) -> int:
        return count_chat_tokens(pipeline.tokenizer, prompt, enable_thinking=False)
