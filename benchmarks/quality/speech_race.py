"""Race the defaults of asr_ctc against SpeechBrain's Conformer, from scratch on real speech.

For each of the peer's budgets, its best try sets the CER that we must reach in a third of the time.
Prints a Markdown table, and plots error against time in OUT. What OUT already holds is not run
again. It needs `pip install --no-deps speechbrain hyperpyyaml 'ruamel.yaml<0.19' joblib`.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

Curve = list[dict[str, Any]]

# By minutes. Dropout is slow on a CPU, and pays only in the longer runs.
TRIES = {
    12: [
        "--dropout 0 --lr 3e-3",
        "--dropout 0 --width 144 --depth 4",
        "--dropout 0 --width 64 --batch-seconds 20 --channels 16",
        "--dropout 0 --lr 6e-3 --depth 2 --batch-seconds 48 --channels 16 --attention RelPosMHAXL",
        "--dropout 0 --lr 8e-3 --batch-seconds 48 --channels 16 --kernel 7",
        "--dropout 0 --batch-seconds 24 --masks-after 0.6 --attention RelPosMHAXL",
    ],
    60: ["--width 128 --depth 4 --lr 1.5e-3"],
}
SEEDS = {12: 3, 60: 1}


def train(folder: Path, corpus: Path, valid: Path, minutes: float, seed: int) -> dict[str, Any]:
    """With data and minutes, and nothing else. Returns the run's summary."""
    given = [f"data.train={corpus}", f"data.valid={valid}", f"trainer.max_minutes={minutes:g}"]
    command = [sys.executable, "-m", "steadytrain", "train", "recipe=asr_ctc", *given]
    subprocess.run([*command, f"seed={seed}", f"run.dir={folder}"], check=True, stdout=sys.stderr)
    return json.loads((folder / "summary.json").read_text())


def ours(args: argparse.Namespace, minutes: float, seed: int) -> Curve:
    folder = args.out / f"ours-{minutes:g}-{seed}"
    train(folder, args.train, args.valid, minutes, seed)
    return [
        {"minutes": row["time/minutes"], "cer": row["valid/cer"], "wer": row["valid/wer"]}
        for row in _rows(folder / "metrics.jsonl")
        if "valid/cer" in row
    ]


def peer(args: argparse.Namespace, minutes: float, number: int, options: str) -> Curve:
    if not (file := args.out / f"peer-{minutes:g}-{number}.jsonl").exists():
        command = [sys.executable, "-m", "benchmarks.quality.speechbrain_conformer"]
        command += [args.train, args.valid, f"--minutes={minutes}", *options.split()]
        file.write_bytes(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return _rows(file)


def plot(curves: dict[str, list[Curve]], file: Path) -> None:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel="Minutes of training", ylabel="CER on unseen speakers (%)")
    for color, (name, runs) in zip(["tab:blue", "tab:orange"], curves.items(), strict=True):
        for number, curve in enumerate(runs):
            x, y = [point["minutes"] for point in curve], [100 * point["cer"] for point in curve]
            axes.plot(x, y, color=color, alpha=0.6, label=None if number else name)
            axes.plot(x[-1], y[-1], "o", color=color)
        for curve in {round(run[-1]["minutes"]): run for run in runs}.values():
            end = curve[-1]["minutes"], 100 * curve[-1]["cer"]
            axes.annotate(f"{end[1]:.1f}", end, (0, -14), textcoords="offset points", ha="center")
    axes.set(xlim=(0, None), ylim=(15, 65))
    axes.grid(alpha=0.3)
    axes.legend(title="Each line is one run")
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("train", "valid", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--budgets", nargs="+", type=int, choices=TRIES, default=list(TRIES))
    parser.add_argument("--tries", type=int, help="run only this many; the first was the best")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    curves: dict[str, list[Curve]] = {"steadytrain's defaults": [], "SpeechBrain, tuned": []}
    table = ["| Trainer | Minutes | CER | WER | CER relative to the peer's |", "|---" * 5 + "|"]
    for budget in args.budgets:
        tries = [peer(args, budget, *each) for each in enumerate(TRIES[budget][: args.tries])]
        best = min(tries, key=lambda curve: curve[-1]["cer"])
        seeds = [ours(args, budget / 3, seed) for seed in range(SEEDS[budget])]
        for (name, drawn), runs in zip(curves.items(), (seeds, [best]), strict=True):
            drawn += runs
            table += [
                f"| {name} | {end['minutes']:.1f} | {end['cer']:.1%} | {end['wer']:.1%} | "
                f"{end['cer'] / best[-1]['cer']:.2f}x |"
                for *_, end in runs
            ]
    print("\n".join(table))
    plot(curves, args.out / "speech_race.png")


def _rows(file: Path) -> Curve:
    return list(map(json.loads, file.read_text().splitlines()))


if __name__ == "__main__":
    main()
