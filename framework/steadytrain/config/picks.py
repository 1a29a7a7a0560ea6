"""Which overrides pick config files, which set Hydra's keys, and which set a job's."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hydra.core.override_parser.types import Override

from steadytrain.config import overrides as grammar
from steadytrain.config.files import ConfigFiles, refuse_missing_plugin
from steadytrain.config.keys import recipe_keys
from steadytrain.errors import InputError, suggest

log = logging.getLogger(__name__)

_HYDRA_GROUPS = ("launcher", "sweeper", "job_logging", "hydra_logging", "output", "callbacks")


@dataclass
class SortedOverrides:
    for_hydra: list[str] = field(default_factory=list)
    """The picks and Hydra's own keys, in Hydra's grammar."""
    settings: list[tuple[str, Override]] = field(default_factory=list)
    """The job's keys: each as typed, and parsed."""


def sort_overrides(texts: Sequence[str], files: ConfigFiles) -> SortedOverrides:
    found, searchpath = SortedOverrides(), searchpath_among(texts)
    for text in texts:
        override = grammar.parse(text)
        group, is_section = override.key_or_group, isinstance(override.value(), dict)
        if not is_section and (options := files.options(group, searchpath)):
            found.for_hydra.append(_pick(text, options, files))
        elif group.startswith("hydra/"):
            known = [f"hydra/{name}" for name in _HYDRA_GROUPS]
            raise InputError(f"There is no config group '{group}'. {suggest(group, known)}")
        elif grammar.is_for_hydra(text):
            found.for_hydra.append(str(grammar.parse_checked(text).input_line))
        else:
            found.settings.append((text, override))
    return found


def parsed_by_schema(
    settings: Sequence[tuple[str, Override]], draft: Mapping[str, Any]
) -> list[Override]:
    """The settings, parsed again now that `draft` names the schema, and so the path keys."""
    paths = path_keys(draft)
    return [grammar.parse_checked(text, first.key_or_group in paths) for text, first in settings]


def path_keys(draft: Mapping[str, Any]) -> set[str]:
    return {name for name, key in recipe_keys(draft).items() if key.is_path}


def searchpath_among(texts: Sequence[str]) -> list[str]:
    return [text for text in texts if text.startswith("hydra.searchpath=")]


def _pick(text: str, options: Sequence[str], files: ConfigFiles) -> str:
    override = grammar.parse_checked(text)
    group, value = override.key_or_group, override.value()
    if override.is_delete():
        return str(override.input_line)
    for option in map(str, value if isinstance(value, list) else [value]):
        unread = files.unread(group, option)
        if option.removesuffix(".yaml") not in options:
            refuse_missing_plugin(f"{group}/{option}")
            advice = f"To read {unread}, add --config-dir conf." if unread else None
            raise InputError(f"There is no {group}={option}. {advice or suggest(option, options)}")
        if unread:
            log.warning(
                "%s is ignored: a shipped or installed config has the same name. Rename it, and "
                "add --config-dir conf.",
                unread,
            )
    package = f"@{override.package}" if override.package not in (None, "_global_") else ""
    return f"{group}{package}={override.get_value_element_as_str()}"
