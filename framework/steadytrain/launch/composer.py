"""From overrides to jobs: with config files, a run's stored config, or a warm start's."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, open_dict

from steadytrain._util.paths import local_path
from steadytrain.config import overrides as grammar
from steadytrain.config.compose import amended, job_part, naming_the_key, resolved, with_settings
from steadytrain.config.files import ConfigFiles, ConfigOptions
from steadytrain.config.groups import SHIPPED_CONF, WHOLE_RUN_GROUPS
from steadytrain.config.search_path import unresolved
from steadytrain.config.trust import refuse_bundled_code, remember_own_code
from steadytrain.distributed.ranks import Ranks
from steadytrain.errors import InputError, suggest
from steadytrain.launch.hydra_job import as_job, job_folder, stop_clock
from steadytrain.launch.inheriting import inherited_config
from steadytrain.launch.job import Job
from steadytrain.recipe import Recipe, load_recipe
from steadytrain.store.run_folder import RunFolder, unused_folder

_FOLLOWS_HYDRA = re.compile(r"\$\{hydra[:.](runtime\.output_dir|run\.dir|sweep\.)")
_DEFAULTS = yaml.safe_load((SHIPPED_CONF / "hydra_defaults.yaml").read_bytes())["hydra"]

RecipeGiven = str | type[Recipe[Any]] | None
"""From Python: the name of a recipe, or its class."""


@dataclass(kw_only=True)
class ComposedJob(Job):
    config: DictConfig
    """With Hydra's node, and not yet resolved."""
    root: Path
    """The sweep's folder, or the run's."""
    given_dir: Path | None
    """`run.dir` as the user set it."""


class Composer:
    """It makes the jobs of one command. A launcher sends it to each job's process."""

    def __init__(
        self,
        options: ConfigOptions,
        recipe_class: type[Recipe[Any]] | None = None,
        force: bool = False,
    ) -> None:
        self.files, self._force = ConfigFiles(options), force
        self._target = None if recipe_class is None else dotted_path(recipe_class)
        self._started, self._new_folder = datetime.now(), ""
        self.for_hydra: list[str] = []
        """The overrides of Hydra's own keys that each job of a sweep gets."""
        self._stored: tuple[dict[str, Any], Path] | None = None

    def use_stored_run(self, texts: Sequence[str]) -> None:
        """If no recipe is chosen and `run.dir` holds a run, the job has that run's config."""
        given = {override.key_or_group: override.value() for override in map(grammar.parse, texts)}
        folder = given.get("run.dir") or given.get("hydra.run.dir")
        is_chosen = self._target or self.files.options.has_own_primary
        if folder and not (is_chosen or given.keys() & set(WHOLE_RUN_GROUPS)):
            run = RunFolder(local_path(grammar.unescaped(str(folder))))
            if values := run.stored_config():
                values["run"]["dir"] = None  # the run may have moved
                self._stored = values, run.path

    def job(self, texts: Sequence[str], number: int | None = None) -> ComposedJob:
        """`number` is the job's place in a sweep."""
        config, kind = self.compose(texts), "run" if number is None else "sweep"
        if "recipe" not in config and not config.hydra.runtime.choices.get("experiment"):
            raise InputError(_no_recipe(list(map(grammar.parse, texts)), self.files.groups))
        with naming_the_key(), as_job(config, number):
            values = resolved(config)
            if self._stored:
                refuse_bundled_code(self._stored[0], values, self._stored[1])
            run = (recipe := load_recipe(values)).config.run
            given, run.dir = run.dir, job_folder(run.dir, config.hydra, number is not None)
            root = local_path(config.hydra[kind].dir).absolute()
        if not self._stored:
            remember_own_code(values)
        is_new = _is_default(config, kind) and given is None
        return ComposedJob(recipe, texts, is_new, config=config, root=root, given_dir=given)

    def compose(self, texts: Sequence[str]) -> DictConfig:
        picks, settings = self.files.split(texts)
        own = [text for text in texts if not grammar.is_for_hydra(text)]
        config = self.files.merge(picks)
        if self._stored:
            values = amended(self._stored[0], own, self._stored[1], self.files)
        else:
            values = with_settings(self._with_class(job_part(config)), settings)
            if inherited := inherited_config(values, config, picks, self.files):
                values = with_settings(self._with_class(inherited), settings)
        if self._force:
            grammar.section_of(values, "run.force")["force"] = True
        with naming_the_key(), open_dict(config):
            for key in config.keys() - {"hydra"}:
                del config[key]
            for key, value in values.items():
                config[key] = value
            stop_clock(config, self._started)
            _record(config.hydra, own)
            self._place(config, values.get("run"))
        return config

    def load_sweep_config(
        self, master_config: DictConfig, sweep_overrides: list[str]
    ) -> DictConfig:
        """Hydra's sweepers and launchers call this, as they would on its config loader."""
        return self.compose([*self.for_hydra, *sweep_overrides])

    def agree(self, first: ComposedJob, ranks: Ranks) -> bool:
        """Make all ranks and requeues find the same folders. Returns whether `first` is stale."""
        new = str(unused_folder(first.root)) if first.has_new_folder else ""
        mine, first.has_new_folder = self._started, False
        started, self._new_folder = ranks.share([mine.isoformat(), new])
        self._started = datetime.fromisoformat(started)
        return self._started != mine or self._new_folder not in ("", str(first.root))

    def _with_class(self, values: dict[str, Any]) -> dict[str, Any]:
        if self._target:
            values.setdefault("recipe", {"name": self._target.rpartition(".")[2]})
            values["recipe"]["_target_"] = self._target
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
            elif self._new_folder and _is_default(config, kind):
                node.dir = grammar.escaped(self._new_folder)
            node.dir = os.path.expanduser(unresolved(node)["dir"])  # noqa: PTH111


