"""The recipe's config."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from steadytrain import Section
from steadytrain.data import SpeechDataConfig
from steadytrain.fields import FolderOrHubName, Names, Option, Share
from steadytrain.pretrained import LoraConfig
from steadytrain_recipes.asr import AsrRecipeConfig, AugmentConfig

_FULL_LR, _LORA_LR = 3e-5, 1e-3


class WhisperModelConfig(LoraConfig):
    pretrained: FolderOrHubName = "openai/whisper-tiny"
    """The hub name or folder of a checkpoint that has safetensors weights and a tokenizer."""
    language: Annotated[str | None, Option("transcribe", metavar="CODE")] = None
    """The language of audio that states none, such as `pl` or `polish`. `auto` detects each
    utterance's. Null: that of the training data, or the checkpoint's stored one."""
    task: Annotated[
        Literal["transcribe", "translate"] | None, Option("transcribe", metavar="NAME")
    ] = None
    """Use `translate` if the transcripts are English translations. Null: the checkpoint's stored
    task, or else `transcribe`."""
    dropout: Share | None = None
    """One dropout rate that replaces all of the checkpoint's. Null: keep them."""
    lora_rank: NonNegativeInt | None = None
    """Train only low-rank adapters of this rank. The default `optim.lr` is then 1e-3."""
    lora_modules: Names = ["q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2"]  # noqa: RUF012
    """Names or globs of the linear layers that get adapters."""


class WhisperDataConfig(SpeechDataConfig):
    batch_size: PositiveInt = 4
    """Utterances in a batch. Each is padded to 30 seconds."""
    batch_seconds: PositiveFloat | None = None  # type: ignore[assignment]
    """A second limit on a batch: its seconds of audio, before that padding."""


class WhisperAugmentConfig(AugmentConfig):
    join_probability: float = Field(0.5, ge=0, le=1)
    """The probability that an utterance is joined with its neighbours into a long window, mostly
    with their times. Without such windows, a model forgets how to transcribe long audio."""


class WhisperDecodingConfig(Section):
    prompt: Annotated[str | None, Option("transcribe", metavar="TEXT", is_text=True)] = None
    """Up to 223 tokens of text that come before each window, such as names to spell."""
    beam: Annotated[int | None, Option("transcribe", metavar="N", limits_memory=True)] = Field(
        None, ge=1, le=100
    )
    """The beam's size. Null: greedy for an utterance, and 3 for long audio."""
    max_tokens: Annotated[PositiveInt | None, Option("transcribe", metavar="N")] = None
    """The most tokens to generate for one window. Null: as many as the model can."""
    window_seconds: Annotated[float | None, Option("transcribe", name="window", metavar="S")] = (
        Field(None, ge=2, le=30)
    )
    """The most seconds of a long file to transcribe at once. Null: 30 or, for a run that trained
    without times, about its longest utterance."""
    timestamps: bool | None = None
    """Whether long audio is decoded with times. Null: unless the run trained without them."""


class WhisperConfig(AsrRecipeConfig):
    free_at_inference = ("model.language", "model.task", "model.pretrained")
    changes_scores = ("scoring", "decoding.beam", "decoding.max_tokens", "decoding.prompt")
    memory_remedies: ClassVar[Mapping[str, str]] = {
        "step": "Every utterance is padded to 30 seconds, so a shorter one would not help. Set "
        "model.lora_rank=16 or trainer.activation_checkpointing=true, or use half precision."
    }

    data: WhisperDataConfig = WhisperDataConfig()
    model: WhisperModelConfig = WhisperModelConfig()
    augment: WhisperAugmentConfig = WhisperAugmentConfig()
    decoding: WhisperDecodingConfig = WhisperDecodingConfig()

    def fixed_on_resume(self) -> tuple[str, ...]:
        """A fingerprint binds a LoRA to its base, so that the base's folder may move."""
        if not self.model.lora_rank:
            return self.fixed_by_weights
        of_model = (f"model.{key}" for key in self.to_values()["model"] if key != "pretrained")
        return (*(key for key in self.fixed_by_weights if key != "model"), *of_model)

    @model_validator(mode="before")
    @classmethod
    def _default_lr(cls, values: Any) -> Any:
        """Adapters hardly move at the rate that suits the model's own weights."""
        if not isinstance(values, dict):
            return values
        model, optim = values.get("model", {}), values.get("optim", {})
        if not (isinstance(model, dict) and isinstance(optim, dict)) or optim.get("lr") is not None:
            return values
        return values | {"optim": optim | {"lr": _LORA_LR if model.get("lora_rank") else _FULL_LR}}
