"""The folder that gets an export. Its config.json lists what earlier exports wrote there."""

import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from steadytrain._util.files import read_json, write_json
from steadytrain._util.outputs import Outputs
from steadytrain.errors import InputError
from steadytrain.store.run_folder import RunFolder

CONFIG_FILE = "config.json"
BESIDE_OTHER_FORMATS = "steadytrain.json"
"""Its name in another program's format, where config.json is that program's."""


class Destination:
    def __init__(
        self,
        out: Path,
        source: Path,
        origin: str,
        outputs: Outputs,
        listing: str = CONFIG_FILE,
    ) -> None:
        """`source` is the file of the model, and `origin` is `StoredModel.origin`.

        `listing` names the file that lists the export.
        """
        if out.suffix in (".onnx", ".safetensors") and not out.is_dir():
            option = f" --format {out.suffix[1:]}" * (listing == CONFIG_FILE)
            raise InputError(f"--out takes a folder. Write --out DIR{option}.")
        is_training_state = RunFolder(out).stored_config() or any(
            (out / f"{name}.safetensors").exists() for name in ("state", "step")
        )
        if is_training_state or out.resolve() == source.parent.resolve():
            raise InputError(f"{out} holds a run or the model itself. Give --out another folder.")
        self._out, self._outputs, self._listing = out, outputs, listing
        self._earlier = _earlier_export(out / listing)
        outputs.check(out / listing, lambda _: bool(self._earlier))
        # A model that is read from the hub by its name has no file of its own.
        weights = _digest(source) if source.is_file() else hashlib.sha256(bytes(source)).hexdigest()
        self._marks = {"origin": origin, "weights": weights}
        is_same = any(self._earlier.get(key) == mark for key, mark in self._marks.items())
        if self._earlier and not (outputs.force or is_same):
            raise InputError(f"{out} holds another model. Give --out another folder, or --force.")

    @contextmanager
    def draft(self) -> Iterator[Path]:
        """A folder to write in. If the block ends well, all of its files are moved, or none."""
        out = self._out
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out if out.is_dir() else out.parent) as scratch:
            yield Path(scratch)
            self._fill_from(Path(scratch))

    def _fill_from(self, draft: Path) -> None:
        listing = draft / self._listing
        parts = [part for part in draft.glob("**/*") if part.is_file() and part != listing]
        digests = {part.relative_to(draft).as_posix(): _digest(part) for part in sorted(parts)}
        for name, digest in digests.items():
            self._outputs.check(self._out / name, partial(self._is_own, name, digest))
        listed = self._earlier.get("sha256", {}) | digests
        write_json(read_json(listing) | self._marks | {"sha256": listed}, listing)
        for name in [*digests, self._listing]:
            (self._out / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).replace(self._out / name)

    def _is_own(self, name: str, new_digest: str, file: Path) -> bool:
        return _digest(file) in (new_digest, self._earlier.get("sha256", {}).get(name))


def _earlier_export(config: Path) -> dict[str, Any]:
    try:
        values = read_json(config)
    except InputError:  # there is none, or another program wrote it
        return {}
    return values if {"config", "assets"} <= values.keys() or "sha256" in values else {}


def _digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
