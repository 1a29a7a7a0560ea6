"""Run contenders in processes of their own, and count the work of a step."""

import json
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from subprocess import PIPE, Popen

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.speed.contenders.contest import Terms
from benchmarks.timing import Setup, seconds
from steadytrain.config.compose import compose
from steadytrain.recipe import load_recipe
from steadytrain.stability.precision import DTYPES, Precision, is_emulated

PEERS = {"dit": "diffusers", "asr_ctc": "lightning"}
UNITS = {"dit": "images", "asr_ctc": "seconds of audio"}
# The peers lack Muon.
SHARED = ["optim=adamw", "optim.lr=1e-4", "trainer.max_steps=100000", "data.workers=auto"]
Result = dict[str, float]


def terms_of(recipe: str, overrides: list[str], warm_up: int, steps: int, turn: int) -> Terms:
    given = [f"recipe={recipe}", *overrides]
    config = load_recipe(compose(given)).config
    config.resolve_auto()
    values = config.to_values()
    if recipe == "dit" and not values["model"]["patch_size"]:  # the peer needs to be told
        values["model"]["patch_size"] = Setup(recipe, *overrides).model.patch
    return Terms(given, values, config.trainer.device, warm_up, steps, turn)


class Contender:
    """It imports and builds its model at once, and takes its first step in `warm_up`."""

    def __init__(self, terms: Terms, script: str, *arguments: str) -> None:
        module = f"benchmarks.speed.contenders.{script}"
        command = [sys.executable, "-m", module, json.dumps(vars(terms)), *arguments]
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115 (closed by `end`)
        self._process = Popen(command, stdin=PIPE, stdout=PIPE, stderr=self._errors, text=True)
        self._steps, self._turns = terms.steps, list[Result]()

    def wait_until_built(self) -> None:
        self._listen()

    def warm_up(self) -> None:
        self._go_on()
        self._listen()

    def take_turn(self) -> Result:
        self._go_on()
        self._turns.append(self._listen())
        return self._turns[-1]

    def end(self) -> Result:
        self._process.communicate()
        self._errors.close()
        amount, time = (sum(turn[key] for turn in self._turns) for key in ("amount", "seconds"))
        return self._turns[-1] | {"rate": amount / time, "step": time / self._steps}

    def _go_on(self) -> None:
        with suppress(BrokenPipeError):  # listening then gives its error
            print(file=self._process.stdin, flush=True)

    def _listen(self) -> Result:
        for line in self._process.stdout or ():
            if line.startswith("{"):
                return json.loads(line)
        self._errors.seek(0)
        raise ChildProcessError(self._errors.read())


def spread(ratios: np.ndarray) -> str:
    return f"{np.median(ratios):.2f}x ({ratios.min():.2f} to {ratios.max():.2f})"


def one_round(contenders: Mapping[str, Sequence[str]], terms: Terms) -> dict[str, Result]:
    """In new processes, because a process keeps its luck with the layout of its memory."""
    everyone = {name: Contender(terms, *arguments) for name, arguments in contenders.items()}
    for prepare in (Contender.wait_until_built, Contender.warm_up):
        for contender in everyone.values():
            prepare(contender)
    for number in range(terms.steps // terms.turn):
        for contender in list(everyone.values())[:: -1 if number % 2 else 1]:
            contender.take_turn()
    return {name: contender.end() for name, contender in everyone.items()}


def flops_of_a_step(recipe: str, overrides: list[str], depth: int) -> float:
    """From models of one block and of two, as a large one would be slow to build.

    Backward counts as two forward passes. torch's own count of it ignores a convolution's groups.
    """
    counts = []
    for blocks in (1, 2):
        setup = Setup(recipe, *overrides, "trainer.compile=false", f"model.depth={blocks}")
        batches = setup.batches(0 if recipe == "dit" else 15)
        with FlopCounterMode(display=False) as counter:
            for (batch,) in batches:
                setup.recipe.losses(setup.model, batch)
        counts.append(3 * counter.get_total_flops() / len(batches))
    return counts[0] + (depth - 1) * (counts[1] - counts[0])


def matmul_rate(device: str, precision: Precision) -> float:
    """The better of two ways to multiply: on some CPUs, a convolution is the faster."""
    size, dtype = 8192 if device == "cuda" else 1536, DTYPES[precision]
    if is_emulated(torch.device(device), precision):
        dtype = torch.float32  # as the trainer multiplies there
    square = torch.randn(size, size, device=device).to(dtype)
    picture, kernel = square[None, None].permute(0, 3, 1, 2), square[:, :, None, None]
    product = min(seconds(torch.mm, square, square) for _ in range(10))
    convolution = min(seconds(torch.conv2d, picture, kernel) for _ in range(10))
    return 2 * size**3 / min(product, convolution)
