"""From overrides to recipes that are ready to launch, each with its folder."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from steadytrain._util.paths import local_path
from steadytrain.config.compose import Composer, is_default_folder
from steadytrain.config.files import ConfigOptions
from steadytrain.config.groups import WHOLE_RUN_GROUPS
from steadytrain.config.hydra_state import as_job, runtime_path
from steadytrain.config.overrides import parse, unescaped
from steadytrain.config.stored import StoredRun
from steadytrain.config.trust import refuse_bundled_code, remember_own_code
from steadytrain.config.values import job_values, naming_the_key
from steadytrain.config.warnings_once import without_repeats
from steadytrain.distributed.ranks import Ranks
from steadytrain.errors import InputError
from steadytrain.recipe import Recipe, load_recipe
from steadytrain.store.run_folder import RunFolder, unused_folder
from steadytrain.training.warm_start import find_source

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

    def checked_folder(self, also_fixed: Iterable[str] = ()) -> RunFolder:
        """Sets `run.dir` to it, and refuses one that holds another run."""
        self.recipe.config.run.dir = self.folder
        (folder := RunFolder(self.folder)).check_fits(self.recipe.config, also_fixed)
        return folder


class JobLoader:
    """The jobs of one command. A launcher sends it to each job's process."""

    def __init__(
        self,
        overrides: Sequence[str],
        options: ConfigOptions,
        recipe_class: type[Recipe[Any]] | None = None,
        in_sweep: bool = False,
        force: bool = False,
        resumes: bool = True,
    ) -> None:
        """If no recipe is chosen and `run.dir` holds a run, the job has its stored config."""
        resumes &= not (in_sweep or recipe_class or options.has_own_primary)
        stored = _stored_run(overrides) if resumes else None
        path = None if recipe_class is None else dotted_path(recipe_class)
        self.composer, self._force = Composer(options, overrides, path, stored), force
        self.composer.find_source = find_source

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
    check_are_text(overrides)
    options = ConfigOptions(None if config_dir is None else local_path(config_dir))
    if isinstance(recipe, str):
        overrides, recipe = [f"recipe={recipe}", *overrides], None
    return JobLoader(overrides, options, recipe), list(overrides)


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
