"""From YAML files and overrides to a config, and from that to plain values."""

import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, cast

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra._internal.defaults_list import DefaultsList
from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from steadytrain.config import overrides as grammar
from steadytrain.config.files import ConfigFiles, ConfigOptions
from steadytrain.config.groups import WHOLE_RUN_GROUPS
from steadytrain.config.hydra_state import as_job, stop_clock
from steadytrain.config.keys import recipe_keys
from steadytrain.config.picks import SortedOverrides, sort_overrides
from steadytrain.config.sources import HYDRA_DEFAULTS
from steadytrain.config.trust import refuse_bundled_code
from steadytrain.config.warnings_once import without_repeats
from steadytrain.errors import InputError, suggest
from steadytrain.text_files import whole_text

_FOLLOWS_HYDRA = re.compile(r"\$\{hydra[:.](runtime\.output_dir|run\.dir|sweep\.)")
Settings = Sequence[tuple[str, Override]]


@dataclass(frozen=True)
class StoredRun:
    values: Mapping[str, Any]
    folder: Path


class Composer(ConfigLoaderImpl):
    """The config loader that Hydra, its sweepers and its launchers call.

    Hydra picks and merges the files, and sets its own keys. The job's keys are set here, where `+`
    is optional and a path is taken as typed.
    """

    def __init__(
        self,
        options: ConfigOptions,
        texts: Sequence[str] = (),
        recipe_class: str | None = None,
        stored: StoredRun | None = None,
    ) -> None:
        """`recipe_class`, a dotted path, replaces the picked recipe's, or needs none picked."""
        self.options, self.stored, self._recipe_class = options, stored, recipe_class
        self.needs_recipe = True
        self.started = datetime.now()
        self.new_folder: str | None = None
        """Takes the place of the default `hydra.run.dir` and `hydra.sweep.dir`."""
        self.said: set[str] = set()
        """The warnings so far."""
        self._files: dict[tuple[str, ...], ConfigFiles] = {}
        vars(self).update(vars(self.files_for(texts).loader))

    def files_for(self, texts: Sequence[str]) -> ConfigFiles:
        picks = (
            grammar.parse(t)
            for t in texts
            if grammar.key_of(t).partition("@")[0] in WHOLE_RUN_GROUPS
        )
        names = (f"{o.key_or_group}/{str(o.value()).removesuffix('.yaml')}.yaml" for o in picks)
        if (chosen := tuple(names)) not in self._files:
            with without_repeats(self.said):
                self._files[chosen] = ConfigFiles(self.options, chosen)
        return self._files[chosen]

    def compose(self, texts: Sequence[str]) -> DictConfig:
        return self.load_configuration(None, list(texts), RunMode.RUN)

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        """For a sweep as a whole, `overrides` are in Hydra's grammar, and may be sweeps."""
        is_job = run_mode == RunMode.RUN
        fixed = [
            t for t in overrides if is_job or not grammar.parse_as_hydra(t).is_sweep_override()
        ]
        config, found = self._merged(fixed)
        if self.stored:
            own = [text for text in fixed if not grammar.is_for_hydra(text)]
            with without_repeats(self.said):
                values = _amended(self.stored.values, own, self.options, self.stored.folder)
        else:
            values = self._picked(config, found, is_job)
            draft = grammar.apply(values, [override for _, override in found.settings])
            values = grammar.apply(values, _checked(found.settings, draft))
        with naming_the_key(), open_dict(config):
            for key in config.keys() - {"hydra"}:
                del config[key]
            for key, value in values.items():
                config[key] = value
            stop_clock(config, self.started)
            _record(config.hydra, [text for text in overrides if not grammar.is_for_hydra(text)])
            if is_job:
                self._place(config, values.get("run"))
        return config

    def compute_defaults_list(
        self, config_name: str | None, overrides: list[str], run_mode: RunMode
    ) -> DefaultsList:
        picks = self._merged(overrides)[1].for_hydra
        return self.files_for(overrides).loader.compute_defaults_list(config_name, picks, run_mode)

    def files_only(self, texts: Sequence[str]) -> DictConfig:
        """What the picked files and Hydra's own overrides give, before the job's keys are set."""
        return self._merged(texts)[0]

    def path_keys(self, texts: Sequence[str]) -> set[str]:
        """Of the schema that these overrides select."""
        config, found = self._merged(texts)
        settings = [override for _, override in found.settings]
        return _path_keys(grammar.apply(_job_part(config), settings))

    def _merged(self, texts: Sequence[str]) -> tuple[DictConfig, SortedOverrides]:
        files = self.files_for(texts)
        with without_repeats(self.said):
            found = sort_overrides(texts, files)
            config, found.for_hydra = files.merge(found.for_hydra)
        return config, found

    def _picked(self, config: DictConfig, found: SortedOverrides, is_job: bool) -> dict[str, Any]:
        values = _job_part(config)
        if self._recipe_class:
            values.setdefault("recipe", {"name": self._recipe_class.rpartition(".")[2]})
            values["recipe"]["_target_"] = self._recipe_class
        is_chosen = "recipe" in values or any(
            grammar.key_of(pick) in WHOLE_RUN_GROUPS for pick in found.for_hydra
        )
        if is_job and self.needs_recipe and not is_chosen:
            settings = [override for _, override in found.settings]
            raise InputError(_no_recipe(settings, self.files_for(found.for_hydra).groups))
        return values

    def _place(self, config: DictConfig, run: Any) -> None:
        """Hydra makes a job's folder, so its keys follow `run.dir`."""
        given = run.get("dir") if isinstance(run, dict) else None
        if isinstance(given, str) and "${hydra" in given:  # only the job can resolve it
            given = None if _FOLLOWS_HYDRA.search(given) else given
        elif given is not None and (given := config.run.dir) is not None:
            given = grammar.escaped(str(given))
        for kind in ("run", "sweep"):
            node = config.hydra[kind]
            if given:
                node.dir = given
            elif self.new_folder and is_default_folder(config, kind):
                node.dir = grammar.escaped(self.new_folder)
            node.dir = os.path.expanduser(_unresolved(node)["dir"])  # noqa: PTH111


