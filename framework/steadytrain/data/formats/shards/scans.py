"""Scan each shard once, several at a time, and keep the result until the shard changes."""

import gzip
import json
import os
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from steadytrain._util.paths import cache_folder
from steadytrain._util.signals import leave_stopping_to_parent
from steadytrain.batching.loading import supervised
from steadytrain.data.cache import ProgressLog, digest, drafted, file_stamp, locked
from steadytrain.data.formats.shards.finding import is_parquet
from steadytrain.data.formats.shards.members import Media, Sample
from steadytrain.data.formats.shards.parquet import scan_parquet
from steadytrain.data.formats.shards.tars import scan_tar
from steadytrain.errors import InputError, MachineError, SteadytrainError

_VERSION = 3  # raise it when a scan gives other results
_SAMPLES_IN_A_LINE, _MOST_PROCESSES = 1000, 32
_BYTES_WORTH_A_PROCESS = 2**23


@dataclass(frozen=True)
class Scans:
    media: Media
    encoding: str | None

    def prepare(self, shards: Sequence[Path]) -> None:
        """Of the ranks that share a cache, one scans and the others wait."""
        if not self._lacking(shards):
            return
        with locked(cache_folder("shards") / digest(str(list(map(_absolute, shards))))):
            lacking, progress = self._lacking(shards), ProgressLog("the index")
            size = sum(os.path.getsize(shard) for shard in lacking if shard.is_file())  # noqa: PTH202
            count = min(len(lacking), _cores(), size // _BYTES_WORTH_A_PROCESS, _MOST_PROCESSES)
            count = count if count > 1 and sys.platform == "linux" else 0
            # A DataLoader, as its workers end when this process is killed. A pool's would not.
            loader = DataLoader(
                _Scanning(self),
                batch_size=None,
                sampler=lacking,
                num_workers=count,
                multiprocessing_context="fork" if count else None,
                worker_init_fn=leave_stopping_to_parent,
                generator=torch.Generator(),
            )
            with closing(supervised(loader)) as results:
                for done, result in enumerate(results, 1):
                    if isinstance(result, SteadytrainError):
                        raise result
                    progress.note(f"shard {done:,} of {len(lacking):,}")

    def samples(self, shard: Path) -> Iterator[Sample]:
        if not (file := self._file(shard)).is_file():
            self.scan(shard)
        try:
            with gzip.open(file) as lines:
                for line in lines:
                    yield from map(Sample._make, json.loads(line))
        except (OSError, EOFError, zlib.error, ValueError) as error:
            file.unlink(missing_ok=True)
            raise MachineError(
                f"The cached index of {shard} was damaged ({error}). Run the command again."
            ) from None

    def scan(self, shard: Path) -> None:
        with drafted(self._file(shard)) as draft, gzip.open(draft, "wt", compresslevel=1) as out:
            samples = self._scanned(shard)
            while part := list(islice(samples, _SAMPLES_IN_A_LINE)):
                print(json.dumps(part), file=out)

    def _scanned(self, shard: Path) -> Iterator[Sample]:
        try:
            if shard.exists() and not shard.is_file():
                raise InputError(f"{shard} is not a regular file. Save its content to one.")
            if is_parquet(shard):
                yield from scan_parquet(_absolute(shard), self.media)
            else:
                yield from scan_tar(_absolute(shard), self.media, self.encoding)
        except OSError as error:
            raise InputError(f"Cannot read {shard}: {error.strerror}.") from None

    def _lacking(self, shards: Sequence[Path]) -> list[Path]:
        return [shard for shard in dict.fromkeys(shards) if not self._file(shard).is_file()]

    def _file(self, shard: Path) -> Path:
        key = f"{_VERSION} {self.media.name} {self.encoding} {file_stamp(_absolute(shard))}"
        name = digest(key)
        return cache_folder("shards") / name[:2] / f"{name[2:]}.jsonl.gz"


@dataclass
class _Scanning(torch.utils.data.Dataset[Any]):
    scans: Scans

    def __getitem__(self, shard: Path) -> SteadytrainError | bool:
        try:
            self.scans.scan(shard)
        except SteadytrainError as error:
            return error  # raised in a worker, it would get a traceback pasted into its message
        return True


def _absolute(shard: Path) -> str:
    return str(shard.absolute())


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
