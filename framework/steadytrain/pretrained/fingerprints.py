"""Tell whether a saved model has changed."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from steadytrain._util.files import write_text
from steadytrain._util.paths import cache_folder

log = logging.getLogger(__name__)

_BYTES_WORTH_A_LINE = 2**31


def fingerprint(folder: Path | Iterable[Path]) -> str:
    """Of a saved model or tokenizer: its tensors, however they are sharded, and its settings.

    Give its folder, or the files that count. A file of tensors is read once. Its digest is then
    cached, until the file changes.
    """
    total = 0
    for file in folder.iterdir() if isinstance(folder, Path) else folder:
        if file.suffix == ".safetensors":
            total += _digest_of_tensors(file)
        elif file.suffix == ".json" and not file.name.endswith(".index.json"):
            values = json.loads(file.read_bytes())
            if isinstance(values, dict):  # saving again rewrites paths and library versions
                values = {k: v for k, v in values.items() if not re.match(r"_|.*_version$", k)}
            total += _digest(json.dumps(values, sort_keys=True).encode())
        elif file.suffix in (".model", ".txt", ".jinja"):
            total += _digest(file.read_bytes())
    return f"{total % 2**128:032x}"


def _digest_of_tensors(file: Path) -> int:
    status = file.stat()
    stamp = f"{file.resolve()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    record = cache_folder("fingerprints") / f"{_digest(os.fsencode(stamp)):x}"
    with suppress(OSError, ValueError):
        return int(record.read_text())
    if status.st_size > _BYTES_WORTH_A_LINE:
        log.info("Computing the fingerprint of %s", file)
    total = 0
    with safe_open(file, "pt") as tensors:
        for name in tensors.keys():  # noqa: SIM118 (it is not a dict)
            content = tensors.get_tensor(name).reshape(-1).view(torch.uint8).numpy()
            total += _digest(f"{name} {_digest(content)}".encode())
    with suppress(OSError):  # without the record, the next start is only slower
        record.parent.mkdir(parents=True, exist_ok=True)
        write_text(str(total), record)
    return total


def _digest(content: Any) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:16])
