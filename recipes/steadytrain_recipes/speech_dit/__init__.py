"""Text to speech: a diffusion transformer makes log-mel frames, and Griffin-Lim sounds them."""

from steadytrain_recipes.speech_dit.config import SpeechDitConfig
from steadytrain_recipes.speech_dit.model import SpeechDiTModelConfig
from steadytrain_recipes.speech_dit.recipe import SpeechDit

__all__ = ["SpeechDiTModelConfig", "SpeechDit", "SpeechDitConfig"]
