"""The recipe's config."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
)

from steadytrain import Config, Section
from steadytrain.data import CaptionDataConfig
from steadytrain.fields import FolderOrHubName, Names, Option, Share
from steadytrain.pretrained import LoraConfig
from steadytrain_recipes.text_to_image.family import Family

Side = Annotated[int, Field(ge=1, le=8192)]


class PipelineConfig(LoraConfig):
    pretrained: Annotated[
        FolderOrHubName | None,
        Option("sample", metavar="DIR", help="The pipeline's new folder, if it has moved."),
    ] = None
    """The hub name or folder of a diffusers pipeline."""
    family: SerializeAsAny[Family] | None = None
    """Null: the one that the pipeline names. For your own, set `model.family._target_`."""
    lora_rank: NonNegativeInt | None = 16
    """The rank of the LoRA adapters. Null or 0 trains all of the transformer's weights."""
    lora_modules: Names = []  # noqa: RUF012 (pydantic copies defaults)
    """The ends of the names of the linear layers to adapt, or globs. Empty: those of attention and
    the MLPs."""
    base_dtype: Literal["auto", "bf16", "fp16", "fp8"] = "auto"
    """The dtype of the frozen base, which is never loaded in fp32. `auto` is fp16 if the run starts
    in fp16, and otherwise bf16. `fp8` rounds the blocks' linear weights to e4m3, without
    scaling."""


class TextEncoderConfig(Section):
    max_tokens: int = Field(512, ge=1, le=512)
    """Longer captions are cut. Flux and Flux2 pad to it, so sample with the same length."""
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The text encoders' dtype. `auto` is the dtype that they were saved in."""
    on_cpu: bool = False
    """Run the text encoders on the CPU, if they do not fit the GPU."""


class CaptionedDataConfig(CaptionDataConfig):
    resolution: Side = 1024
    """Each bucket has at most the area of a square of this side."""
    max_aspect_ratio: float = Field(2.0, ge=1, le=4)
    """The aspect ratio of the most elongated bucket. 1 crops every image to a square."""
    batch_size: PositiveInt = 1
    """The most images in a batch, over all processes. They share a bucket."""
    caption_dropout: Share = 0.05
    """The share of training images shown with an empty caption, which guidance needs."""
    flip: bool = False
    """Mirror half of the training images."""
    valid_share: Share = 0.0
    """The share to hold out without `data.valid`. At 0, validation uses training images."""


class FlowConfig(Section):
    timesteps: Literal["uniform", "logit_normal"] = "logit_normal"
    """How noise levels are drawn, before the shift."""
    shift: PositiveFloat | None = None
    """Turns a noise level t into `shift * t / (1 + (shift - 1) * t)`, so over 1 means more noise.
    Null: the shift that the family is usually trained with."""
    embedded_guidance: NonNegativeFloat = 1.0
    """What a guidance-distilled model, such as FLUX.1-dev, is told in training."""


class PromptConfig(Section):
    prompts: Names = []  # noqa: RUF012
    """Drawn at each validation, for the report. Empty: two of the training captions."""
    previews: bool = True
    """Whether each validation draws the `prompts`."""
    steps: Annotated[int | None, Option("sample", metavar="N")] = Field(None, ge=1, le=1000)
    """The number of sampler steps. Null: the pipeline's default."""
    guidance: Annotated[float | None, Option("sample", metavar="G")] = Field(None, ge=1)
    """Classifier-free or embedded guidance. 1 is unguided. Null: the pipeline's default."""
    width: Annotated[Side | None, Option("sample", metavar="N", limits_memory=True)] = None
    """In pixels. Null: `data.resolution`."""
    height: Annotated[Side | None, Option("sample", metavar="N")] = None
    """In pixels. Null: `data.resolution`."""
    per_prompt: Annotated[int, Option("sample", metavar="N")] = Field(1, ge=1, le=10_000)
    """Images for each prompt."""


class TextToImageConfig(Config):
    # Fingerprints bind a run to `model.pretrained`, so that its folder may move.
    fixed_by_weights = (
        "recipe.name",
        *("model.family", "model.lora_rank", "model.lora_alpha", "model.lora_modules"),
    )
    changes_scores = ("diffusion", "text_encoder.max_tokens", "model.base_dtype", "data.resolution")
    memory_remedies: ClassVar[Mapping[str, str]] = {
        "step": "Lower data.resolution, or set model.base_dtype=fp8 with "
        "trainer.activation_checkpointing=true. If the text encoders do not fit, set "
        "text_encoder.on_cpu=true.",
        "preview": "Lower sampling.width and sampling.height, or set sampling.previews=false.",
    }

    model: PipelineConfig = PipelineConfig()
    text_encoder: TextEncoderConfig = TextEncoderConfig()
    data: CaptionedDataConfig = CaptionedDataConfig()
    diffusion: FlowConfig = FlowConfig()
    sampling: PromptConfig = PromptConfig()
