"""Draw images with the stock pipeline, from cached embeddings."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from steadytrain import InputError
from steadytrain.pretrained import quiet
from steadytrain_recipes.text_to_image.config import TextToImageConfig
from steadytrain_recipes.text_to_image.encoding import Encoders
from steadytrain_recipes.text_to_image.family import Embeddings
from steadytrain_recipes.text_to_image.pipeline import PipelineFiles


def image_size(config: TextToImageConfig, multiple: int) -> dict[str, int]:
    size = {"width": config.sampling.width, "height": config.sampling.height}
    for name, side in size.items():
        if side and side % multiple:
            raise InputError(f"sampling.{name}={side} should be a multiple of {multiple}.")
    default = config.data.resolution // multiple * multiple
    return {name: side or default for name, side in size.items()}


def draw(
    files: PipelineFiles,
    encoders: Encoders,
    transformer: nn.Module,
    prompts: Sequence[str],
    config: TextToImageConfig,
) -> Iterator[tuple[str, Tensor]]:
    """Pixels from -1 to 1. An image's noise depends on the seed and its number alone."""
    device, sampling = next(transformer.parameters()).device, config.sampling
    size = image_size(config, encoders.token_side)

    def embeddings(prompt: str) -> Embeddings:
        return {name: t.to(device, torch.float32) for name, t in encoders.text(prompt).items()}

    for prompt in prompts:
        for number in range(sampling.per_prompt):
            with encoders.vae.for_pipeline(device) as vae, quiet():
                parts = {"transformer": transformer, "scheduler": files.load("scheduler")}
                pipeline = files.assemble(parts | {"vae": vae}, for_sampling=True)
                arguments = files.family.sampling_arguments(
                    pipeline, embeddings(prompt), embeddings(""), sampling.guidance
                )
                arguments |= {"num_inference_steps": sampling.steps, "output_type": "pt", **size}
                output = pipeline(
                    generator=torch.Generator().manual_seed(config.seed + number),
                    **{name: value for name, value in arguments.items() if value is not None},
                )
            yield prompt, output.images[0].float().cpu() * 2 - 1
