"""List the samples of a tar: members that share a name up to its first dot, as in WebDataset."""

import io
import json
import os
import re
import tarfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from steadytrain.data.formats.shards.members import (
    LIST_OF_TEXTS,
    MAX_MEMBER_BYTES,
    MAX_TEXT_BYTES,
    Media,
    Member,
    Sample,
    described,
    part_of,
    sample_name,
    shard_version,
)
from steadytrain.errors import InputError, MissingExtraError

_TEXT_SUFFIXES = (".txt", ".text", ".caption", ".cls", ".wrd", ".transcript", ".lab")
_MOST_MEMBERS_OF_A_SAMPLE = 16
_HIDDEN = re.compile(r"(^|/)\.(?!\.?/)")
_UNPACKERS = {b"\x1f\x8b": "gunzip", b"BZh9": "bunzip2", b"\xfd7zXZ": "unxz"}
_UNPACKERS |= {b"\x28\xb5\x2f\xfd": "unzstd"}


class _Entry(NamedTuple):
    name: str
    start: int
    size: int
    fault: str = ""


class _HeaderReader(io.BufferedReader):
    """tarfile reads a long name or an extended header at whatever size it claims."""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= MAX_TEXT_BYTES:
            raise tarfile.ReadError(f"a header claims {size} bytes")
        return super().read(size)


def scan_tar(path: str, media: Media, encoding: str | None) -> Iterator[Sample]:
    with _HeaderReader(io.FileIO(path)) as headers, Path(path).open("rb") as file:
        status = os.fstat(file.fileno())
        reader = _SampleReader(path, shard_version(status), file, media, encoding)
        for entries in _grouped(_entries(path, headers, status.st_size), media):
            yield reader.read(entries)


def _entries(path: str, file: _HeaderReader, size: int) -> Iterable[_Entry]:
    for magic, command in _UNPACKERS.items():
        if file.peek(8).startswith(magic):
            raise InputError(
                f"{path} is compressed, so its samples cannot be read in a shuffled order. "
                f"Decompress it to a plain .tar with {command}. There is no need to extract it."
            )
    entries, by_name, end = [], dict[str, _Entry](), 0
    try:
        with tarfile.open(fileobj=file, mode="r:") as tar:
            for member in tar:
                end, name = tar.offset, member.name.removeprefix("./")
                if member.size < 0 or end > size:
                    raise tarfile.ReadError(f"{name} has {member.size:,} bytes by its header")
                entry = _Entry(name, member.offset_data, member.size)
                if member.islnk() and (target := by_name.get(member.linkname)):
                    entry = target._replace(name=name)
                elif member.issparse() or not member.isreg():
                    fault = f"{name} is a link or a special file. Pack it with tar --dereference."
                    entry = _Entry(name, 0, 0, fault)
                by_name[member.name] = entry
                if not (member.isdir() or _HIDDEN.search(name)):
                    entries.append(entry)
    except (tarfile.TarError, ValueError, RecursionError) as error:
        raise InputError(_damaged(path, str(error))) from None
    # tarfile takes a header that is missing or damaged for the end of the archive.
    file.seek(end)
    if len(rest := file.read(MAX_TEXT_BYTES)) < tarfile.BLOCKSIZE:
        raise InputError(_damaged(path, "its end marker is missing"))
    if any(rest):
        raise InputError(_damaged(path, f"what follows byte {end:,} is not a member"))
    return entries


def _damaged(path: str, reason: str) -> str:
    return f"{path} is truncated, damaged or not a tar ({reason}). Download or write it again."


def _grouped(entries: Iterable[_Entry], media: Media) -> Iterator[list[_Entry]]:
    """A sample's members need not be neighbours, as they are not in a tar of a folder."""
    groups, latest = [], dict[str, dict[str, _Entry]]()
    for entry in entries:
        key = _key_and_column(entry.name)[0]
        if key not in latest or entry.name in latest[key]:
            latest[key] = {}
            groups.append(latest[key])
        latest[key][entry.name] = entry
    for group in groups:
        by_stem = defaultdict(list)
        for entry in group.values():
            by_stem[entry.name.rpartition(".")[0]].append(entry)
        # a.1.wav with a.1.txt and a.2.wav are two samples. a.clean.wav, a.noisy.wav and a.txt: one.
        with_files = [p for p in by_stem.values() if any(_is_media(e.name, media) for e in p)]
        are_paired = sum(len(part) > 1 for part in with_files) > 1
        if len(with_files) == len(by_stem) or are_paired or len(group) > _MOST_MEMBERS_OF_A_SAMPLE:
            yield from by_stem.values()
        else:
            yield list(group.values())


def _key_and_column(name: str) -> tuple[str, str]:
    folder, slash, base = name.rpartition("/")
    stem, _, column = base.partition(".")
    return folder + slash + stem, column


def _is_media(name: str, media: Media) -> bool:
    return name.lower().endswith(media.suffixes)


class _SampleReader(NamedTuple):
    shard: str
    version: int
    file: IO[bytes]
    media: Media
    encoding: str | None

    def read(self, entries: list[_Entry]) -> Sample:
        """Members of other kinds, such as pickles, are never opened."""
        files = [entry for entry in entries if _is_media(entry.name, self.media)]
        texts = [entry for entry in entries if entry.name.lower().endswith(_TEXT_SUFFIXES)]
        objects = [entry for entry in entries if entry.name.lower().endswith(".json")]
        sample = Sample(sample_name(self.shard, (files or entries)[0].name), {}, {})
        if not files:
            return sample
        try:
            for entry in files:
                member = Member(self.shard, self.version, entry.start, entry.size, file=entry.name)
                content = self._content(entry, MAX_MEMBER_BYTES)
                sample.files[_column(entry, files)] = described(member, content, self.media)
            for entry in objects:
                sample.values.update(self._object(entry))
            sample.values.update({_column(entry, texts): self._text(entry) for entry in texts})
        except MissingExtraError:
            raise
        except InputError as error:
            return sample._replace(fault=str(error))
        return sample

    def _content(self, entry: _Entry, limit: int) -> IO[bytes]:
        if entry.fault:
            raise InputError(entry.fault)
        if entry.size > limit:
            raise InputError(
                f"{entry.name} has {entry.size:,} bytes, and the limit is {limit:,}. Split the "
                "sample, or remove it."
            )
        return part_of(self.file, entry.start, entry.size)

    def _text(self, entry: _Entry) -> str:
        encoding = self.encoding or "utf-8"
        try:
            return self._content(entry, MAX_TEXT_BYTES).read().decode(encoding).strip("\ufeff")
        except UnicodeError:
            fix = "Save it as UTF-8, or set data.encoding."
            raise InputError(f"{entry.name} is not {encoding} text. {fix}") from None

    def _object(self, entry: _Entry) -> dict[str, Any]:
        try:
            values = json.loads(self._text(entry), strict=False)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "it is nested too deeply or too large")
            raise InputError(f"{entry.name} is not JSON ({reason}). Fix it.") from None
        if not isinstance(values, dict):
            raise InputError(f'{entry.name} should hold one object, such as {{"text": "a"}}.')
        return {
            name: value
            for name, value in values.items()
            if not isinstance(value, dict if LIST_OF_TEXTS.search(name) else dict | list)
        }


def _column(entry: _Entry, alike: list[_Entry]) -> str:
    """The suffix, such as `txt`. Only several of a kind need more, such as `normalized.txt`."""
    column = _key_and_column(entry.name)[1].lower()
    suffix = column.rpartition(".")[2]
    return column if sum(e.name.lower().endswith(f".{suffix}") for e in alike) > 1 else suffix
