"""Anima: a Cosmos video transformer on one frame, in a modular pipeline."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from steadytrain_recipes.text_to_image.family import Conditioning, Embeddings, Family

_ATTENTION = {"to_q": "q_proj", "to_k": "k_proj", "to_v": "v_proj", "to_out.0": "output_proj"}
_NATIVE_NAMES = {
    **{f"attn1.{ours}": f"self_attn.{native}" for ours, native in _ATTENTION.items()},
    **{f"attn2.{ours}": f"cross_attn.{native}" for ours, native in _ATTENTION.items()},
    "ff.net.0.proj": "mlp.layer1",
    "ff.net.2": "mlp.layer2",
    **{
        f"norm{number}.linear_{layer}": f"adaln_modulation_{branch}.{layer}"
        for number, branch in enumerate(("self_attn", "cross_attn", "mlp"), 1)
        for layer in (1, 2)
    },
}


class Anima(Family):
    lora_modules = (*_ATTENTION, "net.0.proj", "net.2")
    shift: ClassVar[Mapping[str, Any] | None] = {"shift": 1.0}  # as in sd-scripts

    def encode_prompt(self, pipeline: Any, prompt: str, max_tokens: int) -> Embeddings:
        """The text conditioner is frozen like the encoder, so its output is what is cached."""
        step, conditioner = pipeline.blocks.sub_blocks["text_encoder"], pipeline.text_conditioner
        encoded = step.encode_prompt(
            pipeline, prompt, prepare_unconditional_embeds=False, max_sequence_length=max_tokens
        )
        text = conditioner(
            source_hidden_states=encoded["qwen_prompt_embeds"].to(conditioner.dtype),
            source_attention_mask=encoded["qwen_attention_mask"],
            target_input_ids=encoded["t5_input_ids"],
            target_attention_mask=encoded["t5_attention_mask"],
        )
        return {"text": text[0]}  # with the conditioner's padding, which the model attends to

    def velocity(self, transformer: Any, latents: Tensor, given: Conditioning) -> Tensor:
        return transformer(
            hidden_states=latents.unsqueeze(2),
            timestep=given.sigmas,
            encoder_hidden_states=given.embeddings["text"],
            attention_mask=given.text_mask(),
            padding_mask=latents.new_zeros(1, 1, *latents.shape[2:]),
            return_dict=False,
        )[0].squeeze(2)

    def sampling_arguments(
        self, pipeline: Any, prompt: Embeddings, empty: Embeddings, guidance: float | None
    ) -> dict[str, Any]:
        if guidance is not None:
            pipeline.update_components(guider=pipeline.guider.new(guidance_scale=guidance))
        return {
            "prompt_embeds": prompt["text"][None],
            "negative_prompt_embeds": empty["text"][None],
        }

    def sampling_blocks(self, blocks: Any) -> Any:
        from diffusers.modular_pipelines import SequentialPipelineBlocks

        steps = blocks.get_workflow("text2image").sub_blocks.items()
        after_text = {name: step for name, step in steps if "text_" not in name}
        return SequentialPipelineBlocks.from_blocks_dict(after_text)

    def count_tokens(self, pipeline: Any, prompt: str) -> int:
        return max(len(t(prompt).input_ids) for t in (pipeline.tokenizer, pipeline.t5_tokenizer))

    def comfyui_name(self, layer: str) -> str | None:
        match = re.fullmatch(r"transformer_blocks\.(\d+)\.(.*)", layer)
        native = match and _NATIVE_NAMES.get(match[2])
        return f"diffusion_model.blocks.{match[1]}.{native}" if match and native else None
