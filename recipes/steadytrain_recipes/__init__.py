"""The shipped recipes. They use only what an outside recipe may use."""

from pathlib import Path

SPOKEN_DIGITS = Path(__file__).parent / "spoken_digits"
"""The corpus that the speech recipes train on when they are given none."""

__all__ = ["SPOKEN_DIGITS"]
