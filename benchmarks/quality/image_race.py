"""Race the defaults of dit against diffusers' DiT, a SiT with REPA, and release 0.2.0.

IMAGES has `train` and `test`, each with a folder for each class. A rival has several tries at
training and at sampling, and keeps the one that is nearest to the training images on ResNet-18.
Prints a Markdown table of distances to the test images, and draws a plot and samples in OUT. What
OUT already holds is not run again.
"""

import argparse
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from benchmarks.quality import diffusers_dit
from benchmarks.quality.image_judge import IMAGES_SEARCHED, NETWORKS, SAMPLES, Distance, Judge
from steadytrain_recipes.images import save_grid

OURS, PEER, SIT, RELEASE = "steadytrain's defaults", "diffusers' DiT", "SiT with REPA", "0.2.0"
SEEDS = {2: 3, 7.5: 1, 60: 1}  # by minutes
PEER_TRIES = [  # the most promising first
    "--head-width 64 --depth 3 --lr 4e-3",
    "--head-width 48 --width 96 --lr 3e-3 --batch 32",
    "--head-width 64",
    "--head-width 48 --width 192 --lr 1.5e-3",
    "--head-width 64 --width 192 --lr 1.5e-3 --batch 32",
    "--head-width 64 --depth 6 --lr 1e-3 --batch 32",
    "--head-width 32 --width 64 --depth 3 --patch 2 --lr 3e-3 --batch 32",
    "--head-width 64 --width 256 --depth 3 --patch 8 --lr 1.5e-3 --batch 32",  # for 64 pixels
]
PLAIN_SIT = "model=dit_mini model.heads=2 optim=adamw diffusion.objective=flow data.flip=true"
SIT_TRIES = ["optim.lr=2e-3", "optim.lr=3e-3 data.batch_size=32 model.depth=6 repa.weight=0.1"]
GUIDANCE, HIGHER, LOWER = 2.5, [3.5, 5, 7], [1.5, 1]


class Result(NamedTuple):
    trainer: str
    minutes: float
    distance: Distance


def tuned(runs: Iterable[str], score: Callable[..., Distance]) -> tuple[str, float]:
    """The best run, and its guidance, which is raised or else lowered for as long as that helps."""

    def distance(run: str, guidance: float) -> float:
        return score(run, guidance=guidance)("ResNet-18", "train")

    run, best = min(runs, key=lambda run: distance(run, GUIDANCE)), GUIDANCE
    for guidances in (HIGHER, LOWER):
        for guidance in guidances if best == GUIDANCE else []:
            if distance(run, guidance) > distance(run, best):
                break
            best = guidance
    return run, best


def ours(judge: Judge, minutes: float, seed: int) -> Result:
    """With images and minutes, and nothing else."""
    run = f"ours-{minutes:g}-{seed}"
    judge.train(run, [f"trainer.max_minutes={minutes}", f"seed={seed}"])
    return Result(OURS, minutes, judge.score_run(run))


def peer(judge: Judge, minutes: float, tries: Sequence[int]) -> Result:
    def score(run: str, guidance: float) -> Distance:
        draw = partial(diffusers_dit.draw, judge.out / run, judge.samples, guidance)
        return judge.score(f"{run}-guidance={guidance}", draw)

    runs = {f"peer-{minutes:g}-{n}": PEER_TRIES[n] for n in tries}
    for run, options in runs.items():
        if not (judge.out / run).exists():
            command = [sys.executable, "-m", diffusers_dit.__name__, f"{judge.images}/train"]
            command += [str(judge.out / run), f"--minutes={minutes}", f"--size={judge.size}"]
            subprocess.run([*command, *options.split()], check=True, stdout=sys.stderr)
    return Result(PEER, minutes, score(*tuned(runs, score)))


