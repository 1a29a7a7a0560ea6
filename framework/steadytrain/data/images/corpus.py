"""Detect the layout of an image corpus, read it, and inspect it."""

import bisect
import hashlib
import logging
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image
from pydantic import PositiveFloat

from steadytrain._util.process import in_parallel
from steadytrain._util.text import decoding_as
from steadytrain.batching.config import DataConfig
from steadytrain.batching.dataset import Blocks, Contents, SplitName
from steadytrain.batching.problems import Inspection, Problem, Problems
from steadytrain.data.cache import probe
from steadytrain.data.formats.images import folders, shards
from steadytrain.data.formats.images.idx import IdxImages, is_idx
from steadytrain.data.formats.shards.finding import Finder, Shards
from steadytrain.data.formats.shards.rows import limit_buffer, scan_all
from steadytrain.data.formats.split_names import (
    EVAL,
    are_splits_of_one_corpus,
    split_kind,
    split_named,
    splits_named_in,
)
from steadytrain.data.images.files import ImageCorpus, ImageFiles
from steadytrain.errors import InputError, abridge
from steadytrain.fields import Names

log = logging.getLogger(__name__)


class ImageDataConfig(DataConfig):
    free_on_resume = ("disk_cache_gb",)

    label_column: Names = []  # noqa: RUF012 (pydantic copies defaults)
    """The column of a metadata file that holds the class, or `none` to train without classes."""
    reader: str | None = None
    """The dotted path of a function that takes a path, and yields a dict for each image."""
    disk_cache_gb: PositiveFloat | None = None
    """Other runs' cached latents are removed, oldest first, down to this total. Null: none are."""


def read_images(
    paths: Path | str | Sequence[Path | str],
    split: SplitName,
    required: bool = True,
    config: ImageDataConfig | None = None,
    problems: Problems | None = None,
    classes: Collection[str] = (),
) -> ImageCorpus | None:
    """Read folders of images, metadata, shards or IDX files, or one split of a folder of those.

    Returns None if the folders lack a split that is not required. Given `problems`, it adds to
    them; otherwise it raises or warns. `classes` are the model's, if it has some already.
    """
    config = config or ImageDataConfig()
    found_problems = problems or Problems(config.skip_bad_samples)
    sources = find_splits(paths, split, required, config, bool(config.reader))
    if not required and sources and all(_lacks_classes(source, config) for _, source in sources):
        log.warning("The %s images in %s have no classes, and are not used.", split, sources[0][1])
        return None
    with decoding_as(config.encoding) as decoding:
        names = folders.ClassNames(classes)
        parts = [_read(source, split, config, found_problems, names) for _, source in sources]
    found_problems.notes += decoding.notes
    if not problems:
        found_problems.refuse_or_warn()
    if parts and not (any(part.ids for part in parts) or found_problems.refusals):
        raise InputError(f"{sources[-1][1]} has no usable {split} images.")
    return _Joined(parts, [n for n, _ in sources]) if len(parts) > 1 else next(iter(parts), None)


def inspect_images(corpus: ImageCorpus, problems: Problems, title: str) -> Inspection:
    def content(index: int) -> bytes | InputError:
        try:
            return _digest(corpus, index)
        except InputError as error:
            return error

    inspection = Inspection(len(corpus.ids), problems, classes=dict(Counter(corpus.labels)))
    first_with_id: dict[str, int] = {}
    for index, found in enumerate(in_parallel(content, len(corpus.ids), title)):
        name, file = corpus.ids[index], corpus.file(index)
        if (first := first_with_id.setdefault(name, index)) != index:
            problems.add(Problem(file, "duplicate_id", f"{corpus.file(first)} is also {name}."))
        if isinstance(found, InputError):
            problems.add(Problem(file, "unreadable", str(found)))
            inspection.unreadable[index] = str(found)
        else:
            inspection.contents.setdefault(found, file)
    return inspection


def image_contents(corpus: ImageCorpus, rows: Sequence[int] | None = None) -> Contents | None:
    """For `Dataset.contents`. `rows` has the image of each sample, if they are not the same."""
    if not isinstance(corpus, ImageFiles | IdxImages | _Joined):
        return None
    return _ImageContents(corpus, range(len(corpus.ids)) if rows is None else rows)


class _ImageContents:
    def __init__(self, corpus: "ImageFiles | IdxImages | _Joined", rows: Sequence[int]) -> None:
        self._corpus, self._rows, self._size = corpus, rows, cache(corpus.stored_size)

    def lengths(self, indices: np.ndarray) -> np.ndarray:
        return np.array([self._size(self._rows[index]) for index in indices.tolist()])

    def probe(self, index: int) -> bytes:
        with suppress(OSError), self._corpus.stored_bytes(self._rows[index]) as content:
            return probe(content)
        return b""

    def digest(self, index: int) -> bytes:
        return _digest(self._corpus, self._rows[index])


def _digest(corpus: ImageCorpus, index: int) -> bytes:
    return hashlib.blake2b(corpus.picture(index).tobytes(), digest_size=12).digest()