def compose(texts: Sequence[str], options: ConfigOptions | None = None) -> dict[str, Any]:
    config = Composer(options or ConfigOptions(), texts).compose(texts)
    with naming_the_key(), as_job(config):
        return job_values(config)


def amend(
    stored: Mapping[str, Any], texts: Sequence[str], opened: Path | None = None
) -> dict[str, Any]:
    """A run's stored config with overrides set on it. Only the overrides are interpolated.

    This imports the recipe, unless its code came in `opened`, the folder that held `stored`.
    """
    values = _amended(stored, texts, ConfigOptions(), opened)
    with naming_the_key():
        return _resolved(OmegaConf.create(values))


def job_values(config: DictConfig) -> dict[str, Any]:
    """Resolved, and without Hydra's own node."""
    if "hydra" not in config:
        return _resolved(config)
    job = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    OmegaConf.copy_cache(config, job)
    return _resolved(job)


def is_default_folder(config: DictConfig, kind: str) -> bool:
    """Whether nothing has set the folder of this kind, `run` or `sweep`."""
    default = HYDRA_DEFAULTS["hydra/output/default"][kind]["dir"]
    return bool(_unresolved(config.hydra[kind])["dir"] == default)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        return cast(dict[str, Any], dict(yaml.safe_load(whole_text(path))))
    except InputError:
        raise
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}. Fix it or use another run.dir.") from None


@contextmanager
def naming_the_key() -> Iterator[None]:
    """Around reading a config, whose interpolations may fail."""
    try:
        yield
    except MissingMandatoryValue as error:
        raise InputError(f"{error.full_key} needs a value. Add {error.full_key}=...") from None
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key}: {str(error).splitlines()[0]}") from None


def _amended(
    stored: Mapping[str, Any], texts: Sequence[str], options: ConfigOptions, opened: Path | None
) -> dict[str, Any]:
    if "hydra" in stored:  # it could name callbacks, which Hydra would import
        raise InputError("A stored config cannot have the key 'hydra'. Remove it from the file.")
    values, settings = grammar.escaped(stored), []
    files = functools.cache(lambda: ConfigFiles(ConfigOptions(options.config_dir)))  # seldom needed
    for text in texts:
        override = grammar.parse(text)
        key = override.key_or_group
        if "." in key or not (picks := sort_overrides([text], files()).for_hydra):
            settings.append((text, override))
        elif key == "stability":
            values["stability"] = _job_part(files().merge(picks)[0])["stability"]
        else:
            raise InputError(f"A stored run cannot take {text}. Set single keys.")
    draft = grammar.apply(stored, [override for _, override in settings])
    if opened:
        refuse_bundled_code({**stored, "hooks": {}}, draft, opened)  # no hook is imported here
    return grammar.apply(values, _checked(settings, draft))


def _record(hydra: DictConfig, texts: Sequence[str]) -> None:
    """Hydra saw only the picks among the job's overrides."""
    overrides = list(map(grammar.parse, texts))
    for text, override in zip(texts, overrides, strict=True):
        if "${" not in text:  # or it may be a path, which needs its escapes
            override.input_line = text
    hydra.overrides.task = [override.input_line for override in overrides]
    style = hydra.job.config.override_dirname
    hydra.job.override_dirname = get_overrides_dirname(
        overrides, [*style.exclude_keys, "run.dir"], style.item_sep, style.kv_sep
    )


def _checked(settings: Settings, draft: Mapping[str, Any]) -> list[Override]:
    """The settings, parsed again now that `draft` names the schema, and so the path keys."""
    paths = _path_keys(draft)
    return [grammar.parse_checked(text, first.key_or_group in paths) for text, first in settings]


def _path_keys(draft: Mapping[str, Any]) -> set[str]:
    return {name for name, key in recipe_keys(draft).items() if key.is_path}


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
        advice = suggest(override.key_or_group, WHOLE_RUN_GROUPS)
        if "." not in override.key_or_group and advice.startswith("Did"):
            return f"Unknown config key '{override.key_or_group}'. {advice}"
    return (
        f"{lead}Choose what to train: recipe={'|'.join(groups['recipe'])} "
        f"or experiment={'|'.join(groups['experiment'])}."
    )


def _job_part(config: DictConfig) -> dict[str, Any]:
    return {key: value for key, value in _unresolved(config).items() if key != "hydra"}


def _unresolved(config: DictConfig) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(config))


def _resolved(config: DictConfig) -> dict[str, Any]:
    with naming_the_key():
        values = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    return cast(dict[str, Any], values)
