"""Keep a large corpus's utterances on disk, for later launches and for the other ranks."""

import logging
import os
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

from steadytrain._util.paths import cache_folder
from steadytrain.batching.dataset import MANY_SAMPLES, SplitName
from steadytrain.batching.problems import Problem, Problems
from steadytrain.data.cache import cannot_write, digest, file_stamp, locked, make_room, mark_used
from steadytrain.data.formats.shards.finding import Shards
from steadytrain.data.mapped_arrays import (
    Arrays,
    joined,
    json_array,
    json_value,
    map_arrays,
    save_arrays,
)
from steadytrain.data.speech.config import SpeechDataConfig, TextConfig
from steadytrain.data.speech.utterances import Utterances
from steadytrain.errors import MachineError

log = logging.getLogger(__name__)

_VERSION = 3  # raise it when reading a corpus gives other results
_CACHE_GB = 100
_KEYS = {"root", "old_prefix", "new_prefix", "encoding", "ignore_columns", "skip_bad_samples"}
_KEYS |= {"min_seconds", "max_seconds", "audio_column", "text_column", "allow_commands"}
_KEYS |= {"blank_transcripts"}


def stamp_of(path: str) -> str:
    """A relative path's changes with the working directory."""
    return file_stamp(path if os.path.isabs(path) else os.path.abspath(path))  # noqa: PTH100, PTH117


class Reading(Protocol):
    problems: Problems
    stamps: dict[str, str]
    """Of the files and folders that the result depends on."""

    def chunks(self) -> Iterable[Arrays]: ...

    def selection(self) -> Arrays:
        """Once the chunks are read."""


class Index:
    def __init__(
        self,
        listings: Sequence[tuple[int, Path | Shards]],
        split: SplitName,
        config: SpeechDataConfig,
        text: TextConfig,
    ) -> None:
        files = [(n, f.files if isinstance(f, Shards) else [f]) for n, f in listings]
        key = [_VERSION, [(n, [str(f.absolute()) for f in found]) for n, found in files], split]
        key += [config.needs_text, config.model_dump(include=_KEYS), text.model_dump()]
        self._folder = cache_folder("indexes") / digest(str(key))
        self._file = self._folder / "index.safetensors"

    def utterances(self, reading: Reading) -> Utterances:
        """From the cache, with the problems that it recorded, or else from `reading`."""
        if (found := self._load(reading)) is not None:
            return found
        chunks, head, count = iter(reading.chunks()), [], 0
        for chunk in chunks:
            head.append(chunk)
            if (count := count + len(chunk["seconds"])) > MANY_SAMPLES:
                break
        rest = chain(head, chunks)
        if count <= MANY_SAMPLES or not self._can_write():  # a small one is checked each time
            return Utterances(joined(rest) | reading.selection())
        with locked(self._file):
            if (found := self._load(reading)) is not None:  # another rank has built it
                return found
            log.info("Indexing the utterances. Later launches find them in %s", self._folder)
            try:
                columns = joined(rest, self._folder) | reading.selection()
            except OSError as error:
                raise cannot_write(self._folder, error) from None
            if reading.problems.refusals:
                return Utterances(columns)
            return self._store(columns, reading)

    def _can_write(self) -> bool:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / ".probe").touch()
        except OSError as error:
            log.warning("The index is not cached, as %s is read-only (%s).", self._folder, error)
            return False
        return True

    def _store(self, columns: Arrays, reading: Reading) -> Utterances:
        problems, build = reading.problems, uuid.uuid4().hex
        record: dict[str, Any] = {
            "build": build,
            "release": version("steadytrain"),
            "stamps": reading.stamps,
        }
        record |= {"listed": problems.listed, "counts": problems.counts, "notes": problems.notes}
        for outdated in self._folder.glob("*.safetensors"):
            outdated.unlink(missing_ok=True)
        make_room(self._folder.parent, _CACHE_GB, (), sum(c.nbytes for c in columns.values()))
        save_arrays(columns | {"record": json_array(record)}, self._file)
        return Utterances(map_arrays(self._file) or columns, self._derived(build))

    def _load(self, reading: Reading) -> Utterances | None:
        if (columns := map_arrays(self._file)) is None:
            return None
        record = json_value(columns["record"])
        is_current = all(stamp_of(path) == stamp for path, stamp in record["stamps"].items())
        if not is_current or record["release"] != version("steadytrain"):
            return None
        listed, counts = list(map(Problem._make, record["listed"])), Counter(record["counts"])
        reading.problems = Problems(listed=listed, counts=counts, notes=record["notes"])
        mark_used(self._file)
        return Utterances(columns, self._derived(record["build"]))

    def _derived(self, build: str) -> Callable[[str, Callable[[], Arrays]], Arrays]:
        """For `Utterances.cached`."""

        def cached(key: str, compute: Callable[[], Arrays]) -> Arrays:
            file, computed = self._folder / f"{digest(f'{build} {key}')}.safetensors", None
            if (arrays := map_arrays(file)) is None:
                with suppress(MachineError), locked(file):  # without a cache, it is only slower
                    if (arrays := map_arrays(file)) is None:
                        save_arrays(computed := compute(), file)
                        arrays = map_arrays(file)
            mark_used(file)
            return arrays or computed or compute()

        return cached
