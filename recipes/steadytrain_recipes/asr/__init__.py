"""What the speech recognition recipes share, and what a new one can build on."""

from steadytrain_recipes.asr.augment import AugmentConfig, LateMasksConfig, spec_augment
from steadytrain_recipes.asr.conformer import Conformer, ConformerSettings
from steadytrain_recipes.asr.dataset import AsrDataset, decoded_mb, example_speech
from steadytrain_recipes.asr.features import FeatureConfig, LogMel
from steadytrain_recipes.asr.recipe import AsrRecipe, AsrRecipeConfig, similar_letters
from steadytrain_recipes.asr.scoring import ScoringConfig
from steadytrain_recipes.asr.tokenizer_config import TokenizerConfig, extend_tokens
from steadytrain_recipes.asr.tokenizer_files import read_tokenizer
from steadytrain_recipes.asr.tokenizers import (
    BLANK,
    SPACES,
    Subwords,
    Tokenizer,
    load_tokenizer,
    subword_labels,
)

__all__ = [
    "BLANK",
    "SPACES",
    "AsrDataset",
    "AsrRecipe",
    "AsrRecipeConfig",
    "AugmentConfig",
    "Conformer",
    "ConformerSettings",
    "FeatureConfig",
    "LateMasksConfig",
    "LogMel",
    "ScoringConfig",
    "Subwords",
    "Tokenizer",
    "TokenizerConfig",
    "decoded_mb",
    "example_speech",
    "extend_tokens",
    "load_tokenizer",
    "read_tokenizer",
    "similar_letters",
    "spec_augment",
    "subword_labels",
]
