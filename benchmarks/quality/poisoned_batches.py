"""Poison 2% of a recipe's batches, and compare the run with a clean one."""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

from poison import run

PERIOD = 50


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="+", help="such as recipe=dit seed=1")
    overrides = parser.parse_args().overrides
    with tempfile.TemporaryDirectory() as scratch:
        clean = run(overrides, Path(scratch, "clean"), None)
        poisoned = run(overrides, Path(scratch, "poisoned"), PERIOD)
    for name, summary in {"clean": clean, "poisoned": poisoned}.items():
        print(name, summary["metrics"], {key: summary[key] for key in ("skipped_steps", "spikes")})
    ratio = poisoned["metrics"]["valid/loss"] / clean["metrics"]["valid/loss"]
    print(f"validation loss, poisoned over clean: {ratio:.3f}")
    fates = Counter((i.partition("-")[0], kind) for i, kind in poisoned["poisoned"].items())
    for (poison, kind), count in fates.items():
        print(f"{count} batches with {poison}: {kind or 'NOT ACCOUNTED FOR'}")


if __name__ == "__main__":
    main()
