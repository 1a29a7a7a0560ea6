"""Command-line overrides: Hydra's grammar, and the keys that displace other keys' defaults."""

import copy
import functools
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from steadytrain.errors import InputError

_DISPLACES = {
    "trainer.max_steps": ["trainer.max_minutes", "trainer.max_epochs"],
    "trainer.max_minutes": ["trainer.max_steps", "trainer.max_epochs"],
    "trainer.max_epochs": ["trainer.max_steps", "trainer.max_minutes"],
    "schedule.warmup": ["schedule.warmup_steps"],
    "data.train": ["data.valid", "data.test", "data.test_sets", "data.root", "data.weights"],
    "data.root": ["data.train", "data.valid", "data.test", "data.test_sets", "data.weights"],
}
# Every recipe has these. Its other path keys are found by their types.
_SHARED_PATH_KEYS = {"run.dir", "data.train", "data.valid", "data.test", "data.root"}
_SHARED_PATH_KEYS |= {"data.old_prefix", "data.new_prefix", "run.init_from"}
_SHARED_PATH_KEYS |= {"hydra.run.dir", "hydra.sweep.dir"}


def parse(text: str) -> Override:
    """Before the schema is known: a value that Hydra's grammar refuses may be a path."""
    try:
        return parse_checked(text)
    except InputError:
        if not text.partition("=")[2]:
            raise
    try:
        return parse_checked(text, is_path=True)
    except InputError:  # a sweep over lists or quoted values
        return parse_as_hydra(text)


def parse_checked(text: str, is_path: bool = False) -> Override:
    key, equals, value = text.partition("=")
    if not equals and not text.startswith("~"):
        raise InputError(f"'{text}' is not an override. Write KEY=VALUE, such as optim.lr=1e-3.")
    is_path |= key_of(text) in _SHARED_PATH_KEYS or key_of(text).startswith("data.test_sets.")
    if is_path and not text.startswith("~"):
        if not value:
            raise InputError(f"{key} is empty. Give a path, or null.")
        if value != "null" and value[0] not in "'\"":
            text = f"{key}={_as_typed(value)}"
    if (override := parse_as_hydra(text)).is_sweep_override():
        raise InputError(f"{text} lists several values. Add --multirun, or write a list as [a,b].")
    return override


def parse_as_hydra(text: str) -> Override:
    """No value is taken for a path, and it may be a sweep."""
    key, _, value = text.partition("=")
    try:
        return copy.deepcopy(_parsed(text, key, value))
    except Exception as error:  # the parser lets through whatever its functions raise
        reason = str(error).splitlines()[0] if isinstance(error, HydraException) else "bad syntax"
        raise InputError(
            f"Cannot read the override {text} ({reason}). Quote a value that has special "
            f"characters, as \"{key}='...'\"."
        ) from None


def key_of(text: str) -> str:
    return text.partition("=")[0].lstrip("+")


def is_for_hydra(text: str) -> bool:
    """Whether it sets one of Hydra's own keys or groups."""
    return bool(re.match(r"[+~]*hydra[./=]", text))


def apply(values: Mapping[str, Any], overrides: Sequence[Override]) -> dict[str, Any]:
    """A copy of `values` with the overrides set. The schema checks the keys, so `+` is optional."""
    result = copy.deepcopy(dict(values))
    for override in overrides:
        for displaced in _DISPLACES.get(override.key_or_group, []):
            holder, name = section_of(result, displaced), displaced.rpartition(".")[2]
            follows = f"${{{override.key_or_group}}}" in str(holder.get(name))
            if override.value() is not None and not follows:
                holder[name] = None
    for override in overrides:
        key, value = override.key_or_group, override.value()
        holder, name = section_of(result, key), key.rpartition(".")[2]
        if override.is_delete():
            if name not in holder:
                raise InputError(f"Cannot remove '{key}': no config file sets it.")
            del holder[name]
        elif isinstance(value, dict) and isinstance(holder.get(name), dict):
            holder[name].update(value)
        else:
            holder[name] = value
    return result


def section_of(values: dict[str, Any], key: str) -> dict[str, Any]:
    """The section that holds a dotted key, made if it is not there."""
    for part in key.split(".")[:-1]:
        if values.get(part) is None:
            values[part] = {}
        values = values[part]
        if not isinstance(values, dict):
            raise InputError(f"Cannot set '{key}': '{part}' is a value. Set it whole.")
    return values


def escaped(value: Any) -> Any:
    """A copy whose strings interpolation leaves unchanged."""
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    if isinstance(value, Mapping):
        return {key: escaped(item) for key, item in value.items()}
    return list(map(escaped, value)) if isinstance(value, list) else value


def unescaped(text: str) -> str:
    return re.sub(r"(\\*)\1\\\$\{", r"\1${", text)


def _as_typed(path: str) -> str:
    """A path is text, even if it holds brackets or commas or looks like a number."""
    if os.path.lexists(path) or not (path.startswith("[") and path.endswith("]")):
        return _quoted_path(path)
    if "'" in path or '"' in path or "],[" in path or path == "[]":
        return path
    items = re.split(r",(?![^{}]*\})", path[1:-1])  # except inside braces, as in a-{en,de}.tar
    return f"[{','.join(_quoted_path(item.strip()) for item in items)}]"


@functools.lru_cache(1000)  # each is parsed several times, and the grammar is slow
def _parsed(text: str, key: str, value: str) -> Override:
    try:
        return OverridesParser.create().parse_override(text)
    except HydraException:
        # Hydra's grammar has no accents or '='. A value that uses none of that grammar is text.
        if not value or value[0] in "[{'\"" or re.match(r"\w+\(", value):
            raise
        return OverridesParser.create().parse_override(f"{key}={_quoted(value)}")


def _quoted_path(path: str) -> str:
    """`${seed}` is an interpolation, unless there is a file or folder of that very name."""
    start = re.match(r".*\$\{[^/]*", path)
    return literal(path) if start and os.path.lexists(start[0]) else _quoted(path)


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def literal(text: str) -> str:
    """As the value of an override that means just this text."""
    return _quoted(escaped(text))
