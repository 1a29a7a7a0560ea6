"""Images that are files."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from steadytrain.batching.problems import Problem, Problems
from steadytrain.data.cache import file_stamp
from steadytrain.data.threads import in_parallel
from steadytrain.errors import InputError

MAX_PIXELS = 150_000_000
# Detected from content. Not every format that Pillow knows: for EPS it would run Ghostscript.
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "PPM")


class ListedImage(NamedTuple):
    source: str
    """The metadata file and line, or else the image's path."""
    id: str
    path: str
    label: str
    repeats: int = 1


class ImageFiles:
    def __init__(self, rows: Iterable[ListedImage | Problem], problems: Problems) -> None:
        listed = list(rows)
        self._rows: list[ListedImage] = []
        for row in in_parallel(lambda index: _checked(listed[index]), len(listed), "headers"):
            if isinstance(row, Problem):
                problems.add_for_sample(row)
            else:
                self._rows.append(row)
        self.ids: Sequence[str] = [row.id for row in self._rows]
        self.labels: Sequence[str] = [row.label for row in self._rows]
        self.paths = [row.path for row in self._rows]

    def file(self, index: int) -> str:
        row = self._rows[index]
        return row.path if row.source == row.path else f"{row.path} ({row.source})"

    def stamp(self, index: int) -> str:
        return file_stamp(self._rows[index].path)

    def picture(self, index: int) -> Image.Image:
        with _opened(self._rows[index].path) as stored:
            return _plain(ImageOps.exif_transpose(stored))


def upright_size(path: str) -> tuple[int, int]:
    with _opened(path) as stored:
        # A PNG's own method would decode the image to look for late metadata.
        is_turned = Image.Image.getexif(stored).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (stored.height, stored.width) if is_turned else stored.size


def _checked(row: ListedImage | Problem) -> ListedImage | Problem:
    if isinstance(row, Problem):
        return row
    try:
        with _opened(row.path):
            return row
    except InputError as error:
        return Problem(row.source, "unreadable", str(error), refuses=True)


@contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=_FORMATS) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield picture
    except Image.DecompressionBombError:
        raise InputError(f"The image {path} has over {MAX_PIXELS:,} pixels. Shrink it.") from None
    except Exception as error:  # Pillow's decoders raise many kinds for a damaged file
        raise InputError(f"Cannot read the image {path} ({error}). Replace or remove it.") from None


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
