"""Count the operations that a step launches. In eager mode on a GPU, each costs the host time."""

import argparse
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.timing import Setup
from launches import Launches
from steadytrain.nn import Dropout

# The count does not depend on the width, so these are the large models made narrow.
MODELS = {
    "dit": [
        "model=dit_xl",
        "model.width=64",
        "model.heads=4",
        "data.batch_size=4",
        "ema.decay=0.9",
    ],
    "asr_ctc": ["model=conformer_l", "model.width=64", "model.subsampling_channels=8"],
}


def launches(recipe: str, *overrides: str) -> Counter[str]:
    setup = Setup(recipe, *MODELS[recipe], "optim=adamw", "trainer.precision=bf16", *overrides)
    first, second = setup.batches(0)[:2]
    setup.step(first)  # which makes the optimizer's state
    with Launches() as seen:
        setup.step(second)
    return seen.counts


@contextmanager
def as_on_a_gpu() -> Iterator[None]:
    """Leaves out what the blocks do only on a CPU, where more operations can be the faster."""

    def dropout(module: Dropout, x: Tensor) -> Tensor:
        return torch.native_dropout(x, module.p, True)[0]

    with (
        patch("steadytrain.nn.fused._copies_mixed_operands", return_value=False),
        patch.object(Dropout, "forward", dropout),
    ):
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="such as stability=none")
    overrides = parser.parse_args().overrides
    for recipe in MODELS:
        here = launches(recipe, *overrides).total()
        with as_on_a_gpu():
            counts = launches(recipe, *overrides)
        print(f"{recipe}: {counts.total():,} as on a GPU, and {here:,} on this device")
        print("  " + ", ".join(f"{name} {count}" for name, count in counts.most_common(30)))


if __name__ == "__main__":
    main()
