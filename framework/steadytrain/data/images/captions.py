"""Captioned images: with a text file beside each, in kohya's folders, or in a metadata file."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveFloat

from steadytrain._util.process import in_parallel
from steadytrain._util.text import decode_together, decoding_as, whole_text
from steadytrain.batching.config import DataConfig
from steadytrain.batching.dataset import SplitName
from steadytrain.batching.problems import Problem, Problems, bad_row
from steadytrain.data.formats.images import folders, shards
from steadytrain.data.formats.images.tool_layouts import (
    Subset,
    is_companion,
    reasons_to_skip,
    subset_of,
)
from steadytrain.data.formats.shards.finding import Shards
from steadytrain.data.formats.tables.columns import Role
from steadytrain.data.images.corpus import find_splits
from steadytrain.data.images.files import ImageFiles, ListedImage, upright_size
from steadytrain.errors import InputError
from steadytrain.fields import Names

_SUFFIXES = (".txt", ".caption")
# kohya's own metadata is an object whose keys are the images, which the table reader calls "id".
_IMAGE = Role([*folders.FILE_COLUMN.usual, "id"], required=True)
_CAPTION_NAMES = [
    "text caption prompt",
    "captions sentences sentencesraw description alt alttext additionalfeature tags",
    "txt",
]

Listing = Iterator[ListedImage | Problem]
MAX_CAPTION_BYTES = 100_000
CaptionLines = Literal["join", "first", "alternatives"]
# Other trainers replace these. Here the model would learn them as words.
_SYNTAX = {
    "ai-toolkit's placeholder for a trigger word": re.compile(r"\[(trigger|name)\]"),
    "a wildcard": re.compile(r"\{[^{}|]*\|[^{}]*\}"),
    "a separator for kohya's tag shuffling": re.compile(r"\|\|\||;;;"),
}


class CaptionDataConfig(DataConfig):
    free_on_resume = ("caption_lines", "literal_captions", "disk_cache_gb")

    caption_column: Names = []  # noqa: RUF012 (pydantic copies defaults)
    """The column of a metadata file that holds the caption, if its name is not a standard one."""
    default_caption: str | None = None
    """For images that have none. Null: they get an empty one, and a warning."""
    caption_lines: CaptionLines | None = None
    """What the lines of a caption file are: `alternatives`, of which one is drawn each time, a
    `first` one and notes, or parts to `join`. Null refuses a file of several lines."""
    literal_captions: bool = False
    """Take `[trigger]`, `{a|b}` and other trainers' syntax as text. Otherwise it is refused."""
    reader: str | None = None
    """The dotted path of a function that takes a path, and yields a dict for each image."""
    disk_cache_gb: PositiveFloat | None = 100.0
    """The limit on cached latents and text embeddings. Other runs' go first, oldest first."""


class CaptionedImages(ImageFiles):
    """What `read_captioned` returns. It is an `ImageCorpus` whose labels are the captions."""

    @property
    def captions(self) -> Sequence[str]:
        return self.labels

    @cached_property
    def alternatives(self) -> list[tuple[str, ...]]:
        """All the captions of each image. The first is the one in `captions`."""
        return [(row.label, *row.other_labels) for row in self._rows]

    @cached_property
    def repeats(self) -> list[int]:
        """How often each image is to be used in an epoch."""
        return [row.repeats for row in self._rows]

    @cached_property
    def sizes(self) -> list[tuple[int, int]]:
        """Each image's width and height."""
        return list(in_parallel(lambda n: _size(self._rows[n]), len(self._rows), "sizes"))


