"""The rows that readers yield, and the validated utterances made from them."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any, Literal, NamedTuple

import numpy as np

from steadytrain.batching.dataset import LEAST_DISTINCT, Blocks
from steadytrain.batching.identity import Groups, count_distinct
from steadytrain.data.audio.reading import Clip
from steadytrain.data.formats.shards.members import Member, Stored
from steadytrain.data.formats.tables.split_columns import Mark
from steadytrain.data.mapped_arrays import Arrays, json_array, json_value

_ROWS_AT_ONCE, _FIELDS = 5000, 7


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
    stored: Stored | None = None
    """The audio, if it is in a shard."""
    language: str = ""


@dataclass(frozen=True, slots=True)
class Utterance:
    id: str
    clip: Clip
    text: str
    source: str
    """The manifest and its line, or the shard and the key, for messages."""
    speaker: str | None = None
    language: str | None = None
    """As the corpus writes it, such as `pl`, `pl-PL` or `Polish`."""
    index: int = field(default=0, compare=False)
    """Its place in the `Utterances` that it was taken from."""


Measured = tuple[Listed, Clip, str]
"""A row with its measured clip, and its normalised text."""
Cache = Callable[[str, Callable[[], Arrays]], Arrays]


class Utterances:
    """Packed into a few large arrays, which processes share. They would copy small objects."""

    def __init__(self, columns: Arrays, cache: Cache | None = None) -> None:
        """`columns` are from `packed`. With one named `rows`, only those rows count."""
        self._columns, self._rows, self._cache = columns, columns.get("rows"), cache
        self._texts, self._fields = _Strings(columns, "texts"), _Strings(columns, "fields")
        self.seconds = self._column("seconds")

    def __len__(self) -> int:
        return len(self.seconds)

    def __getitem__(self, index: int) -> Utterance:
        columns = self._columns
        index = range(len(self))[index]
        row = index if self._rows is None else int(self._rows[index])
        name, source, speaker, path, kind, recipe, language = self._fields.of(row, row + 1)
        offset, seconds = float(columns["offsets"][row]), float(columns["seconds"][row])
        channel = None if math.isnan(number := columns["channels"][row]) else int(number)
        extent = "whole" if columns["wholes"][row] else "segment"
        clip = Clip(path, offset, seconds, channel, kind, recipe, extent)  # type: ignore[arg-type]
        (text,) = self._texts.of(row, row + 1)
        return Utterance(
            name, clip, text, source or clip.name, speaker or None, language or None, index
        )

    def __iter__(self) -> Iterator[Utterance]:
        return map(self.__getitem__, range(len(self)))

    @cached_property
    def corpus_numbers(self) -> np.ndarray:
        """For `Dataset.corpus_numbers`."""
        return self._column("corpora")

    @cached_property
    def blocks(self) -> Blocks | None:
        """For `Dataset.blocks`."""
        ids = self._column("blocks")
        return Blocks(ids, self._column("block_sizes")) if ids.any() else None

    def only(self, kept: np.ndarray) -> "Utterances":
        """`kept` has True or False for each."""
        if kept.all():
            return self
        rows = np.flatnonzero(kept) if self._rows is None else self._rows[kept]
        name = hashlib.blake2b(np.packbits(kept).data).hexdigest()
        return Utterances(
            self._columns | {"rows": rows}, lambda key, compute: self.cached(name + key, compute)
        )

    def cached(self, key: str, compute: Callable[[], Arrays]) -> Arrays:
        """Flat arrays that take a pass over the corpus. A large one keeps them with its index.

        `key` has to cover all that the result depends on, apart from the utterances.
        """
        return self._cache(key, compute) if self._cache else compute()

    def texts(self) -> Iterator[str]:
        for texts in self._parts(self._texts):
            yield from texts

    def sample_keys(self) -> Iterator[tuple[str, str]]:
        """For `Dataset.sample_keys`: the audio of each, and its text."""
        names = list(self._audio_names())
        if count_distinct(names) < LEAST_DISTINCT * len(names):  # only the ids tell them apart
            names = list(self._field(0))
        return zip(names, self.texts(), strict=True)

    def speakers(self) -> Groups:
        """Those that have none are in the group with an empty name."""
        return self._grouped("speakers", 2)

    def languages(self) -> Groups:
        """Grouped as `speakers` are."""
        return self._grouped("languages", 6)

    def words(self, most: float = math.inf) -> Counter[str]:
        """Word counts. Counting stops once there are more than `most` distinct words."""

        def compute() -> Arrays:
            counts = Counter[str]()
            for texts in self._parts(self._texts):
                counts.update(" ".join(texts).split())
                if len(counts) > most:
                    break
            return {"counts": json_array(counts)}

        return Counter(json_value(self.cached(f"words {most}", compute)["counts"]))

    def characters(self) -> set[str]:
        def compute() -> Arrays:
            found = set[str]()
            for texts in self._parts(self._texts):
                known = "".join(filter(str.isascii, found)).encode()
                found.update("".join(texts).encode().translate(None, known).decode())
            return {"characters": json_array(sorted(found))}

        return set(json_value(self.cached("characters", compute)["characters"]))

    def most_ctc_frames(self) -> np.ndarray:
        """An upper bound on each utterance's CTC frames, if every token is a character or more."""
        bounds = [np.zeros(0, int)]
        for texts in self._parts(self._texts):
            text, ends = _joined(texts)
            frames = 1 + (text == np.roll(text, 1)).astype(np.int32)
            bounds.append(np.add.reduceat(frames, np.append(0, ends[:-1])))
        return np.concatenate(bounds)

    def _grouped(self, name: str, number: int) -> Groups:
        def compute() -> Arrays:
            groups = Groups.of(self._field(number))
            return {"names": json_array(groups.names), "numbers": groups.numbers}

        found = self.cached(name, compute)
        return Groups(json_value(found["names"]), found["numbers"])

    def _column(self, name: str) -> np.ndarray:
        return self._columns[name] if self._rows is None else self._columns[name][self._rows]

    def _parts(self, strings: "_Strings", part: slice = slice(None)) -> Iterator[list[str]]:
        """A string for each utterance, some thousands at a time."""
        is_kept = np.full(len(self._columns["seconds"]), self._rows is None)
        is_kept[[] if self._rows is None else self._rows] = True
        for first in range(0, len(is_kept), _ROWS_AT_ONCE):
            if (kept := is_kept[first : first + _ROWS_AT_ONCE]).any():
                yield list(compress(strings.of(first, first + len(kept))[part], kept.tolist()))

    def _field(self, number: int) -> Iterator[str]:
        for part in self._parts(self._fields, slice(number, None, _FIELDS)):
            yield from part

    def _audio_names(self) -> Iterator[str]:
        """Without the suffix, so that they survive a format conversion. Ids may be row numbers."""
        places = (self._column(name).astype(float).data for name in ("offsets", "channels"))
        rows = zip(*map(self._field, (0, 3, 4, 5)), *places, strict=True)
        for name, path, kind, recipe, offset, channel in rows:
            path = Member.unpacked(path, recipe).path if kind == "shard" else path
            stem, dot, suffix = path.rpartition(".")
            stem = stem if dot and len(suffix) < 5 else path
            yield name if kind in ("command", "cut") else f"{stem} {offset:.3f} {channel}"


