"""What one family of pipelines does differently from the others."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from steadytrain import Component

Embeddings = dict[str, Tensor]
"""Of one prompt. "text" is (tokens, width), and any other has the same shape for every prompt."""


@dataclass(frozen=True)
class Conditioning:
    """All that a transformer is told about a batch, except its latents."""

    sigmas: Tensor
    """Each image's noise level: 1 is pure noise."""
    embeddings: dict[str, Tensor]
    """Those of `Family.encode_prompt`, stacked. "text" is padded with zeros."""
    lengths: list[int]
    """Each caption's tokens, without that padding."""
    guidance: Tensor
    """For each image, what a guidance-distilled model should be told."""

    def text_mask(self) -> Tensor | None:
        """True for each caption's own tokens. None without padding, for the fastest attention."""
        text = self.embeddings["text"]
        if min(self.lengths) == text.shape[1]:
            return None
        mask = torch.arange(text.shape[1]) < torch.tensor(self.lengths)[:, None]
        return mask.to(text.device, non_blocking=True)


class Family(Component):
    """Subclass it for another pipeline, and name the subclass in `model.family._target_`.

    Each `pipeline` is the stock one, with only the components that the method needs.
    """

    lora_modules: ClassVar[Sequence[str]]
    """The default of `model.lora_modules`."""
    patch_size: ClassVar[int] = 2
    """The height and width of the latents must be multiples of it."""
    shift: ClassVar[Mapping[str, Any] | None] = None
    """Of the noise levels in training, in the keys of a scheduler's config. None: the pipeline's
    own, which is made for sampling and may leave the low levels, and so detail, untrained."""
    timestep_dtype_from: ClassVar[str | None] = None
    """A layer whose output's dtype the model gives to the timestep. bf16 would round that by up to
    2 in 1,000, so `stability.fp32_modulation` runs this layer in fp32 too."""

    @abstractmethod
    def encode_prompt(self, pipeline: Any, prompt: str, max_tokens: int) -> Embeddings: ...

    @abstractmethod
    def velocity(self, transformer: Any, latents: Tensor, given: Conditioning) -> Tensor:
        """Its estimate of noise minus data. Both are (images, channels, height, width)."""

    @abstractmethod
    def sampling_arguments(
        self, pipeline: Any, prompt: Embeddings, empty: Embeddings, guidance: float | None
    ) -> dict[str, Any]:
        """For a call of the pipeline that draws one image. No `guidance` means its default."""

    def sampling_blocks(self, blocks: Any) -> Any:
        """Of a modular pipeline's blocks, those that draw an image from `sampling_arguments`."""
        return blocks

    def count_tokens(self, pipeline: Any, prompt: str) -> int:
        """Of those that count towards `max_tokens`."""
        return len(pipeline.tokenizer(prompt).input_ids)

    def unused_modules(self, transformer: Any) -> list[str]:
        """The names of those whose results never reach the output. They are not trained."""
        return []

    def comfyui_name(self, layer: str) -> str | None:
        """What ComfyUI's LoRA loader calls this layer, if it knows it."""
        return None


def pack(latents: Tensor, patch_size: int = 2) -> Tensor:
    """From (images, channels, height, width) to a token for each patch."""
    return pixel_unshuffle(latents, patch_size).flatten(2).transpose(1, 2)


def unpack(tokens: Tensor, like: Tensor, patch_size: int = 2) -> Tensor:
    """The reverse of `pack(like)`."""
    grid = tokens.transpose(1, 2).unflatten(2, (like.shape[2] // patch_size, -1))
    return pixel_shuffle(grid, patch_size)


def count_chat_tokens(tokenizer: Any, prompt: str, enable_thinking: bool) -> int:
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}],
        tokenize=False,
        add_generation_prompt=True,
        enable_thinking=enable_thinking,
    )
    return len(tokenizer(text).input_ids)
