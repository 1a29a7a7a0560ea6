"""The recipe's config."""

from typing import Literal

from pydantic import PositiveFloat, SerializeAsAny

from steadytrain import Config
from steadytrain.data import SpeechDataConfig, TextConfig
from steadytrain_recipes.asr_ctc.augment import AugmentConfig
from steadytrain_recipes.asr_ctc.conformer import ConformerConfig
from steadytrain_recipes.asr_ctc.decoding import DecodingConfig
from steadytrain_recipes.asr_ctc.encoders import EncoderConfig
from steadytrain_recipes.asr_ctc.features import FeatureConfig
from steadytrain_recipes.asr_ctc.tokenizers import TokenizerConfig


class AsrDataConfig(SpeechDataConfig):
    batch_seconds: PositiveFloat = 24.0
    """Audio in a batch, padding included, before speed perturbation."""
    hold_out: Literal["utterances", "speakers"] = "utterances"
    """What `valid_share` is a share of."""


class AsrConfig(Config):
    fixed_by_weights = (*Config.fixed_by_weights, "features", "text", "tokenizer")

    data: AsrDataConfig = AsrDataConfig()
    model: SerializeAsAny[EncoderConfig] = ConformerConfig()
    features: FeatureConfig = FeatureConfig()
    text: TextConfig = TextConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    augment: AugmentConfig = AugmentConfig()
    decoding: DecodingConfig = DecodingConfig()
