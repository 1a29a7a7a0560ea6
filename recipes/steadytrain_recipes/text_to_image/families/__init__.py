"""The families that ship, by the class that a pipeline's index names."""

from steadytrain_recipes.text_to_image.families.anima import Anima
from steadytrain_recipes.text_to_image.families.flux import Flux
from steadytrain_recipes.text_to_image.families.flux2 import Flux2, Flux2Klein
from steadytrain_recipes.text_to_image.families.qwen_image import QwenImage
from steadytrain_recipes.text_to_image.families.z_image import ZImage
from steadytrain_recipes.text_to_image.family import Family

FAMILIES: dict[str, type[Family]] = {
    "AnimaModularPipeline": Anima,
    "FluxPipeline": Flux,
    "Flux2Pipeline": Flux2,
    "Flux2KleinPipeline": Flux2Klein,
    "QwenImagePipeline": QwenImage,
    "ZImagePipeline": ZImage,
}
