"""The lengths of recordings: probed in parallel, and cached between runs."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from steadytrain.data.audio.reading import Clip, audio_header
from steadytrain.data.cache import digest
from steadytrain.errors import InputError
from steadytrain.paths import cache_folder

Header = tuple[float, int] | str
"""The duration in seconds and the sample rate, or an error message."""

_THREADS = 8


class Headers:
    """The cache for one manifest. An entry's key covers the file's path, size and change time."""

    def __init__(self, listing: Path) -> None:
        self._path = cache_folder("durations") / f"{digest(str(listing.absolute()))}.safetensors"
        self._keys, self._values = np.zeros(0, np.int64), np.zeros((0, 2))
        with suppress(OSError, SafetensorError, KeyError):
            stored = load_file(self._path)
            self._keys, self._values = stored["keys"], stored["values"]
        self._seen: list[tuple[np.ndarray, np.ndarray]] = []
        self._has_news = False

    def read(self, recordings: dict[str, Clip]) -> dict[str, Header]:
        """The argument and the result are both keyed by stamp."""
        digests = (hashlib.blake2b(os.fsencode(s), digest_size=8).digest() for s in recordings)
        keys, values = np.frombuffer(b"".join(digests), np.int64), np.zeros((len(recordings), 2))
        if len(self._keys):
            places = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
            values = self._values[places] * (self._keys[places] == keys)[:, None]
        headers: list[Header] = [(seconds, int(rate)) for seconds, rate in values.tolist()]
        clips, unknown = list(recordings.values()), np.flatnonzero(values[:, 1] == 0).tolist()
        for row, header in zip(unknown, _probe([clips[row] for row in unknown]), strict=True):
            headers[row] = header
            if not isinstance(header, str):
                values[row], self._has_news = header, True
        self._seen.append((keys, values))
        return dict(zip(recordings, headers, strict=True))

    def save(self) -> None:
        if not self._has_news:
            return
        keys, values = map(np.concatenate, zip(*self._seen, strict=True))
        keys, rows = np.unique(keys, return_index=True)
        draft = self._path.with_suffix(f".{os.getpid()}")
        with suppress(OSError, SafetensorError):  # without a cache, start-up is only slower
            draft.parent.mkdir(parents=True, exist_ok=True)
            save_file({"keys": keys, "values": values[rows]}, draft)
            draft.replace(self._path)


def _probe(clips: Sequence[Clip]) -> list[Header]:
    size = len(clips) // (4 * _THREADS) + 1
    parts = (clips[start : start + size] for start in range(0, len(clips), size))
    with ThreadPoolExecutor(_THREADS) as pool:
        return [each for part in pool.map(lambda p: list(map(_header, p)), parts) for each in part]


def _header(clip: Clip) -> Header:
    try:
        return audio_header(clip)
    except InputError as error:
        return str(error)
