"""Train asr_ctc 20 times with its defaults, over seeds, budgets and parts of a corpus.

Prints a Markdown table, and exits with 1 if any run has collapsed. It takes an hour of one core.
Runs that OUT already holds are not made again.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np

from benchmarks.quality.speech_race import train
from steadytrain.data import Utterances, read_speech

MINUTES_BY_HOURS = {
    0.5: [2, 2, 2, 2, 3],
    1: [2, 2, 2, 2, 5],
    2: [2, 2, 2, 2, 3],
    5: [2, 2, 2, 3, 10],
}
WORST_CER = 0.6  # a model that ignores its audio has over 0.7


def write_part(utterances: Utterances, hours: float, seed: int, file: Path) -> None:
    order = np.random.default_rng(seed).permutation(len(utterances))
    part = (utterances[n] for n in order[utterances.seconds[order].cumsum() <= hours * 3600])
    rows = (
        {"audio_filepath": str(u.clip.path), "offset": u.clip.offset, "duration": u.clip.duration}
        | {"text": u.text}
        for u in part
    )
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("train", "valid", "out"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    utterances, collapses = read_speech(args.train.resolve(), "train"), 0
    assert utterances
    table = ["| Hours | Minutes | Seed | CER | WER | Outcome |", "|---" * 6 + "|"]
    runs = [(hours, minutes) for hours, each in MINUTES_BY_HOURS.items() for minutes in each]
    for seed, (hours, minutes) in enumerate(runs):
        write_part(utterances, hours, seed, part := args.out / f"{seed}.jsonl")
        summary = train(args.out / str(seed), part, args.valid, minutes, seed)
        cer, wer = (summary["metrics"][f"valid/{name}"] for name in ("cer", "wer"))
        collapses += bool(summary["collapse"] or cer > WORST_CER)
        cells = [hours, minutes, seed, f"{cer:.1%}", f"{wer:.1%}", summary["outcome"]]
        table.append(f"| {' | '.join(map(str, cells))} |")
    print("\n".join(table), f"\n\nCollapses: {collapses} of {len(runs)}")
    sys.exit(bool(collapses))


if __name__ == "__main__":
    main()
