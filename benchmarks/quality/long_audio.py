"""Join a speech run's validation utterances into one long file, and transcribe it. For Linux."""

import argparse
import itertools
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import jiwer
import soundfile

import steadytrain
from benchmarks.scale.memory import resident_megabytes
from steadytrain.batching.loading import Loader
from steadytrain.batching.splits import load_splits
from steadytrain.data import Batch


def join(batches: Iterable[Batch], path: Path, rate: int, minutes: float) -> str:
    """Returns the transcript."""
    rows = [
        (batch["audio"][row, :length].numpy(), batch.texts["text"][row])
        for batch in batches
        for row, length in enumerate(batch["samples"])
    ]
    texts = []
    with soundfile.SoundFile(path, "w", rate, 1) as file:
        for audio, text in itertools.cycle(rows):
            file.write(audio)
            texts.append(text)
            if file.frames >= 60 * minutes * rate:
                break
    return " ".join(texts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("overrides", nargs="*", help="such as decoding.window_seconds=10")
    parser.add_argument("--minutes", type=float, nargs="+", default=[5, 60])
    args = parser.parse_args()
    model = steadytrain.load(args.run, *args.overrides, "trainer.device=cpu")
    split = load_splits(model.recipe, ["valid"])["valid"]
    loads = Loader(0, 1, 0, model.device).for_evaluation(split)
    batches = [batch for load in loads for batch in load.micro_batches]
    with tempfile.TemporaryDirectory() as scratch:
        for minutes in args.minutes:
            path = Path(scratch, "long.wav")
            reference = join(batches, path, model.recipe.config.features.sample_rate, minutes)
            started = time.monotonic()
            hypothesis = model.transcribe(path)
            seconds, peak = time.monotonic() - started, resident_megabytes("VmHWM")
            wer = jiwer.wer(reference, hypothesis)
            print(f"{minutes:g} minutes: {seconds:.1f} s, peak {peak:.0f} MB, WER {wer:.1%}")


if __name__ == "__main__":
    main()
