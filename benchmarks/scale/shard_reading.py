"""A shuffled epoch from shards, against the streaming loaders of datasets and webdataset (Linux).

All decode each utterance with soundfile, to fp32, and do nothing more with it.
"""

import argparse
import io
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow.parquet
import soundfile
import torch
import webdataset

from steadytrain.batching.loading import Loader, Position
from steadytrain.batching.order import Split
from steadytrain.data import SpeechDataConfig, SpeechDataset, Utterance, read_audio, read_speech
from steadytrain.data.formats.shards.members import ROW_GROUPS

RATE, SHARDS, ROUNDS, THEIR_BUFFER, PROCESSES = 16_000, 16, 5, 1000, 4
CONFIG = SpeechDataConfig(batch_seconds=200, cache_mb=0)


class Decoded(SpeechDataset):
    def row(self, utterance: Utterance, rng: np.random.Generator, training: bool) -> dict[str, Any]:
        return {"samples": len(read_audio(utterance.clip, RATE))}


def write_shards(folder: Path, count: int, seconds: float) -> None:
    rng = np.random.default_rng(0)
    features = datasets.Features(audio=datasets.Audio(decode=False), text=datasets.Value("string"))
    for name in ("parquet", "snappy", "tar"):
        (folder / name).mkdir()
    for shard in range(SHARDS):
        rows = []
        for number in range(shard, count, SHARDS):
            noise = rng.normal(0, 0.005, int(seconds * rng.uniform(0.5, 1.5) * RATE))
            soundfile.write(content := io.BytesIO(), noise, RATE, format="FLAC")
            audio = {"bytes": content.getvalue(), "path": f"{number}.flac"}
            rows.append({"audio": audio, "text": f"utterance number {number}"})
        file = folder / f"parquet/{shard:03}.parquet"
        datasets.Dataset.from_list(rows).cast(features).to_parquet(file)
        # As datasets wrote audio before version 4.
        table = pyarrow.parquet.read_table(file)
        pyarrow.parquet.write_table(table, folder / "snappy" / file.name, row_group_size=100)
        with webdataset.TarWriter(str(folder / f"tar/{shard:03}.tar")) as tar:
            for row in table.to_pylist():
                key = row["audio"]["path"].removesuffix(".flac")
                tar.write({"__key__": key, "flac": row["audio"]["bytes"], "txt": row["text"]})


def ours(folder: Path, seed: int, workers: int = 0, rank: int = 0, ranks: int = 1) -> int:
    utterances = read_speech(folder, "train", config=CONFIG)
    assert utterances
    ROW_GROUPS.clear()
    split = Split.whole(Decoded(utterances, CONFIG, True), CONFIG.shuffle_mb * 1e6)
    loader = Loader(seed, 1, workers, torch.device("cpu"), rank, ranks)
    with closing(loader.for_training(split, Position())) as batches:
        epoch = islice(batches, len(split.epoch(seed, 0)))
        return sum(int(part["samples"].sum()) for batch in epoch for part in batch.micro_batches)


def with_datasets(folder: Path, seed: int) -> int:
    files = sorted(map(str, folder.iterdir()))
    rows = datasets.load_dataset("parquet", data_files=files, split="train", streaming=True)
    return decoded(row["audio"]["bytes"] for row in rows.shuffle(seed, buffer_size=THEIR_BUFFER))


def with_webdataset(folder: Path, seed: int) -> int:
    files = sorted(map(str, folder.iterdir()))
    rows = webdataset.WebDataset(files, shardshuffle=SHARDS, seed=seed).shuffle(THEIR_BUFFER)
    return decoded(row["flac"] for row in rows)


def decoded(files: Iterator[bytes]) -> int:
    return sum(len(soundfile.read(io.BytesIO(file), dtype="float32")[0]) for file in files)


def measure(epoch: Callable[[], int]) -> tuple[float, int, int]:
    """Seconds, the bytes that this process and its children asked for, and the audio's samples."""

    def bytes_read() -> int:
        return int(Path("/proc/self/io").read_text().split()[1])

    started, before, samples = time.perf_counter(), bytes_read(), epoch()
    return time.perf_counter() - started, bytes_read() - before, samples


def race(folder: Path, theirs: Callable[[Path, int], int]) -> None:
    size = sum(file.stat().st_size for file in folder.iterdir())
    indexing = measure(lambda: len(read_speech(folder, "train", config=CONFIG) or ()))
    ratios, reads, rates = [], [], []
    for seed in range(ROUNDS):
        ourselves, others = (measure(partial(read, folder, seed)) for read in (ours, theirs))
        assert ourselves[2] == others[2]
        ratios.append(others[0] / ourselves[0])
        reads.append(ourselves[1] / size)
        rates.append(indexing[2] / ourselves[0])
    by_workers = measure(partial(ours, folder, 0, PROCESSES))[1]
    by_ranks = sum(measure(partial(ours, folder, 0, 0, n, PROCESSES))[1] for n in range(PROCESSES))
    print(
        f"{folder.name:8} {size / 1e6:,.0f} MB, indexed in {indexing[0]:.1f} s: "
        f"{statistics.median(rates):,.0f} utterances/s, {statistics.median(ratios):.2f}x as fast "
        f"({min(ratios):.2f} to {max(ratios):.2f}); reads {max(reads):.2f}x, with {PROCESSES} "
        f"workers {by_workers / size:.2f}x, on {PROCESSES} ranks {by_ranks / size:.2f}x",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--utterances", type=int, default=8000)
    parser.add_argument("--seconds", type=float, default=10.0, help="their mean length")
    args = parser.parse_args()
    datasets.disable_progress_bars()
    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0  # its 5 s after an epoch are not reading
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        write_shards(Path(scratch), args.utterances, args.seconds)
        race(Path(scratch, "parquet"), with_datasets)
        race(Path(scratch, "snappy"), with_datasets)
        race(Path(scratch, "tar"), with_webdataset)


if __name__ == "__main__":
    main()
