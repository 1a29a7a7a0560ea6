"""Go through a listing's rows: find their audio, measure it, and judge it."""

import hashlib
import os
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from steadytrain._util.paths import cache_folder
from steadytrain.batching.dataset import MANY_SAMPLES, SplitName
from steadytrain.batching.problems import Problem, Problems, bad_row
from steadytrain.data.audio.reading import (
    MAX_CLIP_SECONDS,
    MOST_MISSING_SECONDS,
    Clip,
    audio_header,
    too_long,
)
from steadytrain.data.cache import digest, drafted
from steadytrain.data.formats.shards.finding import Shards
from steadytrain.data.formats.speech import kaldi
from steadytrain.data.formats.speech.layouts import read_listing
from steadytrain.data.formats.speech.sources import Found, Sources
from steadytrain.data.formats.tables.split_columns import SplitTally
from steadytrain.data.speech.config import SpeechDataConfig, TextConfig
from steadytrain.data.speech.index import stamp_of
from steadytrain.data.speech.utterances import Listed, Measured
from steadytrain.errors import InputError, MachineError

DURATION_TOLERANCE = 0.1  # seconds; manifests round their durations
ROWS_VERIFIED = MANY_SAMPLES
"""After this many rows of a manifest, the stated durations serve until a file is read."""
_LONG_SECONDS = 60
_WATCHED_ONE_IN = 5000
_CHUNK_ROWS, _ENOUGH_REFUSALS = 5000, 100
Header = tuple[float, int] | str
"""The duration in seconds and the sample rate, or an error message."""

_THREADS = 8


