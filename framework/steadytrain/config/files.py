"""The YAML files that a command can pick from, and their merging by Hydra."""

import copy
import difflib
import logging
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from steadytrain.config.changes import flatten
from steadytrain.config.groups import SHIPPED_CONF, group_options
from steadytrain.config.hydra_state import hydra_1_3
from steadytrain.config.projects import project_folders
from steadytrain.config.sources import Repository
from steadytrain.errors import InputError, install_advice

log = logging.getLogger(__name__)

_FAILURES = (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError)
_USUAL_FOLDER = Path("conf")
_EXTRAS = {
    "hydra/launcher/joblib": "joblib",
    "hydra/launcher/submitit_local": "submitit",
    "hydra/launcher/submitit_slurm": "submitit",
    "hydra/sweeper/optuna": "optuna",
}


@dataclass(frozen=True)
class ConfigOptions:
    """Hydra's --config-dir, --config-path and --config-name."""

    config_dir: Path | None = None
    config_path: Path | None = None
    config_name: str = "config"

    def __post_init__(self) -> None:
        for option, folder in (("dir", self.config_dir), ("path", self.config_path)):
            if folder and not folder.is_dir():
                raise InputError(f"--config-{option} {folder} is not a folder.")

    @property
    def has_own_primary(self) -> bool:
        name = f"{self.config_name.removesuffix('.yaml')}.yaml"
        return name != "config.yaml" or bool(
            self.config_path and (self.config_path / name).exists()
        )


class ConfigFiles:
    """Of two files with one name, the first wins: config_path, shipped, config_dir, projects."""

    def __init__(self, options: ConfigOptions | None = None, chosen: Sequence[str] = ()) -> None:
        """Of the projects, those that hold a `chosen` file come first."""
        self._options = options = options or ConfigOptions()
        projects = project_folders()
        projects.sort(key=lambda conf: not any(os.path.lexists(conf / name) for name in chosen))
        first = [*filter(None, [options.config_path])]
        later = [*filter(None, [options.config_dir]), *projects]
        self.groups = group_options(*first, SHIPPED_CONF, *later)
        self._own: dict[Path, Path] = {}
        for folder in [*first, *later]:
            for file in sorted(folder.glob("**/[!.]*.yaml")):
                self._add(file.relative_to(folder), file, replaces_shipped=folder in first)
        self._reads_usual_folder = _USUAL_FOLDER.resolve() in map(Path.resolve, [*first, *later])
        with hydra_1_3():
            self.loader = ConfigLoaderImpl(search_path := _search_path(options, projects))
            self.loader.repository = Repository(search_path, chosen)
        self._listed: dict[tuple[str, ...], list[str]] = {}
        self._merged: dict[tuple[str, ...], tuple[DictConfig, list[str]]] = {}

    def options(self, group: str, searchpath: Sequence[str] = ()) -> list[str]:
        """Empty if it is no group. `searchpath` has any override of hydra.searchpath."""
        if "." in group:
            return []
        if (key := (group, *searchpath)) not in self._listed:
            with hydra_1_3(), _explained():
                self._listed[key] = self.loader.get_group_options(
                    group, config_name=self._options.config_name, overrides=list(searchpath)
                )
        return sorted({*self._listed[key], *self.groups.get(group, ())})

    def contents(self, name: str) -> dict[str, Any]:
        """Of one file, such as optim/adamw, without those that it includes."""
        with hydra_1_3(), _explained():
            loaded = self.loader.repository.load_config(name)
        values: Any = OmegaConf.to_container(loaded.config) if loaded else {}
        return values if isinstance(values, dict) else {}

    def unread(self, group: str, option: str) -> Path | None:
        """The file in ./conf that a user may expect this option to be, though it is not."""
        name = Path(group, f"{option.removesuffix('.yaml')}.yaml")
        file = _USUAL_FOLDER / name
        if self._reads_usual_folder or not file.is_file():
            return None
        return None if _are_alike(file, self._own.get(name, SHIPPED_CONF / name)) else file

    def merge(self, picks: Sequence[str]) -> tuple[DictConfig, list[str]]:
        """The config with its `hydra` node, and the picks as Hydra wants them written.

        A queued job gets this object with its results, so later edits to files do not change it.
        """
        if (key := tuple(picks)) not in self._merged:
            with hydra_1_3(), _explained():
                self._merged[key] = _composed(self.loader, self._options.config_name, list(picks))
        for group in ("launcher", "sweeper"):
            if not isinstance(value := self._merged[key][0].hydra[group], DictConfig):
                raise InputError(
                    f"hydra.{group} is a section. Pick one as hydra/{group}={value}, or in a "
                    f"defaults list as 'override /hydra/{group}: {value}'."
                )
        return copy.deepcopy(self._merged[key])

    def _add(self, name: Path, file: Path, replaces_shipped: bool) -> None:
        shipped = SHIPPED_CONF / name
        is_shipped = shipped.exists() and not replaces_shipped and name not in self._own
        winner = shipped if is_shipped else self._own.setdefault(name, file)
        if not _are_alike(file, winner):
            whose = "a shipped config" if winner == shipped else winner
            log.warning("%s is ignored: %s has the same name. Rename it.", file, whose)


