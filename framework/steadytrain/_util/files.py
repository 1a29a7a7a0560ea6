"""Safetensors and JSON on disk, with format versions. Nothing is pickled."""

import errno
import json
import os
import re
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from steadytrain.errors import InputError

FORMAT_VERSION = 1
WITHOUT_BASE_VERSION = 2
"""Of weights and training state that leave out a frozen base. Other files keep version 1."""
WITH_GRAPHS_VERSION = 3
"""Of an export whose submodules are ONNX files."""
_TENSOR_MARK = "$tensor"


class DamagedFile(InputError):
    pass


def save_state(state: Mapping[str, Any], stem: Path) -> None:
    """Nested state as `stem`.json, with its tensors in `stem`.safetensors under their paths."""
    plain, tensors = split_state(state)
    save_tensors(tensors, stem.with_suffix(".safetensors"))
    write_json(plain, stem.with_suffix(".json"))


def load_state(stem: Path) -> dict[str, Any]:
    with reading(stem.with_suffix(".safetensors")) as path:
        tensors = load_file(path)
    with reading(stem.with_suffix(".json")) as path:
        return versioned(join_state(path.read_bytes(), tensors), path)


def join_state(text: bytes, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    # Cloned, because a file's tensors are memory-mapped and the file will be pruned.
    return json.loads(
        text, object_hook=lambda d: tensors[d[_TENSOR_MARK]].clone() if _TENSOR_MARK in d else d
    )


def split_state(state: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    tensors: dict[str, Tensor] = {}

    def plain(value: Any, path: str) -> Any:
        if isinstance(value, Tensor):
            tensors[path] = value
            return {_TENSOR_MARK: path}
        if isinstance(value, np.generic):
            return plain(value.item(), path)
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            return {key: plain(item, f"{path}/{key}".lstrip("/")) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item, f"{path}/{index}") for index, item in enumerate(value)]
        if value is None or isinstance(value, str | int | float):
            return value
        raise InputError(
            f"Cannot store {path}, a {type(value).__name__}. State may hold tensors, numbers, "
            "text, lists, and dicts whose keys are text."
        )

    return plain(state, ""), tensors


def plain_assets(assets: Mapping[str, Any]) -> dict[str, Any]:
    """As they will be when they are read back."""
    for key, value in assets.items():
        if isinstance(value, np.ndarray):
            raise InputError(f"The recipe's assets/{key} is an array. Store its .tolist().")
    plain, tensors = split_state({"assets": assets})
    if tensors:
        raise InputError(f"The recipe's {min(tensors)} is a tensor. Store its .tolist().")
    return plain["assets"]


def write_json(values: Mapping[str, Any], path: Path) -> None:
    write_text(json.dumps({"format_version": FORMAT_VERSION, **values}, indent=1) + "\n", path)


def write_records(records: Iterable[Mapping[str, Any]], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text("".join(json.dumps(record) + "\n" for record in records), path)


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        return versioned(json.loads(path.read_bytes()), path)


def write_text(text: str, path: Path) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def sync_folder(folder: Path) -> None:
    with suppress(OSError):  # not every system can
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def save_tensors(
    tensors: Mapping[str, Tensor], path: Path, metadata: dict[str, str] | None = None
) -> None:
    # safetensors refuses tensors that share memory, as tied weights do, so those are copied.
    users = Counter(tensor.untyped_storage().data_ptr() for tensor in tensors.values())
    separate = {
        name: t.detach().to("cpu", copy=users[t.untyped_storage().data_ptr()] > 1).contiguous()
        for name, t in tensors.items()
    }
    with replacing(path) as draft:
        draft.touch()
        mode = draft.stat().st_mode
        try:
            save_file(separate, draft, metadata)
        except SafetensorError as error:
            code = re.search(r"os error (\d+)|code: (\d+)", str(error))
            number = int(code[1] or code[2]) if code else errno.EIO
            raise OSError(number, os.strerror(number), str(path)) from error
        draft.chmod(mode)  # safetensors makes its files private, whatever the umask


@contextmanager
def replacing(path: Path, syncs: bool = True) -> Iterator[Path]:
    """Yields a draft to write. A reader sees the old file or the new one, and never a part.

    If it `syncs`, that also holds after a power cut.
    """
    draft = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")  # others may be writing it too
    try:
        yield draft
        if syncs:
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    if syncs:
        sync_folder(path.parent)


@contextmanager
def reading(path: Path) -> Iterator[Path]:
    try:
        yield path
    except InputError:
        raise
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        raise DamagedFile(
            f"{path} is damaged, or steadytrain did not write it ({error}). Restore or remove it."
        ) from None


def versioned(values: dict[str, Any], path: Path) -> dict[str, Any]:
    if values["format_version"] not in (FORMAT_VERSION, WITHOUT_BASE_VERSION, WITH_GRAPHS_VERSION):
        raise InputError(
            f"{path} has format version {values['format_version']}, and this steadytrain reads "
            f"versions up to {WITH_GRAPHS_VERSION}. Upgrade steadytrain."
        )
    return values
