"""From overrides to recipes that are ready to launch, each with its folder."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, chdir, nullcontext
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from steadytrain.config.compose import Composer, is_default_folder
from steadytrain.config.files import ConfigOptions
from steadytrain.config.groups import WHOLE_RUN_GROUPS
from steadytrain.config.hydra_state import as_job, hydra_1_3, is_in_job, runtime_path
from steadytrain.config.overrides import parse, unescaped
from steadytrain.config.sources import HYDRA_DEFAULTS
from steadytrain.config.stored import StoredRun, amend
from steadytrain.config.trust import refuse_bundled_code, remember_own_code
from steadytrain.config.values import job_values, naming_the_key
from steadytrain.config.warnings_once import without_repeats
from steadytrain.distributed.ranks import Ranks
from steadytrain.errors import InputError
from steadytrain.paths import local_path
from steadytrain.recipe import Recipe, load_recipe
from steadytrain.store.run_folder import RunFolder, unused_folder

RecipeGiven = str | type[Recipe[Any]] | None
"""From Python: the name of a recipe, or its class."""


@dataclass
class Job:
    """A run, or one job of a sweep, ahead of its launch."""

    recipe: Recipe[Any]
    config: DictConfig
    """With Hydra's node."""
    folder: Path
    root: Path
    """The sweep's folder, or the run's."""
    has_new_folder: bool
    """Nothing says where it goes."""

    def placed(self) -> Recipe[Any]:
        self.recipe.config.run.dir = self.folder
        return self.recipe


class JobLoader:
    """The jobs of one command. A launcher sends it to each job's process."""

    def __init__(
        self,
        overrides: Sequence[str],
        options: ConfigOptions,
        recipe_class: type[Recipe[Any]] | None = None,
        in_sweep: bool = False,
        force: bool = False,
    ) -> None:
        """If no recipe is chosen and `run.dir` holds a run, the job has its stored config."""
        resumes = not (in_sweep or recipe_class or options.has_own_primary)
        stored = _stored_run(overrides) if resumes else None
        path = None if recipe_class is None else _path_of(recipe_class)
        self.composer, self._force = Composer(options, overrides, path, stored), force

    def load(self, overrides: Sequence[str], number: int | None = None) -> Job:
        """`number` is the job's place in a sweep."""
        config, kind = self.composer.compose(overrides), "run" if number is None else "sweep"
        with naming_the_key(), as_job(config, number):
            recipe = self.recipe_of(config)
            folder = job_folder(recipe, config.hydra, in_sweep=number is not None)
            root = local_path(config.hydra[kind].dir).absolute()
        return Job(recipe, config, folder, root, is_default_folder(config, kind))

    def recipe_of(self, config: DictConfig) -> Recipe[Any]:
        values = job_values(config)
        if stored := self.composer.stored:
            refuse_bundled_code(stored.values, values, stored.folder)
        with without_repeats(self.composer.said):
            recipe = load_recipe(values)
        if not stored:
            remember_own_code(values)
        recipe.config.run.force |= self._force
        return recipe

    def agree_on_folders(self, first: Job, ranks: Ranks) -> None:
        """From now on every process finds the same folders, whenever it starts."""
        composer = self.composer
        new = str(unused_folder(first.root)) if first.has_new_folder else None
        started, composer.new_folder = ranks.share([composer.started.isoformat(), new])
        composer.started = datetime.fromisoformat(started)


def load_job(
    overrides: Sequence[str], config_dir: Path | str | None = None, recipe: RecipeGiven = None
) -> Recipe[Any]:
    jobs, overrides = python_job(overrides, config_dir, recipe)
    return jobs.load(overrides).recipe


def python_job(
    overrides: Sequence[Any], config_dir: Path | str | None, recipe: RecipeGiven
) -> tuple[JobLoader, list[str]]:
    """From the arguments of `steadytrain.train`: a loader, and the overrides to give it."""
    _check_are_text(overrides)
    options = ConfigOptions(None if config_dir is None else local_path(config_dir))
    if isinstance(recipe, str):
        overrides, recipe = [f"recipe={recipe}", *overrides], None
    return JobLoader(overrides, options, recipe), list(overrides)


