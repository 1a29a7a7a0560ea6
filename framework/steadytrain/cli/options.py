"""Options that several commands share."""

import functools
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from steadytrain._util.paths import local_path, path_fault
from steadytrain.errors import InputError

if TYPE_CHECKING:
    from steadytrain.config.files import ConfigOptions

RUN_OR_HUB_NAME = "a run, checkpoint or export, or a Hugging Face speech model's name or folder"


def path_argument(text: str) -> Path:
    if fault := path_fault(text):
        raise ArgumentTypeError(f"cannot use {text}: {fault}")
    return local_path(text)


def add_force(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--force", action="store_true", help="also replace files that this command did not write"
    )


@contextmanager
def writing_to(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}. Fix --out.") from None


def add_config_options(parser: ArgumentParser) -> None:
    add = functools.partial(parser.add_argument, type=path_argument, metavar="DIR")
    add("-cd", "--config-dir", help="add your own config groups")
    add("-cp", "--config-path", help="the same, and its files replace shipped ones")
    add(
        "-cn",
        "--config-name",
        type=str,
        default="config",
        metavar="NAME",
        help="the primary config",
    )


def config_options(args: Namespace) -> "ConfigOptions":
    from steadytrain.config.files import ConfigOptions

    return ConfigOptions(args.config_dir, args.config_path, args.config_name)


def as_overrides(args: Namespace, keys: Mapping[str, str]) -> list[str]:
    """Those of the options that were given. `keys` has the key of each."""
    values = ((key, getattr(args, option)) for option, key in keys.items())
    return [f"{key}={value}" for key, value in values if value is not None]
