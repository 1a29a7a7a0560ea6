"""The time and memory that a large corpus takes to reach its first step, on Linux."""

import argparse
import io
import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet
import soundfile

from benchmarks.scale.memory import resident_megabytes
from steadytrain import Hook

SECONDS, WORDS, LINKS_TO_A_FILE = 8.0, 16, 1000
ROWS_IN_A_SHARD, SMALLEST = 1000, 20


class Measure(Hook):
    def on_step(self, trainer: Any, result: Any) -> None:
        if trainer.step == 1:
            self.first = {"time": time.time(), "peak": resident_megabytes("VmHWM")}

    def on_metrics(self, trainer: Any, metrics: dict[str, float]) -> None:
        workers = [private_megabytes(child.pid) for child in multiprocessing.active_children()]
        print(json.dumps(self.first | {"worker": max(workers, default=0)}), flush=True)
        raise KeyboardInterrupt


def private_megabytes(process: int | None) -> float:
    lines = Path(f"/proc/{process}/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("Private")) * 1024 / 1e6


def transcripts() -> Iterator[str]:
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlucmfw", k=rng.randint(2, 8))) for _ in range(50_000)]
    while True:
        yield " ".join(rng.choices(words, k=WORDS))


def write_manifests(folder: Path, counts: list[int], has_durations: bool) -> list[Path]:
    """Each utterance has a file of its own name. They are hard links, to spare the disk."""
    lines, noise = [], np.random.default_rng(0).normal(0, 0.1, int(SECONDS * 16_000))
    for number, text in zip(range(max(counts)), transcripts(), strict=False):
        name = f"audio/{number // LINKS_TO_A_FILE:04}/utterance-{number:07}.flac"
        if number % LINKS_TO_A_FILE == 0:
            (original := folder / name).parent.mkdir(parents=True)
            soundfile.write(original, noise, 16_000)
        else:
            os.link(original, folder / name)
        duration = SECONDS if has_durations else None
        lines.append(json.dumps({"audio_filepath": name, "duration": duration, "text": text}))
    for count in counts:
        (folder / f"{count}.jsonl").write_text("\n".join(lines[:count]))
    return [folder / f"{count}.jsonl" for count in counts]


def write_shards(folder: Path, counts: list[int]) -> list[Path]:
    """The audio is 5 to 11 s of a constant, which FLAC stores in a few hundred bytes."""
    sounds, rng, texts = [], random.Random(0), transcripts()
    for seconds in np.linspace(SECONDS - 3, SECONDS + 3, 200):
        samples = np.full(int(seconds * 16_000), 0.1)
        soundfile.write(content := io.BytesIO(), samples, 16_000, format="FLAC")
        sounds.append(content.getvalue())

    def write(name: str, numbers: range) -> None:
        audio = [{"bytes": rng.choice(sounds), "path": f"utterance-{n:08}.flac"} for n in numbers]
        table = pyarrow.table({"audio": audio, "text": [next(texts) for _ in numbers]})
        pyarrow.parquet.write_table(table, folder / name, row_group_size=100)

    write("smallest.parquet", range(SMALLEST))
    for shard in range(max(counts) // ROWS_IN_A_SHARD):
        write(f"{shard:05}.parquet", range(shard * ROWS_IN_A_SHARD, (shard + 1) * ROWS_IN_A_SHARD))
    ranges = (f"{{00000..{count // ROWS_IN_A_SHARD - 1:05}}}.parquet" for count in counts[1:])
    return [folder / name for name in ("smallest.parquet", *ranges)]


def measure(corpus: Path, *overrides: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as run:
        settings = [f"data.train={corpus}", f"run.dir={run}", *overrides]
        settings += ["tokenizer.kind=char", "data.cache_mb=0", "trainer.log_every=30"]
        settings += ["model=conformer_tiny", "trainer.precision=fp32"]  # the same for every corpus
        command = [sys.executable, "-m", "steadytrain", "train", "recipe=asr_ctc", *settings]
        command.append("hooks.measure._target_=benchmarks.scale.large_corpus.Measure")
        environment = os.environ | {"XDG_CACHE_HOME": str(corpus.parent / "cache")}
        started = time.time()
        done = subprocess.run(command, capture_output=True, env=environment)
    assert done.stdout, done.stderr.decode()
    found = json.loads(done.stdout)
    return found | {"time": found["time"] - started}


def empty_process_megabytes() -> float:
    code = "import steadytrain_recipes.asr_ctc; from benchmarks.scale import memory; "
    code += "print(memory.resident_megabytes('VmHWM'))"
    return float(subprocess.check_output([sys.executable, "-c", code]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--without-durations", action="store_true", help="so that all are probed")
    parser.add_argument("--shards", action="store_true", help="Parquet, up to 10 million rows")
    parser.add_argument("--keep", type=Path, help="a folder to write to, which is not removed")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, counts = args.keep or Path(scratch), [SMALLEST, 100_000, 1_000_000]
        folder.mkdir(exist_ok=True)
        if args.shards:
            corpora = write_shards(folder, counts := [*counts, 10_000_000])
        else:
            corpora = write_manifests(folder, counts, not args.without_durations)
        # As many samples in a window as 512 MB of real speech has.
        window, smallest = ["data.shuffle_mb=1"] * args.shards, None
        window += ["data.blank_transcripts=true"] * args.shards  # or a constant counts as silence
        empty = empty_process_megabytes()
        for count, corpus in zip(counts, corpora, strict=True):
            first = measure(corpus, *window)
            cached = [measure(corpus, *window) for _ in range(3)]
            seconds = sorted(launch["time"] for launch in cached)
            peak = max(launch["peak"] for launch in cached)
            smallest = smallest or peak
            print(
                f"{count:>10,} utterances: first step after {first['time']:.1f} s and "
                f"{first['peak'] - smallest:.0f} MB above the smallest; later after "
                f"{seconds[1]:.1f} s ({seconds[0]:.1f} to {seconds[2]:.1f}) and "
                f"{peak - smallest:.0f} MB, or {peak - empty:.0f} MB above a process that only "
                "imports the recipe; a worker's own memory "
                f"{measure(corpus, *window, 'data.workers=2')['worker']:.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    main()
