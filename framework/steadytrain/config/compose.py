"""From YAML files and overrides to a config."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra._internal.defaults_list import DefaultsList
from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig, open_dict

from steadytrain.config import overrides as grammar
from steadytrain.config.files import ConfigFiles, ConfigOptions
from steadytrain.config.groups import WHOLE_RUN_GROUPS
from steadytrain.config.hydra_state import as_job, stop_clock
from steadytrain.config.inheriting import Source
from steadytrain.config.picks import (
    SortedOverrides,
    parsed_by_schema,
    path_keys,
    searchpath_among,
    sort_overrides,
)
from steadytrain.config.sources import HYDRA_DEFAULTS
from steadytrain.config.stored import StoredRun, amended
from steadytrain.config.values import job_part, job_values, naming_the_key, unresolved
from steadytrain.config.warnings_once import without_repeats
from steadytrain.errors import InputError, suggest

_FOLLOWS_HYDRA = re.compile(r"\$\{hydra[:.](runtime\.output_dir|run\.dir|sweep\.)")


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
        self.find_source: Callable[[dict[str, Any]], Source | None] | None = None
        """Given a job's values, it reads the config of the run that they start from."""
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
                values = amended(self.stored.values, own, self.options, self.stored.folder)
        else:
            values = _with_settings(self._picked(config, found, is_job), found)
            if is_job and self.find_source and (source := self.find_source(values)):
                values = self._inheriting(source, fixed)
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
        return path_keys(grammar.apply(job_part(config), settings))

    def _merged(self, texts: Sequence[str]) -> tuple[DictConfig, SortedOverrides]:
        files = self.files_for(texts)
        with without_repeats(self.said):
            found = sort_overrides(texts, files)
            config, found.for_hydra = files.merge(found.for_hydra)
        return config, found

    def _picked(self, config: DictConfig, found: SortedOverrides, is_job: bool) -> dict[str, Any]:
        values = job_part(config)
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

    def _inheriting(self, source: Source, texts: Sequence[str]) -> dict[str, Any]:
        """A key is overridden if it is typed, picked, or set by a file other than the recipe's."""
        config, found = self._merged(texts)
        choices, files = config.hydra.runtime.choices, self.files_for(texts)
        recipe = [f"recipe={choices['recipe']}"] if choices.get("recipe") else []
        plain = files.merge([*searchpath_among(texts), *recipe])[0]
        chosen = {grammar.key_of(pick) for pick in found.for_hydra}
        chosen |= {g for g in choices if choices[g] != plain.hydra.runtime.choices.get(g)}
        # Another class of model has its own file, which may also set a safer learning rate.
        implied = {}
        for group, options in source.files_of_classes(job_part(plain), files).items():
            if group not in chosen or [choices.get(group)] == options:
                implied[group] = f"{group}={options[0]}"
        if implied:
            config, found = self._merged([*(implied[g] for g in implied.keys() - chosen), *texts])
            plain = files.merge([*searchpath_among(texts), *recipe, *implied.values()])[0]
            chosen -= implied.keys()
        values = self._picked(config, found, is_job=True)
        source.fill(values, job_part(plain), chosen)
        return _with_settings(values, found)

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
            node.dir = os.path.expanduser(unresolved(node)["dir"])  # noqa: PTH111


def compose(texts: Sequence[str], options: ConfigOptions | None = None) -> dict[str, Any]:
    config = Composer(options or ConfigOptions(), texts).compose(texts)
    with naming_the_key(), as_job(config):
        return job_values(config)


def _with_settings(values: dict[str, Any], found: SortedOverrides) -> dict[str, Any]:
    draft = grammar.apply(values, [override for _, override in found.settings])
    return grammar.apply(values, parsed_by_schema(found.settings, draft))


def is_default_folder(config: DictConfig, kind: str) -> bool:
    """Whether nothing has set the folder of this kind, `run` or `sweep`."""
    default = HYDRA_DEFAULTS["hydra/output/default"][kind]["dir"]
    return bool(unresolved(config.hydra[kind])["dir"] == default)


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
