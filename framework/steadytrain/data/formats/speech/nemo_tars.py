"""NeMo's tarred sets: a manifest whose audio files are members of the tars beside it."""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from steadytrain.batching.problems import Problem
from steadytrain.data.audio.reading import AUDIO
from steadytrain.data.formats.patterns import natural_order
from steadytrain.data.formats.shards.finding import Shards
from steadytrain.data.formats.shards.members import Member, Stored
from steadytrain.data.formats.shards.rows import stored
from steadytrain.data.formats.shards.scans import Scans
from steadytrain.data.formats.speech.sources import audio_locator
from steadytrain.data.formats.tables.json_rows import Row
from steadytrain.data.speech.config import SpeechDataConfig

MANIFEST = "tarred_audio_manifest"
_SHARDED, _COLUMN = "sharded_manifests", "audio_filepath"
# NeMo stores a recording once, and renames it in the rows of its later segments.
_SEGMENT = re.compile(r"-sub\d+(?=(\.\w+)?$)")
_ENTRY = np.dtype(
    [(name, np.int64) for name in ("name", "tar", "version", "start", "size", "rate")]
    + [("seconds", float)]
)


def manifests_of(shards: Shards) -> list[Path]:
    """Empty if these are not NeMo's tars."""
    folder = shards.path.parent
    if shards.path.suffix != ".tar":
        return []
    # Adding shards to a set writes NAME_version_1.json, which lists the earlier ones too.
    versions = sorted(folder.glob(f"{MANIFEST}_version_*.json"), key=lambda f: int(_number(f) or 0))
    whole = versions[-1:] or sorted(folder.glob(f"{MANIFEST}.json*"))[:1]
    parts = (folder / _SHARDED / f"manifest_{_number(tar)}.json" for tar in shards.files)
    return whole or list(filter(Path.is_file, parts))


def own_tar(listing: Path | Shards) -> Shards | None:
    """If this is one of the sharded manifests."""
    if isinstance(listing, Shards) or (folder := listing.absolute().parent).name != _SHARDED:
        return None
    tar = folder.with_name(f"audio_{_number(listing)}.tar")
    return Shards((tar,)) if tar.is_file() else None


def tars_of(manifest: Path, first: dict[str, Any], config: SpeechDataConfig) -> list[Path]:
    """Empty unless the manifest, whose first row is `first`, is of a tarred set."""
    is_tarred = _COLUMN in first and ("shard_id" in first or manifest.name.startswith(MANIFEST))
    if not is_tarred or audio_locator(manifest, config).find(str(first[_COLUMN])):
        return []
    if own := own_tar(manifest):
        return list(own.files)
    folder = manifest.absolute().parent
    return _tars_in(folder) or _tars_in(folder.parent)


def with_members(
    rows: Iterable[Row | Problem], tars: Sequence[Path], config: SpeechDataConfig
) -> Iterator[Row | Problem]:
    """Each row with its member in place of its path. Rows of the set's other tars are left out."""
    members = _Members(tars, Scans(AUDIO, config.encoding))
    own = set(map(_number, tars))
    present = functools.cache(lambda: set(map(_number, _tars_in(tars[0].parent))))
    for row in rows:
        if isinstance(row, Problem) or not isinstance(name := row[1].get(_COLUMN), str):
            yield row
            continue
        (source, values), number = row, str(row[1].get("shard_id"))
        if number not in own and number in present():
            continue
        if found := members.find(name, number) or members.find(_SEGMENT.sub("", name), number):
            yield source, {"id": name} | values | {_COLUMN: found}
        else:
            tar = f"the tar numbered {number}" if "shard_id" in values else "any tar"
            message = f"{name[:200]} is not in {tar} in {tars[0].parent}. Restore that tar."
            yield Problem(source, "missing", message, refuses=True)


class _Members:
    """Found by a hash of the name, as a dict of ten million members would take gigabytes."""

    def __init__(self, tars: Sequence[Path], scans: Scans) -> None:
        scans.prepare(tars)
        self._tars = [(str(tar.absolute()), _number(tar)) for tar in tars]
        self._faults: dict[tuple[int, int], str] = {}
        parts = [np.array(list(self._of(n, scans)), _ENTRY) for n in range(len(tars))]
        entries = np.concatenate(parts)
        self._entries = entries[np.argsort(entries["name"], kind="stable")]
        self._names = self._entries["name"].copy()

    def _of(self, tar: int, scans: Scans) -> Iterator[tuple[Any, ...]]:
        for sample in scans.samples(Path(path := self._tars[tar][0])):
            for member, header in (stored(path, file) for file in sample.files.values()):
                if isinstance(header, str):
                    self._faults[tar, member.start], header = header, (0.0, 0)
                yield _key(member.file), tar, *member[1:4], header[1], header[0]

    def find(self, name: str, shard_id: str) -> Stored | None:
        first, end = self._names.searchsorted([key := _key(name), key + 1]).tolist()
        if not (alike := self._entries[first:end].tolist()):
            return None
        own = (entry for entry in alike if self._tars[entry[1]][1] == shard_id)
        _, tar, version, start, size, rate, seconds = next(own, alike[0])
        member = Member(self._tars[tar][0], version, start, size, file=name)
        return Stored(member, self._faults.get((tar, start), (seconds, rate)))


def _key(name: str) -> int:
    """Without the suffix, as a manifest keeps the old one of audio that was recoded."""
    return hash(name.rpartition(".")[0] or name)


def _tars_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!.]*.tar"), key=lambda tar: natural_order(tar.name))


def _number(file: Path) -> str:
    """As in audio_12.tar and manifest_12.json."""
    numbers = re.findall(r"\d+", file.name)
    return str(int(numbers[-1])) if numbers else ""
