"""Options that several commands share."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Mapping
from pathlib import Path

from steadytrain.paths import local_path, path_fault


def path_argument(text: str) -> Path:
    if fault := path_fault(text):
        raise ArgumentTypeError(f"cannot use {text}: {fault}")
    return local_path(text)


def add_force(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--force", action="store_true", help="also replace files that this command did not write"
    )


def as_overrides(args: Namespace, keys: Mapping[str, str]) -> list[str]:
    """Those of the options that were given. `keys` has the key of each."""
    values = ((key, getattr(args, option)) for option, key in keys.items())
    return [f"{key}={value}" for key, value in values if value is not None]