class _Joined(ImageCorpus):
    def __init__(self, parts: list[ImageFiles | IdxImages], numbers: list[int]) -> None:
        self._parts, self._starts = parts, [0, *accumulate(len(part.ids) for part in parts)]
        self.ids: Sequence[str] = [f"{n}/{name}" for n, p in enumerate(parts) for name in p.ids]
        self.labels: Sequence[str] = [label for part in parts for label in part.labels]
        self.paths = [path for part in parts for path in part.paths]
        self.corpus_numbers = np.repeat(numbers, np.diff(self._starts))
        self.blocks: Blocks | None = None
        if any(part.blocks for part in parts):
            each = (part.blocks or np.zeros((2, len(part.ids)), int) for part in parts)
            self.blocks = Blocks(*np.concatenate(list(each), axis=1))

    def file(self, index: int) -> str:
        part, row = self._place(index)
        return part.file(row)

    def stamp(self, index: int) -> str:
        part, row = self._place(index)
        return part.stamp(row)

    def picture(self, index: int) -> Image.Image:
        part, row = self._place(index)
        return part.picture(row)

    def stored_size(self, index: int) -> int:
        part, row = self._place(index)
        return part.stored_size(row)

    def stored_bytes(self, index: int) -> AbstractContextManager[IO[bytes]]:
        part, row = self._place(index)
        return part.stored_bytes(row)

    def _place(self, index: int) -> tuple[ImageFiles | IdxImages, int]:
        part = bisect.bisect(self._starts, index) - 1
        return self._parts[part], index - self._starts[part]


def _lacks_classes(source: Path | Shards, config: ImageDataConfig) -> bool:
    if not isinstance(source, Shards) or config.label_column == ["none"]:
        return False
    return shards.is_unlabelled(source, folders.label_role(config.label_column), config)


def _read(
    source: Path | Shards,
    split: SplitName,
    config: ImageDataConfig,
    problems: Problems,
    names: folders.ClassNames,
) -> ImageFiles | IdxImages:
    if isinstance(source, Shards):
        column = config.label_column
        rows = shards.with_folder_labels(
            shards.image_rows(source, folders.label_role(column), config), names
        )
        if not rows:
            raise InputError(f"{source} holds no images.")
        return ImageFiles(
            folders.list_metadata(source.path, split, config, column, problems, rows), problems
        )
    if config.reader:
        return ImageFiles(
            folders.list_own(config.reader, source, split, config, problems), problems
        )
    if source.is_dir():
        return ImageFiles(folders.list_folder(source, names), problems)
    if is_idx(source):
        return IdxImages(source)
    listed = folders.list_metadata(source, split, config, config.label_column, problems)
    return ImageFiles(listed, problems)


def find_splits(
    paths: Path | str | Sequence[Path | str],
    split: SplitName,
    required: bool,
    config: DataConfig,
    has_reader: bool,
) -> list[tuple[int, Path | Shards]]:
    """Each with the number of the path that it comes from. Shards are scanned too."""
    finder = Finder(
        shards.IMAGES,
        lambda path, required: _find(path, split, required, has_reader),
        shards.has_plain_corpus,
        has_reader,
    )
    sources = finder.find(paths, split, required)
    limit_buffer(config)
    scan_all([source for _, source in sources], shards.IMAGES, config)
    return sources


def _find(path: Path, split: SplitName, required: bool, has_reader: bool = False) -> Path | None:
    """The file or folder that holds the split."""
    if not path.exists():
        raise InputError(f"There is no {path}. Fix the path of the {split} data.")
    if has_reader:
        return path if required else None
    if not path.is_dir():
        return path
    children = folders.visible(path)
    subfolders = [child for child in children if child.is_dir()]
    if metadata := folders.metadata_in(path):
        return metadata if required else None
    if idx_files := [file for file in path.glob("[!.]*images?idx3*") if file.is_file()]:
        found = [file for file in idx_files if split in splits_named_in(file.name)]
    elif _are_splits(subfolders):
        found = [folder for folder in subfolders if split_named(folder.name) == split]
        # `eval` never takes the place of a held-out share, which stored runs rely on.
        for kind in (split, EVAL) if split == "test" else (split,):
            found = found or [folder for folder in subfolders if split_kind(folder.name) == kind]
    elif len(subfolders) == 1 and not any(map(folders.is_image, children)) and _wraps(*subfolders):
        return _find(subfolders[0], split, required)
    else:
        return path if required else None
    # A file and its gzipped twin are the same data.
    found = sorted({file.name.removesuffix(".gz"): file for file in sorted(found)}.values())
    if len(found) > 1:
        raise InputError(f"Set data.{split} to one of these: {abridge(map(str, found))}.")
    if not found and required:
        raise InputError(
            f"{path} has no {split} split. Set data.{split} to a file or folder in it."
        )
    if found and found[0].is_dir():  # inside a split, a folder named train holds trains
        return folders.metadata_in(found[0]) or found[0]
    return found[0] if found else None


def _are_splits(subfolders: list[Path]) -> bool:
    """A `train` folder of images whose only siblings are like `car` and `bus` is a class."""
    names = [folder.name for folder in subfolders]
    if "train" in map(split_kind, names) and are_splits_of_one_corpus(names):
        return True
    named = [folder for folder in subfolders if split_named(folder.name)]
    if len(named) != 1:
        return bool(named)
    return len(subfolders) == 1 or not any(map(folders.is_image, folders.visible(named[0])))


def _wraps(folder: Path) -> bool:
    """Whether this is a lone folder around the splits or classes, as unpacking an archive makes."""
    return bool(folders.metadata_in(folder)) or not any(
        map(folders.is_image, folders.visible(folder))
    )
