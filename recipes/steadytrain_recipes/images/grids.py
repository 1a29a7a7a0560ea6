"""A preview: generated images side by side in one PNG file."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from steadytrain.data import to_picture

_GAP = 4


def save_grid(
    images: Sequence[Tensor], rows: int, stem: Path, cell: int, titles: Sequence[str] = ()
) -> Path:
    """Fill the grid column by column. Small images are enlarged to about `cell` pixels.

    The report lists the columns' `titles` under the picture.
    """
    height, width = images[0].shape[1:]
    scale = max(cell // max(width, height), 1)
    across, down = width * scale + _GAP, height * scale + _GAP
    grid = Image.new("RGB", (len(images) // rows * across + _GAP, rows * down + _GAP), "white")
    for number, pixels in enumerate(images):
        column, row = divmod(number, rows)
        picture = to_picture(pixels).resize((across - _GAP, down - _GAP), Image.Resampling.NEAREST)
        grid.paste(picture, (column * across + _GAP, row * down + _GAP))
    text = PngInfo()
    if titles:
        text.add_itxt("Description", "\n".join(titles).encode(errors="replace").decode())
    grid.save(path := stem.with_suffix(".png"), pnginfo=text)
    return path
