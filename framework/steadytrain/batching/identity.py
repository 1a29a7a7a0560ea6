"""Identify samples by name, so that reordering or moving them changes nothing."""

import hashlib
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from steadytrain.batching.dataset import LEAST_DISTINCT, Dataset

_FILES_PROBED, _BYTES_PROBED = 16, 2**18


@dataclass(frozen=True)
class Identities:
    names: list[str]
    depth: int
    """How many trailing parts of a path identify a sample. The folders above them may change."""
    hashes: np.ndarray
    contents: np.ndarray
    """A checksum of each transcript or class."""

    @classmethod
    def of(cls, dataset: Dataset, depth: int | None = None) -> "Identities | None":
        if (keys := dataset.sample_keys()) is None:
            return None
        names, contents = [], np.empty(len(dataset), np.uint64)
        for index, (name, content) in zip(range(len(dataset)), keys, strict=True):
            names.append(name)
            contents[index] = zlib.crc32(content.encode(errors="surrogatepass"))
        if (distinct := _count_distinct(names)) < LEAST_DISTINCT * len(names):
            names, distinct = list(_numbered(names)), len(names)
        if depth is None:
            depth = 1
            while _count_distinct(_tails(names, depth)) < distinct:
                depth += 1
        return cls(names, depth, hashed(_tails(names, depth)), contents)

    def fingerprint(self, indices: np.ndarray | slice = slice(None)) -> str:
        """A checksum of the samples that does not depend on their order."""
        return f"{int((self.hashes[indices] * (2 * self.contents[indices] + 1)).sum()):016x}"

    def probe(self, dataset: Dataset, indices: np.ndarray) -> str:
        """A checksum of the first bytes of a few files, chosen independently of their order."""
        checksum = 0
        for index in indices[np.argsort(self.hashes[indices])[:_FILES_PROBED]].tolist():
            file = Path(dataset.sample_file(index) or "")
            with suppress(OSError):  # the loader reports unreadable files
                if file.is_file():
                    with file.open("rb") as content:
                        checksum = zlib.crc32(content.read(_BYTES_PROBED), checksum)
        return f"{checksum:08x}"

    def order(self) -> str:
        return f"{zlib.crc32(self.hashes.tobytes()):08x}"


def hashed(names: Iterable[str]) -> np.ndarray:
    digests = bytearray()
    for name in names:
        digests += hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=8).digest()
    return np.frombuffer(digests, "<u8")


def _tails(names: Iterable[str], depth: int) -> Iterator[str]:
    return ("/".join(name.rsplit("/", depth)[-depth:]) for name in names)


def _count_distinct(names: Iterable[str]) -> int:
    return int(np.count_nonzero(np.diff(np.sort(np.fromiter(map(hash, names), np.int64))))) + 1


def _numbered(names: Iterable[str]) -> Iterator[str]:
    seen = Counter[str]()
    for name in names:
        seen[name] += 1
        yield f"{name} {seen[name]}"
