"""From overrides to recipes that are ready to launch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from steadytrain.config.compose import amend, compose
from steadytrain.config.overrides import parse, unescaped
from steadytrain.config.trust import refuse_bundled_code, remember_own_code
from steadytrain.distributed.ranks import Ranks
from steadytrain.errors import InputError
from steadytrain.paths import local_path
from steadytrain.recipe import Recipe, load_recipe
from steadytrain.store.run_folder import RunFolder, new_run_dir

RecipeGiven = str | type[Recipe[Any]] | None
"""From Python: the name of a recipe, or its class."""


def load_job(
    overrides: Sequence[str],
    config_dir: Path | str | None = None,
    recipe: RecipeGiven = None,
    in_sweep: bool = False,
) -> Recipe[Any]:
    """If no recipe is chosen and `run.dir` holds a run, this is its stored config."""
    for override in overrides:
        if not isinstance(override, str):
            raise InputError(
                f'Give each override as text, such as "optim.lr=1e-3", and a class as recipe=. '
                f"This is a {type(override).__name__}."
            )
    folder = None if config_dir is None else local_path(config_dir)
    if isinstance(recipe, str):
        overrides, recipe = [f"recipe={recipe}", *overrides], None
    given = {override.key_or_group: override.value() for override in map(parse, overrides)}
    if given.get("run.dir") and not (in_sweep or recipe or given.keys() & {"recipe", "experiment"}):
        run = RunFolder(local_path(unescaped(str(given["run.dir"]))))
        if stored := run.stored_config():
            values = amend(stored, overrides, folder, opened=run.path)
            refuse_bundled_code(stored, values, run.path)
            return load_recipe(values)
    values = compose(overrides, folder, None if recipe is None else _path_of(recipe))
    job = load_recipe(values)
    remember_own_code(values)
    return job


def assign_folders(
    recipes: list[Recipe[Any]], jobs: Sequence[Sequence[str]], in_sweep: bool, ranks: Ranks
) -> None:
    """Sets each `run.dir`, and refuses a folder whose run has another config."""
    first = recipes[0].config
    default = first.run.dir or new_run_dir("sweep" if in_sweep else first.recipe.name)
    default = Path(ranks.share(str(default)))
    # A job's folder must not hold the run of other values, from a sweep that was listed otherwise.
    swept = {
        texts[0].partition("=")[0].lstrip("+")
        for texts in zip(*jobs, strict=True)
        if len(set(texts)) > 1
    }
    for number, recipe in enumerate(recipes):
        run = recipe.config.run
        run.dir = (run.dir or default) / (str(number) if in_sweep else "")
        RunFolder(run.dir).check_fits(recipe.config, also_fixed=swept)


def _path_of(recipe: object) -> str:
    if not (isinstance(recipe, type) and issubclass(recipe, Recipe)):
        raise InputError("recipe= takes a recipe's name, or a subclass of steadytrain.Recipe.")
    if recipe.__qualname__ != recipe.__name__:
        raise InputError(
            f"Define {recipe.__name__} at the top level of a module or notebook, so that the run "
            "can name it."
        )
    return f"{recipe.__module__}.{recipe.__name__}"