def read_captioned(
    paths: Path | str | Sequence[Path | str],
    split: SplitName,
    required: bool = True,
    config: CaptionDataConfig | None = None,
    problems: Problems | None = None,
) -> CaptionedImages | None:
    """As `read_images`. A caption comes from the metadata, a text file or the folder's name."""
    config = config or CaptionDataConfig()
    found = problems or Problems(config.skip_bad_samples)
    if not (sources := find_splits(paths, split, required, config, bool(config.reader))):
        return None
    lister, rows = _Lister(split, config, found), list[ListedImage | Problem]()
    with decoding_as(config.encoding) as decoding:
        for number, (corpus, source) in enumerate(sources):
            listed = _renamed(lister.list(source), f"{number}/" * (len(sources) > 1))
            rows += (r if isinstance(r, Problem) else r._replace(corpus=corpus) for r in listed)
    found.notes += decoding.notes
    images = CaptionedImages(rows, found)
    if images.ids and not any(images.captions) and config.default_caption is None:
        raise InputError(
            f"No image in {sources[0][1]} has a caption. Write each one's in a .txt file of the "
            "same name, or set data.caption_column or data.default_caption."
        )
    if not problems:
        found.refuse_or_warn()
    if not (images.ids or found.refusals):
        raise InputError(f"{sources[-1][1]} has no usable {split} images.")
    return images


class _Lister:
    def __init__(self, split: SplitName, config: CaptionDataConfig, problems: Problems) -> None:
        self._split, self._config, self._problems = split, config, problems
        self._caption_files: dict[Path, dict[str, Path]] = {}
        self._decoded: set[Path] = set()

    def list(self, source: Path | Shards) -> Listing:
        if isinstance(source, Path) and source.is_dir() and not self._config.reader:
            self._decoded.update(files := [*source.glob("**/[!.]*")])
            _decode_together(files)
            return self._folder(source)
        return self._table(source)

    def _folder(self, root: Path) -> Listing:
        entries = list(folders.files_below(root, stops_at_tables=True))
        images = defaultdict[Path, list[Path]](list)
        for file in entries:
            if folders.is_image(file) and not is_companion(file):
                images[file.parent].append(file)
        beside = {image: self._files_beside(image) for found in images.values() for image in found}
        captions = {file for files in beside.values() for file in files}
        skipped = reasons_to_skip(root, images, {image for image in beside if beside[image]})
        for (folder, why), count in Counter((i.parent, why) for i, why in skipped.items()).items():
            yield Problem(str(folder), "not_trained_on", f"{count:,} images are skipped: {why}.")
        for file in entries:
            name = file.relative_to(root).as_posix()
            if folders.is_metadata(file):
                yield from _renamed(self._table(file), name.removesuffix(file.name))
            elif file in beside:
                yield from () if file in skipped else self._image(str(file), name, file)
            elif folders.is_image(file):
                yield Problem(str(file), "companion", "a mask or control image is not trained on.")
            elif file not in captions:
                message = "it is neither an image nor an image's caption, and is skipped."
                yield Problem(str(file), "stray_file", message)

    def _table(self, source: Path | Shards) -> Listing:
        config, path = self._config, source.path if isinstance(source, Shards) else source
        role = Role(_CAPTION_NAMES, "data.caption_column", config.caption_column, takes_lists=True)
        table = folders.Table(path, {"image": _IMAGE, "caption": role}, config)
        rows = shards.image_rows(source, role, config) if isinstance(source, Shards) else None
        for row in table.images(rows or table.rows(config.reader), self._split, self._problems):
            if isinstance(row, Problem):
                yield row
                continue
            image, file = row[0], Path(row[0].path)
            try:
                texts = captions_in_cell(row[1].get("caption"))
            except ValueError as error:
                yield bad_row(image.source, str(error))
                continue
            if image.stored:
                yield from self._captioned(image, texts, "Add one")
            else:
                is_below = file.absolute().is_relative_to(table.folder.absolute())
                yield from self._image(image.source, image.id, file, texts, reads_folder=is_below)

    def _image(
        self,
        source: str,
        name: str,
        image: Path,
        given: Sequence[str] = (),
        reads_folder: bool = True,
    ) -> Listing:
        """Captions that are `given` come before those of a file, and then of the folder's name."""
        subset = subset_of(image.parent) if reads_folder else Subset()
        if not subset.repeats:
            yield Problem(source, "no_repeats", "its folder's name asks for 0 repeats of it.")
            return
        found, files = list[list[str]](), [] if given else self._files_beside(image)
        for file in files:
            try:
                found += filter(None, [captions_in_file(_read(file), self._config.caption_lines)])
            except (InputError, ValueError) as error:
                named = image if isinstance(error, InputError) else file
                yield Problem(str(named), "bad_caption", str(error), refuses=True)
                return
        if any(other != found[0] for other in found):
            yield Problem(str(files[1]), "unused_caption", f"{files[0].name} is used instead.")
        listed = ListedImage(source, name, str(image), "", subset.repeats)
        captions = given or (found[0] if found else tidied([subset.caption]))
        yield from self._captioned(listed, captions, f"Write {image.stem}.txt")

    def _captioned(self, image: ListedImage, captions: Sequence[str], fix: str) -> Listing:
        default = self._config.default_caption
        captions = captions or tidied([default or ""])
        for caption in captions:
            if fault := fault_of(caption, self._config.literal_captions):
                yield bad_row(image.source, fault)
                return
        if not captions and default is None:
            message = (
                f"it has no caption, so it trains with an empty one. {fix}, or set "
                "data.default_caption."
            )
            yield Problem(image.source, "missing_caption", message)
        first, *others = captions or [""]
        yield image._replace(label=first, other_labels=tuple(others))

    def _files_beside(self, image: Path) -> Sequence[Path]:
        """As in a.txt, a.caption and a.png.txt."""
        if (folder := image.parent) not in self._caption_files:
            files = (f for f in folders.visible(folder) if f.suffix.lower() in _SUFFIXES)
            self._caption_files[folder] = {_composed(f.stem) + f.suffix.lower(): f for f in files}
            listed = self._caption_files[folder].values()
            _decode_together(file for file in listed if file not in self._decoded)
        names = (_composed(stem) + end for end in _SUFFIXES for stem in (image.stem, image.name))
        return list(filter(None, map(self._caption_files[folder].get, names)))


