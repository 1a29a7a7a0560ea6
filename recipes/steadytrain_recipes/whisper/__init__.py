"""Fine-tuning Whisper, in full or with LoRA."""

from steadytrain_recipes.whisper.config import WhisperConfig
from steadytrain_recipes.whisper.recipe import Whisper

__all__ = ["Whisper", "WhisperConfig"]
