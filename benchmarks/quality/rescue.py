"""Train each recipe at 30 and 100 times its learning rate with `heal`, against the usual rate.

Prints a Markdown table. All of it takes about 40 minutes on 2 cores.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from safetensors.torch import load_file

RECIPES = ("asr_ctc", "dit", "speech_dit")
ADAMW_LR = 3e-3


class Run(NamedTuple):
    summary: dict[str, Any]
    seconds: float
    lr: float
    weights: dict[str, Any]

    @property
    def score(self) -> float:
        return self.summary["metrics"][self.summary["monitor"]]


def train(*overrides: str) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "steadytrain", "train", *overrides, f"run.dir={folder}"]
        started = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        seconds = time.perf_counter() - started
        summary = json.loads(Path(folder, "summary.json").read_text())
        lr = yaml.safe_load(Path(folder, "config.yaml").read_text())["optim"]["lr"]
        return Run(summary, seconds, lr, load_file(Path(folder, "model.safetensors")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for every run, such as seed=1")
    parser.add_argument("--recipes", nargs="+", default=RECIPES)
    parser.add_argument("--optimizers", nargs="+", default=["muon", "adamw"])
    parser.add_argument(
        "--factors", nargs="+", type=float, default=[30, 100], help="1 shows that heal is harmless"
    )
    args = parser.parse_args()
    print("| Recipe | Optimizer | Rate | Rescues | Score | At the usual rate | Time |")
    print("|---|---|---|---|---|---|---|")
    for recipe, optimizer in itertools.product(args.recipes, args.optimizers):
        given = [f"recipe={recipe}", f"optim={optimizer}", *args.overrides]
        usual = train(*given, *[f"optim.lr={ADAMW_LR}"] * (optimizer == "adamw"))
        for factor in args.factors:
            run = train(*given, f"optim.lr={usual.lr * factor:g}", "stability.heal=true")
            rescues = [f"step {each['step']}, to {each['lr']:g}" for each in run.summary["rescues"]]
            is_same = all(tensor.equal(usual.weights[name]) for name, tensor in run.weights.items())
            cells = [recipe, optimizer, f"{factor:g}x", "; ".join(rescues) or "none"]
            cells += [f"{run.score:.4g}", "the same weights" if is_same else f"{usual.score:.4g}"]
            print(f"| {' | '.join(cells)} | {run.seconds / usual.seconds:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