def _size(image: ListedImage) -> tuple[int, int]:
    return tuple(image.stored.header) if image.stored else upright_size(image.path, image.path)


def _decode_together(files: Iterable[Path]) -> None:
    """Except those that are refused one by one, or that are in UTF-16, which shows by itself."""
    captions = (file for file in files if file.suffix.lower() in _SUFFIXES and file.is_file())
    small = (file for file in captions if file.stat().st_size <= MAX_CAPTION_BYTES)
    decode_together(f for f in small if os.access(f, os.R_OK) and b"\0" not in f.read_bytes())


def _read(file: Path) -> str:
    if file.is_file() and file.stat().st_size > MAX_CAPTION_BYTES:
        raise InputError(f"{file} has over {MAX_CAPTION_BYTES:,} bytes. Put one caption in it.")
    return whole_text(file)


def _renamed(rows: Listing, prefix: str) -> Listing:
    return (row if isinstance(row, Problem) else row._replace(id=prefix + row.id) for row in rows)


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def captions_in_file(text: str, lines: CaptionLines | None) -> list[str]:
    """A line that ends with a comma goes on in the next. Raises ValueError with the fix."""
    found = tidied(re.split(r"(?<![,\s])\s*[\r\n](?!\s*,)", text))
    if len(found) > 1 and lines is None:
        raise ValueError(
            f"it has {len(found)} lines, which tools read in different ways. Set "
            "data.caption_lines to alternatives (one is drawn each time), first or join."
        )
    return (
        [" ".join(found)] if found and lines == "join" else found[: 1 if lines == "first" else None]
    )


def captions_in_cell(value: Any) -> list[str]:
    """A list holds alternatives, as in COCO. Raises ValueError with the fix."""
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(each, str | int | None) for each in values):
        raise ValueError("the caption is not text. Give each row a text, or a list of texts.")
    return tidied([str(each) for each in values if each is not None])


def fault_of(caption: str, is_literal: bool) -> str | None:
    """With its fix."""
    if len(caption) > MAX_CAPTION_BYTES:
        return f"the caption has over {MAX_CAPTION_BYTES:,} characters."
    for meaning, pattern in () if is_literal else _SYNTAX.items():
        if found := pattern.search(caption):
            return (
                f"the caption has {found[0][:60]}, {meaning}, which is not supported. Write the "
                "plain words or, if it is meant as text, set data.literal_captions=true."
            )
    return None


def tidied(texts: list[str]) -> list[str]:
    """Without empty ones."""
    return [unicodedata.normalize("NFC", " ".join(text.split())) for text in texts if text.strip()]