class ListingReader:
    in_split: np.ndarray
    """Once `read` has ended: whether each row that it gave belongs to the split."""

    def __init__(
        self,
        listing: Path | Shards,
        config: SpeechDataConfig,
        text: TextConfig,
        problems: Problems,
        is_thorough: bool,
    ) -> None:
        self._listing = path = listing.path if isinstance(listing, Shards) else listing
        self._sources, self._headers = Sources(path, config), Headers(path)
        self._text, self._problems, self._is_thorough = text, problems, is_thorough
        self._config, self._is_folder = config, path.is_dir()
        self.stamps: dict[str, str] = {}
        """Of the shards, and of the folders whose files it looked for."""
        own = path.parent if path.name.removesuffix(".gz") in kaldi.FILES else path
        for each in listing.files if isinstance(listing, Shards) else [own]:
            self._watch(str(each.absolute()))
        self._segmented: set[Clip] = set()
        self._rows = read_listing(listing, config)

    def read(self, split: SplitName) -> Iterator[list[Measured]]:
        lengths: dict[str, list[Problem]] = defaultdict(list)
        tally, count = SplitTally(self._listing), 0
        numbers, row_kinds = dict[str, int](), array("b")
        while rows := list(islice(self._rows, _CHUNK_ROWS)):
            measured = []
            for row, clip in self._measured(rows, self._is_thorough or count < ROWS_VERIFIED):
                kind = tally.add(row.source, row.split)
                text = self._text.normalize(row.text)
                problem, is_kept = self._judge_length(row, clip, split)
                if is_kept and not text and self._config.needs_text:
                    problem, is_kept = self._judge_blank(row, problem)
                if problem:
                    lengths[kind].append(problem)
                if is_kept:
                    measured.append((row, clip, text))
                    row_kinds.append(numbers.setdefault(kind, len(numbers)))
            yield measured
            count += len(rows)
            if self._problems.refusals >= _ENOUGH_REFUSALS and not self._is_thorough:
                break
        self._headers.save()
        kinds = tally.kinds_for(split, self._problems)
        for problem in (p for kind, found in lengths.items() if kind in kinds for p in found):
            self._problems.add_for_sample(problem)
        self.in_split = np.isin(row_kinds, [n for kind, n in numbers.items() if kind in kinds])

    def _watch(self, path: str) -> None:
        if path not in self.stamps:
            self.stamps[path] = stamp_of(path)

    def _watch_audio(self, clip: Clip) -> None:
        """A folder's time changes when a file is added to it or removed."""
        if clip.kind == "shard":
            self._watch(str(clip.path))
        elif clip.kind == "file":
            if (folder := str(clip.path).rpartition(os.sep)[0]) in self.stamps:
                return
            self._watch(folder)
            if self._sources.locator.has_used_cwd:  # from another one, this is another folder
                self._watch(os.path.relpath(folder))
            if self._is_folder:  # a LibriSpeech speaker may gain a chapter
                self._watch(folder.rpartition(os.sep)[0])

    def _judge_blank(self, row: Listed, other: Problem | None) -> tuple[Problem | None, bool]:
        """A missing transcript would teach the model that speech is silence."""
        if self._config.blank_transcripts:
            return other, True
        message = (
            "the transcript is empty. Add it or, if such recordings hold no speech, set "
            "data.blank_transcripts=true."
        )
        return Problem(row.source, "empty_text", message, refuses=True), False

    def _judge_length(
        self, row: Listed, clip: Clip, split: SplitName
    ) -> tuple[Problem | None, bool]:
        """What is wrong with the length, and whether the utterance is kept."""
        config, seconds = self._config, clip.duration or 0.0
        least, most = (config.min_seconds, config.max_seconds) if split == "train" else (None, None)
        if least and seconds < least:
            kind, remark = (
                "under_min_seconds",
                f"under data.min_seconds={least:g}, and is skipped.",
            )
        elif most and seconds > most:
            kind, remark = "over_max_seconds", f"over data.max_seconds={most:g}, and is skipped."
        elif seconds > _LONG_SECONDS and not config.needs_text:  # it is transcribed in windows
            return None, True
        elif seconds > MAX_CLIP_SECONDS:
            return Problem(row.source, "too_long", too_long(clip.name), refuses=True), False
        elif seconds < 1e-3:
            return Problem(row.source, "too_short", "it lasts under a millisecond.", True), False
        elif seconds > _LONG_SECONDS and not most:
            fix = "Segment it, or set data.max_seconds." if split == "train" else "Segment it."
            kind, remark = "long", f"which may not fit in memory. {fix}"
        else:
            return None, True
        return Problem(
            row.source, kind, f"{row.id} lasts {seconds:.4g} s, {remark}"
        ), kind == "long"

    def _measured(
        self, rows: Iterable[Listed | Problem], verifies: bool
    ) -> Iterator[tuple[Listed, Clip]]:
        located = list(self._located(rows))
        headers = self._headers.read(
            {
                found.stamp: found.recording
                for row, found in located
                if found.stamp and (verifies or row.duration is None or row.extent == "samples")
            }
        )
        # NeMo leaves out the offset of a recording's first segment.
        self._segmented |= {found.recording for row, found in located if row.offset}
        for row, found in located:
            self._watch_audio(found.recording)
            if row.extent == "whole" and row.duration and found.recording in self._segmented:
                row = row._replace(extent="seconds")
            header = row.stored.header if row.stored else headers.get(found.stamp)
            if clip := self._clip(row, found.recording, header):
                yield row, clip
        for _, found in located[::_WATCHED_ONE_IN]:  # to notice a corpus rewritten in place
            if found.recording.kind == "file":
                self._watch(str(found.recording.path))

    def _located(self, rows: Iterable[Listed | Problem]) -> Iterator[tuple[Listed, Found]]:
        for row in rows:
            if isinstance(row, Problem):
                if row.kind == "missing":  # a tar of NeMo's
                    for folder in self._listing.absolute().parents[:2]:
                        self._watch(str(folder))
                self._problems.add_for_sample(row)
            elif _is_broken(f"{row.id}{row.audio}{row.speaker}{row.language}", row.text):
                self._problems.add_for_sample(bad_row(row.source, "remove its invalid character."))
            elif isinstance(found := self._sources.find(row), Problem):
                self._watch(str(self._sources.locator.expected(row.audio).parent))
                self._problems.add_for_sample(found)
            else:
                yield row, found
            if self._problems.refusals >= _ENOUGH_REFUSALS and not self._is_thorough:
                return

    def _clip(self, row: Listed, recording: Clip, header: Header | None) -> Clip | None:
        offset, duration = row.offset, row.duration or 0.0
        if isinstance(header, str):
            self._watch(str(recording.path))
            return self._leave_out(row, "unreadable", header)
        if header:
            seconds, rate = header
            if row.extent == "samples":
                offset, duration = offset / rate, duration / rate
            is_as_long = offset and abs(duration - seconds) <= DURATION_TOLERANCE
            if row.stored and is_as_long and offset + duration > seconds + 1 / rate:
                offset = duration = 0.0  # it is cut already, and the times are of its recording
            if (available := seconds - offset) * rate < 1:
                message = (
                    f"{recording.name} ends at {seconds:.2f} s. Fix the start of {offset:g} s.  "
                    "If the table's times do not refer to this file, set data.ignore_columns."
                )
                return self._leave_out(row, "duration_mismatch", message)
            if (agreed := self._agreed(row, duration, available, recording)) is None:
                return None
            duration = agreed
        is_whole = not offset and (row.extent == "whole" or not row.duration)
        channel = row.channel if recording.channel is None else recording.channel
        path, _, _, _, kind, recipe, _ = recording
        return Clip(
            path, offset, duration, channel, kind, recipe, "whole" if is_whole else "segment"
        )

    def _agreed(
        self, row: Listed, stated: float, available: float, recording: Clip
    ) -> float | None:
        """The duration to use. None if the row is left out."""
        is_whole, excess = row.extent == "whole", stated - available
        if not stated or (is_whole and abs(excess) <= DURATION_TOLERANCE):
            return available
        found = f"the duration is {stated:.2f} s, but {recording.name} has {available:.2f} s."
        if excess > MOST_MISSING_SECONDS:
            fix = "If the table's times are wrong, name their columns in data.ignore_columns."
            self._leave_out(row, "duration_mismatch", f"{found} Restore the file. {fix}")
            return None
        if is_whole or excess > DURATION_TOLERANCE:
            advice = " For only its start, give the row an offset of 0." * (excess < 0)
            message = f"{found} All of that is read.{advice}"
            self._problems.add(Problem(row.source, "duration_mismatch", message))
        return available if is_whole else min(stated, available)

    def _leave_out(self, row: Listed, kind: str, message: str) -> Clip | None:
        self._problems.add_for_sample(Problem(row.source, kind, message, refuses=True))
        return None


def _is_broken(names: str, text: str) -> bool:
    """A file name may contain bytes that are not UTF-8, but a transcript may not."""
    if names.isascii() and text.isascii():
        return "\0" in names or "\0" in text
    try:
        return b"\0" in names.encode(errors="surrogateescape") + text.encode()
    except UnicodeError:
        return True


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
        # Without a cache, start-up is only slower.
        with suppress(InputError, MachineError, SafetensorError), drafted(self._path) as draft:
            save_file({"keys": keys, "values": values[rows]}, draft)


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
