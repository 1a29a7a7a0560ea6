"""The recipe's config."""

from pydantic import SerializeAsAny

from steadytrain import Config
from steadytrain.data import SpeechDataConfig, TextConfig
from steadytrain.diffusion import DiffusionConfig, SamplingConfig
from steadytrain.fields import Share
from steadytrain_recipes.speech_dit.features import MelConfig
from steadytrain_recipes.speech_dit.model import SpeechDiTModelConfig


class SpokenDataConfig(SpeechDataConfig):
    text_dropout: Share = 0.1
    """The share of training utterances shown without their text, which guidance needs."""


class SpeechDitConfig(Config):
    fixed_by_weights = (
        *(*Config.fixed_by_weights, "diffusion", "text"),
        *(f"features.{key}" for key in MelConfig.model_fields if key != "iterations"),
    )

    data: SpokenDataConfig = SpokenDataConfig()
    model: SerializeAsAny[SpeechDiTModelConfig] = SpeechDiTModelConfig()
    features: MelConfig = MelConfig()
    text: TextConfig = TextConfig()
    diffusion: DiffusionConfig = DiffusionConfig()
    sampling: SamplingConfig = SamplingConfig()
