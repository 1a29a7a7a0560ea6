"""The weights file: a model's tensors, with the config and assets that rebuild it."""

import json
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from steadytrain._util.files import (
    FORMAT_VERSION,
    WITH_GRAPHS_VERSION,
    WITHOUT_BASE_VERSION,
    reading,
    save_tensors,
    versioned,
)
from steadytrain.errors import InputError
from steadytrain.recipe import Recipe
from steadytrain.recipe_extras import FrozenBase
from steadytrain.store import migrations
from steadytrain.store.model_state import HELPERS, has_helpers

WEIGHTS_FILE = "model.safetensors"
HELPERS_FILE = "helpers.safetensors"
ONNX_FILE = "model.onnx"
METADATA_KEY = "steadytrain"
_LORA_DOWN = ".lora_A.default.weight"


@dataclass
class Weights:
    """A model's tensors, with all that is needed to rebuild the model and its front end."""

    tensors: Mapping[str, Tensor]
    config: dict[str, Any]
    assets: dict[str, Any]
    base: FrozenBase | None = None
    graphs: Sequence[str] = ()
    """In an ONNX export of submodules, their names. Each has a file, and is not in `tensors`."""
    has_helpers: bool = False
    """Whether `tensors` includes those of the helpers."""

    def header(self) -> dict[str, Any]:
        config = _without_run(self.config)
        values = {"format_version": FORMAT_VERSION, "config": config, "assets": self.assets}
        graphs = (
            {"format_version": WITH_GRAPHS_VERSION, "graphs": self.graphs} if self.graphs else {}
        )
        return values | base_fields(self.base) | graphs

    def save(self, folder: Path) -> None:
        """The helpers get a file of their own, so that the model's file can be shipped."""
        helpers = {name: t for name, t in self.tensors.items() if self._is_helper(name)}
        tensors = {name: t for name, t in self.tensors.items() if name not in helpers}
        if helpers:
            save_tensors(helpers, folder / HELPERS_FILE)
        tensors |= _lora_alphas(tensors, self.config) if self.base else {}
        save_tensors(tensors, folder / WEIGHTS_FILE, {METADATA_KEY: json.dumps(self.header())})

    def _is_helper(self, name: str) -> bool:
        return self.has_helpers and name.startswith(HELPERS)

    @classmethod
    def load(cls, path: Path) -> "Weights":
        with reading(path), safe_open(path, "pt") as file:
            return cls.described_by(file.metadata() or {}, path, load_file(path))

    @classmethod
    def load_header(cls, path: Path) -> "Weights":
        """With no tensors."""
        with reading(path), safe_open(path, "pt") as file:
            return cls.described_by(file.metadata() or {}, path, {})

    @classmethod
    def of(cls, recipe: Recipe[Any], model: nn.Module, tensors: Mapping[str, Tensor]) -> "Weights":
        """Describes `tensors`, which are the model's or copies of them, as the recipe is now."""
        header = recipe.config.to_values(), deepcopy(recipe.assets), recipe.frozen_base()
        return cls(tensors, *header, has_helpers=has_helpers(model))

    @classmethod
    def described_by(
        cls, metadata: Mapping[str, str], path: Path, tensors: Mapping[str, Tensor]
    ) -> "Weights":
        if METADATA_KEY not in metadata:
            raise InputError(
                f"steadytrain did not write {path}. Give a run or an export. To start from a "
                "Hugging Face checkpoint, see docs/guides/pretrained.md."
            )
        with reading(path):
            header = versioned(json.loads(metadata[METADATA_KEY]), path)
            config = _without_run(header["config"])
            alphas = _lora_alphas(tensors, config)
            tensors = {name: tensor for name, tensor in tensors.items() if name not in alphas}
            assets = migrations.assets(header["assets"])
            return cls(
                tensors,
                migrations.config(config),
                assets,
                stored_base(header),
                header.get("graphs", ()),
            )


def base_fields(base: FrozenBase | None) -> dict[str, Any]:
    """What a file says of the base that it leaves out."""
    return {"format_version": WITHOUT_BASE_VERSION, "base": asdict(base)} if base else {}


def stored_base(values: Mapping[str, Any]) -> FrozenBase | None:
    return FrozenBase(**values["base"]) if "base" in values else None


def _lora_alphas(tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
    """ComfyUI and diffusers read adapters from any file, and take a missing alpha for the rank."""
    alpha = model.get("lora_alpha") if isinstance(model := config.get("model"), dict) else None
    return {
        name.replace(_LORA_DOWN, ".alpha"): tensor.new_tensor(alpha, dtype=torch.float32)
        for name, tensor in tensors.items()
        if name.endswith(_LORA_DOWN) and alpha not in (None, len(tensor))
    }


def _without_run(config: Mapping[str, Any]) -> dict[str, Any]:
    """That section is about one launch, and holds opt-ins that only the user may give."""
    return {key: config[key] for key in config if key != "run"}


def stored_helpers(weights_file: Path) -> dict[str, Tensor]:
    """The helpers' tensors beside a run's, a checkpoint's or an incident's weights, if any."""
    with reading(weights_file.with_name(HELPERS_FILE)) as path:
        return load_file(path) if path.is_file() else {}
