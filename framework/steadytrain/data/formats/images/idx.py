"""MNIST's IDX files, plain or gzipped."""

import gzip
import io
import math
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from steadytrain.data.cache import file_stamp
from steadytrain.data.images.files import ImageCorpus
from steadytrain.errors import InputError

MAX_BYTES = 2**32


def is_idx(path: Path) -> bool:
    return "idx" in path.name.lower() or "ubyte" in path.name.lower()


class IdxImages(ImageCorpus):
    def __init__(self, path: Path) -> None:
        self._stamp = file_stamp(str(path))
        self._images = _read_array(path, dimensions=3)
        labels_path = _labels_beside(path)
        labels = _read_array(labels_path, dimensions=1)
        if len(labels) != len(self._images):
            raise InputError(
                f"{path} has {len(self._images)} images, but {labels_path} has {len(labels)} "
                "labels. Use the two files of one split."
            )
        self.ids: Sequence[str] = [f"{path.name}#{row}" for row in range(len(labels))]
        self.labels: Sequence[str] = [str(label) for label in labels.tolist()]
        self.paths = [f"{path}#{row}" for row in range(len(labels))]

    def file(self, index: int) -> str:
        return self.paths[index]

    def stamp(self, index: int) -> str:
        return f"{self._stamp}#{index}"

    def stored_size(self, index: int) -> int:
        return zlib.crc32(self._images[index])  # all have one size, and this is as cheap

    def stored_bytes(self, index: int) -> io.BytesIO:
        return io.BytesIO(self._images[index].tobytes())

    def picture(self, index: int) -> Image.Image:
        return Image.fromarray(self._images[index])


def _labels_beside(images: Path) -> Path:
    name = images.name.removesuffix(".gz").replace("images", "labels").replace("idx3", "idx1")
    for path in (images.with_name(name), images.with_name(f"{name}.gz")):
        if path.is_file() and path != images:
            return path
    raise InputError(
        f"Found no labels beside {images}. Name the two files as in train-images-idx3-ubyte and "
        "train-labels-idx1-ubyte."
    )


def _read_array(path: Path, dimensions: int) -> np.ndarray:
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            if file.read(4) != bytes([0, 0, 8, dimensions]):
                kind = "images" if dimensions == 3 else "labels"
                raise InputError(f"{path} is not an IDX file of 8-bit {kind}, or a folder.")
            shape = struct.unpack(f">{dimensions}I", file.read(4 * dimensions))
            size = math.prod(shape)
            if not 0 < size <= MAX_BYTES:
                raise InputError(f"{path} declares {size:,} bytes; 1 to {MAX_BYTES:,} can be read.")
            values = file.read(size)
    except (OSError, EOFError, struct.error, zlib.error) as error:
        raise InputError(f"Cannot read {path} ({error}). Download it again.") from None
    if len(values) < size:
        raise InputError(
            f"{path} is truncated: {len(values):,} of {size:,} bytes. Download it again."
        )
    return np.frombuffer(values, np.uint8).reshape(shape)
