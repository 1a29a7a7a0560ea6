"""Time the steps of the shipped recipes against each other."""

import argparse
import itertools
import platform
import re
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from steadytrain.batching.loading import Loader, Position
from steadytrain.batching.splits import load_splits
from steadytrain.config.compose import compose
from steadytrain.data import Batch
from steadytrain.distributed.device import pick_device
from steadytrain.distributed.parallel_model import ParallelModel
from steadytrain.recipe import load_recipe
from steadytrain.stability.kernels import without_cudnn_attention
from steadytrain.training.step import RecipeStepper

RECIPES = ("asr_ctc", "dit")
FP32 = ["trainer.precision=fp32"]
WARM_UP = 5
Work = Callable[[Any], object]


class Setup:
    """A recipe with its default model, at a rate low enough that the weights barely change."""

    def __init__(self, name: str, *overrides: str) -> None:
        self.recipe = load_recipe(compose([f"recipe={name}", "optim.lr=1e-4", *FP32, *overrides]))
        self.recipe.config.resolve_auto()
        self._split = load_splits(self.recipe, ["train"])["train"]
        self.device = pick_device(self.recipe.config.trainer)
        self._split.dataset.prepare(self.device)
        torch.manual_seed(0)
        self.model = self.recipe.build_model().to(self.device)
        config = self.recipe.config
        parallel = ParallelModel(self.model, config.trainer, config.stability, self.device)
        self.stepper = RecipeStepper(self.recipe, parallel)

    def batches(self, count: int) -> list[list[Batch]]:
        stream = Loader(0, 1, 0, self.device).for_training(self._split, Position())
        return [load.micro_batches for load in itertools.islice(stream, WARM_UP + count)]

    def step(self, micro_batches: list[Batch]) -> None:
        with without_cudnn_attention() if self._split.dataset.sizes is not None else nullcontext():
            verdict = self.stepper.step(micro_batches, 1)
        assert verdict.updated, verdict.reason


def seconds(work: Callable[..., object], *arguments: Any) -> float:
    started = time.perf_counter()
    work(*arguments)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def ratio(measured: Work, baseline: Work, batches: Sequence[Any]) -> str:
    """The two take turns on the same batches, so that a busy moment weighs on both."""
    ratios = []
    for number, batch in enumerate(batches):
        order = 1 if number % 2 else -1  # the second to run finds the caches warm
        top, bottom = [seconds(work, batch) for work in (measured, baseline)[::order]][::order]
        ratios.append(top / bottom)
    low, median, high = statistics.quantiles(ratios[WARM_UP:])
    return f"{median:.3f}x (quartiles {low:.2f}-{high:.2f})"


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", listing.read_text() if listing.exists() else "")
    return named[1] if named else platform.machine()


def machine() -> str:
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else _processor()
    return f"torch {torch.__version__}, {device}, {torch.get_num_threads()} threads"


def run_chosen(parts: dict[str, Callable[[], None]], description: str | None) -> None:
    """Run the part of a benchmark that the command line names."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("part", choices=parts)
    part = parser.parse_args().part
    print(machine())
    parts[part]()
