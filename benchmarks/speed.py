"""Race the trainer against its peers and a bare loop, each in a process of its own. For Linux."""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from subprocess import PIPE, Popen

import numpy as np
import soundfile
import torch
from torch.utils.flop_counter import FlopCounterMode

from contest import Terms
from steadytrain.config.compose import compose
from steadytrain.data import read_audio, read_speech
from steadytrain.recipe import load_recipe
from steadytrain.stability.precision import DTYPES
from steadytrain_recipes import SPOKEN_DIGITS
from timing import Setup, machine, seconds

# diffusers fixes the MLP: ungated, and four times the width.
DIT = ["model=dit_mini", "model.mlp_ratio=4", "model.swiglu=false", "data.image_size=28"]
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
UNITS = {"dit": "images", "asr_ctc": "seconds of audio"}
WARM_UP = {"dit": 30, "asr_ctc": 60}  # long enough to fill the cache
TIMED_STEPS = 50  # so that one of them logs
UTTERANCES = 128
Result = dict[str, float]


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


class Contender:
    def __init__(self, terms: Terms, script: str, *arguments: str) -> None:
        path = Path(__file__).with_name(f"contender_{script}.py")
        command = [sys.executable, str(path), json.dumps(vars(terms)), *arguments]
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115 (closed by `end`)
        self._process = Popen(command, stdin=PIPE, stdout=PIPE, stderr=self._errors, text=True)
        self._turns: list[Result] = []
        self._listen()  # to the end of its warm-up

    def take_turn(self) -> None:
        print(file=self._process.stdin, flush=True)
        self._turns.append(self._listen())

    def end(self) -> Result:
        self._process.communicate()
        self._errors.close()
        amount, time = (sum(turn[key] for turn in self._turns) for key in ("amount", "seconds"))
        return self._turns[-1] | {"rate": amount / time, "step": time / TIMED_STEPS}

    def _listen(self) -> Result:
        for line in self._process.stdout or ():
            if line.startswith("{"):
                return json.loads(line)
        self._errors.seek(0)
        sys.exit(self._errors.read())


def spread(ratios: np.ndarray) -> str:
    return f"{np.median(ratios):.2f}x ({ratios.min():.2f} to {ratios.max():.2f})"


def flops_of_a_step(recipe: str, overrides: list[str]) -> float:
    setup = Setup(recipe, *overrides, "trainer.compile=false")
    batches = setup.batches(15)
    with FlopCounterMode(display=False) as counter:
        for (batch,) in batches:
            setup.recipe.losses(setup.model, batch).values.sum().backward()
    return counter.get_total_flops() / len(batches)


def product_rate(device: str, precision: str) -> float:
    """The better of two ways to multiply: on some CPUs, a convolution is the faster."""
    size = 8192 if device == "cuda" else 1536
    square = torch.randn(size, size, device=device).to(DTYPES[precision])
    picture, kernel = square[None, None].permute(0, 3, 1, 2), square[:, :, None, None]
    product = min(seconds(torch.mm, square, square) for _ in range(10))
    convolution = min(seconds(torch.conv2d, picture, kernel) for _ in range(10))
    return 2 * size**3 / min(product, convolution)


def one_round(recipe: str, terms: Terms) -> dict[str, Result]:
    """In new processes, because a process keeps its luck with the layout of its memory."""
    everyone = {name: Contender(terms, *arguments) for name, arguments in RACES[recipe].items()}
    for number in range(terms.steps // terms.turn):
        for contender in list(everyone.values())[:: -1 if number % 2 else 1]:
            contender.take_turn()
    return {name: contender.end() for name, contender in everyone.items()}


def race(recipe: str, overrides: list[str], args: argparse.Namespace) -> None:
    given = [f"recipe={recipe}", *overrides]
    # Short turns spread a busy moment over all. On CUDA, workers would fill their queues meanwhile.
    turn = TIMED_STEPS if args.device == "cuda" else 5
    config = load_recipe(compose(given)).config.to_values()
    if recipe == "dit":  # the peer needs to be told the automatic patch size
        config["model"]["patch_size"] = Setup(recipe, *overrides).model.patch
    terms = Terms(given, config, args.device, WARM_UP[recipe], TIMED_STEPS, turn)
    rounds = [one_round(recipe, terms) for _ in range(args.rounds)]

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
    reached = flops_of_a_step(recipe, overrides) / np.median(each("ours", "step"))
    best = product_rate(args.device, args.precision)
    print(f"  ours reaches {reached / best:.0%} of {best / 1e9:.0f} GFLOP/s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="such as model=dit_s, with --recipe dit")
    parser.add_argument("--recipe", choices=list(RACES), help="by default both")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--compile", action="store_true", help="each block, for all contenders")
    parser.add_argument("--rounds", type=int, default=5, help=f"of {TIMED_STEPS} timed steps")
    args = parser.parse_args()
    print(f"{machine()}, {args.precision}, {'compiled' if args.compile else 'eager'}")
    shared = ["optim=adamw", "optim.lr=1e-3", "trainer.max_steps=100000"]  # the peers lack Muon
    shared += [f"trainer.{key}={getattr(args, key)}" for key in ("device", "precision", "compile")]
    shared += [f"data.workers={4 * (args.device == 'cuda')}"]
    with tempfile.TemporaryDirectory() as scratch:
        for recipe in [args.recipe] if args.recipe else RACES:
            own = DIT if recipe == "dit" else [f"data.train={write_flac_corpus(Path(scratch))}"]
            race(recipe, [*shared, *own, *args.overrides], args)


if __name__ == "__main__":
    main()
