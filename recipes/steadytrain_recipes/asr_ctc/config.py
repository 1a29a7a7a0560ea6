"""The recipe's config."""

from pydantic import SerializeAsAny

from steadytrain_recipes.asr import AsrRecipeConfig, FeatureConfig, LateMasksConfig, TokenizerConfig
from steadytrain_recipes.asr_ctc.decoding import DecodingConfig
from steadytrain_recipes.asr_ctc.encoders import EncoderConfig
from steadytrain_recipes.asr_ctc.model import ConformerConfig


class AsrConfig(AsrRecipeConfig):
    fixed_by_weights = (*AsrRecipeConfig.fixed_by_weights, "features", "tokenizer")
    chosen_by_recipe = ("optim.lr", "optim.lr_factors.output", "text.punctuation")
    changes_scores = (
        *AsrRecipeConfig.changes_scores,
        *("decoding.beam", "decoding.lm", "decoding.lm_weight", "decoding.word_bonus"),
    )

    model: SerializeAsAny[EncoderConfig] = ConformerConfig()
    augment: LateMasksConfig = LateMasksConfig()
    features: FeatureConfig = FeatureConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    decoding: DecodingConfig = DecodingConfig()