def refuse_missing_plugin(name: str | None) -> None:
    """`name`, such as hydra/sweeper/optuna, is a config that was not found."""
    if name in _EXTRAS:
        pick = "=".join(name.rsplit("/", 1))
        raise InputError(f"{pick} needs its Hydra plugin. {install_advice(_EXTRAS[name])}")


def _are_alike(file: Path, other: Path) -> bool:
    return file == other or (other.is_file() and file.read_bytes() == other.read_bytes())


def _search_path(options: ConfigOptions, projects: Sequence[Path]) -> ConfigSearchPath:
    path = create_config_search_path(f"file://{(options.config_path or SHIPPED_CONF).absolute()}")
    later = [("steadytrain", options.config_path and SHIPPED_CONF)]
    later += [("command-line", options.config_dir), *(("project", conf) for conf in projects)]
    for provider, folder in later:
        if folder:
            path.prepend(provider, f"file://{folder.absolute()}", SearchPathQuery("schema"))
    return path


@contextmanager
def _explained() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except InputError:
        raise
    except _FAILURES as error:
        if isinstance(error, MissingConfigException):
            refuse_missing_plugin(error.missing_cfg_file)
        reason = str(error).partition("Config search path")[0].strip()
        cause = error.__cause__ or error.__context__
        if isinstance(cause, OmegaConfBaseException) and "\n" not in reason:
            reason = ": ".join(filter(None, [reason, str(cause).splitlines()[0]]))
        raise InputError(f"Cannot compose the config: {reason}") from None


def _composed(
    loader: ConfigLoaderImpl, name: str, picks: list[str]
) -> tuple[DictConfig, list[str]]:
    try:
        return loader.load_configuration(name, picks, RunMode.RUN), picks
    except HydraException as error:
        if unknown := re.match(r"Could not override '(hydra\.[^']+)'", str(error)):
            raise InputError(_unknown_key(loader, name, picks, unknown[1])) from None
        # Hydra wants a + before a group that the defaults list lacks.
        unlisted = re.match(r"Could not override '([^'.]+)'\. No match", str(error))
        fixed = [f"+{p}" if unlisted and p.startswith(f"{unlisted[1]}=") else p for p in picks]
        if fixed == picks:
            raise
        return _composed(loader, name, fixed)


def _unknown_key(loader: ConfigLoaderImpl, name: str, picks: list[str], key: str) -> str:
    others = [pick for pick in picks if not pick.startswith(f"{key}=")]
    values: Any = OmegaConf.to_container(_composed(loader, name, others)[0])
    known = [known for known, _ in flatten(values)]
    if nearest := difflib.get_close_matches(key, known, n=1, cutoff=0.9):
        return f"Unknown config key '{key}'. Did you mean '{nearest[0]}'?"
    return (
        f"Unknown config key '{key}'. Pick the hydra/launcher or hydra/sweeper that has it or, to "
        f"add a key, write +{key}=..."
    )
