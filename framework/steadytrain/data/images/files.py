"""Image files, and the conversion between images and the tensors that models see."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import IO, NamedTuple, Protocol

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from steadytrain._util.process import in_parallel
from steadytrain.batching.dataset import Blocks
from steadytrain.batching.problems import Problem, Problems
from steadytrain.data.cache import file_stamp
from steadytrain.data.formats.shards.members import Stored, open_member
from steadytrain.errors import InputError

MAX_PIXELS = 150_000_000
# Detected from content. Not every format that Pillow knows: for EPS it would run Ghostscript.
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")


class ListedImage(NamedTuple):
    source: str
    """The metadata file and line, or else the image's path."""
    id: str
    path: str
    label: str
    repeats: int = 1
    stored: Stored | None = None
    """The image, if it is in a shard."""
    corpus: int = 0
    other_labels: tuple[str, ...] = ()
    """Alternative captions."""


class ImageCorpus(Protocol):
    """What every image reader returns. Subclass it for images that no reader knows."""

    ids: Sequence[str]
    labels: Sequence[str]
    paths: Sequence[str] = ()
    corpus_numbers: Sequence[int] | np.ndarray | None = None
    blocks: Blocks | None = None

    def file(self, index: int) -> str: ...

    def stamp(self, index: int) -> str:
        """Text that changes when the image does."""

    def picture(self, index: int) -> Image.Image:
        """Upright, opaque, and in mode L or RGB."""


class ImageFiles(ImageCorpus):
    def __init__(self, rows: Iterable[ListedImage | Problem], problems: Problems) -> None:
        listed = list(rows)
        self._rows: list[ListedImage] = []
        files = [row for row in listed if isinstance(row, ListedImage) and not row.stored]
        checked = iter(list(in_parallel(lambda n: _checked(files[n]), len(files), "headers")))
        for row in listed:
            if isinstance(row, ListedImage):
                row = _as_scanned(row, row.stored) if row.stored else next(checked)
            if isinstance(row, Problem):
                problems.add_for_sample(row)
            else:
                self._rows.append(row)
        self.ids: Sequence[str] = [row.id for row in self._rows]
        self.labels: Sequence[str] = [row.label for row in self._rows]
        self.paths = [row.path for row in self._rows]
        self.corpus_numbers: Sequence[int] = [row.corpus for row in self._rows]
        self.blocks: Blocks | None = None
        if any(members := [row.stored and row.stored.member for row in self._rows]):
            ids, sizes = np.array([(m.block, m.size) if m else (0, 0) for m in members]).T
            self.blocks = Blocks(ids, sizes)

    def file(self, index: int) -> str:
        if (row := self._rows[index]).stored:
            return row.stored.member.name
        return row.path if row.source == row.path else f"{row.path} ({row.source})"

    def stamp(self, index: int) -> str:
        row = self._rows[index]
        return str(tuple(row.stored.member)) if row.stored else file_stamp(row.path)

    def stored_size(self, index: int) -> int:
        """Zero if it is not known."""
        if stored := self._rows[index].stored:
            return 0 if stored.member.groups else stored.member.size
        with suppress(OSError):
            return os.path.getsize(self._rows[index].path)  # noqa: PTH202
        return 0

    def stored_bytes(self, index: int) -> AbstractContextManager[IO[bytes]]:
        row = self._rows[index]
        return open_member(row.stored.member) if row.stored else open(row.path, "rb")  # noqa: PTH123

    def picture(self, index: int) -> Image.Image:
        row = self._rows[index]
        with ExitStack() as stack:
            source = stack.enter_context(open_member(row.stored.member)) if row.stored else row.path
            with _opened(source, row.stored.member.name if row.stored else row.path) as stored:
                return _plain(ImageOps.exif_transpose(stored))


def upright_size(source: str | IO[bytes], name: str) -> tuple[int, int]:
    with _opened(source, name) as stored:
        # A PNG's own method would decode the image to look for late metadata.
        is_turned = Image.Image.getexif(stored).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (stored.height, stored.width) if is_turned else stored.size


def _as_scanned(row: ListedImage, stored: Stored) -> ListedImage | Problem:
    is_bad = isinstance(stored.header, str)
    return Problem(row.source, "unreadable", stored.header, refuses=True) if is_bad else row


def _checked(row: ListedImage) -> ListedImage | Problem:
    try:
        with _opened(row.path, row.path):
            return row
    except InputError as error:
        return Problem(row.source, "unreadable", str(error), refuses=True)


@contextmanager
def _opened(source: str | IO[bytes], name: str) -> Iterator[Image.Image]:
    try:
        with Image.open(source, formats=_FORMATS) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield picture
    except Image.DecompressionBombError:
        raise InputError(f"The image {name} has over {MAX_PIXELS:,} pixels. Shrink it.") from None
    except Exception as error:  # Pillow's decoders raise many kinds for a damaged file
        reason = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(
            f"Cannot read the image {name} ({reason}). Replace or remove it."
        ) from None


def _plain(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith(("I", "F")):  # convert() would clip these rather than scale them
        values = np.nan_to_num(np.asarray(picture, np.float32))
        scale = 1 / 257 if picture.mode != "F" else 255 if values.max() <= 1 else 1
        return Image.fromarray((values * scale).clip(0, 255).round().astype(np.uint8))
    mode = "L" if picture.mode in ("1", "L", "LA") else "RGB"
    if picture.has_transparency_data:
        paper = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(paper, picture.convert("RGBA"))
    return picture.convert(mode)


def to_pixels(picture: Image.Image, size: int | tuple[int, int], channels: int) -> np.ndarray:
    """The centre crop, as fp32 of shape (channels, height, width), from -1 to 1.

    `size` is the side of a square, or the width and the height.
    """
    width, height = size if isinstance(size, tuple) else (size, size)
    picture = picture.convert("L" if channels == 1 else "RGB")
    if picture.size != (width, height):
        picture = ImageOps.fit(picture, (width, height), Image.Resampling.BICUBIC)
    pixels = np.asarray(picture, np.float32).reshape(height, width, channels)
    return pixels.transpose(2, 0, 1) / 127.5 - 1


def to_picture(pixels: Tensor) -> Image.Image:
    levels = ((pixels.float().clamp(-1, 1) + 1) * 127.5).round().byte()
    return Image.fromarray(levels.permute(1, 2, 0).squeeze(2).cpu().numpy())
