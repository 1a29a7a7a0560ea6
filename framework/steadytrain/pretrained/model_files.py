"""Read a transformers checkpoint: its JSON and safetensors, and none of its code or pickles."""

import base64
import json
import logging
import re
import shlex
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from steadytrain.errors import InputError, abridge
from steadytrain.pretrained.libraries import import_quietly, loading

log = logging.getLogger(__name__)

_WEIGHTS, _PICKLED = "model.safetensors", "pytorch_model.bin"
_CONVERT = (
    "import sys, pathlib, torch, safetensors.torch as st; d = pathlib.Path(sys.argv[1]); "
    'parts = [torch.load(f, "cpu", weights_only=True) for f in d.glob("pytorch_model*.bin")]; '
    "st.save_file({k: v.contiguous().clone() for part in parts for k, v in part.items()}, "
    f'd / "{_WEIGHTS}", dict(format="pt"))'
)


@dataclass(frozen=True)
class ModelFiles:
    """A hub name or a folder. Each file is downloaded when it is first asked for."""

    key: str
    """The config key that holds `name`, for messages."""
    name: str

    def find(self, file: str) -> Path | None:
        with loading(self.key, self.name):
            path = self._library().utils.cached_file(
                self.name, file, _raise_exceptions_for_missing_entries=False
            )
        return Path(path) if path else None

    def json(self, file: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        with loading(self.key, self.name):
            return json.loads(path.read_bytes()) if (path := self.find(file)) else {}

    def config(self) -> dict[str, Any]:
        if not (values := self.json("config.json")):
            raise InputError(
                f"Cannot load {self.name}: it has no config.json. Fix {self.key}. For a run of "
                "steadytrain, use run.init_from."
            )
        return values

    def weight_files(self) -> list[Path]:
        if whole := self.find(_WEIGHTS):
            return [whole]
        shards = sorted(set(self.json(f"{_WEIGHTS}.index.json").get("weight_map", {}).values()))
        if shards and all(found := list(map(self.find, shards))):
            return list(filter(None, found))
        with loading(self.key, self.name):
            has_file = self._library().utils.has_file
            is_pickled = any(has_file(self.name, _PICKLED + end) for end in ("", ".index.json"))
        raise InputError(
            f"{self.name} has no safetensors weights, and pickled ones are never read. "
            + (self._conversion() if is_pickled else f"Fix {self.key}.")
        )

    def load(self, class_name: str, **options: Any) -> tuple[Any, set[str]]:
        """As this class of transformers, in fp32, and the tensors that the checkpoint lacks."""
        self.weight_files()
        options |= {"use_safetensors": True, "trust_remote_code": False, "dtype": "float32"}
        with loading(self.key, self.name):
            model, found = getattr(self._library(), class_name).from_pretrained(
                self.name, output_loading_info=True, **options
            )
        check_unused(found["unexpected_keys"], model, self.name, self.key)
        return model, set(found["missing_keys"])

    def _library(self) -> Any:
        return import_quietly("transformers", f"{self.key}={self.name}")

    def _conversion(self) -> str:
        folder, download = self.name, ""
        if not Path(folder).is_dir():
            folder = f"./{self.name.rpartition('/')[2]}"
            download = shlex.join(["hf", "download", self.name, "--local-dir", folder]) + " && "
        convert = shlex.join(["python", "-c", _CONVERT, folder])
        setting = shlex.quote(f"{self.key}={folder}")
        return f"If you trust it, convert it as below, and then set {setting}\n{download}{convert}"


def build_config(values: Mapping[str, Any], dropout: float | None = None) -> Any:
    """transformers' config from stored values, for a step that can be replayed.

    No layer is dropped, and the model draws no masks of its own. `dropout` replaces every rate.
    """

    def edited(values: Mapping[str, Any]) -> dict[str, Any]:
        # A stored config must not choose the attention, which can be code from the hub.
        kept = {k: v for k, v in values.items() if "_implementation" not in k and k != "auto_map"}
        for key, value in kept.items():
            if isinstance(value, dict) and key.endswith("_config"):
                kept[key] = edited(value)
            elif key.endswith("layerdrop"):
                kept[key] = 0.0
            elif key == "apply_spec_augment":
                kept[key] = False
            elif dropout is not None and key.endswith("dropout"):
                kept[key] = dropout
        return kept

    return import_quietly("transformers", "This model").AutoConfig.for_model(**edited(values))


def pack_files(*parts: Any) -> dict[str, str]:
    """As text for `assets`: files, and what the `save_pretrained` of other parts writes."""
    with tempfile.TemporaryDirectory() as scratch:
        for part in parts:
            shutil.copy(part, scratch) if isinstance(part, Path) else part.save_pretrained(scratch)
        files = sorted(file for file in Path(scratch).iterdir() if file.is_file())
        return {f.name: base64.b64encode(zlib.compress(f.read_bytes())).decode() for f in files}


def unpack_files(packed: Mapping[str, str]) -> dict[str, bytes]:
    """By file name. A run may be a stranger's, so only plain names of data files are returned."""
    names = filter(re.compile(r"\w+\.(json|txt|model)").fullmatch, packed)
    return {name: zlib.decompress(base64.b64decode(packed[name])) for name in names}


def check_unused(names: Iterable[str], model: nn.Module, source: str, key: str) -> None:
    """Refuses those that would change what the model computes, and names the others.

    transformers' checkpoints often hold a head that another task needs. diffusers' hold no more
    than their model. `key` is the config key that gave `source`.
    """
    if not (unused := sorted(names)):
        return
    inner = getattr(model, "base_model", None)
    # Scales and adapters lie in a layer that is used, and further blocks in a list that is.
    owners = {
        name: module
        for whole in (model, inner or model)
        for name, module in whole.named_modules(remove_duplicate=False)
    }

    def matters(name: str) -> bool:
        parts = name.split(".")
        above = (".".join(parts[:end]) for end in range(len(parts) - 1, 0, -1))
        nearest = next((owners[path] for path in above if path in owners), None)
        is_layer = isinstance(nearest, nn.ModuleList) or hasattr(nearest, "weight")
        return is_layer or "lora_" in name or "fp8" in name

    if refused := [name for name in unused if inner is None or matters(name)]:
        is_scaled = any("scale" in name or "quant" in name for name in refused)
        cause = " They are the scales of quantised weights, which cannot be read." * is_scaled
        raise InputError(
            f"{source} has {len(refused):,} tensors that its model does not use: "
            f"{abridge(refused, 3)}.{cause} Without them it would give wrong results. Set {key} to "
            "the plain weights, in bf16, fp16 or fp32."
        )
    log.warning("%s has %d tensors that are not used: %s", source, len(unused), abridge(unused, 3))
