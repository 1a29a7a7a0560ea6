"""Turn a data path into shards, or into the places where plain files are to be looked for."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from steadytrain._util.paths import local_path
from steadytrain.batching.dataset import SplitName
from steadytrain.data.formats.patterns import expand, is_pattern, natural_order
from steadytrain.data.formats.shards.members import Media
from steadytrain.data.formats.split_names import (
    UNKNOWN,
    named_for,
    split_named,
    split_of,
    splits_named_in,
)
from steadytrain.errors import InputError, abridge

log = logging.getLogger(__name__)

# Compressed tars count, so that they get their own message.
_SUFFIX = re.compile(r"\.(parquet|pq|tar|tgz|tar\.(gz|bz2|xz|zst))$", re.IGNORECASE)
_PARQUET_SUFFIXES = (".parquet", ".pq")
_NUMBERED = re.compile(r"(?<!\d)0\d{2,}\.(tar|parquet)$|-of-\d", re.IGNORECASE)
_IN_SERIES = re.compile(
    r"(?P<stem>.*?)(?P<number>\d{1,9})(-of-(?P<total>\d{1,9})(-\w+)?)?\.(tar|parquet|pq)",
    re.IGNORECASE,
)
_DEPTH, _MANY_FILES = 4, 100


class Shards(NamedTuple):
    """Those of one split in one folder. They are read as one table."""

    files: tuple[Path, ...]

    @property
    def path(self) -> Path:
        return self.files[0]

    def __str__(self) -> str:
        return f"{self.path} and {len(self.files) - 1:,} more" if self.files[1:] else str(self.path)


class Finder(NamedTuple):
    media: Media
    find_plain: Callable[[Path, bool], Path | None]
    """The manifest or folder of the split in a place, given whether it has to be there."""
    is_plain: Callable[[Path], bool]
    """Whether a folder that holds shards has a usable corpus of plain files too."""
    has_reader: bool = False

    def find(
        self, paths: Path | str | Sequence[Path | str], split: SplitName, required: bool
    ) -> list[tuple[int, Path | Shards]]:
        """Each with the number of the path that it comes from."""
        places = map(local_path, [paths] if isinstance(paths, Path | str) else paths)
        return [
            (number, found)
            for number, place in enumerate(places)
            for found in self._find(place, split, required)
        ]

    def _find(self, path: Path, split: SplitName, required: bool) -> Iterator[Path | Shards]:
        if is_pattern(path):
            matches, required = self._matches(path, split, required)
            for are_shards, alike in groupby(matches, is_shard):
                if are_shards and not self.has_reader:
                    yield from _by_folder(_complete(list(alike), path) if required else [])
                else:
                    yield from (f for match in alike for f in self._find(match, split, required))
        elif self.has_reader:
            yield from filter(None, [self.find_plain(path, required)])
        elif is_shard(path):
            yield from _by_folder([path] if required else [])
        elif (shards := shards_in(path, self.media)) and not self.is_plain(path):
            yield from _by_folder(_complete(_of_split(shards, path, split, required)))
        elif found := self.find_plain(path, required):
            yield found

    def _matches(self, pattern: Path, split: SplitName, required: bool) -> tuple[list[Path], bool]:
        """Those for the split, and whether they have to hold it."""
        matches = expand(pattern)
        shards = _without_companions([match for match in matches if _SUFFIX.search(match.name)])
        if shards and not self.has_reader and re.search(r"[*?]", pattern.name):
            others = [str(match) for match in matches if not _SUFFIX.search(match.name)]
            if others and required:
                log.warning("Only the shards of %s are read, and not: %s", pattern, abridge(others))
            matches = shards
        base = Path(os.path.commonpath([match.parent for match in matches]))
        kinds = {split_of(match, base)[0] for match in matches}
        if kinds == {UNKNOWN} or (required and len(kinds) == 1):
            return matches, required
        if not (named := named_for(matches, base, split, required)) and required:
            raise InputError(f"Nothing that {pattern} matches is named for {split}. Narrow it.")
        return named, True


def is_parquet(path: Path) -> bool:
    start = _start(path)
    return start.startswith(b"PAR1") or (
        path.name.lower().endswith(_PARQUET_SUFFIXES) and not _is_tar(start)
    )


def is_shard(path: Path) -> bool:
    if _SUFFIX.search(path.name):
        return os.path.lexists(path) and not path.is_dir()
    start = _start(path)
    return start.startswith(b"PAR1\x15") or _is_tar(start)


def shards_in(folder: Path, media: Media) -> list[Path]:
    """Beside audio or images, an archive is more often their download than a shard."""
    shards, files, level = list[str](), 0, [str(folder)]
    for _ in range(_DEPTH):
        below = list[str]()
        for place in level:
            if files < _MANY_FILES or splits_named_in(Path(place).name):
                files += _list(place, media, shards, below)
        level = [] if files >= _MANY_FILES else below
    found = _without_companions([Path(shard) for shard in sorted(shards, key=natural_order)])
    if not (files or level):  # the folders that were not searched may hold files
        return found
    is_series = len(found) > 1 and all(re.search(r"\d\.\w+$", shard.name) for shard in found)
    if files < _MANY_FILES and (is_series or any(_NUMBERED.search(s.name) for s in found)):
        return found
    return list(filter(_is_named_as_a_table, found))


def _list(folder: str, media: Media, shards: list[str], subfolders: list[str]) -> int:
    """Adds to the two lists, and counts the audio or images."""
    files = 0
    with suppress(OSError), os.scandir(folder) as entries:  # the plain reader reports that error
        for entry in (entry for entry in entries if not entry.name.startswith(".")):
            if entry.is_dir():
                subfolders.append(entry.path)
            elif entry.name.lower().endswith(media.suffixes):
                files += 1
            elif _SUFFIX.search(entry.name):
                shards.append(entry.path)
    return files


def _is_named_as_a_table(shard: Path) -> bool:
    name = re.sub(r"[\d_-]+(of[\d_-]+)?$", "", shard.stem.lower())
    is_telling = name in ("metadata", "manifest") or split_named(name)
    return bool(is_telling) and shard.suffix.lower() in _PARQUET_SUFFIXES


def _without_companions(shards: list[Path]) -> list[Path]:
    """a.tar.gz is the download of a.tar, and img2dataset's a.parquet only lists its URLs."""
    names = set(map(str, shards))

    def is_companion(shard: str) -> bool:
        stem = _SUFFIX.sub("", shard)
        has_twin = f"{stem}.tar" in names or Path(f"{stem}_stats.json").exists()
        return has_twin and shard != f"{stem}.tar"

    return [shard for shard in shards if not is_companion(str(shard))]


