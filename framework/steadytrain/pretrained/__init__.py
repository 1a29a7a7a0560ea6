"""For recipes that read Hugging Face's models."""

from steadytrain.pretrained.export_checks import compare_texts, compare_values, reloading
from steadytrain.pretrained.fingerprints import fingerprint
from steadytrain.pretrained.libraries import import_quietly, loading, quiet
from steadytrain.pretrained.lora import LoraConfig, add_lora, linear_layers, merge_lora
from steadytrain.pretrained.model_files import (
    ModelFiles,
    build_config,
    check_unused,
    pack_files,
    unpack_files,
)

__all__ = [
    "LoraConfig",
    "ModelFiles",
    "add_lora",
    "build_config",
    "check_unused",
    "compare_texts",
    "compare_values",
    "fingerprint",
    "import_quietly",
    "linear_layers",
    "loading",
    "merge_lora",
    "pack_files",
    "quiet",
    "reloading",
    "unpack_files",
]
