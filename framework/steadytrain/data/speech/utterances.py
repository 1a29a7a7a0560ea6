"""The rows that readers yield, and the validated utterances made from them."""

import copy
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, Literal, NamedTuple

import numpy as np

from steadytrain.batching.dataset import LEAST_DISTINCT
from steadytrain.data.audio.reading import Clip
from steadytrain.data.tables.split_columns import Mark


class Listed(NamedTuple):
    """An utterance as a manifest gives it. Nothing is checked yet."""

    source: str
    id: str
    audio: str
    """As written: a path, a URL, or a command that ends with a pipe."""
    text: str
    speaker: str = ""
    offset: float = 0.0
    duration: float | None = None
    extent: Literal["whole", "seconds", "samples"] = "whole"
    """`whole`: no start is stated, so the duration should be the file's. Otherwise the unit."""
    channel: int | None = None
    split: Mark | None = None
    cut: dict[str, Any] | None = None
    """A Lhotse cut that only Lhotse can render."""


@dataclass(frozen=True, slots=True)
class Utterance:
    id: str
    clip: Clip
    text: str
    source: str
    """The manifest and its line, for messages."""
    speaker: str | None = None


class Utterances:
    """Packed into a few large arrays. Forked loader workers share those, but copy small objects."""

    def __init__(self, chunks: Iterable["Chunk"]) -> None:
        self._chunks = [chunk for chunk in chunks if len(chunk.seconds)]
        self._starts = np.cumsum([0, *(len(chunk.seconds) for chunk in self._chunks)])
        self.seconds = np.concatenate([np.zeros(0), *(chunk.seconds for chunk in self._chunks)])

    def __len__(self) -> int:
        return len(self.seconds)

    def __getitem__(self, index: int) -> Utterance:
        number = int(np.searchsorted(self._starts, index, side="right")) - 1
        return self._chunks[number].utterance(index - self._starts[number])

    def __iter__(self) -> Iterator[Utterance]:
        return map(self.__getitem__, range(len(self)))

    def only(self, kept: np.ndarray) -> "Utterances":
        """`kept` has True or False for each."""
        parts = np.split(kept, self._starts[1:-1])
        return Utterances(
            c.only(part.tolist()) for c, part in zip(self._chunks, parts, strict=False)
        )

    def texts(self) -> Iterator[str]:
        for chunk in self._chunks:
            yield from chunk.texts.all()

    def sample_keys(self) -> Iterator[tuple[str, str]]:
        """For `Dataset.sample_keys`: the audio of each, and its text."""
        names = [name for chunk in self._chunks for name in chunk.audio_names()]
        if len(set(names)) < LEAST_DISTINCT * len(names):  # then only the ids tell them apart
            names = [name for chunk in self._chunks for name in chunk.ids()]
        return zip(names, self.texts(), strict=True)

    def words(self, most: float = math.inf) -> Counter[str]:
        """Word counts. Counting stops once there are more than `most` distinct words."""
        counts = Counter[str]()
        for chunk in self._chunks:
            if len(counts) <= most:
                counts.update(chunk.texts.packed.decode().replace("\0", " ").split())
        return counts

    def characters(self) -> set[str]:
        found = set[str]()
        for chunk in self._chunks:
            known = "".join(filter(str.isascii, found)).encode()
            found.update(chunk.texts.packed.translate(None, known).decode())
        return found - {"\0"}

    def most_ctc_frames(self) -> np.ndarray:
        """An upper bound on each utterance's CTC frames, if every token is a character or more."""
        bounds = [np.zeros(0, int)]
        for chunk in self._chunks:
            text = np.frombuffer(chunk.texts.packed, np.uint8)
            frames = 1 + (text == np.roll(text, 1)).astype(np.int32)
            bounds.append(np.add.reduceat(frames, chunk.texts.starts[:-1]))
        return np.concatenate(bounds)


class Chunk:
    def __init__(self, rows: Sequence[tuple[Listed, Clip, str]]) -> None:
        """Each row has its measured clip, and its normalised text."""
        self.texts = _Strings([text for _, _, text in rows])
        self.seconds = np.array([clip.duration for _, clip, _ in rows], float)
        self._offsets = np.array([clip.offset for _, clip, _ in rows], float)
        self._channels = np.array([clip.channel for _, clip, _ in rows], np.float32)  # None is NaN
        self._fields = _Strings(
            [
                field
                for row, clip, _ in rows
                for field in (row.id, row.source, row.speaker, clip.path, clip.kind, clip.recipe)
            ]
        )

    def only(self, kept: list[bool]) -> "Chunk":
        if all(kept):
            return self
        part = copy.copy(self)
        part.texts = _Strings(list(compress(self.texts.all(), kept)))
        part._fields = _Strings(list(compress(self._fields.all(), np.repeat(kept, 6))))
        part.seconds, part._offsets = self.seconds[kept], self._offsets[kept]
        part._channels = self._channels[kept]
        return part

    def ids(self) -> list[str]:
        return self._fields.all()[::6]

    def audio_names(self) -> Iterator[str]:
        """Without the suffix, so that they survive a format conversion. Ids may be row numbers."""
        fields, places = self._fields.all(), (self._offsets.tolist(), self._channels.tolist())
        for row, (offset, channel) in enumerate(zip(*places, strict=True)):
            name, _, _, path, kind, _ = fields[6 * row : 6 * row + 6]
            stem = path.rpartition(".")[0] if "." in path[-5:] else path
            yield f"{stem} {offset:.3f} {channel}" if kind in ("file", "url") else name

    def utterance(self, row: int) -> Utterance:
        name, source, speaker, path, kind, recipe = map(
            self._fields.get, range(6 * row, 6 * row + 6)
        )
        channel = None if np.isnan(self._channels[row]) else int(self._channels[row])
        offset, seconds = float(self._offsets[row]), float(self.seconds[row])
        clip = Clip(path, offset, seconds, channel, kind, recipe)  # type: ignore[arg-type]
        return Utterance(name, clip, self.texts.get(row), source, speaker or None)


class _Strings:
    """Strings packed into one array. None of them may contain NUL."""

    def __init__(self, strings: list[Any]) -> None:
        self.packed = "\0".join([*strings, ""]).encode(errors="surrogatepass")
        ends = np.flatnonzero(np.frombuffer(self.packed, np.uint8) == 0)
        self.starts = np.concatenate([[0], ends + 1]).astype(
            np.uint32 if len(self.packed) < 2**32 else int
        )

    def get(self, index: int) -> str:
        start, end = self.starts[index : index + 2].tolist()
        return self.packed[start : end - 1].decode(errors="surrogatepass")

    def all(self) -> list[str]:
        return self.packed.decode(errors="surrogatepass").split("\0")[:-1]
