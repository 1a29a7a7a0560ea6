"""What the speech recognition recipes share, and what a new one can build on."""

from steadytrain_recipes.asr.augment import AugmentConfig, spec_augment
from steadytrain_recipes.asr.dataset import AsrDataset, example_speech
from steadytrain_recipes.asr.features import FeatureConfig, LogMel
from steadytrain_recipes.asr.recipe import AsrRecipe, AsrRecipeConfig
from steadytrain_recipes.asr.scoring import ScoringConfig

__all__ = [
    "AsrDataset",
    "AsrRecipe",
    "AsrRecipeConfig",
    "AugmentConfig",
    "FeatureConfig",
    "LogMel",
    "ScoringConfig",
    "example_speech",
    "spec_augment",
]
