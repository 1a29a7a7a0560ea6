"""Options that stand for config keys."""

from argparse import Namespace
from collections.abc import Mapping


def as_overrides(args: Namespace, keys: Mapping[str, str]) -> list[str]:
    """Those of the options that were given. `keys` has the key of each."""
    values = ((key, getattr(args, option)) for option, key in keys.items())
    return [f"{key}={value}" for key, value in values if value is not None]
