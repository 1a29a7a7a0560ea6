"""The recipe's config."""

from pydantic import NonNegativeFloat, NonNegativeInt, SerializeAsAny

from steadytrain_recipes.asr import AsrRecipeConfig, AugmentConfig, FeatureConfig, TokenizerConfig
from steadytrain_recipes.asr_ctc.decoding import DecodingConfig
from steadytrain_recipes.asr_ctc.encoders import EncoderConfig
from steadytrain_recipes.asr_ctc.model import ConformerConfig


class CtcAugmentConfig(AugmentConfig):
    masks_after_steps: NonNegativeInt = 0
    """SpecAugment starts after this many steps. Masks keep a new model from finding a first
    alignment."""
    masks_after_epochs: NonNegativeFloat = 0
    """SpecAugment also waits for about this many epochs. Until the data repeats, masks only slow
    learning."""


class AsrConfig(AsrRecipeConfig):
    fixed_by_weights = (*AsrRecipeConfig.fixed_by_weights, "features", "tokenizer")
    chosen_by_recipe = ("optim.lr", "optim.lr_factors.output", "text.punctuation")
    changes_scores = (
        *AsrRecipeConfig.changes_scores,
        *("decoding.beam", "decoding.lm", "decoding.lm_weight", "decoding.word_bonus"),
    )

    model: SerializeAsAny[EncoderConfig] = ConformerConfig()
    augment: CtcAugmentConfig = CtcAugmentConfig()
    features: FeatureConfig = FeatureConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    decoding: DecodingConfig = DecodingConfig()
