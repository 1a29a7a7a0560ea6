"""The recipe's config."""

from typing import Self

from pydantic import NonNegativeFloat, SerializeAsAny, model_validator

from steadytrain_recipes.asr import (
    AsrRecipeConfig,
    ConformerSettings,
    FeatureConfig,
    LateMasksConfig,
    TokenizerConfig,
)
from steadytrain_recipes.asr_ctc.decoding import DecodingConfig
from steadytrain_recipes.asr_ctc.encoders import EncoderConfig
from steadytrain_recipes.asr_ctc.model import ConformerConfig


class AsrConfig(AsrRecipeConfig):
    fixed_by_weights = (*AsrRecipeConfig.fixed_by_weights, "features", "tokenizer")
    chosen_by_recipe = (
        *(f"model.{name}" for name in ConformerSettings.model_fields),
        *("features.mels", "tokenizer.kind", "tokenizer.vocab_size", "text.punctuation"),
        *("optim.lr", "optim.lr_factors.output", "trainer.validate_every"),
        *("data.batch_seconds", "data.cache_mb"),
        *("augment.frequency_masks", "augment.time_masks_per_second"),
        *("augment.frequency_warp", "augment.distortion"),
    )
    changes_scores = (
        *AsrRecipeConfig.changes_scores,
        *("decoding.beam", "decoding.lm", "decoding.lm_weight", "decoding.word_bonus"),
    )

    model: SerializeAsAny[EncoderConfig] = ConformerConfig()
    augment: LateMasksConfig = LateMasksConfig()
    features: FeatureConfig = FeatureConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    decoding: DecodingConfig = DecodingConfig()
    consistency: NonNegativeFloat = 0.0
    """The weight of CR-CTC's loss, such as 0.2. Each utterance is then trained on twice in a step,
    with other masks. It pays only in long runs."""

    @model_validator(mode="after")
    def _only_a_conformer_is_warped(self) -> Self:
        for key in ("frequency_warp", "distortion"):
            if getattr(self.augment, key) and not isinstance(self.model, ConformerConfig):
                raise ValueError(f"only the Conformer takes augment.{key}, so set it to 0")
        return self
