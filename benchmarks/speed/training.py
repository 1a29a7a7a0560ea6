"""Race the trainer against its peers and a bare loop, each in a process of its own. For Linux."""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import soundfile
import torch

from benchmarks.speed.racing import (
    SHARED,
    UNITS,
    flops_of_a_step,
    matmul_rate,
    one_round,
    spread,
    terms_of,
)
from benchmarks.timing import machine
from steadytrain.data import read_audio, read_speech
from steadytrain_recipes import SPOKEN_DIGITS

# diffusers fixes the MLP: ungated, and four times the width.
DIT = ["model=dit_mini", "model.mlp_ratio=4", "model.swiglu=false", "data.image_size=28"]
DIT += ["data.batch_size=64", "diffusion.objective=flow"]
ASR = ["model=conformer_tiny", "data.batch_seconds=24"]
# Each contender is a script and its arguments.
RACES = {
    "dit": {"ours": ["ours"], "peer": ["diffusers"], "bare loop": ["ours", "bare"]},
    "asr_ctc": {
        "ours": ["ours"],
        "ours, no cache": ["ours", "data.cache_mb=0"],
        "peer": ["lightning"],
        "bare loop": ["ours", "bare"],
    },
}
WARM_UP = {"dit": 30, "asr_ctc": 60}  # long enough to fill the cache
TIMED_STEPS = 50  # so that one of them logs
UTTERANCES = 128


def write_flac_corpus(folder: Path) -> Path:
    """The embedded speech is Opus, whose decoding would hide all other differences."""
    with (manifest := folder / "train.jsonl").open("w") as file:
        for number, utterance in enumerate(
            list(read_speech(SPOKEN_DIGITS, "train") or [])[:UTTERANCES]
        ):
            audio = read_audio(utterance.clip, 16_000).numpy()
            soundfile.write(folder / f"{number}.flac", audio, 16_000)
            print(json.dumps({"audio": f"{number}.flac", "text": utterance.text}), file=file)
    return manifest


def race(recipe: str, overrides: list[str], args: argparse.Namespace) -> None:
    # Short turns spread a busy moment over all. On CUDA, workers would fill their queues meanwhile.
    turn = TIMED_STEPS if args.device == "cuda" else 5
    terms = terms_of(recipe, overrides, WARM_UP[recipe], TIMED_STEPS, turn)
    terms.peers_emulate_fast = args.fast_emulation
    rounds = [one_round(RACES[recipe], terms) for _ in range(args.rounds)]

    def each(name: str, key: str) -> np.ndarray:
        return np.array([results[name][key] for results in rounds])

    print(f"{recipe}, with {RACES[recipe]['peer'][0]} as the peer")
    for name in RACES[recipe]:
        rate, used, whole = (
            np.median(each(name, k)) for k in ("rate", "training_mb", "process_mb")
        )
        print(f"  {name}: {rate:.1f} {UNITS[recipe]} a second")
        print(f"    peak memory: {whole:.0f} MB, of which {used:.0f} MB for training")
        if name.startswith("ours"):
            ours, peer, bare = (each(whose, "rate") for whose in (name, "peer", "bare loop"))
            print(f"    speed over the peer's: {spread(ours / peer)}")
            print(f"    step time over the bare loop's: {spread(bare / ours)}")
    flops = flops_of_a_step(recipe, overrides, terms.config["model"]["depth"])
    reached = flops / np.median(each("ours", "step"))
    best = matmul_rate(args.device, args.precision)
    print(f"  ours reaches {reached / best:.0%} of {best / 1e9:.0f} GFLOP/s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="such as model=dit_s, with --recipe dit")
    parser.add_argument("--recipe", choices=list(RACES), help="by default both")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--compile", action="store_true", help="each block, for all contenders")
    parser.add_argument("--rounds", type=int, default=5, help=f"of {TIMED_STEPS} timed steps")
    parser.add_argument(
        "--fast-emulation",
        action="store_true",
        help="on a CPU without bf16 units, let the peers multiply in fp32 and round, as we do",
    )
    args = parser.parse_args()
    print(f"{machine()}, {args.precision}, {'compiled' if args.compile else 'eager'}")
    shared = [f"trainer.{key}={getattr(args, key)}" for key in ("device", "precision", "compile")]
    with tempfile.TemporaryDirectory() as scratch:
        for recipe in [args.recipe] if args.recipe else RACES:
            own = (
                DIT if recipe == "dit" else [*ASR, f"data.train={write_flac_corpus(Path(scratch))}"]
            )
            race(recipe, [*SHARED, *shared, *own, *args.overrides], args)


if __name__ == "__main__":
    main()
