"""--cfg and --info."""

import logging
from typing import Any

import yaml
from hydra._internal.hydra import Hydra
from omegaconf import DictConfig, OmegaConf, read_write

from steadytrain.config.hydra_state import as_job
from steadytrain.config.values import naming_the_key
from steadytrain.errors import InputError, suggest
from steadytrain.hydra_app.application import Application


def show_config(application: Application, kind: str, package: str | None, resolve: bool) -> None:
    """A job's config is shown as validated, with every key. A grid shows each of its jobs."""
    jobs, shown = application.jobs, []
    jobs.composer.needs_recipe = kind != "hydra"
    for overrides, number in _jobs(application)[: 1 if kind == "hydra" else None]:
        values = {} if kind == "hydra" else jobs.load(overrides, number).recipe.config.to_values()
        if kind != "job":
            values = _hydra_part(jobs.composer.compose(overrides), number, resolve) | values
        shown.append(_text(values, package))
    print("---\n".join(shown), end="")


def show_info(application: Application, topic: str) -> None:
    application.jobs.composer.needs_recipe = False
    overrides, _ = _jobs(application)[0]
    application.jobs.composer.compose(overrides)  # so that a mistake is reported before any output
    with application.hydra() as hydra:
        logging.getLogger().handlers = []  # Hydra prints through a handler of its own
        hydra.show_info(topic, application.jobs.composer.options.config_name, overrides)


def _jobs(application: Application) -> list[tuple[list[str], int | None]]:
    """The overrides of each, and its number in a sweep. One trial stands for a search."""
    if not (sweep := application.sweep):
        return [(application.overrides, None)]
    known = sweep.known_jobs()[: None if sweep.is_grid else 1]
    return [([*sweep.for_hydra, *overrides], number) for number, overrides in enumerate(known)]


def _hydra_part(config: DictConfig, number: int | None, resolve: bool) -> dict[str, Any]:
    if resolve:
        with naming_the_key(), as_job(config, number), read_write(config.hydra):
            OmegaConf.resolve(config.hydra)
    return dict(yaml.safe_load(OmegaConf.to_yaml(Hydra.get_sanitized_hydra_cfg(config))))


def _text(values: Any, package: str | None) -> str:
    """As Hydra prints a package: a section with its header, and a value bare."""
    parts = [] if package in (None, "_global_") else package.split(".")
    for part in parts:
        if not isinstance(values, dict) or part not in values:
            advice = suggest(part, values) if isinstance(values, dict) else "Leave it out."
            raise InputError(f"--package {package}: the config has no '{part}' there. {advice}")
        values = values[part]
    if not isinstance(values, dict | list):
        return f"{values}\n"
    header = f"# @package {package}\n" if parts else ""
    return header + yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
