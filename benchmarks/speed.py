"""Race the trainer against its peers and a bare loop, each in a process of its own. For Linux."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import soundfile
import torch
from torch.utils.flop_counter import FlopCounterMode

from contest import Terms
from steadytrain.config.compose import compose
from steadytrain.data import read_audio, read_speech
from steadytrain.recipe import load_recipe
from steadytrain.stability.precision import DTYPES
from steadytrain_recipes.asr_ctc.recipe import EMBEDDED
from timing import Setup, machine, seconds

# diffusers fixes the MLP: ungated, and four times the width.
SETTINGS = {
    "dit": [
        "model=dit_mini",
        "model.mlp_ratio=4",
        "model.swiglu=false",
        "data.image_size=28",
        "model.patch_size=4",
    ],
    "asr_ctc": ["data.cache_mb=0"],
}
PEERS = {"dit": ("diffusers", "images"), "asr_ctc": ("lightning", "seconds of audio")}
Result = dict[str, float]


def write_flac_corpus(folder: Path) -> Path:
    """The embedded speech is Opus, whose decoding would hide all other differences."""
    with (manifest := folder / "train.jsonl").open("w") as file:
        for number, utterance in enumerate(read_speech(EMBEDDED, "train") or []):
            audio = read_audio(utterance.clip, 16_000).numpy()
            soundfile.write(folder / f"{number}.flac", audio, 16_000)
            print(json.dumps({"audio": f"{number}.flac", "text": utterance.text}), file=file)
    return manifest


def run(script: str, terms: Terms, *arguments: str) -> Result:
    path = Path(__file__).with_name(f"contender_{script}.py")
    command = [sys.executable, str(path), json.dumps(vars(terms)), *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def ratio(tops: list[Result], bottoms: list[Result], key: str) -> str:
    ratios = [top[key] / bottom[key] for top, bottom in zip(tops, bottoms, strict=True)]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def flops_of_a_step(recipe: str, overrides: list[str]) -> float:
    setup = Setup(recipe, *overrides, "trainer.compile=false")
    batches = setup.batches(15)
    with FlopCounterMode(display=False) as counter:
        for (batch,) in batches:
            setup.recipe.losses(setup.model, batch).values.sum().backward()
    return counter.get_total_flops() / len(batches)


def product_rate(device: str, precision: str) -> float:
    size = 8192 if device == "cuda" else 1536
    square = torch.randn(size, size, device=device).to(DTYPES[precision])
    return 2 * size**3 / min(seconds(torch.mm, square, square) for _ in range(10))


def race(recipe: str, overrides: list[str], args: argparse.Namespace) -> None:
    given = [f"recipe={recipe}", *overrides]
    terms = Terms(given, load_recipe(compose(given)).config.to_values(), args.device, args.steps)
    peer, unit = PEERS[recipe]
    contenders = {"ours": ["ours"], peer: [peer], "bare loop": ["ours", "bare"]}
    results: dict[str, list[Result]] = {name: [] for name in contenders}
    for number in range(args.repeats):
        for name, (script, *rest) in list(contenders.items())[:: -1 if number % 2 else 1]:
            results[name].append(run(script, terms, *rest))
    ours, theirs, bare = results.values()
    print(recipe)
    for name, each in results.items():
        middle = {key: statistics.median(result[key] for result in each) for key in each[0]}
        print(
            f"  {name:<10} {middle['rate']:7.1f} {unit} a second; peak {middle['training_mb']:.0f} "
            f"MB for training, {middle['process_mb']:.0f} MB for the process"
        )
    print(f"  our speed over {peer}: {ratio(ours, theirs, 'rate')}")
    print(f"  our peak memory for training over theirs: {ratio(ours, theirs, 'training_mb')}")
    print(f"  our step time over the bare loop's: {ratio(ours, bare, 'step')}")
    reached = flops_of_a_step(recipe, overrides) / statistics.median(r["step"] for r in ours)
    best = product_rate(args.device, args.precision)
    print(f"  {reached / best:.0%} of torch.mm's {best / 1e9:.0f} GFLOP/s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="such as model=dit_s, with --recipe dit")
    parser.add_argument("--recipe", choices=list(PEERS), help="by default both")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--compile", action="store_true", help="each block, for all contenders")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--steps", type=int, default=50, help="timed, after a warm-up")
    args = parser.parse_args()
    print(f"{machine()}, {args.precision}, {'compiled' if args.compile else 'eager'}")
    shared = ["optim=adamw", "optim.lr=1e-3", "trainer.max_steps=100000"]  # the peers lack Muon
    shared += [f"trainer.{key}={getattr(args, key)}" for key in ("device", "precision", "compile")]
    shared += [f"data.workers={4 * (args.device == 'cuda')}"]
    with tempfile.TemporaryDirectory() as scratch:
        for recipe in [args.recipe] if args.recipe else PEERS:
            data = [f"data.train={write_flac_corpus(Path(scratch))}"] if recipe == "asr_ctc" else []
            race(recipe, [*shared, *SETTINGS[recipe], *data, *args.overrides], args)


if __name__ == "__main__":
    main()
