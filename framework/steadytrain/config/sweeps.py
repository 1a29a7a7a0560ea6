"""A sweep's overrides, from what the user typed to what Hydra's sweepers can read."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence

from hydra.core.override_parser.types import Glob, IntervalSweep, Override

from steadytrain.config import overrides as grammar
from steadytrain.config.compose import Composer
from steadytrain.config.picks import searchpath_among
from steadytrain.errors import InputError


def for_sweeper(texts: Sequence[str], composer: Composer) -> list[str]:
    """In Hydra's grammar: paths are quoted, and `glob` and `shuffle` are spelled out."""
    searchpath = searchpath_among(texts)
    listed = [(text, _listed_values(text, composer, searchpath)) for text in texts]
    first = [_with_value(text, values[0]) for text, values in listed if values]
    paths = composer.path_keys(first)
    return [_joined(text, values, paths) if values else text for text, values in listed]


def is_sweep(text: str) -> bool:
    """Whether it would be one under --multirun."""
    return len(_plain_values(text)) > 1 or _function_sweep(text) is not None


def sample_jobs(texts: Sequence[str]) -> Iterator[list[str]]:
    """To check a search before it starts: one trial, and that trial with each other choice."""
    options = {text.partition("=")[0]: _samples(text) for text in texts}
    first = {key: samples[0] for key, samples in options.items()}
    yield list(first.values())
    for key, samples in options.items():
        yield from (list((first | {key: other}).values()) for other in samples[1:])


def _samples(text: str) -> list[str]:
    override = grammar.parse_as_hydra(text)
    if isinstance(sweep := override.value(), IntervalSweep):  # an end may be just out of bounds
        low, high = sweep.start or 0, sweep.end or 0
        # Just off the middle, so that a key for whole numbers refuses an interval of floats.
        inside = (low + high) // 2 if isinstance(low, int) else low + 0.4999999 * (high - low)
        return [_with_value(text, str(inside))]
    if not override.is_sweep_override():
        return [text]
    values = itertools.islice(
        override.sweep_string_iterator(), 1 if override.is_range_sweep() else None
    )
    return [_with_value(text, value) for value in values]


def _listed_values(text: str, composer: Composer, searchpath: Sequence[str]) -> list[str]:
    """Empty for a deletion, and for a sweep that the sweeper has to interpret."""
    key = text.partition("=")[0]
    if grammar.is_for_hydra(text) and is_sweep(text):
        raise InputError(f"Hydra cannot sweep over its own settings. Give {key} one value.")
    if text.startswith("~"):
        return []
    if not (override := _function_sweep(text)):
        grammar.parse(text)  # it may be no override at all
        return _plain_values(text)
    if isinstance(sweep := override.value(), IntervalSweep):
        return []
    if isinstance(sweep, Glob):
        values = sweep.filter(composer.files_for([]).options(override.key_or_group, searchpath))
    elif override.is_range_sweep() and not getattr(sweep, "shuffle", False):
        if next(override.sweep_string_iterator(), None) is not None:
            return []
        values = []
    else:
        values = list(override.sweep_string_iterator())
    if not values:
        advice = "glob() matches the options of a config group" if isinstance(sweep, Glob) else ""
        raise InputError(f"{text} has no values. {advice or 'Give it at least one'}.")
    return values


def _plain_values(text: str) -> list[str]:
    """They stay as typed, because only the schema knows which are paths."""
    value = text.partition("=")[2]
    items = value.split(",")
    if len(items) > 1 and all(map(_is_whole_value, items)) and not os.path.lexists(value):
        return [item.strip() for item in items]
    return [value]


def _is_whole_value(item: str) -> bool:
    """False if the comma beside it is escaped, quoted or inside brackets."""
    is_balanced = all(item.count(left) == item.count(right) for left, right in ("()", "[]", "{}"))
    return is_balanced and not item.lstrip().startswith(("'", '"')) and not item.endswith("\\")


def _function_sweep(text: str) -> Override | None:
    """Any sweep that is more than a list of plain values."""
    if len(_plain_values(text)) > 1 or os.path.lexists(text.partition("=")[2]):
        return None
    try:
        override = grammar.parse_as_hydra(text)
    except InputError:  # it is a path, or composing the job will report it
        return None
    return override if override.is_sweep_override() else None


def _joined(text: str, values: Sequence[str], paths: set[str]) -> str:
    is_path = grammar.key_of(text) in paths
    return _with_value(text, ",".join(_quoted(_with_value(text, v), is_path) for v in values))


def _quoted(text: str, is_path: bool) -> str:
    """Its value. A sweeper parses and rewrites that, which would turn 1e3 into 1000.0."""
    override, value = grammar.parse_checked(text, is_path), text.partition("=")[2]
    is_plain = re.fullmatch(r"[\w./-]+", value, re.ASCII)
    if is_plain and grammar.parse_as_hydra(text).value() == override.value():
        return value
    return override.get_value_string()


def _with_value(text: str, value: str) -> str:
    return f"{text.partition('=')[0]}={value}"
