"""The recipe's config."""

from pydantic import SerializeAsAny

from steadytrain_recipes.asr import AsrRecipeConfig, FeatureConfig
from steadytrain_recipes.asr_ctc.conformer import ConformerConfig
from steadytrain_recipes.asr_ctc.decoding import DecodingConfig
from steadytrain_recipes.asr_ctc.encoders import EncoderConfig
from steadytrain_recipes.asr_ctc.tokenizer_config import TokenizerConfig


class AsrConfig(AsrRecipeConfig):
    fixed_by_weights = (*AsrRecipeConfig.fixed_by_weights, "features", "tokenizer")
    changes_scores = (
        *AsrRecipeConfig.changes_scores,
        *("decoding.beam", "decoding.lm", "decoding.lm_weight", "decoding.word_bonus"),
    )

    model: SerializeAsAny[EncoderConfig] = ConformerConfig()
    features: FeatureConfig = FeatureConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    decoding: DecodingConfig = DecodingConfig()
