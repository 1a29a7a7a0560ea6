"""The job that Hydra is running now, for our command or for the user's own application."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, chdir, nullcontext
from pathlib import Path
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from steadytrain.config.hydra_state import hydra_1_3, is_in_job, runtime_path
from steadytrain.config.overrides import key_of
from steadytrain.config.sources import HYDRA_DEFAULTS
from steadytrain.config.stored import amend
from steadytrain.config.trust import remember_own_code
from steadytrain.config.values import job_values, naming_the_key
from steadytrain.errors import InputError
from steadytrain.jobs import RecipeGiven, check_are_text, dotted_path, job_folder
from steadytrain.recipe import Recipe, load_recipe


def load_composed(
    config: Mapping[str, Any], overrides: Sequence[Any], recipe_class: RecipeGiven
) -> Recipe[Any]:
    """The recipe of a config that the user's own Hydra application has composed."""
    check_are_text(overrides)
    if isinstance(recipe_class, str):
        raise InputError("A composed config names its recipe. Pick it in the defaults list.")
    with naming_the_key():
        values = job_values(
            config if isinstance(config, DictConfig) else OmegaConf.create({**config})
        )
    if recipe_class is not None:
        path = dotted_path(recipe_class)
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


def maybe_swept_keys() -> list[str]:
    """A job cannot tell which of its overrides are swept, so its folder must agree with all."""
    if not (is_in_job() and HydraConfig.get().mode == RunMode.MULTIRUN):
        return []
    return [key for key in map(key_of, current_overrides()) if not key.startswith("run.")]


def default_folder(recipe_name: str) -> Path:
    """Outside Hydra, where it would put a new run."""
    folders = {"recipe": {"name": recipe_name}, **HYDRA_DEFAULTS["hydra/output/default"]}
    with hydra_1_3():
        return Path(OmegaConf.create(folders).run.dir).absolute()
