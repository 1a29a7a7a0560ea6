"""The recipe's config."""

from pydantic import SerializeAsAny

from steadytrain import Config
from steadytrain.data import SpeechDataConfig, TextConfig
from steadytrain_recipes.asr_ctc.augment import AugmentConfig
from steadytrain_recipes.asr_ctc.conformer import ConformerConfig
from steadytrain_recipes.asr_ctc.decoding import DecodingConfig
from steadytrain_recipes.asr_ctc.encoders import EncoderConfig
from steadytrain_recipes.asr_ctc.features import FeatureConfig
from steadytrain_recipes.asr_ctc.tokenizers import TokenizerConfig


class AsrConfig(Config):
    fixed_by_weights = (*Config.fixed_by_weights, "features", "text", "tokenizer")
    changes_scores = ("decoding.beam", "decoding.lm", "decoding.lm_weight", "decoding.word_bonus")

    data: SpeechDataConfig = SpeechDataConfig()
    model: SerializeAsAny[EncoderConfig] = ConformerConfig()
    features: FeatureConfig = FeatureConfig()
    text: TextConfig = TextConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    augment: AugmentConfig = AugmentConfig()
    decoding: DecodingConfig = DecodingConfig()
