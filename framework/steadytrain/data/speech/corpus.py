"""Read a split of a speech corpus, from its manifests or shards, or from its cached index."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from steadytrain._util.text import Decoding, decoding_as
from steadytrain.batching.dataset import SplitName
from steadytrain.batching.problems import Problems
from steadytrain.data.audio.reading import AUDIO
from steadytrain.data.cache import file_stamp
from steadytrain.data.formats.shards.finding import Shards
from steadytrain.data.formats.shards.rows import limit_buffer, scan_all
from steadytrain.data.formats.speech.layouts import find_listings
from steadytrain.data.formats.speech.nemo_tars import own_tar
from steadytrain.data.mapped_arrays import Arrays, joined
from steadytrain.data.speech.config import SpeechDataConfig, TextConfig
from steadytrain.data.speech.index import Index
from steadytrain.data.speech.measuring import ListingReader
from steadytrain.data.speech.utterances import Measured, Utterances, packed
from steadytrain.errors import InputError


def read_speech(
    paths: Path | str | Sequence[Path | str],
    split: SplitName,
    required: bool = True,
    config: SpeechDataConfig | None = None,
    text: TextConfig | None = None,
    problems: Problems | None = None,
) -> Utterances | None:
    """Read manifests or shards, or one split of corpus folders. No audio is decoded.

    Returns None if the folders lack a split that is not required. Given `problems`, it verifies
    every row and adds to them; otherwise it raises or warns.
    """
    config, text = config or SpeechDataConfig(), text or TextConfig()
    with decoding_as(config.encoding):  # files that are only probed need no encoding note
        listings = find_listings(paths, split, required, config)
    if not listings:
        return None
    limit_buffer(config)
    with _collector_paused(), decoding_as(config.encoding) as decoding:
        reading = _Reading(listings, split, config, text, problems, decoding)
        # There is no telling when the results of a user's own code change.
        if problems or config.reader or type(text).normalize is not TextConfig.normalize:
            utterances = Utterances(joined(reading.chunks()) | reading.selection())
        else:
            utterances = Index(listings, split, config, text).utterances(reading)
    if not problems:
        reading.problems.refuse_or_warn()
    if not (len(utterances) or reading.problems.refusals):
        limits = " See data.min_seconds and data.max_seconds." * bool(
            reading.problems.counts.keys() & {"under_min_seconds", "over_max_seconds"}
        )
        raise InputError(f"{listings[0][1]} lists no usable {split} utterances.{limits}")
    return utterances


class _Reading:
    def __init__(
        self,
        listings: Sequence[tuple[int, Path | Shards]],
        split: SplitName,
        config: SpeechDataConfig,
        text: TextConfig,
        problems: Problems | None,
        decoding: Decoding,
    ) -> None:
        self._listings, self._split, self._config, self._text = listings, split, config, text
        self.problems, self._is_thorough = (
            problems or Problems(config.skip_bad_samples),
            bool(problems),
        )
        self._decoding, self._kept = decoding, list[np.ndarray]()
        self.stamps: dict[str, str] = {}

    def chunks(self) -> Iterator[Arrays]:
        return packed(self._rows())

    def selection(self) -> Arrays:
        kept = np.concatenate(self._kept)
        return {} if kept.all() else {"rows": np.flatnonzero(kept)}

    def _rows(self) -> Iterator[tuple[int, list[Measured]]]:
        scan_all([own_tar(found) or found for _, found in self._listings], AUDIO, self._config)
        for number, listing in self._listings:
            reader = ListingReader(
                listing, self._config, self._text, self.problems, self._is_thorough
            )
            yield from ((number, rows) for rows in reader.read(self._split))
            self._kept.append(reader.in_split)
            self.stamps |= reader.stamps
        yield 0, []  # so that even an empty corpus has its columns
        self.stamps |= {path: file_stamp(path, s) for path, s in self._decoding.opened.items()}
        self.problems.notes += self._decoding.notes


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Rows have no reference cycles, and garbage collection would slow a large manifest down."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
