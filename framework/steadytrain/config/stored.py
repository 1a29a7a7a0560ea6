"""A run's stored config, with overrides set on it."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import OmegaConf

from steadytrain._util.text import whole_text
from steadytrain.config import overrides as grammar
from steadytrain.config import secrets
from steadytrain.config.files import ConfigFiles, ConfigOptions
from steadytrain.config.picks import parsed_by_schema, sort_overrides
from steadytrain.config.trust import refuse_bundled_code
from steadytrain.config.values import job_part, naming_the_key, resolved
from steadytrain.errors import InputError


@dataclass(frozen=True)
class StoredRun:
    values: Mapping[str, Any]
    folder: Path


def amend(
    stored: Mapping[str, Any], texts: Sequence[str], opened: Path | None = None
) -> dict[str, Any]:
    """A run's stored config with overrides set on it. Only those, and the keys that came
    from the environment, are interpolated.

    This imports the recipe, unless its code came in `opened`, the folder that held `stored`.
    """
    values = amended(stored, texts, ConfigOptions(), opened)
    with naming_the_key():
        return resolved(OmegaConf.create(values))


def amended(
    stored: Mapping[str, Any], texts: Sequence[str], options: ConfigOptions, opened: Path | None
) -> dict[str, Any]:
    if "hydra" in stored:  # it could name callbacks, which Hydra would import
        raise InputError("A stored config cannot have the key 'hydra'. Remove it from the file.")
    values, settings = grammar.escaped(stored), []
    if isinstance(run := stored.get("run"), Mapping) and (interpolated := run.get(secrets.KEY)):
        del values["run"][secrets.KEY]
        values = secrets.map_leaves(interpolated.get, values)
    files = functools.cache(lambda: ConfigFiles(options))  # seldom needed
    for text in texts:
        override = grammar.parse(text)
        key = override.key_or_group
        if "." in key or not (picks := sort_overrides([text], files()).for_hydra):
            settings.append((text, override))
        elif key == "stability":
            values["stability"] = job_part(files().merge(picks)[0])["stability"]
        else:
            raise InputError(f"A stored run cannot take {text}. Set single keys.")
    draft = grammar.apply(stored, [override for _, override in settings])
    if opened:
        refuse_bundled_code({**stored, "hooks": {}}, draft, opened)  # no hook is imported here
    return grammar.apply(values, parsed_by_schema(settings, draft))


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        return cast(dict[str, Any], dict(yaml.safe_load(whole_text(path))))
    except InputError:
        raise
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}. Fix it or use another run.dir.") from None
