"""Fine-tune a pretrained text-to-image diffusion transformer of diffusers."""

from steadytrain_recipes.text_to_image.config import TextToImageConfig
from steadytrain_recipes.text_to_image.family import Conditioning, Family, pack, unpack
from steadytrain_recipes.text_to_image.recipe import TextToImage

__all__ = ["Conditioning", "Family", "TextToImage", "TextToImageConfig", "pack", "unpack"]
