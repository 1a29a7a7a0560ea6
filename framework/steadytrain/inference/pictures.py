"""Generated images, marked to distinguish them from a user's own files and from edited ones."""

import zlib
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

_KEY = "steadytrain"
_ROUNDING = 1  # another batch size or machine may round a pixel the other way


def save_marked(picture: Image.Image, path: Path) -> None:
    mark = PngInfo()
    mark.add_text(_KEY, _checksum(picture))
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.part")  # a truncated file would lack our mark
    picture.save(draft, "png", pnginfo=mark)
    draft.replace(path)


def is_marked(file: Path) -> bool:
    return is_own(None, file)


def is_own(new: Image.Image | None, file: Path) -> bool:
    """Release 0.1.0 marked nothing, so a file with the same pixels as `new` counts too."""
    try:
        with Image.open(file, formats=["PNG"]) as stored:
            if _KEY in stored.info:
                return stored.info[_KEY] == _checksum(stored)
            if new is None or (stored.size, stored.mode) != (new.size, new.mode):
                return False
            return bool(np.abs(np.asarray(stored, int) - np.asarray(new, int)).max() <= _ROUNDING)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):  # not one of our PNGs
        return False


def _checksum(picture: Image.Image) -> str:
    return f"{zlib.crc32(picture.tobytes()):08x}"
