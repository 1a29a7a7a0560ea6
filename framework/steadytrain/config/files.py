"""The YAML files that a command can pick from, and their merging by Hydra."""

import logging
import os
import re
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from steadytrain.config.groups import SHIPPED_CONF, group_options
from steadytrain.config.projects import project_folders
from steadytrain.errors import InputError
from steadytrain.text_files import whole_text

log = logging.getLogger(__name__)

_FAILURES = (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError)
_USUAL_FOLDER = Path("conf")


class ConfigFiles:
    """Of two files with one name, the first wins: shipped, `config_dir`, then projects."""

    def __init__(self, config_dir: Path | None = None, chosen: Sequence[str] = ()) -> None:
        """Of the projects, those that hold a `chosen` file come first."""
        if config_dir and not config_dir.is_dir():
            raise InputError(f"--config-dir {config_dir} is not a folder.")
        projects = project_folders()
        projects.sort(key=lambda conf: not any(os.path.lexists(conf / name) for name in chosen))
        folders = [*filter(None, [config_dir]), *projects]
        self.groups = group_options(SHIPPED_CONF, *folders)
        self._own: dict[Path, Path] = {}
        for folder in folders:
            for file in sorted(folder.glob("**/[!.]*.yaml")):
                self._add(file.relative_to(folder), file)
        self._reads_usual_folder = any(f.resolve() == _USUAL_FOLDER.resolve() for f in folders)

    def unread(self, group: str, option: str) -> Path | None:
        """The file in ./conf that a user may expect this option to be, though it is not."""
        name = Path(group, f"{option.removesuffix('.yaml')}.yaml")
        file = _USUAL_FOLDER / name
        if self._reads_usual_folder or not file.is_file():
            return None
        return None if _are_alike(file, self._own.get(name, SHIPPED_CONF / name)) else file

    def merge(self, picks: Sequence[str]) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as copy:
            # Hydra reads only plain UTF-8, and misses a file's header after a byte-order mark.
            for name, file in self._own.items():
                Path(copy, name).parent.mkdir(parents=True, exist_ok=True)
                try:
                    Path(copy, name).write_text(
                        _for_hydra(name, whole_text(file)), encoding="utf-8"
                    )
                except InputError as error:
                    log.warning("%s", error)  # this run may not use the file
            try:
                return _composed(list(picks), copy)
            except _FAILURES as error:
                reason = str(error).partition("Config search path")[0].strip()
                for name, file in self._own.items():
                    reason = reason.replace(str(Path(copy, name)), str(file))
                raise InputError(f"Cannot compose the config: {reason}") from None

    def _add(self, name: Path, file: Path) -> None:
        shipped = SHIPPED_CONF / name
        winner = shipped if shipped.exists() else self._own.setdefault(name, file)
        if not _are_alike(file, winner):
            whose = "a shipped config" if winner == shipped else winner
            log.warning("%s is ignored: %s has the same name. Rename it.", file, whose)


def _are_alike(file: Path, other: Path) -> bool:
    return file == other or (other.is_file() and file.read_bytes() == other.read_bytes())


def _for_hydra(name: Path, text: str) -> str:
    """A recipe sets keys of the whole config, and Hydra looks for that header only on line 1."""
    if name.parts[0] != "recipe" or text.startswith("# @package"):
        return text
    try:
        yaml.safe_load(text)
    except yaml.YAMLError:
        return text  # so that the message has the right line
    return f"# @package _global_\n{text}"


@contextmanager
def _own_hydra() -> Iterator[None]:
    """The caller may be a Hydra application itself."""
    callers = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_dir(str(SHIPPED_CONF), version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = callers


def _composed(picks: list[str], folder: str) -> dict[str, Any]:
    location = QuotedString(f"file://{folder}", Quote.single).with_quotes()
    try:
        with warnings.catch_warnings(action="ignore"), _own_hydra():
            composed = hydra.compose("config", [*picks, f"hydra.searchpath=[{location}]"])
    except HydraException as error:
        # Hydra wants a + before a group for which the recipe has no default.
        unlisted = re.match(r"Could not override '([^']+)'", str(error))
        fixed = [f"+{p}" if unlisted and p.startswith(f"{unlisted[1]}=") else p for p in picks]
        if fixed == picks:
            raise
        return _composed(fixed, folder)
    return cast(dict[str, Any], OmegaConf.to_container(composed))