def packed(chunks: Iterable[tuple[int, Sequence[Measured]]]) -> Iterator[Arrays]:
    """Pieces of the columns of `Utterances`. Each chunk of rows comes with its corpus's number."""
    written = Counter[str]()
    for corpus, rows in chunks:
        members = [row.stored and row.stored.member for row, _, _ in rows]
        columns = {
            "seconds": np.array([clip.duration for _, clip, _ in rows], float),
            "offsets": np.array([clip.offset for _, clip, _ in rows], float),
            "channels": np.array([clip.channel for _, clip, _ in rows], np.float32),  # None is NaN
            "wholes": np.array([clip.is_whole for _, clip, _ in rows], np.uint8),
            "corpora": np.full(len(rows), corpus, np.int32),
            "blocks": np.array([member.block if member else 0 for member in members], np.int32),
            "block_sizes": np.array([_bytes_read(row, clip) for row, clip, _ in rows], np.float32),
        }
        fields = [value for row, clip, _ in rows for value in _fields(row, clip)]
        for name, strings, step in (
            ("texts", [t for *_, t in rows], 1),
            ("fields", fields, _FIELDS),
        ):
            columns[name], ends = _joined(strings)
            columns[f"{name}_ends"] = ends[step - 1 :: step] + written[name]
            written[name] += len(columns[name])
        yield columns


def _bytes_read(row: Listed, clip: Clip) -> float:
    if not row.stored:
        return 0
    member, (seconds, _) = row.stored
    return member.size * (1 if member.groups else (clip.duration or 0) / seconds)


def _fields(row: Listed, clip: Clip) -> tuple[Any, ...]:
    source = "" if row.stored and row.source == row.stored.member.name else row.source
    return row.id, source, row.speaker, clip.path, clip.kind, clip.recipe, row.language


def _joined(strings: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Their bytes, with a NUL after each, and where each ends. None of them may contain NUL."""
    content = np.frombuffer("\0".join([*strings, ""]).encode(errors="surrogatepass"), np.uint8)
    return content, np.flatnonzero(content == 0) + 1


class _Strings:
    def __init__(self, columns: Arrays, name: str) -> None:
        self._content, self._ends = columns[name], columns[f"{name}_ends"]

    def of(self, first: int, end: int) -> list[str]:
        """Those of these rows."""
        content = self._content[self._ends[first - 1] if first else 0 : self._ends[end - 1] - 1]
        return content.tobytes().decode(errors="surrogatepass").split("\0")
