"""The weights file, and the frozen base that it may leave out."""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from steadytrain._util.files import (
    FORMAT_VERSION,
    WITHOUT_BASE_VERSION,
    reading,
    save_tensors,
    versioned,
)
from steadytrain.errors import InputError
from steadytrain.recipe import FrozenBase, Recipe

WEIGHTS_FILE = "model.safetensors"
ONNX_FILE = "model.onnx"
METADATA_KEY = "steadytrain"
_LORA_DOWN = ".lora_A.default.weight"
# On the model, so that the copies which the trainer makes of it have the names too.
_ATTRIBUTE = "_steadytrain_left_out"


@dataclass
class Weights:
    """A model's tensors, with all that is needed to rebuild the model and its front end."""

    tensors: Mapping[str, Tensor]
    config: dict[str, Any]
    assets: dict[str, Any]
    base: FrozenBase | None = None

    def header(self) -> str:
        config = _without_run(self.config)
        values = {"format_version": FORMAT_VERSION, "config": config, "assets": self.assets}
        return json.dumps(values | base_fields(self.base))

    def save(self, folder: Path) -> None:
        tensors = {**self.tensors, **(_lora_alphas(self.tensors, self.config) if self.base else {})}
        save_tensors(tensors, folder / WEIGHTS_FILE, {METADATA_KEY: self.header()})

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
    def described_by(
        cls, metadata: Mapping[str, str], path: Path, tensors: Mapping[str, Tensor]
    ) -> "Weights":
        if METADATA_KEY not in metadata:
            raise InputError(
                f"steadytrain did not write {path}. Give a run or an export. To start from a "
                "Hugging Face checkpoint, use the recipe's own key for it: see docs/pretrained.md."
            )
        with reading(path):
            header = versioned(json.loads(metadata[METADATA_KEY]), path)
            config = _without_run(header["config"])
            alphas = _lora_alphas(tensors, config)
            tensors = {name: tensor for name, tensor in tensors.items() if name not in alphas}
            return cls(tensors, config, header["assets"], stored_base(header))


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


def leave_out_frozen(model: nn.Module) -> None:
    """For a model as its recipe built it. Buffers, which training may change, are always stored."""
    named = model.named_parameters(remove_duplicate=False)
    vars(model)[_ATTRIBUTE] = {name for name, parameter in named if not parameter.requires_grad}


@contextmanager
def keeping_changes(model: nn.Module) -> Iterator[None]:
    """Around hooks: whatever they thaw or edit of the base is stored from then on."""
    before = _checksums_of_base(model)
    yield
    after = _checksums_of_base(model)
    left_out(model).difference_update(name for name in before if before[name] != after.get(name))


def left_out(model: nn.Module) -> set[str]:
    return vars(model).get(_ATTRIBUTE, set())


def stored_state(model: nn.Module) -> dict[str, Tensor]:
    names = left_out(model)
    return {name: tensor for name, tensor in model.state_dict().items() if name not in names}


def load_stored_state(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Raises RuntimeError, as `load_state_dict` does, unless all but the base is there."""
    (names := left_out(model)).difference_update(tensors)
    found: Any = model.load_state_dict(tensors, strict=not names)
    if misfits := [*found.unexpected_keys, *(set(found.missing_keys) - names)]:
        raise RuntimeError(f"only one of them has {min(misfits)}.")


def refuse_other_base(stored: FrozenBase | None, now: FrozenBase | None) -> None:
    """The fingerprint decides, so a base may move."""
    if stored is None or (now and now.fingerprint == stored.fingerprint):
        return
    if now is None:
        fault = "the recipe now has no frozen base"
    elif now.name == stored.name:
        fault = f"it has changed since (fingerprint {stored.fingerprint}, now {now.fingerprint})"
    else:
        fault = f"{now.name} has other weights"
    raise InputError(
        f"These weights were trained on the base model {stored.name}, and {fault}. Restore the "
        "original base or give its new place, or start a new run."
    )


def _checksums_of_base(model: nn.Module) -> dict[str, int]:
    names, named = left_out(model), model.named_parameters(remove_duplicate=False)
    return {
        name: zlib.crc32(parameter.cpu().reshape(-1).view(torch.uint8).numpy().data)
        for name, parameter in named
        if name in names and not parameter.requires_grad
    }


def built_model(recipe: Recipe[Any]) -> nn.Module:
    model = recipe.build_model()
    if recipe.frozen_base():
        leave_out_frozen(model)
    return model
