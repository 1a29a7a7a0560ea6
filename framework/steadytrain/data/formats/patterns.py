"""Globs and brace ranges in data paths."""

import glob
import itertools
import math
import os
import re
from pathlib import Path

from steadytrain.errors import InputError

MAX_MATCHES = 1_000_000
_BRACES = re.compile(r"\{(\d{1,12}\.\.\d{1,12}|[^{}]*,[^{}]*)\}")
_NEMO_BRACES = re.compile(r"_OP_(\d+\.\.\d+)_CL_")


def is_pattern(path: Path) -> bool:
    text = str(path)
    has_marks = re.search(r"[*?]|\[.+\]", text) or _BRACES.search(_with_braces(text))
    return bool(has_marks) and not os.path.lexists(text)


def expand(pattern: Path) -> list[Path]:
    """Every path of a brace range has to exist, and every glob has to match."""
    pieces = _BRACES.split(_with_braces(str(pattern)))
    choices = [_choices(piece) if n % 2 else [piece] for n, piece in enumerate(pieces)]
    if math.prod(map(len, choices)) > MAX_MATCHES:
        raise InputError(f"{pattern} stands for over {MAX_MATCHES:,} paths. Narrow its range.")
    found = list[str]()
    for name in map("".join, itertools.product(*choices)):
        if not (matches := [name] if os.path.lexists(name) else _matches(Path(name))):
            raise InputError(
                f"There is no {name}, which {pattern} includes. Add it, or fix the range."
                if len(pieces) > 1
                else f"Nothing matches {pattern}. Fix the path."
            )
        found += matches
    return list(map(Path, dict.fromkeys(found)))


def _with_braces(text: str) -> str:
    return _NEMO_BRACES.sub(r"{\1}", text)


def _choices(braced: str) -> list[str]:
    if "," in braced:
        return braced.split(",")
    first, last = ends = braced.split("..")
    width = max(map(len, ends)) if any(re.match(r"0\d", end) for end in ends) else 0
    low, high = sorted([int(first), int(last)])
    return [str(number).zfill(width) for number in range(low, high + 1)[: MAX_MATCHES + 1]]


def _matches(pattern: Path) -> list[str]:
    """The folder that exists is taken as it is, as its name may hold brackets."""
    base = next(folder for folder in pattern.parents if folder.is_dir())
    names = glob.glob(str(pattern.relative_to(base)), root_dir=base, recursive=True)  # noqa: PTH207
    return sorted((str(base / name) for name in names), key=natural_order)


def natural_order(name: str) -> str:
    """So that 9 comes before 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)
