"""A trainer for speech and diffusion models, with each cure for NaN a config flag.

The public API is the names below, and those of `.nn`, `.data`, `.diffusion`, `.optim`, `.testing`,
`.fields`, `.pretrained`, `.errors` and `.integrations`. docs/api.md lists them.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from steadytrain.batching.config import DataConfig
    from steadytrain.config.section import Component, Section
    from steadytrain.doctor.cures import stabilize
    from steadytrain.doctor.report import Report
    from steadytrain.doctor.standalone import diagnose
    from steadytrain.errors import InputError, TrainingError
    from steadytrain.guard.step_guard import StepGuard
    from steadytrain.guard.verdict import Action, StepKind, Verdict
    from steadytrain.inference.trained_model import TrainedModel, load
    from steadytrain.recipe import Losses, Pretrained, Recipe, Scores, Signature, Speech, Word
    from steadytrain.schema import Config
    from steadytrain.stability.flags import Stability
    from steadytrain.stability.grad_clamp import clamp_grad
    from steadytrain.stability.guards import Guards
    from steadytrain.stability.layout import ModelLayout
    from steadytrain.storage import FrozenBase
    from steadytrain.training.hooks import Hook, Trainer
    from steadytrain.training.launch import RunResult, train
    from steadytrain.training.step import StepResult

__all__ = [
    "Action",
    "Component",
    "Config",
    "DataConfig",
    "FrozenBase",
    "Guards",
    "Hook",
    "InputError",
    "Losses",
    "ModelLayout",
    "Pretrained",
    "Recipe",
    "Report",
    "RunResult",
    "Scores",
    "Section",
    "Signature",
    "Speech",
    "Stability",
    "StepGuard",
    "StepKind",
    "StepResult",
    "TrainedModel",
    "Trainer",
    "TrainingError",
    "Verdict",
    "Word",
    "clamp_grad",
    "diagnose",
    "load",
    "stabilize",
    "train",
]

# Imported on first use, so that `--help` does not wait for torch.
_HOMES = {
    "config.section": ["Component", "Section"],
    "batching.config": ["DataConfig"],
    "doctor.cures": ["stabilize"],
    "doctor.standalone": ["diagnose"],
    "doctor.report": ["Report"],
    "errors": ["InputError", "TrainingError"],
    "recipe": ["Losses", "Pretrained", "Recipe", "Scores", "Signature", "Speech", "Word"],
    "schema": ["Config"],
    "stability.flags": ["Stability"],
    "stability.grad_clamp": ["clamp_grad"],
    "stability.guards": ["Guards"],
    "stability.layout": ["ModelLayout"],
    "storage": ["FrozenBase"],
    "guard.step_guard": ["StepGuard"],
    "guard.verdict": ["Action", "StepKind", "Verdict"],
    "training.launch": ["RunResult", "train"],
    "training.hooks": ["Hook", "Trainer"],
    "training.step": ["StepResult"],
    "inference.trained_model": ["TrainedModel", "load"],
}


def __getattr__(name: str) -> Any:
    if name == "integrations":
        return importlib.import_module(f"{__name__}.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
