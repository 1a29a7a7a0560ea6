"""From YAML files and overrides to plain values."""

import logging
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from steadytrain.config import overrides as grammar
from steadytrain.config.groups import SHIPPED_CONF, group_options
from steadytrain.errors import InputError, suggest
from steadytrain.text_files import whole_text

log = logging.getLogger(__name__)


def compose(texts: Sequence[str], config_dir: Path | None = None) -> dict[str, Any]:
    """Hydra picks and merges the files; the other overrides are then set on the result."""
    groups = _groups(config_dir)
    picks: list[str] = []
    settings: list[Override] = []
    for override in map(grammar.parse, texts):
        if override.key_or_group in groups and not isinstance(override.value(), dict):
            picks.append(_pick(override, groups[override.key_or_group]))
        else:
            settings.append(override)
    if not any(pick.startswith(("recipe=", "experiment@")) for pick in picks):
        raise InputError(_no_recipe(settings, groups))
    return _resolve(grammar.apply(_merge_files(picks, config_dir), settings))


def amend(
    stored: Mapping[str, Any], texts: Sequence[str], config_dir: Path | None = None
) -> dict[str, Any]:
    """A run's stored config with overrides set on it."""
    values, settings = dict(stored), []
    groups = _groups(config_dir)
    for override in map(grammar.parse, texts):
        group = override.key_or_group
        if group not in groups or isinstance(override.value(), dict):
            settings.append(override)
        elif group == "stability":
            values[group] = _merge_files([_pick(override, groups[group])], config_dir)[group]
        else:
            raise InputError(f"A stored run cannot take {override.input_line}. Set single keys.")
    return _resolve(grammar.apply(values, settings))


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        return cast(dict[str, Any], dict(yaml.safe_load(whole_text(path))))
    except (OSError, yaml.YAMLError, TypeError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}. Mend it or use another run.dir.") from None


def _merge_files(picks: list[str], config_dir: Path | None) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as copy:
        # Hydra reads only plain UTF-8, and misses a file's header after a byte-order mark.
        for file in config_dir.glob("**/[!.]*.yaml") if config_dir else ():
            clean = Path(copy, file.relative_to(config_dir or ""))
            clean.parent.mkdir(parents=True, exist_ok=True)
            with suppress(InputError):  # it may be of no concern to this run
                clean.write_text(whole_text(file), encoding="utf-8")
        location = QuotedString(f"file://{copy}", Quote.single).with_quotes()
        try:
            with (
                warnings.catch_warnings(action="ignore"),
                hydra.initialize_config_dir(str(SHIPPED_CONF), version_base="1.3"),
            ):
                composed = hydra.compose("config", [*picks, f"hydra.searchpath=[{location}]"])
                return cast(dict[str, Any], OmegaConf.to_container(composed))
        except (
            HydraException,
            OmegaConfBaseException,
            yaml.YAMLError,
            ValueError,
            OSError,
        ) as error:
            reason = str(error).partition("Config search path")[0].strip()
            reason = reason.replace(copy, str(config_dir))
            raise InputError(f"Cannot compose the config: {reason}") from None


def _groups(config_dir: Path | None) -> dict[str, list[str]]:
    if config_dir is None:
        return group_options(SHIPPED_CONF)
    if not config_dir.is_dir():
        raise InputError(f"--config-dir {config_dir} is not a folder.")
    for file in config_dir.glob("*/**/*.yaml"):
        shipped = SHIPPED_CONF / file.relative_to(config_dir)
        if shipped.exists() and not shipped.samefile(file):
            log.warning("%s is ignored: a shipped config has the same name. Rename it.", file)
    return group_options(SHIPPED_CONF, config_dir)


def _pick(override: Override, options: list[str]) -> str:
    group, value = override.key_or_group, override.value()
    if override.is_delete():
        return str(override.input_line)
    for option in value if isinstance(value, list) else [value]:
        if str(option).removesuffix(".yaml") not in options:
            raise InputError(f"There is no {group}={option}. {suggest(str(option), options)}")
    # These groups have a default to replace; a user's own group has none, and is appended.
    prefix = "" if group in group_options(SHIPPED_CONF) else "+"
    # Set here and not by a file's header, which Hydra misses after `---`.
    package = "@_global_" if group == "experiment" else ""
    return f"{prefix}{group}{package}={override.get_value_element_as_str()}"


def _no_recipe(settings: Sequence[Override], groups: Mapping[str, list[str]]) -> str:
    lead = ""
    for override in settings:
        if override.key_or_group == "run.dir":
            lead = f"{override.value()} holds no run to resume. "
        advice = suggest(override.key_or_group, ["recipe", "experiment"])
        if "." not in override.key_or_group and advice.startswith("Did"):
            return f"Unknown config key '{override.key_or_group}'. {advice}"
    return (
        f"{lead}Choose what to train: recipe={'|'.join(groups['recipe'])} "
        f"or experiment={'|'.join(groups['experiment'])}."
    )


def _resolve(values: dict[str, Any]) -> dict[str, Any]:
    try:
        resolved = OmegaConf.to_container(
            OmegaConf.create(values), resolve=True, throw_on_missing=True
        )
    except MissingMandatoryValue as error:
        raise InputError(f"{error.full_key} needs a value. Add {error.full_key}=...") from None
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    return cast(dict[str, Any], resolved)