def python_job(
    overrides: Sequence[Any], config_dir: Path | str | None, recipe: RecipeGiven
) -> ComposedJob:
    """From the arguments of `steadytrain.train`."""
    check_are_text(overrides)
    if isinstance(recipe, str):
        overrides, recipe = [f"recipe={recipe}", *overrides], None
    composer = Composer(
        ConfigOptions(None if config_dir is None else local_path(config_dir)), recipe
    )
    composer.use_stored_run(overrides)
    return composer.job(overrides)


def check_are_text(overrides: Sequence[Any]) -> None:
    for override in overrides:
        if not isinstance(override, str):
            raise InputError(
                f'Give each override as text, such as "optim.lr=1e-3", and a class as recipe=. '
                f"Only the first may be a config. This is a {type(override).__name__}."
            )


def dotted_path(recipe: object) -> str:
    if not (isinstance(recipe, type) and issubclass(recipe, Recipe)):
        raise InputError("recipe= takes a recipe's name, or a subclass of steadytrain.Recipe.")
    if recipe.__qualname__ != recipe.__name__:
        raise InputError(
            f"Define {recipe.__name__} at the top level of a module or notebook, so that the run "
            "can name it."
        )
    return f"{recipe.__module__}.{recipe.__name__}"


def _is_default(config: DictConfig, kind: str) -> bool:
    """Whether nothing has set the folder of this kind, `run` or `sweep`."""
    return bool(unresolved(config.hydra[kind])["dir"] == _DEFAULTS[kind]["dir"])


def _record(hydra: DictConfig, texts: Sequence[str]) -> None:
    """Hydra saw only the picks among the job's overrides."""
    # One with an interpolation may be a path, which needs its escapes.
    hydra.overrides.task = lines = [grammar.parse(t).input_line if "${" in t else t for t in texts]
    style = hydra.job.config.override_dirname
    named = (
        t for t in map(str, lines) if grammar.key_of(t) not in (*style.exclude_keys, "run.dir")
    )
    hydra.job.override_dirname = style.item_sep.join(sorted(named)).replace("=", style.kv_sep)


def _no_recipe(settings: Sequence[Override], groups: Mapping[str, list[str]]) -> str:
    lead = ""
    for override in settings:
        if override.key_or_group == "run.dir":
            run = RunFolder(Path(str(override.value())))
            # Another program may have a config.yaml too.
            is_run = run.config.is_file() and run.launches.is_file()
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
