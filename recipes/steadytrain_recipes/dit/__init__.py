"""Class-conditional image generation with a diffusion transformer."""

from steadytrain_recipes.dit.config import DitConfig
from steadytrain_recipes.dit.model import DiTModelConfig
from steadytrain_recipes.dit.recipe import Dit

__all__ = ["DiTModelConfig", "Dit", "DitConfig"]
