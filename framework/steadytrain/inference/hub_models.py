"""Use a Hugging Face checkpoint in place of a run, through the shipped recipe that takes it."""

import os
import re
from pathlib import Path
from typing import Any

from steadytrain.config.compose import compose
from steadytrain.config.groups import SHIPPED_CONF, group_options
from steadytrain.errors import InputError
from steadytrain.pretrained import ModelFiles
from steadytrain.recipe import load_recipe, recipe_class

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def is_pretrained(run: Path) -> bool:
    """runs/typo is not sent to the hub, because runs/ is a folder."""
    if not os.path.lexists(run):
        return bool(_HUB_NAME.fullmatch(run.as_posix())) and not os.path.lexists(run.parent)
    config = run / "config.json"
    # Our own exports have one too, which begins with its format version.
    is_run = (run / "launches.json").exists()
    return (
        not is_run
        and config.is_file()
        and bool(
            re.match(rb'(?!\s*\{\s*"format_version").*"model_type"', config.read_bytes(), re.DOTALL)
        )
    )


def pretrained_config(run: Path) -> dict[str, Any]:
    """The config of a run that would start from this checkpoint."""
    files = ModelFiles("RUN", run.as_posix())
    unknown = f"There is no folder {run}, so it was taken for a hub name"
    try:
        settings = files.json("config.json")
    except InputError as error:
        raise error if run.exists() else InputError(f"{unknown}. {error}") from None
    if not settings:
        raise InputError(f"{unknown}, but no such model was found. Fix the name.")
    for name in group_options(SHIPPED_CONF)["recipe"]:
        pick = f"recipe={name}"
        if overrides := recipe_class(compose([pick])).overrides_for_pretrained(files):
            values = load_recipe(compose([pick, *overrides])).config.to_values()
            return {key: value for key, value in values.items() if key != "run"}
    kind = settings.get("model_type")
    raise InputError(f"No recipe takes {run}, a model of type {kind}. See docs/inference.md.")
