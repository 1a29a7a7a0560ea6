"""A warm start takes the keys that its source's weights depend on, unless they are overridden."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from steadytrain._util.paths import local_path
from steadytrain.config import overrides as grammar
from steadytrain.config.compose import job_part, naming_the_key
from steadytrain.config.files import ConfigFiles, searchpath_among
from steadytrain.config.trust import refuse_bundled_code
from steadytrain.recipe import recipe_class
from steadytrain.store.run_folder import RunFolder, opened_folder, weights_file
from steadytrain.store.weights import Weights


def inherited_config(
    values: dict[str, Any], config: DictConfig, picks: Sequence[str], files: ConfigFiles
) -> dict[str, Any] | None:
    """What the files give, with the inherited keys. None unless `run.init_from` is of this recipe.

    A key counts as overridden if its group is picked, or a file other than the recipe's sets it.
    """
    if not (source := _source(values)):
        return None
    keys, stored = source
    choices = config.hydra.runtime.choices
    recipe = [
        *searchpath_among(picks),
        *[f"recipe={choices.get('recipe')}"] * bool(choices.get("recipe")),
    ]
    plain = files.merge(recipe)
    chosen = {grammar.key_of(pick) for pick in picks}
    chosen |= {g for g in choices if choices[g] != plain.hydra.runtime.choices.get(g)}

    # Another class of model has its own file, which may also set a safer learning rate.
    for group in keys:
        if (target := _target(stored.get(group))) in (None, _target(job_part(plain).get(group))):
            continue
        options = files.options_naming(group, str(target))
        if options and (group not in chosen or [choices.get(group)] == options):
            recipe.append(pick := f"{group}={options[0]}")
            config = config if group in chosen else files.merge(picks := [pick, *picks])
            plain, chosen = files.merge(recipe), chosen - {group}

    values, defaults = job_part(config), job_part(plain)
    for key in keys:
        holder, name = _holder(stored, key), key.rpartition(".")[2]
        now, default = _holder(values, key).get(name), _holder(defaults, key).get(name)
        if name not in holder:
            continue
        if isinstance(value := grammar.escaped(holder[name]), dict):
            if _target(now) in (None, _target(value)):
                own = (now or {}).items()
                value |= {k: v for k, v in own if key in chosen or v != (default or {}).get(k)}
            elif now != default or key in chosen:  # or else it is a class that no file names
                continue
        elif now != default:
            continue
        grammar.section_of(values, key)[name] = value
    return values


def _source(values: dict[str, Any]) -> tuple[list[str], dict[str, Any]] | None:
    """The dotted keys and sections to inherit, and the config that has them."""
    run = values.get("run")
    if not (isinstance(run, dict) and run.get("init_from") and "recipe" in values):
        return None
    folder, source = (_path_in(values, key) for key in ("run.dir", "run.init_from"))
    if folder and RunFolder(folder).checkpoints.steps():  # a run that resumes needs no source
        stored = RunFolder(folder).stored_config()
    elif source and source.exists():
        folder, stored = opened_folder(source), Weights.load_header(weights_file(source)).config
    else:
        return None
    if not stored or stored["recipe"]["name"] != values["recipe"].get("name"):
        return None
    keys = recipe_class(values).config_type.fixed_by_weights
    inherited = [key for key in keys if not key.startswith(("recipe.", "data."))]
    sections = {key.partition(".")[0] for key in inherited}
    taken = {name: section for name, section in stored.items() if name in sections}
    refuse_bundled_code(taken, taken | {"run": run}, folder)
    return inherited, taken


def _path_in(values: dict[str, Any], key: str) -> Path | None:
    """None also if only the running job can resolve it."""
    with naming_the_key():
        path = OmegaConf.select(OmegaConf.create(values), key, throw_on_resolution_failure=False)
    return local_path(path) if isinstance(path, str) else None


def _holder(values: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    for part in key.split(".")[:-1]:
        values = values.get(part) or {}
    return values


def _target(section: Any) -> str | None:
    return section.get("_target_") if isinstance(section, Mapping) else None
