"""From YAML files and overrides to plain values."""

import functools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import yaml
from hydra.core.override_parser.types import Override
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from steadytrain.config import overrides as grammar
from steadytrain.config.files import ConfigFiles
from steadytrain.config.keys import recipe_keys
from steadytrain.config.trust import refuse_bundled_code
from steadytrain.errors import InputError, suggest
from steadytrain.paths import local_path
from steadytrain.text_files import whole_text

log = logging.getLogger(__name__)


def compose(
    texts: Sequence[str], config_dir: Path | None = None, recipe_class: str | None = None
) -> dict[str, Any]:
    """Hydra picks and merges the files; the other overrides are then set on the result.

    `recipe_class`, a dotted path, takes the place of the picked recipe's, or needs none picked.
    """
    overrides = list(map(grammar.parse, texts))
    chosen = [o for o in overrides if o.key_or_group in ("recipe", "experiment")]
    files = ConfigFiles(config_dir, [f"{o.key_or_group}/{o.value()}.yaml" for o in chosen])
    picks: list[str] = []
    settings: list[tuple[str, Override]] = []
    for text, override in zip(texts, overrides, strict=True):
        if _is_pick(override, files):
            picks.append(_pick(text, files))
        else:
            settings.append((text, override))
    if not (recipe_class or any(pick.startswith(("recipe=", "experiment@")) for pick in picks)):
        raise InputError(_no_recipe([override for _, override in settings], files.groups))
    values = files.merge(picks)
    if recipe_class:
        values.setdefault("recipe", {"name": recipe_class.rpartition(".")[2]})
        values["recipe"]["_target_"] = recipe_class
    draft = grammar.apply(values, [override for _, override in settings])
    return _resolve(grammar.apply(values, _checked(settings, draft)))


def amend(
    stored: Mapping[str, Any],
    texts: Sequence[str],
    config_dir: Path | None = None,
    opened: Path | None = None,
) -> dict[str, Any]:
    """A run's stored config with overrides set on it. Only the overrides are interpolated.

    This imports the recipe, unless its code came in the folder that `stored` was read from. That
    folder is `opened` or, by default, the `run.dir` among the overrides.
    """
    values, settings = grammar.escaped(stored), []
    files = functools.cache(lambda: ConfigFiles(config_dir))  # most loads need none
    for text in texts:
        override = grammar.parse(text)
        if "." in override.key_or_group or not _is_pick(override, files()):
            settings.append((text, override))
        elif override.key_or_group == "stability":
            values["stability"] = files().merge([_pick(text, files())])["stability"]
        else:
            raise InputError(f"A stored run cannot take {text}. Set single keys.")
    overrides = [override for _, override in settings]
    draft = grammar.apply(stored, overrides)
    if folder := opened or _run_dir(overrides):
        refuse_bundled_code({**stored, "hooks": {}}, draft, folder)  # no hook is imported here
    return _resolve(grammar.apply(values, _checked(settings, draft)))


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        return cast(dict[str, Any], dict(yaml.safe_load(whole_text(path))))
    except InputError:
        raise
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}. Fix it or use another run.dir.") from None


def _is_pick(override: Override, files: ConfigFiles) -> bool:
    return override.key_or_group in files.groups and not isinstance(override.value(), dict)


def _checked(settings: Sequence[tuple[str, Override]], draft: Mapping[str, Any]) -> list[Override]:
    """The settings, parsed again now that `draft` names the schema, and so the path keys."""
    paths = {name for name, key in recipe_keys(draft).items() if key.is_path}
    return [grammar.parse_checked(text, first.key_or_group in paths) for text, first in settings]


def _run_dir(overrides: Sequence[Override]) -> Path | None:
    given = {override.key_or_group: override.value() for override in overrides}.get("run.dir")
    return local_path(grammar.unescaped(str(given))) if given else None


def _pick(text: str, files: ConfigFiles) -> str:
    override = grammar.parse_checked(text)
    group, value = override.key_or_group, override.value()
    if override.is_delete():
        return str(override.input_line)
    for option in map(str, value if isinstance(value, list) else [value]):
        options, unread = files.groups[group], files.unread(group, option)
        if option.removesuffix(".yaml") not in options:
            advice = f"To read {unread}, add --config-dir conf." if unread else None
            raise InputError(f"There is no {group}={option}. {advice or suggest(option, options)}")
        if unread:
            log.warning(
                "%s is ignored: a shipped or installed config has the same name. Rename it, and "
                "add --config-dir conf.",
                unread,
            )
    # Set here and not by a file's header, which Hydra misses after `---`.
    package = "@_global_" if group == "experiment" else ""
    return f"{group}{package}={override.get_value_element_as_str()}"


def _no_recipe(settings: Sequence[Override], groups: Mapping[str, list[str]]) -> str:
    lead = ""
    for override in settings:
        if override.key_or_group == "run.dir":
            folder = Path(str(override.value()))  # another program may have a config.yaml too
            is_run = (folder / "config.yaml").is_file() and (folder / "launches.json").is_file()
            lead = (
                "Only a single `train` reads the config in run.dir. "
                if is_run
                else f"{override.value()} holds no run to resume. "
            )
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
