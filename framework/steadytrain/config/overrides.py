"""Command-line overrides: Hydra's grammar, and the keys that displace other keys' defaults."""

import copy
import itertools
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
    "data.train": ["data.valid", "data.test", "data.root"],
    "data.root": ["data.train", "data.valid", "data.test"],
}
_PATH_KEYS = {"run.dir", "data.train", "data.valid", "data.test", "data.root"}
_PATH_KEYS |= {"data.old_prefix", "data.new_prefix", "run.init_from"}
_PATH_KEYS |= {"model.pretrained", "vae.pretrained", "decoding.lm"}


def parse(text: str, sweeping: bool = False) -> Override:
    key, equals, value = text.partition("=")
    if not equals and not text.startswith("~"):
        raise InputError(f"'{text}' is not an override. Write KEY=VALUE, such as optim.lr=1e-3.")
    if key.lstrip("+") in _PATH_KEYS and not value:
        raise InputError(f"{key} is empty. Give a path, or null.")
    if key.lstrip("+") in _PATH_KEYS and value != "null" and value[0] not in "'\"":
        text = f"{key}={_as_typed(value, sweeping)}"
    try:
        override = _parsed(text, key, value)
    except Exception as error:  # the parser lets through whatever its functions raise
        reason = str(error).splitlines()[0] if isinstance(error, HydraException) else "bad syntax"
        raise InputError(
            f"Cannot read the override {text} ({reason}). Quote a value that has special "
            f"characters, as \"{key}='...'\"."
        ) from None
    if override.is_sweep_override() and not sweeping:
        raise InputError(f"{text} lists several values. Add --multirun, or write a list as [a,b].")
    return override


def expand_sweep(texts: Sequence[str]) -> list[list[str]]:
    """The overrides of each job of a sweep."""
    choices = []
    for text in texts:
        override = parse(text, sweeping=True)
        if not override.is_sweep_override():
            choices.append([text])
        elif override.is_choice_sweep() or override.is_range_sweep():
            key = override.get_key_element()
            choices.append([f"{key}={value}" for value in override.sweep_string_iterator()])
        else:
            raise InputError(f"Cannot sweep over {text}. List the values, or use range().")
    return [list(job) for job in itertools.product(*choices)]


def apply(values: Mapping[str, Any], overrides: Sequence[Override]) -> dict[str, Any]:
    """A copy of `values` with the overrides set. The schema judges the keys, so `+` is optional."""
    result = copy.deepcopy(dict(values))
    for override in overrides:
        for displaced in _DISPLACES.get(override.key_or_group, []):
            holder, name = _holder(result, displaced), displaced.rpartition(".")[2]
            follows = f"${{{override.key_or_group}}}" in str(holder.get(name))
            if override.value() is not None and not follows:
                holder[name] = None
    for override in overrides:
        key, value = override.key_or_group, override.value()
        holder, name = _holder(result, key), key.rpartition(".")[2]
        if override.is_delete():
            if name not in holder:
                raise InputError(f"Cannot remove '{key}': no config file sets it.")
            del holder[name]
        elif isinstance(value, dict) and isinstance(holder.get(name), dict):
            holder[name].update(value)
        else:
            holder[name] = value
    return result


def escaped(value: Any) -> Any:
    """So that interpolation leaves every text in it as it is."""
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    if isinstance(value, Mapping):
        return {key: escaped(item) for key, item in value.items()}
    return list(map(escaped, value)) if isinstance(value, list) else value


def unescaped(text: str) -> str:
    return re.sub(r"(\\*)\1\\\$\{", r"\1${", text)


def _as_typed(path: str, sweeping: bool) -> str:
    """A path is text, even if it holds brackets or commas or looks like a number."""
    is_list = path.startswith("[") and path.endswith("]")
    if os.path.lexists(path) or not (is_list or (sweeping and "," in path)):
        return _quoted_path(path)
    if "'" in path or '"' in path or "],[" in path:
        return path
    items = ",".join(
        _quoted_path(item.strip()) for item in path[is_list : len(path) - is_list].split(",")
    )
    return f"[{items}]" if is_list else items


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
    return _quoted(escaped(path) if start and os.path.lexists(start[0]) else path)


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _holder(values: dict[str, Any], key: str) -> dict[str, Any]:
    """The section that holds a dotted key, made if it is not there."""
    for part in key.split(".")[:-1]:
        if values.get(part) is None:
            values[part] = {}
        values = values[part]
        if not isinstance(values, dict):
            raise InputError(f"Cannot set '{key}': '{part}' is a value. Set it whole.")
    return values