def sit(judge: Judge, minutes: float, tries: Sequence[int]) -> Result:
    """The teacher's time is that of the first try's start, which fills the cache of features."""
    given = [*PLAIN_SIT.split(), f"repa.teacher={NETWORKS['DINOv2']}"]
    given += [f"trainer.max_minutes={minutes}"]
    runs = {f"sit-{n}": [*given, *each.split()] for n, each in enumerate(SIT_TRIES) if n in tries}
    taken = [judge.train(run, overrides) for run, overrides in runs.items()]
    run, guidance = tuned(runs, judge.score_run)
    return Result(SIT, taken[0], judge.score_run(run, guidance=guidance))


def release(judge: Judge, code: Path, minutes: float) -> list[Result]:
    """Its best model, on three seeds. The first of them chooses the guidance."""
    given = ["model=dit_mini", "trainer.precision=auto", "data.flip=true"]
    runs = [f"release-{seed}" for seed in range(3)]
    for seed, run in enumerate(runs):
        judge.train(run, [*given, f"trainer.max_minutes={minutes}", f"seed={seed}"], code)
    _, best = tuned(runs[:1], judge.score_run)
    return [Result(RELEASE, minutes, judge.score_run(run, guidance=best)) for run in runs]


def plot(results: Sequence[Result], network: str, file: Path) -> None:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel="Minutes on one core", xscale="log")
    for trainer in dict.fromkeys(result.trainer for result in results):
        points = [(r.minutes, r.distance(network, "test")) for r in results if r.trainer == trainer]
        axes.plot(*zip(*points, strict=True), "o-", label=trainer)
    ticks = [2, 4, 8, 16, 30, 60]
    axes.set(ylabel=f"Frechet distance on {network}", ylim=(0, None))
    axes.set_xticks(ticks, list(map(str, ticks)))
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend(title="Each point is one run", loc="lower left")
    figure.savefig(file, dpi=110)


def check_for_copies(judge: Judge, run: str) -> None:
    pixels = judge.draw(run, IMAGES_SEARCHED)
    for name, ratios in zip(
        ("Samples", "Test images"), judge.nearest_training_image(pixels), strict=True
    ):
        print(
            f"{name}: the nearest training image is at {ratios.median():.2f} of the distance of "
            f"the tenth, and at {ratios.min():.2f} for the closest of {len(ratios)}."
        )
    first_of_each = judge.draw(run, 6 * len(list((judge.images / "train").iterdir())))
    save_grid(list(first_of_each[:60]), 6, judge.out / f"{run}.png", 64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--size", type=int, default=32, help="the images' side")
    parser.add_argument("--samples", type=int, default=SAMPLES, help="how many are judged")
    parser.add_argument("--judges", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--ours", nargs="*", type=float, default=list(SEEDS), help="minutes")
    parser.add_argument("--peer", nargs="*", type=float, default=[16, 60], help="minutes")
    tries = range(len(PEER_TRIES))
    parser.add_argument("--tries", nargs="+", type=int, choices=tries, default=tries, help="which")
    parser.add_argument("--sit", type=float, help="race a SiT with REPA too, for these minutes")
    parser.add_argument("--release", type=Path, help="a checkout of 0.2.0, to race too")
    parser.add_argument("--release-minutes", type=float, default=6)
    args = parser.parse_args()
    judge = Judge(args.images, args.size, args.out, args.samples)

    results = [ours(judge, m, seed) for m in args.ours for seed in range(SEEDS.get(m, 1))]
    results += [peer(judge, minutes, args.tries) for minutes in args.peer]
    results += [sit(judge, args.sit, args.tries)] if args.sit else []
    results += release(judge, args.release, args.release_minutes) if args.release else []
    print(f"| Trainer | Minutes | {' | '.join(args.judges)} |\n{'|---' * (len(args.judges) + 2)}|")
    for trainer, minutes, distance in [*results, Result("Real images", 0, judge.score_real())]:
        cells = " | ".join(f"{distance(network, 'test'):.1f}" for network in args.judges)
        print(f"| {trainer} | {minutes:.3g} | {cells} |", flush=True)
    plot(results, args.judges[-1], args.out / "image_race.png")
    if args.ours:
        check_for_copies(judge, f"ours-{max(args.ours):g}-0")


if __name__ == "__main__":
    main()
