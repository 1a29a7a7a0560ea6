"""A trainer for speech and diffusion models, with each cure for NaN a config flag.

The public API is the names below, and those of `.nn`, `.data`, `.diffusion`, `.pretrained` and
`.errors`.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from steadytrain.config.section import Component, Section
    from steadytrain.data.config import DataConfig
    from steadytrain.doctor.cures import stabilize
    from steadytrain.doctor.diagnosis import diagnose
    from steadytrain.doctor.report import Report
    from steadytrain.errors import InputError, TrainingError
    from steadytrain.recipe import Losses, Pretrained, Recipe, Scores, Signature, Word
    from steadytrain.schema import Config
    from steadytrain.stability.flags import Stability
    from steadytrain.stability.grad_clamp import clamp_grad
    from steadytrain.stability.guards import Guards
    from steadytrain.training.hooks import Hook
    from steadytrain.training.trained import TrainedModel, load

__all__ = [
    "Component",
    "Config",
    "DataConfig",
    "Guards",
    "Hook",
    "InputError",
    "Losses",
    "Pretrained",
    "Recipe",
    "Report",
    "Scores",
    "Section",
    "Signature",
    "Stability",
    "TrainedModel",
    "TrainingError",
    "Word",
    "clamp_grad",
    "diagnose",
    "load",
    "stabilize",
]

# Imported on first use, so that `--help` does not wait for torch.
_HOMES = {
    "config.section": ["Component", "Section"],
    "data.config": ["DataConfig"],
    "doctor.cures": ["stabilize"],
    "doctor.diagnosis": ["diagnose"],
    "doctor.report": ["Report"],
    "errors": ["InputError", "TrainingError"],
    "recipe": ["Losses", "Pretrained", "Recipe", "Scores", "Signature", "Word"],
    "schema": ["Config"],
    "stability.flags": ["Stability"],
    "stability.grad_clamp": ["clamp_grad"],
    "stability.guards": ["Guards"],
    "training.hooks": ["Hook"],
    "training.trained": ["TrainedModel", "load"],
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
