"""Packages that bring config groups: those installed, and that of the working folder.

Each names itself under the entry point `steadytrain.recipes`, and has a `conf` folder.
"""

import importlib.metadata
import importlib.util
import logging
import sys
import tomllib
from pathlib import Path

from steadytrain.errors import InputError
from steadytrain.text_files import whole_text

log = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "steadytrain.recipes"


def project_folders() -> list[Path]:
    """The working folder's project comes first, and need not be installed."""
    local = open_local_project()
    installed = [entry.module for entry in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)]
    folders = (_conf_of(package) for package in dict.fromkeys([*local, *sorted(installed)]))
    return [folder for folder in folders if folder]


def open_local_project() -> list[str]:
    """The packages that the working folder's project names, which this makes importable."""
    file = Path("pyproject.toml").absolute()
    if not (file.is_file() and ENTRY_POINT_GROUP in (text := whole_text(file))):
        return []  # another project's file is none of our concern, even if it is broken
    try:
        entries = tomllib.loads(text).get("project", {}).get("entry-points", {})
        packages = [name.partition(":")[0] for name in entries.get(ENTRY_POINT_GROUP, {}).values()]
    except (tomllib.TOMLDecodeError, AttributeError) as error:
        raise InputError(f"Cannot read the entry points of {file}: {error}. Mend it.") from None
    for root in (file.parent, file.parent / "src"):
        holds_one = any((root / name.partition(".")[0]).is_dir() for name in packages)
        if holds_one and str(root) not in sys.path[:2]:
            sys.path.insert(0, str(root))  # so that edits win over an installed copy
    return packages


def _conf_of(package: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        spec = None
    for home in (spec and spec.submodule_search_locations) or ():
        if Path(home, "conf").is_dir():
            return Path(home, "conf")
    log.warning(
        "The entry point %s names '%s', which is not a package with a conf folder. Mend or "
        "reinstall its project.",
        *(ENTRY_POINT_GROUP, package),
    )
    return None