def load_composed(
    config: Mapping[str, Any], overrides: Sequence[Any], recipe_class: RecipeGiven
) -> Recipe[Any]:
    """The recipe of a config that the user's own Hydra application has composed."""
    _check_are_text(overrides)
    if isinstance(recipe_class, str):
        raise InputError("A composed config names its recipe. Pick it in the defaults list.")
    with naming_the_key():
        values = job_values(
            config if isinstance(config, DictConfig) else OmegaConf.create({**config})
        )
    if recipe_class is not None:
        path = _path_of(recipe_class)
        values["recipe"] = {
            "name": recipe_class.__name__,
            **values.get("recipe", {}),
            "_target_": path,
        }
    if "recipe" not in values:
        raise InputError(
            "The config has no recipe. Add one to its defaults list, as 'recipe: NAME'."
        )
    with in_launch_folder():
        recipe = load_recipe(values := amend(values, overrides))
        remember_own_code(values)
    if is_in_job():
        recipe.config.run.dir = current_folder(recipe)
    return recipe


def in_launch_folder() -> AbstractContextManager[None]:
    """Paths are relative to where the command was typed, even under `hydra.job.chdir`."""
    if not is_in_job():
        return nullcontext()
    return chdir(runtime_path(HydraConfig.get(), "cwd"))


def current_folder(recipe: Recipe[Any]) -> Path:
    """For the job that Hydra is running."""
    hydra = HydraConfig.get()
    return job_folder(recipe, hydra, in_sweep=hydra.mode == RunMode.MULTIRUN)


def current_overrides() -> list[str]:
    """Of the job that Hydra is running, if any."""
    if not is_in_job():
        return []
    return cast(list[str], OmegaConf.to_container(HydraConfig.get().overrides.task))


def default_folder(recipe_name: str) -> Path:
    """Outside Hydra, where it would put a new run."""
    folders = {"recipe": {"name": recipe_name}, **HYDRA_DEFAULTS["hydra/output/default"]}
    with hydra_1_3():
        return Path(OmegaConf.create(folders).run.dir).absolute()


def job_folder(recipe: Recipe[Any], hydra: Any, in_sweep: bool) -> Path:
    given, hydras = recipe.config.run.dir, runtime_path(hydra, "output_dir")
    if given is None:
        return hydras
    is_jobs_own = not in_sweep or Path(os.path.normpath(given)).is_relative_to(hydras)
    return given if is_jobs_own else given / str(hydra.sweep.subdir)


def _stored_run(overrides: Sequence[str]) -> StoredRun | None:
    given = {override.key_or_group: override.value() for override in map(parse, overrides)}
    folder = given.get("run.dir") or given.get("hydra.run.dir")
    if not folder or given.keys() & set(WHOLE_RUN_GROUPS):
        return None
    run = RunFolder(local_path(unescaped(str(folder))))
    if values := run.stored_config():
        values["run"]["dir"] = None  # the run may have moved
        return StoredRun(values, run.path)
    return None


def _check_are_text(overrides: Sequence[Any]) -> None:
    for override in overrides:
        if not isinstance(override, str):
            raise InputError(
                f'Give each override as text, such as "optim.lr=1e-3", and a class as recipe=. '
                f"Only the first may be a config. This is a {type(override).__name__}."
            )


def _path_of(recipe: object) -> str:
    if not (isinstance(recipe, type) and issubclass(recipe, Recipe)):
        raise InputError("recipe= takes a recipe's name, or a subclass of steadytrain.Recipe.")
    if recipe.__qualname__ != recipe.__name__:
        raise InputError(
            f"Define {recipe.__name__} at the top level of a module or notebook, so that the run "
            "can name it."
        )
    return f"{recipe.__module__}.{recipe.__name__}"
