"""A run's resident memory over 5,000 steps, on Linux."""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import Any

from steadytrain import Hook
from steadytrain.cli import main as steadytrain

STEPS, PARTS = 5000, 5
megabytes: list[float] = []


def resident_megabytes(field: str = "VmRSS") -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


class Watch(Hook):
    def on_step(self, trainer: Any, result: Any) -> None:
        megabytes.append(resident_megabytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="+", help="such as recipe=dit")
    settings = [f"trainer.max_steps={STEPS}", "hooks.watch._target_=__main__.Watch"]
    with tempfile.TemporaryDirectory() as scratch:
        steadytrain(["train", *parser.parse_args().overrides, *settings, f"run.dir={scratch}"])
    size = STEPS // PARTS
    medians = [statistics.median(megabytes[at : at + size]) for at in range(0, STEPS, size)]
    print(f"median MB in each {size} steps:", *(f"{median:.0f}" for median in medians))
    print(f"last over second: {medians[-1] / medians[1]:.3f}")


if __name__ == "__main__":
    main()
