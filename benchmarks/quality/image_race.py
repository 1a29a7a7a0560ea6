"""Race the defaults of dit against diffusers' DiT, a SiT with REPA, and release 0.2.0.

IMAGES has `train` and `test`, each with a folder for each class. Every rival has several tries at
training and at sampling, and each judge takes the try that it likes best on training images. Prints
a Markdown table of distances to the test images, and draws a plot and samples in OUT. What OUT
already holds is not run again.
"""

import argparse
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from benchmarks.quality import diffusers_dit
from benchmarks.quality.image_judge import IMAGES_SEARCHED, NETWORKS, Judge, Scores
from steadytrain_recipes.images import save_grid

OURS, PEER, SIT, RELEASE = "steadytrain's defaults", "diffusers' DiT", "SiT with REPA", "0.2.0"
SEEDS = {2: 3, 7.5: 1, 60: 1}  # by minutes
PEER_TRIES = {
    16: [
        "--head-width 64",
        "--head-width 64 --width 192 --lr 1.5e-3 --batch 32",
        "--head-width 48 --width 96 --lr 3e-3 --batch 32",
        "--head-width 64 --depth 3 --lr 4e-3",
        "--head-width 64 --depth 6 --lr 1e-3 --batch 32",
        "--head-width 32 --width 64 --depth 3 --patch 2 --lr 3e-3 --batch 32",
    ],
    60: ["--head-width 48 --width 192 --lr 1.5e-3", "--head-width 64 --depth 5 --lr 2e-3"],
}
PEER_SAMPLING = [(2.5, 2), (1.5, 2), (3.5, 2), (2.5, 1), (2.5, 4)]  # guidance and shift
SIT_MINUTES, RELEASE_MINUTES = 16, 10
PLAIN_SIT = "model=dit_mini model.heads=2 optim=adamw diffusion.objective=flow data.flip=true"
SIT_TRIES = ["optim.lr=2e-3", "optim.lr=3e-3 data.batch_size=32 model.depth=6 repa.weight=0.1"]
GUIDANCES = [2.5, 1.5, 3.5]


class Result(NamedTuple):
    trainer: str
    minutes: float
    distances: dict[str, float]


def best(trainer: str, minutes: float, tries: Sequence[Scores]) -> Result:
    networks = tries[0]["test"]
    chosen = {name: min(tries, key=lambda scores: scores["train"][name]) for name in networks}
    return Result(trainer, minutes, {name: s["test"][name] for name, s in chosen.items()})


def tuned(runs: Sequence[str], samplers: Sequence[Callable[[str], Scores]]) -> list[Scores]:
    """Score each run with the first sampler, and the best run with the others too."""
    first = {run: samplers[0](run) for run in runs}
    leader = min(runs, key=lambda run: first[run]["train"]["ResNet-18"])
    return [*first.values(), *(sampler(leader) for sampler in samplers[1:])]


def ours(judge: Judge, minutes: float, seed: int) -> Result:
    """With images and minutes, and nothing else."""
    judge.train(
        run := f"ours-{minutes:g}-{seed}", [f"trainer.max_minutes={minutes}", f"seed={seed}"]
    )
    return best(OURS, minutes, [judge.score_run(run)])


def peer(judge: Judge, minutes: int, most_tries: int | None) -> Result:
    def score(guidance: float, shift: float, run: str) -> Scores:
        draw = partial(diffusers_dit.draw, judge.out / run, guidance, shift)
        return judge.score(f"{run}-{guidance:g}-{shift:g}", draw)

    runs = {f"peer-{minutes}-{n}": each for n, each in enumerate(PEER_TRIES[minutes][:most_tries])}
    for run, options in runs.items():
        if not (judge.out / run).exists():
            command = [sys.executable, "-m", diffusers_dit.__name__, f"{judge.images}/train"]
            command += [str(judge.out / run), f"--minutes={minutes}", f"--size={judge.size}"]
            subprocess.run([*command, *options.split()], check=True, stdout=sys.stderr)
    return best(PEER, minutes, tuned([*runs], [partial(score, *each) for each in PEER_SAMPLING]))


def sit(judge: Judge) -> Result:
    """The teacher's time is that of the first try's start, which fills the cache of features."""
    given = [*PLAIN_SIT.split(), f"repa.teacher={NETWORKS['DINOv2']}"]
    given += [f"trainer.max_minutes={SIT_MINUTES}"]
    minutes = [judge.train(f"sit-{n}", [*given, *each.split()]) for n, each in enumerate(SIT_TRIES)]
    samplers = [partial(judge.score_run, guidance=guidance) for guidance in GUIDANCES]
    return best(SIT, minutes[0], tuned([f"sit-{n}" for n in range(len(SIT_TRIES))], samplers))


def release(judge: Judge, code: Path, seed: int) -> Result:
    given = ["model=dit_mini", "trainer.precision=auto", "data.flip=true", f"seed={seed}"]
    judge.train(run := f"release-{seed}", [*given, f"trainer.max_minutes={RELEASE_MINUTES}"], code)
    return best(RELEASE, RELEASE_MINUTES, [judge.score_run(run, guidance=g) for g in GUIDANCES])


def plot(results: Sequence[Result], file: Path) -> None:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel="Minutes on one core", xscale="log")
    for trainer in dict.fromkeys(result.trainer for result in results):
        points = [(r.minutes, r.distances["ResNet-50"]) for r in results if r.trainer == trainer]
        axes.plot(*zip(*points, strict=True), "o-", label=trainer)
    ticks = [2, 4, 8, 16, 30, 60]
    axes.set(ylabel="Frechet distance on ResNet-50", ylim=(0, None))
    axes.set_xticks(ticks, list(map(str, ticks)))
    axes.grid(alpha=0.3)
    axes.legend(title="Each point is one run")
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
    save_grid(list(first_of_each[:60]), 6, judge.out / run, 64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--size", type=int, default=32, help="the images' side")
    parser.add_argument("--ours", nargs="*", type=float, default=list(SEEDS), help="minutes")
    parser.add_argument("--peer", nargs="*", type=int, choices=PEER_TRIES, default=list(PEER_TRIES))
    parser.add_argument("--tries", type=int, help="run only this many of the peer's")
    parser.add_argument("--sit", action="store_true", help="race a SiT with REPA too")
    parser.add_argument("--release", type=Path, help="a checkout of 0.2.0, to race too")
    args = parser.parse_args()
    judge = Judge(args.images, args.size, args.out, list(NETWORKS))

    results = [ours(judge, m, seed) for m in args.ours for seed in range(SEEDS.get(m, 1))]
    results += [peer(judge, minutes, args.tries) for minutes in args.peer]
    results += [sit(judge)] if args.sit else []
    results += [release(judge, args.release, seed) for seed in range(3) if args.release]
    print(f"| Trainer | Minutes | {' | '.join(NETWORKS)} |\n{'|---' * (len(NETWORKS) + 2)}|")
    for trainer, minutes, distances in [*results, best("Real images", 0, [judge.score_real()])]:
        print(
            f"| {trainer} | {minutes:.3g} | {' | '.join(f'{d:.1f}' for d in distances.values())} |"
        )
    plot(results, args.out / "image_race.png")
    if args.ours:
        check_for_copies(judge, f"ours-{max(args.ours):g}-0")


if __name__ == "__main__":
    main()
