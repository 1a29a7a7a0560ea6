"""The step guard in other libraries' training loops. Each module imports its library."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name in ("accelerate", "lightning", "transformers"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