def _of_split(shards: list[Path], folder: Path, split: SplitName, required: bool) -> list[Path]:
    named = named_for(shards, folder, split, required)
    if required and not named:
        raise InputError(
            f"Found no {split} data in {folder}. It holds {abridge(map(str, shards))}. Set "
            f"data.{split} to a glob of the shards to use, such as '{shards[0].parent}/*'."
        )
    subsets = sorted({str(folder.joinpath(*split_of(shard, folder)[1])) for shard in named})
    if len(subsets) > 1:  # languages, or versions that overlap
        raise InputError(
            f"{folder} holds several corpora. Set data.{split} to one of these, or to a list "
            f"[A,B]: {abridge(subsets, 20)}."
        )
    return named


def _complete(shards: list[Path], pattern: Path | None = None) -> list[Path]:
    """Refuses a numbered series that lacks a member, as an interrupted download leaves it."""
    if pattern and "*" not in str(pattern):  # a range says which ones it means
        return shards
    series = defaultdict(list)
    for shard in shards:
        if match := _IN_SERIES.fullmatch(shard.name):
            series[shard.parent, match["stem"], match["total"]].append(int(match["number"]))
    for (folder, stem, total), numbers in series.items():
        if pattern:  # it may pick a part of the series on purpose
            matches = filter(None, (_IN_SERIES.fullmatch(file.name) for file in folder.iterdir()))
            numbers = [int(m["number"]) for m in matches if m["stem"] == stem]
        first = min(min(numbers), 1) if total else min(numbers)
        count = int(total) if total else max(numbers) + 1 - first
        # Without a total, the numbers of a sparse series are names, such as years.
        if len(set(numbers)) < count and (total or count <= 2 * len(numbers)):
            present, first = set(numbers), 0 if total and max(numbers) < count else first
            lacking = next(n for n in range(first, first + count) if n not in present)
            raise InputError(
                f"{folder / stem}* has {len(present):,} of {count:,} shards, and lacks number "
                f"{lacking}. Restore the rest or, to use only some, list them or give their range "
                "in braces."
            )
    return shards


def _by_folder(shards: list[Path]) -> Iterator[Shards]:
    return (Shards(tuple(files)) for _, files in groupby(shards, lambda shard: shard.parent))


def _start(path: Path) -> bytes:
    with suppress(OSError):  # whoever reads it reports that
        if path.is_file():
            with path.open("rb") as file:
                return file.read(512)
    return b""


def _is_tar(start: bytes) -> bool:
    return start[257:263] in (b"ustar\0", b"ustar ") and b"\0" in start
