"""Kill a run with SIGKILL at random moments, and compare its end with an unbroken run's."""

import argparse
import sys
import tempfile
from pathlib import Path

from kills import launch, outcome, run_with_kills


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="+", help="such as recipe=dit trainer.precision=fp16")
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--steps", type=int, default=150)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        whole, killed = Path(scratch, "whole"), Path(scratch, "killed")
        assert launch(args.overrides, whole, args.steps).wait() == 0
        inside_saves = run_with_kills(args.overrides, killed, args.steps, args.kills)
        same = [a == b for a, b in zip(outcome(whole), outcome(killed), strict=True)]
    print(f"{args.kills} kills, {inside_saves} of which left a save unfinished")
    print(f"identical weights: {same[0]}, identical metrics: {same[1]}")
    sys.exit(not all(same))


if __name__ == "__main__":
    main()
