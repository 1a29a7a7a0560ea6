"""The YAML files that a command can pick from, and their merging by Hydra."""

import copy
import difflib
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import yaml
from hydra.core.config_loader import ConfigLoader
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from steadytrain._util.text import whole_text
from steadytrain.config import overrides as grammar
from steadytrain.config.changes import flatten
from steadytrain.config.groups import SHIPPED_CONF, WHOLE_RUN_GROUPS, group_options
from steadytrain.config.projects import project_folders
from steadytrain.config.search_path import hydra_reading, unresolved
from steadytrain.errors import InputError, install_advice, suggest

log = logging.getLogger(__name__)

_FAILURES = (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError)
_USUAL_FOLDER = Path("conf")
_HYDRA_GROUPS = ("launcher", "sweeper", "job_logging", "hydra_logging", "output", "callbacks")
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
    def primary(self) -> str:
        return _file_name(self.config_name)

    @property
    def has_own_primary(self) -> bool:
        is_replaced = self.config_path and (self.config_path / self.primary).exists()
        return self.primary != "config.yaml" or bool(is_replaced)


class ConfigFiles:
    """Of two files with one name, the first wins: config_path, shipped, config_dir, projects.

    If the picked recipe is a project's, the shipped files come after that project's.
    A *pick* is an override that chooses a group's file, or sets one of Hydra's own keys.
    """

    def __init__(self, options: ConfigOptions | None = None) -> None:
        self.options = options = options or ConfigOptions()
        self._first = [f for f in (options.config_path, SHIPPED_CONF, options.config_dir) if f]
        self._projects = project_folders()
        self._folders = (*self._first, *self._projects)
        self.groups = group_options(*self._folders)
        self._merged: dict[tuple[str, ...], DictConfig] = {}
        self._listed: dict[tuple[str, ...], list[str]] = {}
        self._ignored: set[Path] = set()

    def split(self, texts: Sequence[str]) -> tuple[list[str], list[str]]:
        """The picks, checked and in Hydra's grammar, and the overrides that set a job's keys."""
        picks, settings = [], []
        for text in texts:
            override = grammar.parse(text)
            group, is_section = override.key_or_group, isinstance(override.value(), dict)
            options = self.groups.get(group, [])
            if override.value() not in options:  # starting Hydra takes longer than the rest
                options = [] if is_section else self.group_options(group, texts)
            if options:
                picks.append(self._checked(text, options))
            elif group.startswith("hydra/"):
                known = [f"hydra/{name}" for name in _HYDRA_GROUPS]
                raise InputError(f"There is no config group '{group}'. {suggest(group, known)}")
            elif grammar.is_for_hydra(text):
                picks.append(str(grammar.parse_checked(text).input_line))
            else:
                settings.append(text)
        return picks, settings

    def group_options(self, group: str, texts: Sequence[str] = ()) -> list[str]:
        """Empty if it is no group. One of `texts` may set hydra.searchpath."""
        if "." in group:
            return []
        name, searchpath = self.options.config_name, searchpath_among(texts)
        if (key := (group, *searchpath)) not in self._listed:
            with self.hydra() as loader:
                found = loader.get_group_options(group, config_name=name, overrides=searchpath)
            self._listed[key] = sorted({*found, *self.groups.get(group, ())})
        return self._listed[key]

    def options_naming(self, group: str, target: str) -> list[str]:
        """The options of a group whose own file names this class."""
        pattern = re.compile(rf"_target_:\W*{re.escape(target)}\b")
        options = self.groups.get(group, ())
        files = {o: [folder / group / f"{o}.yaml" for folder in self._folders] for o in options}
        texts = {option: map(whole_text, filter(Path.is_file, files[option])) for option in files}
        return [option for option in files if any(map(pattern.search, texts[option]))]

    def merge(self, picks: Sequence[str]) -> DictConfig:
        """The config with its `hydra` node. Later edits to the files do not change the result."""
        if (key := tuple(picks)) not in self._merged:
            self._merged[key] = config = self._load(picks)
            for group in ("launcher", "sweeper"):
                if not isinstance(value := config.hydra[group], DictConfig):
                    raise InputError(
                        f"hydra.{group} is a section. Pick one as hydra/{group}={value}, or in a "
                        f"defaults list as 'override /hydra/{group}: {value}'."
                    )
        return copy.deepcopy(self._merged[key])

    def with_plus(self, picks: Sequence[str], loader: ConfigLoader) -> list[str]:
        """Hydra wants a + before a group that the defaults list lacks, and before no other."""
        groups = {text: grammar.key_of(text) for text in picks if _is_choice(text)}
        whole_run = [text for text, group in groups.items() if group in WHOLE_RUN_GROUPS]
        written = {text: text for text in picks}
        # The files for the whole run come first, since they bring groups of their own.
        for stage, earlier in (
            (whole_run if self.options.has_own_primary else [], []),
            ([text for text in groups if text not in whole_run], whole_run),
        ):
            if stage:
                given = [*searchpath_among(picks), *(written[text] for text in earlier)]
                found = loader.compute_defaults_list(self.options.config_name, given, RunMode.RUN)
            for text in stage:
                is_nested = groups[text].rpartition("/")[0] in groups.values()
                if not (is_nested or groups[text] in found.overrides.known_choices):
                    written[text] = f"+{text}"
        return list(written.values())

    @contextmanager
    def hydra(self, picks: Sequence[str] = ()) -> Iterator[ConfigLoader]:
        choices = (text.partition("=") for text in picks)
        chosen = [_file_name(f"{g}/{name}") for g, _, name in choices if g in WHOLE_RUN_GROUPS]
        folders = list(self._folders)
        homes = [next((f for f in folders if (f / name).exists()), None) for name in chosen]
        if own := [folder for folder in self._projects if folder in homes]:
            folders.sort(key=lambda f: f == SHIPPED_CONF or (f in self._projects and f not in own))
        if picks:
            self._warn_of_ignored_files(folders)
        try:
            with hydra_reading(folders, self.options.primary, chosen) as loader:
                yield loader
        except InputError:
            raise
        except _FAILURES as error:
            if isinstance(error, MissingConfigException):
                _refuse_missing_plugin(error.missing_cfg_file)
            reason = str(error).partition("Config search path")[0].strip()
            cause = error.__cause__ or error.__context__
            if isinstance(cause, OmegaConfBaseException) and "\n" not in reason:
                reason = ": ".join(filter(None, [reason, str(cause).splitlines()[0]]))
            raise InputError(f"Cannot compose the config: {reason}") from None

    def _load(self, picks: Sequence[str]) -> DictConfig:
        with self.hydra(picks) as loader:
            written = self.with_plus(picks, loader)
            try:
                return loader.load_configuration(self.options.config_name, written, RunMode.RUN)
            except HydraException as error:
                if not isinstance(cause := error.__cause__, ConfigAttributeError | ConfigKeyError):
                    raise
                key = str(cause.full_key)
                if not (typed := [text for text in picks if text.startswith(key)]):
                    raise
        known = dict(flatten(unresolved(self.merge([t for t in picks if t not in typed]))))
        key = grammar.key_of(typed[0])
        advice = f"Pick the launcher or sweeper that has it or, to add a key, write +{key}=..."
        if nearest := difflib.get_close_matches(key, known, n=1, cutoff=0.9):
            advice = f"Did you mean '{nearest[0]}'?"
        raise InputError(f"Unknown config key '{key}'. {advice}")

    def _checked(self, text: str, options: Sequence[str]) -> str:
        override = grammar.parse_checked(text)
        group, value = override.key_or_group, override.value()
        if override.is_delete():
            return str(override.input_line)
        for option in map(str, value if isinstance(value, list) else [value]):
            name = _file_name(f"{group}/{option}")
            if option.removesuffix(".yaml") not in options:
                _refuse_missing_plugin(f"{group}/{option}")
                advice = suggest(option, options)
                if (_USUAL_FOLDER / name).is_file():
                    advice = f"To read {_USUAL_FOLDER / name}, add --config-dir conf."
                raise InputError(f"There is no {group}={option}. {advice}")
            # ./conf is not read, though a user may expect it to be.
            found = [f for f in self._folders if (f / name).is_file()]
            if _USUAL_FOLDER.resolve() not in map(Path.resolve, found):
                self._warn_if_ignored(name, [*found[:1], _USUAL_FOLDER])
        package = f"@{override.package}" if override.package not in (None, "_global_") else ""
        return f"{group}{package}={override.get_value_element_as_str()}"

    def _warn_of_ignored_files(self, folders: Sequence[Path]) -> None:
        for folder in set(folders) - {SHIPPED_CONF}:
            for file in sorted(folder.glob("**/[!.]*.yaml")):
                # A project's other files are used when its recipe is picked.
                if folder in self._first or file.parent.name in WHOLE_RUN_GROUPS:
                    self._warn_if_ignored(file.relative_to(folder).as_posix(), folders)

    def _warn_if_ignored(self, name: str, folders: Sequence[Path]) -> None:
        files = [folder / name for folder in folders if (folder / name).is_file()]
        for file in files[1:]:
            is_known = file.resolve() in self._ignored or file == SHIPPED_CONF / name
            if not is_known and file.read_bytes() != files[0].read_bytes():
                self._ignored.add(file.resolve())
                whose = "a shipped config" if files[0] == SHIPPED_CONF / name else files[0]
                log.warning("%s is ignored: %s has the same name. Rename it.", file, whose)


def searchpath_among(texts: Sequence[str]) -> list[str]:
    return [text for text in texts if text.startswith("hydra.searchpath=")]


def _is_choice(pick: str) -> bool:
    return not (pick.startswith("~") or "." in grammar.key_of(pick).partition("@")[0])


def _file_name(name: str) -> str:
    return f"{name.removesuffix('.yaml')}.yaml"


def _refuse_missing_plugin(name: str | None) -> None:
    """`name`, such as hydra/sweeper/optuna, is a config that was not found."""
    if name in _EXTRAS:
        pick = "=".join(name.rsplit("/", 1))
        raise InputError(f"{pick} needs its Hydra plugin. {install_advice(_EXTRAS[name])}")
