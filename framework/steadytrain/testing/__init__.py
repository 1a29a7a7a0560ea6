"""Hold a recipe to the contract on which the guards, the doctor and resuming rely."""

from steadytrain.testing.contract import check_recipe

__all__ = ["check_recipe"]
