"""From config files or a stored run, and overrides, to plain values.

Hydra merges the files. A job's own keys are set here, in the same way on both kinds of config,
which makes `+` optional and takes a path as it is typed. The schema checks the keys afterwards.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from steadytrain.config import overrides as grammar
from steadytrain.config import secrets
from steadytrain.config.files import ConfigFiles, ConfigOptions
from steadytrain.config.keys import recipe_keys
from steadytrain.config.search_path import unresolved
from steadytrain.config.trust import refuse_bundled_code
from steadytrain.errors import InputError


def compose(texts: Sequence[str], options: ConfigOptions | None = None) -> dict[str, Any]:
    picks, settings = (files := ConfigFiles(options)).split(texts)
    return resolved(with_settings(job_part(files.merge(picks)), settings))


def amend(
    stored: Mapping[str, Any], texts: Sequence[str], opened: Path | None = None
) -> dict[str, Any]:
    """A stored config with overrides set on it.

    This imports the recipe, unless its code came in `opened`, the folder that held `stored`.
    """
    return resolved(amended(stored, texts, opened))


def amended(
    stored: Mapping[str, Any],
    texts: Sequence[str],
    opened: Path | None,
    files: ConfigFiles | None = None,
) -> dict[str, Any]:
    """Not yet resolved. Only the overrides, and keys from the environment, will be interpolated."""
    if "hydra" in stored:  # it could name callbacks, which Hydra would import
        raise InputError("A stored config cannot have the key 'hydra'. Remove it from the file.")
    values, settings = grammar.escaped(stored), []
    if isinstance(run := stored.get("run"), Mapping) and (interpolated := run.get(secrets.KEY)):
        del values["run"][secrets.KEY]
        values = secrets.map_leaves(interpolated.get, values)
    for text in texts:
        key = grammar.parse(text).key_or_group
        if "." in key:
            settings.append(text)
            continue
        files = files or ConfigFiles()  # seldom needed
        if not (picks := files.split([text])[0]):
            settings.append(text)
        elif key == "stability":
            values["stability"] = job_part(files.merge(picks))["stability"]
        else:
            raise InputError(f"A stored run cannot take {text}. Set single keys.")
    draft = grammar.apply(stored, list(map(grammar.parse, settings)))
    if opened:
        refuse_bundled_code({**stored, "hooks": {}}, draft, opened)  # no hook is imported here
    return with_settings(values, settings, draft)


def with_settings(
    values: Mapping[str, Any], texts: Sequence[str], draft: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """A first `draft` names the recipe, whose schema says which of the values are paths."""
    first = list(map(grammar.parse, texts))
    paths = path_keys(draft or grammar.apply(values, first))
    typed = zip(texts, first, strict=True)
    return grammar.apply(
        values, [grammar.parse_checked(t, o.key_or_group in paths) for t, o in typed]
    )


def path_keys(values: Mapping[str, Any]) -> set[str]:
    return {name for name, key in recipe_keys(values).items() if key.is_path}


def job_part(config: DictConfig) -> dict[str, Any]:
    """Unresolved, and without Hydra's own node."""
    return {key: value for key, value in unresolved(config).items() if key != "hydra"}


def resolved(config: DictConfig | dict[str, Any]) -> dict[str, Any]:
    """Without Hydra's own node. It notes under `run` which values came from the environment."""
    with naming_the_key():
        if isinstance(config, dict):
            config = OmegaConf.create(config)
        elif "hydra" in config:
            whole, config = config, OmegaConf.masked_copy(config, list(job_part(config)))
            OmegaConf.copy_cache(whole, config)
        values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    resolve = partial(OmegaConf.select, config, throw_on_resolution_failure=False)
    if found := secrets.interpolations(unresolved(config), values, resolve):
        values["run"] = (values.get("run") or {}) | {secrets.KEY: found}
    return cast(dict[str, Any], values)


@contextmanager
def naming_the_key() -> Iterator[None]:
    """Around reading a config, whose interpolations may fail."""
    try:
        yield
    except MissingMandatoryValue as error:
        raise InputError(f"{error.full_key} needs a value. Add {error.full_key}=...") from None
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
