"""What the image recipes share, and what a new one can build on."""

from steadytrain_recipes.images.grids import save_grid
from steadytrain_recipes.images.latents import Crop, LatentEncoder

__all__ = ["Crop", "LatentEncoder", "save_grid"]
